"""Format a classifier's estimated or measured accuracy, and a student's agreement with its teacher."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from twinview.cli.formatters.tables import format_class_table, format_percentage
from twinview.cli.formatters.task_scores import format_task_agreement
from twinview.utils.text import format_count

if TYPE_CHECKING:
    from twinview.methods.distillation.comparison import StudentComparison
    from twinview.methods.finetuning.scoring import ClassifierScores
    from twinview.metrics.per_class import ClassificationScores, ClassScores
    from twinview.probes.accuracy_estimate import AccuracyEstimate

NOT_ABOVE_CHANCE_WARNING = "As far as these labels show, it is no better than chance. Do not rely on its predictions."


def format_estimate(estimate: AccuracyEstimate, is_finetuned: bool) -> Iterator[str]:
    """Format a cross-validated estimate of accuracy.

    Args:
        estimate: The contents of estimate.json.
        is_finetuned: Whether the backbone was trained after the estimate was made.

    Yields:
        The estimate and, for imbalanced classes, the recall of each.
    """
    basis = f"from {format_count(estimate['labels'], 'label')}"
    if is_finetuned:
        basis += " and before fine-tuning"
    chance_sentence = f"Chance is {estimate['chance']:.0f}%."
    if estimate["metric"] == "top1":
        accuracy = format_percentage(estimate["top1"], estimate["top1_interval"], decimals=0)
        yield f"Estimated accuracy {accuracy}, {basis}. {chance_sentence}"
    else:
        lower, upper = estimate["mean_per_class_interval"]
        if estimate["mean_per_class"] is None:
            yield f"Balanced accuracy is between {lower:.0f}% and {upper:.0f}%, {basis}. {chance_sentence}"
        else:
            accuracy = format_percentage(estimate["mean_per_class"], (lower, upper), decimals=0)
            yield f"Estimated balanced accuracy {accuracy}, {basis}. {chance_sentence}"
        rows = []
        for entry in sorted(estimate["per_class"], key=lambda entry: entry["recall"] or 0):
            recall = format_percentage(entry["recall"], entry["recall_interval"], decimals=0)
            rows.append([entry["name"], f"{entry['labels']:,}", "unknown" if entry["recall"] is None else recall])
        yield from format_class_table(["Class", "labels", "recall"], rows)
    if not estimate["above_chance"]:
        yield NOT_ABOVE_CHANCE_WARNING


def format_test_scores(scores: ClassifierScores) -> Iterator[str]:
    """Format a classifier's scores on held-out images.

    Args:
        scores: The contents of scores.json.

    Yields:
        The accuracy and, if the classes are imbalanced or one has no test image, the recall of each.
    """
    has_balanced_classes = scores["metric"] == "top1"
    line = (
        f"{'Top-1' if has_balanced_classes else 'Balanced accuracy'} {_format_primary_metric(scores)} on "
        f"{format_count(scores['test_images'], 'held-out image')}, from {format_count(scores['labels'], 'label')}. "
        f"Chance is {scores['chance']:.1f}%."
    )
    probe_score = scores["frozen_probe_top1" if has_balanced_classes else "frozen_probe_mean_per_class"]
    if probe_score is not None:
        line += f" The frozen probe scored {probe_score:.1f}%."
    if not has_balanced_classes:
        line += f" The classes are imbalanced, so top-1 ({scores['top1']:.1f}%) mostly reflects the frequent ones."
    yield line
    if not has_balanced_classes or not all(entry["images"] for entry in scores["per_class"]):
        yield from format_class_table(["Class", "images", "recall"], _create_recall_rows(scores["per_class"]))
    if not scores["above_chance"]:
        yield NOT_ABOVE_CHANCE_WARNING


def format_student_agreement(comparison: StudentComparison) -> Iterator[str]:
    """Format a student's agreement with its teacher's predictions.

    Args:
        comparison: The contents of student.json.

    Yields:
        The overall agreement, then that on each class or tag, or the width of the intervals. Nothing is yielded without
        `agreement_scores`.
    """
    agreement = comparison.get("agreement_scores")
    if agreement is None:
        return
    if agreement["metric"] == "mean_average_precision" or agreement["metric"] == "mean_absolute_error":
        yield from format_task_agreement(agreement, comparison["held_back"], comparison.get("interval_widths"))
    else:
        yield from format_agreement(agreement)


def format_agreement(agreement: ClassificationScores) -> Iterator[str]:
    """Format a student's agreement with its teacher's classes.

    Args:
        agreement: The student's scores, with the teacher's predictions as the targets.

    Yields:
        The overall agreement, then the agreement per class.
    """
    images = format_count(sum(entry["images"] for entry in agreement["per_class"]), "held-out image")
    score = _format_primary_metric(agreement)
    chance_sentence = f"Chance is {agreement['chance']:.1f}%."
    if agreement["metric"] == "top1":
        yield f"They predict the same class for {score} of {images}. {chance_sentence}"
    else:
        yield f"Balanced agreement with the teacher is {score} on {images}. {chance_sentence}"
    header = ["Teacher's class", "images", "student agrees"]
    yield from format_class_table(header, _create_recall_rows(agreement["per_class"]))


def _format_primary_metric(scores: ClassificationScores) -> str:
    interval = scores["top1_interval" if scores["metric"] == "top1" else "mean_per_class_interval"]
    return format_percentage(scores[scores["metric"]], interval)


def _create_recall_rows(per_class: Sequence[ClassScores]) -> list[list[str]]:
    return [
        [entry["name"], f"{entry['images']:,}", format_percentage(entry["recall"], entry["recall_interval"])]
        for entry in sorted(per_class, key=lambda entry: entry["recall"] or 0)
    ]

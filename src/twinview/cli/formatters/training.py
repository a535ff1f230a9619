"""Format the results of the commands that train."""

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from twinview.cli.formatters.scores import (
    NOT_ABOVE_CHANCE_WARNING,
    format_estimate,
    format_student_agreement,
    format_test_scores,
)
from twinview.cli.formatters.tables import format_table
from twinview.cli.formatters.task_scores import format_task_scores
from twinview.utils.text import format_count

if TYPE_CHECKING:
    from twinview.commands.run_summary import RunSummary
    from twinview.experiments.results import StudyResult
    from twinview.methods.distillation.comparison import ModelSummary, StudentComparison
    from twinview.methods.distillation.recall import RecallComparison
    from twinview.methods.finetuning.scoring import ClassifierScores
    from twinview.metrics.task_scores import TaskScores
    from twinview.probes.accuracy_estimate import AccuracyEstimate


def format_pretraining_summary(summary: RunSummary) -> Iterator[str]:
    """Format the result of `pretrain` or `adapt`.

    Args:
        summary: The summary of the finished run.

    Yields:
        The run's length and final metrics.
    """
    from twinview.training.metrics_logger import format_status_line

    line = f"{format_count(summary['steps'], 'step')} on {format_count(summary['images'], 'image')}"
    if summary["last"]:
        line += f": {format_status_line(summary['last'])}"
    yield f"{line}."
    run = shlex.quote(summary["run"])
    if summary["has_anomaly_model"]:
        yield f"Next: twinview anomalies {run} IMAGES --out anomalies.html"
    else:
        yield f"Next: twinview evaluate {run} LABELED_IMAGES"
    yield f"Or, to label a few images: twinview pick {run} IMAGES --count 40 --out sheet.html"


def format_finetuning_summary(summary: RunSummary) -> Iterator[str]:
    """Format the result of `finetune`.

    Args:
        summary: The summary of the finished run.

    Yields:
        The scores on held-out images if there are any, and otherwise their estimate.
    """
    scores = summary["scores"]
    estimate = summary["estimate"]
    is_finetuned = summary["steps"] > 0
    if scores and "top1" in scores:
        yield from format_test_scores(cast("ClassifierScores", scores))
    elif scores:
        images = format_count(scores["test_images"], "held-out image")
        yield from _format_task_assessment(
            "Measured", scores, f" on {images}, from {format_count(scores['labels'], 'label')}"
        )
    elif estimate and "top1" in estimate:
        yield from format_estimate(cast("AccuracyEstimate", estimate), is_finetuned)
    elif estimate:
        basis = f", from {format_count(estimate['labels'], 'label')}{' and before fine-tuning' if is_finetuned else ''}"
        yield from _format_task_assessment("Estimated", estimate, basis)
    else:
        yield "No estimate of accuracy for this run. To measure it, run twinview evaluate on other labeled images."
    run = shlex.quote(summary["run"])
    assessment = scores or estimate
    if assessment and not assessment["above_chance"]:
        yield f"Next, to label more images: twinview pick {run} IMAGES --count 20 --out sheet.html"
    else:
        yield f"To improve it: twinview pick {run} IMAGES --count 20 --out sheet.html"
        yield f"Next: twinview predict {run} IMAGES --out predictions.csv"


def format_distillation_summary(summary: RunSummary) -> Iterator[str]:
    """Format the result of `distill`.

    Args:
        summary: The summary of the finished run.

    Yields:
        The size and speed of the teacher and the student, and their agreement.
    """
    run = shlex.quote(summary["run"])
    comparison = summary["student"]
    if comparison:
        yield from _format_student_comparison(comparison)
    if comparison and comparison.get("above_chance") is False:
        yield "The student's agreement, or the teacher's accuracy, is no better than chance. Do not deploy it."
        yield f"Next: twinview evaluate {run} LABELED_IMAGES"
    elif comparison and not comparison.get("is_deployable", True):
        yield f"Next: twinview export {shlex.quote(comparison['teacher']['name'])} --out model.onnx"
    else:
        yield f"Next: twinview export {run} --out student.onnx"


def format_study_result(result: StudyResult) -> Iterator[str]:
    """Format the result of `study`.

    Args:
        result: The return value of `twinview.study`.

    Yields:
        One table row per arm, then the conclusions.
    """
    from twinview.experiments.summary_table import format_table_cells

    yield from format_table(format_table_cells(result["rows"]))
    yield ""
    yield from result["conclusions"]
    yield f"Wrote {result['page']}"
    yield "Next: twinview pretrain DATA --out RUN, with any setting whose gain exceeds the noise"


def _format_task_assessment(adjective: str, scores: TaskScores, basis: str) -> Iterator[str]:
    from twinview.metrics.task_scores import format_chance_level, format_primary_score

    yield f"{adjective} {format_primary_score(scores)}{basis}. {format_chance_level(scores)}"
    yield from format_task_scores(scores)
    if not scores["above_chance"]:
        yield NOT_ABOVE_CHANCE_WARNING


def _format_student_comparison(comparison: StudentComparison) -> Iterator[str]:
    rows = [["", "parameters", "input", f"images/s here, {comparison['precision']}"]]
    for role, model in (("Teacher", comparison["teacher"]), ("Student", comparison["student"])):
        rows.append(
            [
                f"{role}: {model['name']}",
                f"{model['parameters'] / 1e6:.1f} M",
                _format_input_size(model),
                f"{model['images_per_second']:,.0f}",
            ]
        )
    yield from format_table(rows)
    if comparison.get("agreement_scores"):
        yield from format_student_agreement(comparison)
    elif comparison["cosine"] is not None:
        images = format_count(comparison["held_back"], "held-out image")
        yield f"Their embeddings have a mean cosine similarity of {comparison['cosine']:.2f} on {images}."
    if recall := comparison.get("recall"):
        yield _format_student_recall(recall)
    if comparison.get("drops_anomaly_detector"):
        yield "The student has no anomaly score and no heat map. Export the teacher if you need them."


def _format_input_size(model: ModelSummary) -> str:
    if "input_shape" not in model:
        return f"{model['image_size']} px"
    height, width = model["input_shape"]
    return f"{width} x {height} px"


def _format_student_recall(recall: RecallComparison) -> str:
    class_name = repr(recall["positive_class"])
    images = format_count(recall["positive_images"], "held-out image")
    if recall["status"] == "too_few_positives":
        return (
            f"The student cannot be shown to keep the teacher's recall of {class_name}: the teacher gives that label "
            f"to {images}, and {recall['min_positive_images']} are needed. Do not deploy it. Distill on more images, "
            "or export the teacher."
        )
    false_positive_rate = recall["false_positive_rate"] or 0
    if recall["status"] == "too_many_false_positives":
        return (
            f"The student cannot keep the teacher's recall of {class_name}: to find {recall['recall']:.0f}% of those "
            f"images, it gives that label to {false_positive_rate:.1f}% of the others "
            f"({recall['max_false_positive_rate']:.0f}% allowed). Do not deploy it. Raise --time or --image-size, or "
            "export the teacher."
        )
    return (
        f"At its recalibrated threshold, the student finds {recall['recall']:.0f}% of the {images} that the teacher "
        f"labels {class_name}, and gives that label to {false_positive_rate:.1f}% of the others."
    )

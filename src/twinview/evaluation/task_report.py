"""Evaluate a trained multi-label or regression model on labeled images: its scores and its largest errors."""

from typing import NamedTuple, TypedDict, cast

from twinview.config.types import TaskName
from twinview.data.image_dataset import ImageDataset
from twinview.errors import TwinviewError
from twinview.evaluation.scored_images import MAX_MISTAKES, ReportSummary, select_scored_images, sort_selected_indices
from twinview.evaluation.task_scoring import TASK_SCORERS
from twinview.feature_cache import extract_features
from twinview.metrics.regression import RegressionScores
from twinview.metrics.tags import TagScores
from twinview.metrics.task_scores import METRIC_FORMATS, TaskScores, format_chance_level, format_primary_score
from twinview.models.encoder import Encoder
from twinview.models.value_mapping import INTERVAL_COVERAGE
from twinview.utils.text import format_count


class TaskMistake(TypedDict):
    """One image whose tags or value were predicted incorrectly.

    Attributes:
        path: The image's path.
        label: Its true label.
        predicted: The predicted label.
        error: The confidence in its worst wrong tag decision, or the absolute error of its value.
    """

    path: str
    label: str
    predicted: str
    error: float


class _TaskReportFields(ReportSummary):
    """What a report holds besides the scores.

    Attributes:
        task: The model's task.
        unknown_tags: The tags of the images that the model cannot predict. They are not scored.
        mistakes: The largest errors, in decreasing order.
    """

    task: TaskName
    unknown_tags: list[str]
    mistakes: list[TaskMistake]


class TagReport(TagScores, _TaskReportFields):
    """A multi-label classifier's scores on one dataset."""


class RegressionReport(RegressionScores, _TaskReportFields):
    """A regression model's scores on one dataset."""


class TaskReportWithImages(NamedTuple):
    """A report, and the images that a page needs to illustrate it.

    Attributes:
        report: The JSON-serializable report.
        misclassified_images: One image for each entry of `report["mistakes"]`.
    """

    report: TagReport | RegressionReport
    misclassified_images: ImageDataset


def evaluate_task_model(model: Encoder, dataset: ImageDataset) -> TaskReportWithImages:
    """Score the predicted tags or values, excluding the images whose labels the model was trained on.

    Args:
        model: A multi-label or regression model.
        dataset: Images whose labels were parsed for the model's task. If it has a test or validation split, only that
            split is scored.

    Returns:
        The report, and the images of its mistakes.

    Raises:
        TwinviewError: If the labels of the test images do not vary.
    """
    task = model.task
    scorer = TASK_SCORERS[task.name]
    scored = select_scored_images(model, dataset)
    images = scored.decoded.images
    head_outputs = extract_features(model, scored.decoded).compute_head_outputs()
    predictions = scorer.decode_outputs(task, head_outputs)
    targets = task.encode_labels(images.labels)
    scores = scorer.compute_scores(predictions, targets, scored.cluster_ids, task.classes)
    if scores is None:
        raise TwinviewError(
            f"{model.name} cannot be scored on {format_count(len(images), 'test image')} of {dataset.name}. "
            f"Label more images, so that there is {scorer.requirement}."
        )

    errors = scorer.compute_errors(predictions, targets)
    error_indices = sort_selected_indices(errors > 0, errors)[:MAX_MISTAKES]
    mistakes = [
        TaskMistake(
            path=images.paths[index], label=str(images.labels[index]), predicted=label, error=errors[index].item()
        )
        for index, label in zip(error_indices, task.predict(head_outputs[error_indices]).labels, strict=True)
    ]
    unknown_tags = [tag for tag in images.classes if tag not in task.classes]
    is_error = not METRIC_FORMATS[scores["metric"]].is_percentage
    summary = scored.create_summary(format_primary_score(scores), _describe_scores(scores, unknown_tags), is_error)
    fields = _TaskReportFields(**summary, task=task.name, unknown_tags=unknown_tags, mistakes=mistakes)
    report = cast(TagReport | RegressionReport, {**scores, **fields})
    return TaskReportWithImages(report, images.select_subset(error_indices))


def _describe_scores(scores: TaskScores, unknown_tags: list[str]) -> list[str]:
    """Format the chance level, the validity of the prediction intervals, and the tags that the score omits."""
    sentences = [format_chance_level(scores)]
    if not scores["above_chance"]:
        sentences.append("On these images, it is not significantly better than chance.")
    if scores["metric"] == "mean_absolute_error":
        if scores["coverage_interval"] and scores["coverage_interval"][1] < 100 * INTERVAL_COVERAGE:
            sentences.append(
                f"Its {INTERVAL_COVERAGE:.0%} intervals are too narrow for these images: they contain only "
                f"{scores['coverage']:.1f}% of the labels."
            )
    elif constant_tags := [entry["name"] for entry in scores["per_tag"] if entry["average_precision"] is None]:
        sentences.append(
            f"The mAP excludes {format_count(len(constant_tags), 'tag')} that no or every test image has, such as "
            f"{constant_tags[0]!r}."
        )
    if unknown_tags:
        sentences.append(
            f"The scores exclude {format_count(len(unknown_tags), 'tag')} that it cannot predict, such as "
            f"{unknown_tags[0]!r}."
        )
    return sentences

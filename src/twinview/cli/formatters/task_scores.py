"""Format the scores of tags and values."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from twinview.cli.formatters.tables import format_class_table, format_percentage, format_table
from twinview.utils.text import format_count

if TYPE_CHECKING:
    from twinview.evaluation.task_comparison import TaskComparison
    from twinview.metrics.regression import RegressionScores
    from twinview.metrics.tags import TagScores
    from twinview.metrics.task_scores import TaskScores


def format_task_scores(scores: TaskScores) -> Iterator[str]:
    """Format every score but the primary one, which `format_primary_score` formats.

    Args:
        scores: The scores of tags or values.

    Yields:
        A table of the tags and their calibration, or the further errors and the coverage of the intervals.
    """
    if scores["metric"] == "mean_average_precision":
        yield from _format_tag_scores(scores)
    else:
        yield from _format_regression_scores(scores)


def format_task_agreement(
    agreement: TaskScores, image_count: int, interval_widths: list[float] | None
) -> Iterator[str]:
    """Format a student's gap to its teacher.

    Args:
        agreement: The student's scores, with the teacher's predictions as the targets.
        image_count: The number of held-out images.
        interval_widths: The mean width of the teacher's and of the student's intervals, if they predict a value.

    Yields:
        The primary score, then the agreement on each tag or the width of the intervals.
    """
    from twinview.metrics.task_scores import METRIC_FORMATS, format_chance_level, format_primary_score

    yield (
        f"Against the teacher's predictions on {format_count(image_count, 'held-out image')}, the student has "
        f"{format_primary_score(agreement)}. {format_chance_level(agreement)}"
    )
    if agreement["metric"] == "mean_average_precision":
        yield from _format_tag_table(agreement, "Teacher's tag")
    if interval_widths:
        teacher_width, student_width = map(METRIC_FORMATS[agreement["metric"]].format_number, interval_widths)
        yield f"To allow for that gap, its intervals have a mean width of {student_width}, against {teacher_width}."


def format_task_comparison(comparison: TaskComparison, introduction: str) -> Iterator[str]:
    """Format the probes of an encoder and its baselines.

    Args:
        comparison: Their scores.
        introduction: The sentence that describes the data.

    Yields:
        The chance level, then a table with a row for each model.
    """
    from twinview.metrics.task_scores import METRIC_FORMATS, format_chance_level, get_primary_score

    metric = METRIC_FORMATS[comparison["metric"]]
    models = comparison["models"]
    unit = "in %" if metric.is_percentage else "(lower is better)"
    yield f"{introduction} {format_chance_level(models[0]['linear'])} The table shows the {metric.name} {unit}:"
    yield ""
    rows = [["", "linear", "95% interval", *(f"{point['labels']} labels" for point in models[0]["few_labels"])]]
    for model in models:
        score, interval = get_primary_score(model["linear"])
        rows.append(
            [
                f"{model['name']} (leaked)" if model["leaked"] else model["name"],
                metric.format_number(score),
                "-".join(map(metric.format_number, interval)),
                *(
                    f"{metric.format_number(point['score'])} ±{metric.format_number(point['spread'])}"
                    for point in model["few_labels"]
                ),
            ]
        )
    yield from format_table(rows)
    yield ""


def _format_tag_scores(scores: TagScores) -> Iterator[str]:
    yield from _format_tag_table(scores, "Tag")
    yield (
        f"The macro F1 score is {scores['macro_f1']:.1f}%, and {scores['exact_match']:.1f}% of the images get exactly "
        f"their tags. The expected calibration error is {scores['calibration_error']:.2f}."
    )


def _format_tag_table(scores: TagScores, title: str) -> Iterator[str]:
    rows = [
        [
            entry["name"],
            f"{entry['images']:,}",
            format_percentage(entry["average_precision"], entry["average_precision_interval"]),
            *(
                "-" if percentage is None else f"{percentage:.1f}%"
                for percentage in (entry["chance"], entry["precision"], entry["recall"])
            ),
        ]
        for entry in sorted(scores["per_tag"], key=lambda entry: entry["average_precision"] or 0)
    ]
    yield from format_class_table([title, "images", "average precision", "chance", "precision", "recall"], rows)


def _format_regression_scores(scores: RegressionScores) -> Iterator[str]:
    from twinview.metrics.task_scores import METRIC_FORMATS
    from twinview.models.value_mapping import INTERVAL_COVERAGE

    format_error = METRIC_FORMATS[scores["metric"]].format_number
    correlation = "undefined" if scores["rank_correlation"] is None else f"{scores['rank_correlation']:.2f}"
    yield (
        f"The root mean squared error is {format_error(scores['root_mean_squared_error'])}, R2 is {scores['r2']:.2f}, "
        f"and the rank correlation is {correlation}."
    )
    if scores["interval_width"] is not None:
        yield (
            f"The {INTERVAL_COVERAGE:.0%} intervals contain "
            f"{format_percentage(scores['coverage'], scores['coverage_interval'])} of the labels, and have a mean "
            f"width of {format_error(scores['interval_width'])}."
        )

"""The verdict, tables and charts at the top of the page of `evaluate`."""

from collections.abc import Sequence

from twinview.evaluation.classification_report import ClassificationReport, find_top_confusions
from twinview.evaluation.detection import DetectionScores
from twinview.evaluation.scored_images import ReportSummary
from twinview.evaluation.task_report import RegressionReport, TagReport
from twinview.models.value_mapping import INTERVAL_COVERAGE
from twinview.reporting.charts import REFERENCE_COLOR, Chart
from twinview.reporting.review.model import Summary, Table

# With more classes the confusion matrix does not fit, and the page lists only the most frequent confusions.
MAX_MATRIX_CLASS_COUNT = 10
MAX_LISTED_CONFUSION_COUNT = 20
PERCENT_AXIS_LIMITS = (0, 102)  # The margin keeps a line at 100% visible.

PRECISION_AND_RECALL = (
    "Precision is the fraction of the predictions that are correct, and recall the fraction of images found."
)
CALIBRATION = "The expected calibration error, the mean gap between a probability and its frequency, is {:.2f}."


def summarize_classification_report(report: ClassificationReport) -> Summary:
    """Summarize the scores of a single-label classifier.

    Args:
        report: Its scores.

    Returns:
        The per-class metrics, the confusions and, if there is a positive class, the precision-recall curve.
    """
    rows = [
        [entry["name"], f"{entry['images']:,}", *map(_format_percentage, (entry["precision"], entry["recall"]))]
        for entry in report["per_class"]
    ]
    header = ["Class", "Images", "Precision (%)", "Recall (%)"]
    tables = [Table("Per-class metrics", PRECISION_AND_RECALL, header, rows), _create_confusion_table(report)]
    charts = [_plot_precision_recall_curve(report["detection"])] if report["detection"] else []
    return _create_summary(report, CALIBRATION.format(report["calibration_error"]), tables, charts)


def summarize_task_report(report: TagReport | RegressionReport) -> Summary:
    """Summarize the scores of a multi-label or regression model.

    Args:
        report: Its scores.

    Returns:
        The per-tag metrics, or the errors and the coverage of the intervals.
    """
    if report["metric"] == "mean_absolute_error":
        explanation = "An image's error is the absolute difference between its label and the predicted value."
        return _create_summary(report, explanation, [_create_regression_table(report)])
    rows = [
        [
            entry["name"],
            f"{entry['images']:,}",
            *map(
                _format_percentage, (entry["average_precision"], entry["chance"], entry["precision"], entry["recall"])
            ),
        ]
        for entry in report["per_tag"]
    ]
    header = ["Tag", "Images", "AP (%)", "Chance (%)", "Precision (%)", "Recall (%)"]
    caption = f"Average precision (AP) measures the ranking of the images by a tag. {PRECISION_AND_RECALL}"
    explanation = (
        f"{CALIBRATION.format(report['calibration_error'])} An image's error, from 0 to 1, is the confidence in its "
        "worst wrong tag decision."
    )
    return _create_summary(report, explanation, [Table("Per-tag metrics", caption, header, rows)])


def _create_summary(
    report: ReportSummary, explanation: str, tables: Sequence[Table], charts: Sequence[Chart] = ()
) -> Summary:
    return Summary(
        [f"Evaluated on {report['data']}: {report['tested_on']}. {explanation}"],
        report["skipped"],
        verdict=report["verdict"],
        is_fault=report["outcome"] == "leaked",
        charts=charts,
        tables=tables,
    )


def _format_percentage(value: float | None) -> str:
    return "–" if value is None else f"{value:.1f}"


def _create_confusion_table(report: ClassificationReport) -> Table:
    classes = report["classes"]
    if len(classes) > MAX_MATRIX_CLASS_COUNT:
        confusions = find_top_confusions(report, MAX_LISTED_CONFUSION_COUNT)
        rows = [[label, prediction, f"{count:,}"] for label, prediction, count in confusions]
        return Table("Most frequent confusions", "", ["Label", "Prediction", "Images"], rows)
    rows = [[name, *(f"{count:,}" for count in row)] for name, row in zip(classes, report["confusion"], strict=True)]
    return Table("Confusion matrix", "Each row is a label, and each column a prediction.", ["", *classes], rows)


def _create_regression_table(report: RegressionReport) -> Table:
    scores = {
        "Mean absolute error": report["mean_absolute_error"],
        "Root mean squared error": report["root_mean_squared_error"],
        "R²": report["r2"],
        "Rank correlation": report["rank_correlation"],
        f"Labels within their {INTERVAL_COVERAGE:.0%} interval (%)": report["coverage"],
        "Mean width of the intervals": report["interval_width"],
    }
    rows = [[name, f"{score:.4g}"] for name, score in scores.items() if score is not None]
    return Table("Scores", "Errors and widths are in the unit of the labels.", ["Metric", "Value"], rows)


def _plot_precision_recall_curve(scores: DetectionScores) -> Chart:
    chart = Chart(
        f"Precision-recall curve of {scores['positive_class']}",
        f"A lower threshold moves to the right. The average precision is {scores['average_precision']:.1f}%.",
    )
    curve = scores["precision_recall_curve"]
    with chart.create_axes("Recall (%)", "Precision (%)") as axes:
        axes.step([0, *curve["recall"]], [curve["precision"][0], *curve["precision"]], where="pre")
        axes.axhline(scores["prevalence"], color=REFERENCE_COLOR, linestyle="--", label="Chance")
        axes.axvline(100 * scores["target_recall"], color=REFERENCE_COLOR, linestyle=":", label="Target recall")
        axes.set(xlim=PERCENT_AXIS_LIMITS, ylim=PERCENT_AXIS_LIMITS)
    return chart

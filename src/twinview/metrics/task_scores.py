"""The primary metric of tags or values, whichever the scores hold, and its text."""

from typing import Literal, NamedTuple

import numpy as np

from twinview.metrics.regression import RegressionScores
from twinview.metrics.tags import TagScores

TaskScores = TagScores | RegressionScores
TaskMetric = Literal["mean_average_precision", "mean_absolute_error"]

SIGNIFICANT_DIGITS = 3  # Of an error, whose unit and magnitude are those of the labels.


class MetricFormat(NamedTuple):
    """How a primary metric is read and written.

    Attributes:
        name: Its name in messages.
        is_percentage: Whether it is a percentage, of which more is better. Otherwise it is an error.
    """

    name: str
    is_percentage: bool

    def format_number(self, number: float) -> str:
        """Format a value of the metric, or a difference between two.

        Args:
            number: The value.

        Returns:
            Text without a unit or an exponent.
        """
        if self.is_percentage:
            return f"{number:.1f}"
        return np.format_float_positional(number, SIGNIFICANT_DIGITS, fractional=False, trim="-")

    def format_score(self, score: float) -> str:
        """Format a value of the metric with its unit.

        Args:
            score: The value.

        Returns:
            Text such as "81.0%" or "0.352".
        """
        return self.format_number(score) + ("%" if self.is_percentage else "")


METRIC_FORMATS: dict[TaskMetric, MetricFormat] = {
    "mean_average_precision": MetricFormat("mAP", is_percentage=True),
    "mean_absolute_error": MetricFormat("mean absolute error", is_percentage=False),
}


def get_primary_score(scores: TaskScores) -> tuple[float, list[float]]:
    """Look up the primary metric.

    Args:
        scores: The scores of tags or values.

    Returns:
        Its value and its 95% interval.
    """
    if scores["metric"] == "mean_average_precision":
        return scores["mean_average_precision"], scores["mean_average_precision_interval"]
    return scores["mean_absolute_error"], scores["mean_absolute_error_interval"]


def format_primary_score(scores: TaskScores) -> str:
    """Format the primary metric with its name and its interval.

    Args:
        scores: The scores of tags or values.

    Returns:
        Text such as "mAP 81.0% (74.2 to 86.3)".
    """
    metric = METRIC_FORMATS[scores["metric"]]
    score, interval = get_primary_score(scores)
    return f"{metric.name} {metric.format_score(score)} ({' to '.join(map(metric.format_number, interval))})"


def format_chance_level(scores: TaskScores) -> str:
    """Format the chance level as a sentence.

    Args:
        scores: The scores of tags or values.

    Returns:
        The sentence.
    """
    metric = METRIC_FORMATS[scores["metric"]]
    definition = "" if metric.is_percentage else ", the error of always predicting the median"
    return f"Chance is {metric.format_score(scores['chance'])}{definition}."

"""Scores of a regression model, with confidence intervals that allow for dependent samples."""

import math
from typing import Literal, TypedDict

import numpy as np

from twinview.metrics.classification import (
    Z_95,
    compute_accuracy_interval,
    compute_effective_cluster_count,
    compute_standard_error,
)
from twinview.utils.typing import Array, IntArray


class RegressionScores(TypedDict):
    """Errors in the unit of the labels.

    Attributes:
        metric: The key of the primary metric. Lower is better.
        mean_absolute_error: The mean absolute error (MAE).
        mean_absolute_error_interval: Its 95% interval.
        root_mean_squared_error: The root mean squared error (RMSE).
        r2: The coefficient of determination. It is 0 for a model that always predicts the mean, and at most 1.
        rank_correlation: Spearman's correlation, or None if the predictions are constant.
        chance: The MAE of the best constant prediction, which is the median of the labels.
        above_chance: Whether the model is better than that: the whole interval of the MAE is below `chance`.
        coverage: The percentage of labels within their prediction interval, or None without such intervals.
        coverage_interval: Its 95% interval.
        interval_width: The mean width of the prediction intervals.
    """

    metric: Literal["mean_absolute_error"]
    mean_absolute_error: float
    mean_absolute_error_interval: list[float]
    root_mean_squared_error: float
    r2: float
    rank_correlation: float | None
    chance: float
    above_chance: bool
    coverage: float | None
    coverage_interval: list[float] | None
    interval_width: float | None


def compute_error_interval(errors: Array, cluster_ids: IntArray, weights: Array, z_score: float = Z_95) -> list[float]:
    """Compute the interval of a mean error, on a logarithmic scale because errors are positive and skewed.

    Args:
        errors: Absolute errors of shape (N,).
        cluster_ids: Ids of shape (N,) that are equal for dependent samples, with at least 2 distinct values.
        weights: Weights of shape (N,) that sum to 1.
        z_score: The standard normal quantile that sets the confidence level.

    Returns:
        The lower and upper bound.
    """
    mean_error = float(weights @ errors)
    if mean_error == 0:
        return [0.0, 0.0]
    factor = math.exp(compute_margin_of_error(errors, cluster_ids, weights, z_score) / mean_error)
    return [mean_error / factor, mean_error * factor]


def compute_margin_of_error(values: Array, cluster_ids: IntArray, weights: Array, z_score: float = Z_95) -> float:
    """Compute the margin of error of a weighted mean from Student's t distribution.

    Args:
        values: Shape (N,).
        cluster_ids: Ids of shape (N,) that are equal for dependent samples.
        weights: Weights of shape (N,) that sum to 1.
        z_score: The standard normal quantile that sets the confidence level.

    Returns:
        The half-width of the interval, which is infinite if all samples are in one cluster.
    """
    from scipy.special import ndtr, stdtrit

    degrees_of_freedom = max(1, compute_effective_cluster_count(cluster_ids, weights) - 1)
    return float(stdtrit(degrees_of_freedom, ndtr(z_score))) * compute_standard_error(values, cluster_ids, weights)


def compute_regression_chance_level(targets: Array, weights: Array | None = None) -> float:
    """Compute the mean absolute error of always predicting the median.

    Args:
        targets: Values of shape (N,).
        weights: Positive sample weights of shape (N,). The default is uniform.

    Returns:
        The error in the unit of `targets`.
    """
    median = np.quantile(targets, 0.5, method="inverted_cdf", weights=weights)
    return float(np.average(np.abs(targets - median), weights=weights))


def compute_regression_scores(
    values: Array,
    targets: Array,
    cluster_ids: IntArray,
    bounds: Array | None = None,
    weights: Array | None = None,
    z_score: float = Z_95,
) -> RegressionScores | None:
    """Score predicted values and their prediction intervals.

    Args:
        values: Predictions of shape (N,).
        targets: Labels of shape (N,).
        cluster_ids: Ids of shape (N,) that are equal for dependent samples.
        bounds: The lower and upper bound of each prediction interval, of shape (N, 2).
        weights: Positive sample weights of shape (N,), which every score but the rank correlation uses.
        z_score: The standard normal quantile that sets the confidence level of the MAE's interval.

    Returns:
        The scores, or None if the labels are all equal or all in one cluster.
    """
    from scipy.stats import spearmanr
    from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

    if len(np.unique(targets)) < 2 or len(np.unique(cluster_ids)) < 2:
        return None
    values = values.astype(np.float64)
    weights = np.full(len(targets), 1 / len(targets)) if weights is None else weights / weights.sum()
    interval = compute_error_interval(np.abs(values - targets), cluster_ids, weights, z_score)
    chance = compute_regression_chance_level(targets, weights)
    scores = RegressionScores(
        metric="mean_absolute_error",
        mean_absolute_error=float(mean_absolute_error(targets, values, sample_weight=weights)),
        mean_absolute_error_interval=interval,
        root_mean_squared_error=float(root_mean_squared_error(targets, values, sample_weight=weights)),
        r2=float(r2_score(targets, values, sample_weight=weights)),
        rank_correlation=float(spearmanr(values, targets).statistic) if np.ptp(values) > 0 else None,
        chance=chance,
        above_chance=interval[1] < chance,
        coverage=None,
        coverage_interval=None,
        interval_width=None,
    )
    if bounds is not None:
        is_covered = (bounds[:, 0] <= targets) & (targets <= bounds[:, 1])
        scores["coverage"] = 100 * min(1, float(weights @ is_covered))
        scores["coverage_interval"] = [
            100 * bound for bound in compute_accuracy_interval(is_covered, cluster_ids, weights)
        ]
        scores["interval_width"] = float(weights @ (bounds[:, 1] - bounds[:, 0]))
    return scores

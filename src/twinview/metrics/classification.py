"""Classification accuracy, with confidence intervals that allow for dependent samples.

Samples with the same cluster id, such as duplicates or the images of one patient, are not independent. Standard errors
are therefore cluster-robust, and intervals use the effective sample size in place of N.
"""

import math
from typing import Literal, TypedDict

import numpy as np
from torch import Tensor

from twinview.utils.typing import Array, IntArray

# The primary metric of a result. "mean_per_class" is balanced accuracy.
Metric = Literal["top1", "mean_per_class"]
METRIC_DISPLAY_NAMES: dict[Metric, str] = {"top1": "top-1", "mean_per_class": "balanced accuracy"}

Z_95 = 1.96  # The standard normal quantile of a two-sided 95% interval.
# Classes are imbalanced if the largest has this many times the samples of the smallest. Top-1 accuracy would then
# reward a classifier that always predicts the largest class.
MIN_IMBALANCE_RATIO = 1.5
# The sizes must also differ by this many samples, because a difference of 1 may be a rounding effect of the split.
MIN_IMBALANCE_DIFFERENCE = 2
# A smaller standard error is rounding error: every cluster has the same accuracy.
MIN_STANDARD_ERROR = 1e-9
CALIBRATION_BIN_COUNT = 10  # Equal-width confidence bins, as is usual for the expected calibration error.


class AccuracyScores(TypedDict):
    """Accuracies in percent.

    Attributes:
        top1: Top-1 accuracy.
        top1_interval: The lower and upper bound of its 95% interval.
        top5: Top-5 accuracy.
        mean_per_class: Balanced accuracy, which is the mean recall of the classes that have samples.
        mean_per_class_interval: The lower and upper bound of its 95% interval.
        confusion: Sample counts of shape (K, K). Rows are true classes, and columns are predicted classes.
    """

    top1: float
    top1_interval: list[float]
    top5: float
    mean_per_class: float
    mean_per_class_interval: list[float]
    confusion: list[list[int]]


def select_metric(targets: IntArray) -> Metric:
    """Select the primary metric for a set of labels.

    Args:
        targets: Class indices of shape (N,).

    Returns:
        Balanced accuracy if the classes are imbalanced, and top-1 accuracy otherwise.
    """
    _, class_sizes = np.unique(targets, return_counts=True)
    min_size = class_sizes.min()
    if class_sizes.max() >= max(MIN_IMBALANCE_RATIO * min_size, min_size + MIN_IMBALANCE_DIFFERENCE):
        return "mean_per_class"
    return "top1"


def compute_sample_weights(targets: IntArray, metric: Metric, importance_weights: Array | None = None) -> Array:
    """Compute the weights that express a metric as a weighted mean over samples.

    Args:
        targets: Class indices of shape (N,).
        metric: For balanced accuracy, every class gets the same total weight.
        importance_weights: The number of images that each sample represents, of shape (N,). The default is 1.

    Returns:
        Weights of shape (N,) that sum to 1.
    """
    weights = np.ones(len(targets)) if importance_weights is None else importance_weights
    if metric == "mean_per_class":
        weights = weights / np.bincount(targets, weights)[targets]
    return np.asarray(weights / weights.sum())


def compute_accuracy(logits: Tensor, targets: IntArray, metric: Metric) -> float:
    """Compute one accuracy metric, without an interval.

    Args:
        logits: Class scores of shape (N, K).
        targets: Class indices of shape (N,).
        metric: The metric to compute.

    Returns:
        The accuracy in percent.
    """
    is_correct = logits.argmax(1).cpu().numpy() == targets
    return 100 * float(compute_sample_weights(targets, metric) @ is_correct)


def compute_accuracy_scores(
    logits: Tensor, targets: IntArray, cluster_ids: IntArray, predictions: IntArray | None = None
) -> tuple[AccuracyScores, Array]:
    """Compute every accuracy metric, the 95% intervals and the confusion matrix.

    Args:
        logits: Class scores of shape (N, K).
        targets: Class indices of shape (N,).
        cluster_ids: Ids of shape (N,) that are equal for dependent samples.
        predictions: The predicted classes, of shape (N,). The default is the class with the largest logit.

    Returns:
        The scores, and a mask of shape (N,) of the correct top-1 predictions.
    """
    class_count = logits.shape[1]
    top5_predictions = logits.topk(min(5, class_count)).indices.cpu().numpy()
    if predictions is None:
        predictions = top5_predictions[:, 0]
    is_correct = predictions == targets
    uniform_weights = compute_sample_weights(targets, "top1")
    balanced_weights = compute_sample_weights(targets, "mean_per_class")
    confusion = np.bincount(targets * class_count + predictions, minlength=class_count**2)
    scores = AccuracyScores(
        top1=100 * float(is_correct.mean()),
        top1_interval=[100 * bound for bound in compute_accuracy_interval(is_correct, cluster_ids, uniform_weights)],
        top5=100 * float((top5_predictions == targets[:, None]).any(1).mean()),
        mean_per_class=100 * _compute_weighted_accuracy(is_correct, balanced_weights),
        mean_per_class_interval=[
            100 * bound for bound in compute_accuracy_interval(is_correct, cluster_ids, balanced_weights)
        ],
        confusion=confusion.reshape(class_count, class_count).tolist(),
    )
    return scores, is_correct


def get_interval(scores: AccuracyScores, metric: Metric) -> list[float]:
    """Look up the 95% interval of a metric.

    Args:
        scores: A result of `compute_accuracy_scores`.
        metric: The metric whose interval to return.

    Returns:
        The lower and upper bound in percent.
    """
    return scores["top1_interval" if metric == "top1" else "mean_per_class_interval"]


def compute_chance_level(targets: IntArray, metric: Metric) -> float:
    """Compute the accuracy of a classifier that always predicts the most common class.

    Args:
        targets: Class indices of shape (N,).
        metric: The metric to compute.

    Returns:
        The accuracy in percent.
    """
    return 100 * float(np.bincount(targets, compute_sample_weights(targets, metric)).max())


def compute_standard_error(values: Array, cluster_ids: IntArray, weights: Array) -> float:
    """Compute the cluster-robust standard error of a weighted mean.

    Args:
        values: One value for each sample, of shape (N,).
        cluster_ids: Ids of shape (N,) that are equal for dependent samples.
        weights: Weights of shape (N,) that sum to 1.

    Returns:
        The standard error, which is infinite if all samples are in one cluster.
    """
    residuals = _sum_by_cluster(weights * (values - weights @ values), cluster_ids)
    cluster_count = len(residuals)
    if cluster_count < 2:
        return math.inf
    return float(np.sqrt((residuals**2).sum() * cluster_count / (cluster_count - 1)))


def compute_effective_sample_size(is_correct: Array, cluster_ids: IntArray, weights: Array) -> float:
    """Compute how many independent, equally weighted samples would determine an accuracy as precisely.

    Args:
        is_correct: Mask of shape (N,) of the correct predictions.
        cluster_ids: Ids of shape (N,) that are equal for dependent samples.
        weights: Weights of shape (N,) that sum to 1.

    Returns:
        A value of at most N. If the variance cannot be estimated, each cluster counts as one sample.
    """
    accuracy = _compute_weighted_accuracy(is_correct, weights)
    standard_error = compute_standard_error(is_correct.astype(float), cluster_ids, weights)
    return compute_binomial_sample_size(accuracy, standard_error, cluster_ids, weights)


def compute_binomial_sample_size(
    proportion: float, standard_error: float, cluster_ids: IntArray, weights: Array
) -> float:
    """Compute the sample size at which a binomial proportion has a given standard error.

    Args:
        proportion: The estimate, from 0 to 1.
        standard_error: Its cluster-robust standard error.
        cluster_ids: Ids of shape (N,) that are equal for dependent samples.
        weights: Weights of shape (N,) that sum to 1.

    Returns:
        A value of at most N. If the variance could not be estimated, each cluster counts as one sample.
    """
    if not MIN_STANDARD_ERROR < standard_error < math.inf:
        return compute_effective_cluster_count(cluster_ids, weights)
    return float(min(1 / (weights @ weights), proportion * (1 - proportion) / standard_error**2))


def compute_wilson_interval(proportion: float, sample_size: float, z_score: float = Z_95) -> tuple[float, float]:
    """Compute the Wilson score interval of a binomial proportion.

    Args:
        proportion: The observed proportion, from 0 to 1.
        sample_size: The number of independent samples. It need not be an integer.
        z_score: The standard normal quantile that sets the confidence level.

    Returns:
        The lower and upper bound, from 0 to 1.
    """
    center = proportion + z_score**2 / (2 * sample_size)
    half_width = z_score * math.sqrt(proportion * (1 - proportion) / sample_size + z_score**2 / (4 * sample_size**2))
    denominator = 1 + z_score**2 / sample_size
    return max(0, float((center - half_width) / denominator)), min(1, float((center + half_width) / denominator))


def compute_accuracy_interval(is_correct: Array, cluster_ids: IntArray, weights: Array) -> tuple[float, float]:
    """Compute the 95% Wilson interval of a weighted accuracy, at its effective sample size.

    Args:
        is_correct: Mask of shape (N,) of the correct predictions.
        cluster_ids: Ids of shape (N,) that are equal for dependent samples.
        weights: Weights of shape (N,) that sum to 1.

    Returns:
        The lower and upper bound, from 0 to 1.
    """
    sample_size = compute_effective_sample_size(is_correct, cluster_ids, weights)
    return compute_wilson_interval(_compute_weighted_accuracy(is_correct, weights), sample_size)


def compute_paired_difference(
    is_first_correct: Array, is_second_correct: Array, cluster_ids: IntArray, weights: Array
) -> tuple[float, float]:
    """Compare two classifiers on the same samples.

    Args:
        is_first_correct: For each of N samples, whether the first classifier is correct, or the fraction of its runs
            that are.
        is_second_correct: The same for the second classifier.
        cluster_ids: Ids of shape (N,) that are equal for dependent samples.
        weights: Weights of shape (N,) that sum to 1.

    Returns:
        The first accuracy minus the second, and the 95% margin of error of that difference, in percentage points.
    """
    differences = is_first_correct.astype(float) - is_second_correct
    return 100 * float(weights @ differences), compute_paired_margin(differences, cluster_ids, weights, weights)


def compute_paired_margin(differences: Array, cluster_ids: IntArray, weights: Array, event_weights: Array) -> float:
    """Compute the 95% margin of error of the difference between two proportions on the same samples.

    Args:
        differences: Each sample's contribution to the difference, of shape (N,).
        cluster_ids: Ids of shape (N,) that are equal for dependent samples.
        weights: Weights of shape (N,) that sum to 1.
        event_weights: How much an error on each sample can change a proportion, of shape (N,). They sum to 1.

    Returns:
        The margin in percentage points.
    """
    # With only a few disagreements, the standard error understates the uncertainty. The rule of three gives the 95%
    # upper bound on the rate of an event that was not observed.
    rule_of_three_bound = 3 / compute_effective_cluster_count(cluster_ids, event_weights)
    return 100 * min(
        1, math.hypot(Z_95 * compute_standard_error(differences, cluster_ids, weights), rule_of_three_bound)
    )


def compute_calibration_error(confidences: Array, is_correct: Array) -> float:
    """Compute the expected calibration error (ECE).

    Args:
        confidences: The probability of each predicted class, of shape (N,).
        is_correct: Mask of shape (N,) of the correct predictions.

    Returns:
        The gap between confidence and accuracy within each confidence bin, weighted by bin size, from 0 to 1.
    """
    bin_indices = (CALIBRATION_BIN_COUNT * confidences).astype(int).clip(max=CALIBRATION_BIN_COUNT - 1)
    gap_sums = np.bincount(bin_indices, confidences - is_correct)
    return float(np.abs(gap_sums).sum() / len(is_correct))


def _compute_weighted_accuracy(is_correct: Array, weights: Array) -> float:
    """Compute the weighted accuracy, clipped because rounding can make the weights sum to more than 1."""
    return min(1, float(weights @ is_correct))


def compute_effective_cluster_count(cluster_ids: IntArray, weights: Array) -> float:
    """Compute Kish's effective sample size, with each cluster as one sample.

    Args:
        cluster_ids: Ids of shape (N,) that are equal for dependent samples.
        weights: Weights of shape (N,) that sum to 1.

    Returns:
        A value from 1 to the number of clusters.
    """
    return float(1 / (_sum_by_cluster(weights, cluster_ids) ** 2).sum())


def _sum_by_cluster(values: Array, cluster_ids: IntArray) -> Array:
    _, cluster_indices = np.unique(cluster_ids, return_inverse=True)
    return np.bincount(cluster_indices, values)

"""Select the decision threshold at which a class reaches a target recall on new images."""

import math
from typing import NamedTuple, TypedDict

import numpy as np
from torch import Tensor

from twinview.metrics.ranking import RECALL_TOLERANCE, compute_log_odds
from twinview.utils.typing import Array, IntArray

DEFAULT_TARGET_RECALL = 0.95
# The Student t bound on the lowest score is infinite for a recall of 1, so it is computed for at most this recall.
MAX_EXTRAPOLATED_RECALL = 0.99
# The threshold's log-odds are clipped to this magnitude, at which a float32 probability still differs from 0 and 1.
MAX_THRESHOLD_LOG_ODDS = 15.0


class RecallTarget(NamedTuple):
    """The recall that the user requires for one class.

    Attributes:
        positive_class: The class name.
        recall: The fraction of its images that must be predicted as that class, above 0 and at most 1.
    """

    positive_class: str
    recall: float


class ThresholdEstimate(TypedDict):
    """A decision threshold, and the evidence for it.

    Attributes:
        positive_class: The class that is predicted from the threshold on.
        target_recall: The required recall, from 0 to 1.
        probability: The threshold on the probability of that class.
        positive_labels: The number of held-out labels of that class.
        effective_positive_labels: The number of randomly selected labels that they are equivalent to.
        is_supported: Whether they determine the threshold. Otherwise it is extrapolated below their lowest score.
    """

    positive_class: str
    target_recall: float
    probability: float
    positive_labels: int
    effective_positive_labels: float
    is_supported: bool


def select_recall_threshold(
    target: RecallTarget,
    classes: list[str],
    logits: Tensor,
    targets: IntArray,
    weights: Array,
    unlabeled_logits: Tensor | None = None,
) -> ThresholdEstimate:
    """Select the threshold by conformal prediction, so that the expected recall on new images is at least the target.

    A new positive is equally likely to have any rank among n held-out ones, so it scores below the k-th lowest with
    probability k / (n + 1). If that exceeds the allowed miss rate even for k = 1, the threshold is extrapolated.

    Args:
        target: The class and its recall.
        classes: The K class names.
        logits: Calibrated out-of-fold logits of shape (M, K). M may be 0.
        targets: Their class indices, of shape (M,).
        weights: Their importance weights, of shape (M,).
        unlabeled_logits: Calibrated logits of shape (U, K). They can only lower an extrapolated threshold.

    Returns:
        The threshold.
    """
    class_index = classes.index(target.positive_class)
    scores = compute_log_odds(logits, class_index)
    positive_indices = np.flatnonzero(targets == class_index)
    positive_indices = positive_indices[np.argsort(scores[positive_indices])]
    positive_scores = scores[positive_indices]
    # A new positive may have any anomaly score, so the unit is the expected weight of a random image.
    unit_weight = np.average(weights, weights=weights) if len(weights) else 1.0
    positive_weights = weights[positive_indices] / unit_weight
    effective_count = float(positive_weights.sum())

    miss_rates = (positive_weights.cumsum() - positive_weights + 1) / (effective_count + 1)
    valid_scores = positive_scores[miss_rates <= 1 - target.recall + RECALL_TOLERANCE]
    if len(valid_scores):
        threshold = float(valid_scores[-1])
    else:
        threshold = _extrapolate_threshold(positive_scores, target.recall)
        if unlabeled_logits is not None:
            unlabeled_scores = compute_log_odds(unlabeled_logits, class_index)
            threshold = min(threshold, _bound_expected_misses(unlabeled_scores, len(positive_scores), target.recall))
    # Between two held-out scores a lower threshold costs no known false positive, so it moves to the midpoint.
    if len(lower_scores := scores[scores < threshold]):
        threshold = (threshold + float(lower_scores.max())) / 2
    return ThresholdEstimate(
        positive_class=target.positive_class,
        target_recall=target.recall,
        probability=convert_to_probability(threshold),
        positive_labels=len(positive_indices),
        effective_positive_labels=effective_count,
        is_supported=len(valid_scores) > 0,
    )


def convert_to_probability(log_odds: float) -> float:
    """Convert a threshold on the log-odds to one on the probability.

    Args:
        log_odds: The threshold. It is clipped to `MAX_THRESHOLD_LOG_ODDS` in magnitude.

    Returns:
        A value between 0 and 1, exclusive.
    """
    return 1 / (1 + math.exp(-np.clip(log_odds, -MAX_THRESHOLD_LOG_ODDS, MAX_THRESHOLD_LOG_ODDS)))


def count_required_labels(recall: float) -> int | None:
    """Count the randomly selected labels of a class that support a recall.

    Args:
        recall: The target recall, above 0 and at most 1.

    Returns:
        The count, or None for a recall of 1, which no finite sample supports.
    """
    return math.ceil(1 / (1 - recall + RECALL_TOLERANCE)) - 1 if recall < 1 else None


def _extrapolate_threshold(scores: Array, recall: float) -> float:
    """Return the lower prediction bound of normally distributed `scores`, but at most their minimum and even odds."""
    from scipy.special import stdtrit

    recall = min(recall, MAX_EXTRAPOLATED_RECALL)
    if len(scores) < 2:
        # Without a variance there is only the calibration: a positive is unlikely to get a lower probability than this.
        return float(scores.min(initial=min(0, math.log((1 - recall) / recall))))
    # Importance weights are ignored: one heavy label would inflate the variance until every image is positive.
    variance = scores.var(ddof=1) * (1 + 1 / len(scores))
    lower_bound = scores.mean() - stdtrit(len(scores) - 1, recall) * math.sqrt(variance)
    # A few conspicuous positives do not justify rejecting an image that is more probably positive than not.
    return float(min(scores.min(), lower_bound, 0))


def _bound_expected_misses(unlabeled_scores: Array, labeled_positive_count: int, recall: float) -> float:
    """Return the highest log-odds below which the unlabeled images hold at most 1 - `recall` of the expected positives.

    Labels that were selected by anomaly score can lack the faint positives, which the unlabeled images still contain.
    """
    from scipy.special import expit

    scores = np.sort(unlabeled_scores)
    probabilities = expit(scores)
    allowed_miss_count = (1 - min(recall, MAX_EXTRAPOLATED_RECALL)) * (probabilities.sum() + labeled_positive_count)
    return float(scores[probabilities.cumsum() > allowed_miss_count].min(initial=math.inf))

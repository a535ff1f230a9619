"""Scores of a multi-label classifier: average precision, F1 and calibration, for each tag and overall.

Average precision (AP) is not a mean over samples, so its cluster-robust standard error comes from each sample's
influence on it (the infinitesimal jackknife). That needs no resampling, and it pairs two models on the same samples.
"""

from typing import Literal, TypedDict

import numpy as np

from twinview.metrics.classification import (
    Z_95,
    compute_binomial_sample_size,
    compute_calibration_error,
    compute_standard_error,
    compute_wilson_interval,
)
from twinview.utils.typing import Array, IntArray

TAG_THRESHOLD = 0.5  # A tag is predicted from this probability on.


class PerTagScores(TypedDict):
    """The scores of one tag, in percent.

    Attributes:
        name: The tag.
        images: The number of samples that have the tag.
        average_precision: None if no sample or every sample has the tag.
        average_precision_interval: Its 95% interval.
        chance: The expected average precision of a random ranking.
        precision: None if the tag was never predicted.
        recall: None if no sample has the tag.
        f1: None if the tag neither occurs nor was predicted.
    """

    name: str
    images: int
    average_precision: float | None
    average_precision_interval: list[float] | None
    chance: float | None
    precision: float | None
    recall: float | None
    f1: float | None


class TagScores(TypedDict):
    """Overall and per-tag scores, in percent unless noted.

    Attributes:
        metric: The key of the primary metric.
        mean_average_precision: The mean over the tags that have an average precision (mAP).
        mean_average_precision_interval: Its 95% interval.
        macro_f1: The mean F1 score of the tags that have one.
        exact_match: The fraction of samples whose every tag is correct.
        calibration_error: The expected calibration error of a tag's probability, averaged over the tags, from 0 to 1.
        chance: The expected mAP of a random ranking.
        above_chance: Whether the whole interval of the mAP is above `chance`.
        per_tag: One entry for each tag, in the order of the columns.
    """

    metric: Literal["mean_average_precision"]
    mean_average_precision: float
    mean_average_precision_interval: list[float]
    macro_f1: float
    exact_match: float
    calibration_error: float
    chance: float
    above_chance: bool
    per_tag: list[PerTagScores]


def find_scorable_tags(targets: Array) -> IntArray:
    """Find the tags that some samples have and some lack. Only they have a meaningful average precision.

    Args:
        targets: Indicators of shape (N, K).

    Returns:
        Column indices in ascending order.
    """
    return np.flatnonzero(targets.any(0) & ~targets.all(0))


def compute_mean_average_precision(scores: Array, targets: Array, weights: Array | None = None) -> float:
    """Compute the mAP, without an interval.

    Args:
        scores: Logits or probabilities of shape (N, K).
        targets: Indicators of shape (N, K), with at least one scorable tag.
        weights: Positive sample weights of shape (N,). The default is uniform.

    Returns:
        The mean average precision of the scorable tags, in percent.
    """
    weights = _normalize_weights(weights, len(targets))
    return 100 * min(1, float(weights @ compute_precision_pseudovalues(scores, targets, weights)))


def compute_precision_pseudovalues(scores: Array, targets: Array, weights: Array | None = None) -> Array:
    """Express the mAP as a weighted mean over samples, to first order.

    Args:
        scores: Logits or probabilities of shape (N, K).
        targets: Indicators of shape (N, K), with at least one scorable tag.
        weights: Positive sample weights of shape (N,). The default is uniform.

    Returns:
        The mAP plus its derivative with respect to each sample's weight, of shape (N,). The weighted mean is the mAP,
        from 0 to 1, and the standard error of that mean is the standard error of the mAP.
    """
    weights = _normalize_weights(weights, len(targets))
    tag_indices = find_scorable_tags(targets)
    pseudovalues = np.zeros(len(targets))
    for tag_index in tag_indices:
        pseudovalues += _compute_tag_pseudovalues(scores[:, tag_index], targets[:, tag_index] > 0, weights)
    return pseudovalues / len(tag_indices)


def compute_positive_weights(targets: Array, weights: Array | None = None) -> Array:
    """Compute each sample's share of the mAP, in which the positives of every tag have the same total weight.

    Args:
        targets: Indicators of shape (N, K), with at least one scorable tag.
        weights: Positive sample weights of shape (N,). The default is uniform.

    Returns:
        Weights of shape (N,) that sum to 1. A sample without a scorable tag has weight 0.
    """
    positive_weights = targets[:, find_scorable_tags(targets)] * _normalize_weights(weights, len(targets))[:, None]
    return np.asarray((positive_weights / positive_weights.sum(0)).mean(1))


def compute_average_precision_interval(
    scores: Array, targets: Array, cluster_ids: IntArray, weights: Array | None = None, z_score: float = Z_95
) -> list[float]:
    """Compute the Wilson interval of the mAP, at a sample size of at most the number of positives.

    Args:
        scores: Logits or probabilities of shape (N, K).
        targets: Indicators of shape (N, K), with at least one scorable tag.
        cluster_ids: Ids of shape (N,) that are equal for dependent samples.
        weights: Positive sample weights of shape (N,). The default is uniform.
        z_score: The standard normal quantile that sets the confidence level.

    Returns:
        The lower and upper bound in percent.
    """
    weights = _normalize_weights(weights, len(targets))
    pseudovalues = compute_precision_pseudovalues(scores, targets, weights)
    mean_average_precision = min(1, float(weights @ pseudovalues))
    standard_error = compute_standard_error(pseudovalues, cluster_ids, weights)
    sample_size = compute_binomial_sample_size(
        mean_average_precision, standard_error, cluster_ids, compute_positive_weights(targets, weights)
    )
    return [100 * bound for bound in compute_wilson_interval(mean_average_precision, sample_size, z_score)]


def compute_tag_chance_level(targets: Array, weights: Array | None = None) -> float:
    """Compute the expected mAP of a random ranking. With few samples, it exceeds the frequency of the tags.

    Args:
        targets: Indicators of shape (N, K), with at least one scorable tag.
        weights: Positive sample weights of shape (N,). The default is uniform. With others, the result is approximate.

    Returns:
        The mAP in percent.
    """
    sample_count = len(targets)
    frequency = float((_normalize_weights(weights, sample_count) @ targets[:, find_scorable_tags(targets)]).mean())
    # A positive at rank r counts itself, and each of the r - 1 samples above it is positive with this probability.
    other_positive_rate = max(0, (frequency * sample_count - 1) / (sample_count - 1))
    mean_reciprocal_rank = float(np.mean(1 / np.arange(1, sample_count + 1)))
    return 100 * (other_positive_rate + (1 - other_positive_rate) * mean_reciprocal_rank)


def compute_tag_calibration_error(probabilities: Array, targets: Array) -> float:
    """Compute the expected calibration error of each tag's probability, and average it over the tags.

    Args:
        probabilities: Shape (N, K).
        targets: Indicators of shape (N, K).

    Returns:
        The error, from 0 to 1.
    """
    errors = [compute_calibration_error(*columns) for columns in zip(probabilities.T, targets.T, strict=True)]
    return float(np.mean(errors))


def compute_tag_scores(
    logits: Array,
    targets: Array,
    cluster_ids: IntArray,
    tags: list[str],
    weights: Array | None = None,
    z_score: float = Z_95,
) -> TagScores | None:
    """Score a multi-label classifier overall and for each tag.

    Args:
        logits: Log-odds of shape (N, K). Unlike probabilities, they do not round to a tie.
        targets: Indicators of shape (N, K).
        cluster_ids: Ids of shape (N,) that are equal for dependent samples.
        tags: The K tag names.
        weights: Positive sample weights of shape (N,), which every score but the calibration error uses.
        z_score: The standard normal quantile that sets the confidence level.

    Returns:
        The scores, or None if no tag is scorable.
    """
    from scipy.special import expit
    from sklearn.metrics import confusion_matrix

    targets = targets > 0
    scorable_indices = find_scorable_tags(targets)
    if len(scorable_indices) == 0:
        return None
    probabilities = expit(logits)
    predictions = probabilities >= TAG_THRESHOLD
    per_tag = []
    for tag_index, tag in enumerate(tags):
        (_, false_positives), (false_negatives, true_positives) = confusion_matrix(
            targets[:, tag_index], predictions[:, tag_index], labels=[False, True], sample_weight=weights
        )
        tag_scores = PerTagScores(
            name=tag,
            images=int(targets[:, tag_index].sum()),
            average_precision=None,
            average_precision_interval=None,
            chance=None,
            precision=_compute_percentage(true_positives, false_positives),
            recall=_compute_percentage(true_positives, false_negatives),
            f1=_compute_percentage(2 * true_positives, false_positives + false_negatives),
        )
        if tag_index in scorable_indices:
            columns = logits[:, [tag_index]], targets[:, [tag_index]]
            tag_scores["average_precision"] = compute_mean_average_precision(*columns, weights)
            tag_scores["average_precision_interval"] = compute_average_precision_interval(
                *columns, cluster_ids, weights, z_score
            )
            tag_scores["chance"] = compute_tag_chance_level(targets[:, [tag_index]], weights)
        per_tag.append(tag_scores)

    interval = compute_average_precision_interval(logits, targets, cluster_ids, weights, z_score)
    chance = compute_tag_chance_level(targets, weights)
    return TagScores(
        metric="mean_average_precision",
        mean_average_precision=compute_mean_average_precision(logits, targets, weights),
        mean_average_precision_interval=interval,
        macro_f1=float(np.mean([scores["f1"] for scores in per_tag if scores["f1"] is not None])),
        exact_match=100 * float(np.average((predictions == targets).all(1), weights=weights)),
        calibration_error=compute_tag_calibration_error(probabilities, targets),
        chance=chance,
        above_chance=interval[0] > chance,
        per_tag=per_tag,
    )


def _compute_tag_pseudovalues(scores: Array, is_positive: Array, weights: Array) -> Array:
    """Compute one tag's average precision plus its derivative with respect to each weight, of shape (N,)."""
    _, ranks = np.unique(-scores, return_inverse=True)  # Tied samples share a rank, and so a threshold.
    positive_weights = np.bincount(ranks, weights * is_positive)
    predicted_weights = np.bincount(ranks, weights).cumsum()
    precisions = positive_weights.cumsum() / predicted_weights
    average_precision = positive_weights @ precisions / positive_weights.sum()
    # A sample changes the precision at its own threshold and at every lower one.
    sensitivities = positive_weights / predicted_weights
    gains = sensitivities[::-1].cumsum()[::-1]
    losses = (sensitivities * precisions)[::-1].cumsum()[::-1]
    derivatives = is_positive * (precisions - average_precision + gains)[ranks] - losses[ranks]
    return np.asarray(average_precision + derivatives / positive_weights.sum())


def _compute_percentage(correct_count: float, error_count: float) -> float | None:
    return 100 * float(correct_count / (correct_count + error_count)) if correct_count + error_count else None


def _normalize_weights(weights: Array | None, sample_count: int) -> Array:
    return np.full(sample_count, 1 / sample_count) if weights is None else weights / weights.sum()

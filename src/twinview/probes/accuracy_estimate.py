"""Estimate a probe's accuracy on new images from the labels that it was trained on."""

from dataclasses import dataclass
from typing import NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from twinview.metrics.classification import (
    Metric,
    compute_chance_level,
    compute_effective_sample_size,
    compute_sample_weights,
    compute_wilson_interval,
    select_metric,
)
from twinview.metrics.ranking import predict_with_threshold
from twinview.probes.recall_threshold import ThresholdEstimate
from twinview.utils.typing import Array, IntArray

# Picked labels are not a random sample, and the folds of a cross-validation are not independent. Intervals with
# z = 1.96 therefore held in as few as 75% of draws. benchmarks/estimates.py measures the coverage of this value.
INTERVAL_Z_SCORE = 2.5
# The mean confidence has other errors than cross-validation does, so the estimate is a weighted mean of the two. The
# confidence has the weight of this many held-out labels.
CONFIDENCE_WEIGHT = 40
MIN_EXPECTED_COUNT = 1e-9  # Prevents a division by zero for a class that has no probability mass.


class ClassEstimate(TypedDict):
    """The estimated recall of one class, in percent.

    Attributes:
        name: The class name.
        labels: The number of labels of the class.
        recall: None if none of those labels could be held out.
        recall_interval: The 95% interval. It is 0 to 100 if `recall` is None.
    """

    name: str
    labels: int
    recall: float | None
    recall_interval: list[float]


class AccuracyEstimate(TypedDict):
    """The content of estimate.json. Accuracies are in percent.

    Attributes:
        metric: The key of the primary metric, which is balanced accuracy if the classes are imbalanced.
        top1: Top-1 accuracy.
        top1_interval: Its 95% interval.
        mean_per_class: Balanced accuracy, or None if the recall of a class is unknown.
        mean_per_class_interval: Its 95% interval.
        per_class: One entry for each class.
        chance: The chance level of the primary metric.
        above_chance: Whether the whole interval of the primary metric is above `chance`. If the labels have
            importance weights, the interval without them counts too.
        labels: The number of labels that the probe was trained on.
        held_out_labels: How many of them were cross-validated.
        unlabeled: The number of unlabeled images whose confidence was used.
        decision_threshold: The classifier's threshold, if it has one. The accuracies then apply to it.
    """

    metric: Metric
    top1: float
    top1_interval: list[float]
    mean_per_class: float | None
    mean_per_class_interval: list[float]
    per_class: list[ClassEstimate]
    chance: float
    above_chance: bool
    labels: int
    held_out_labels: int
    unlabeled: int
    decision_threshold: NotRequired[ThresholdEstimate]


@dataclass(frozen=True)
class _CrossValidationResult:
    """The true class, cluster, correctness and importance weight of M held-out samples, each of shape (M,)."""

    targets: IntArray
    cluster_ids: IntArray
    is_correct: Array
    importance_weights: Array

    def combine_with_confidence(
        self, expected_accuracy: float, metric: Metric, class_index: int | None = None
    ) -> tuple[float, Array]:
        """Return the weighted mean of the measured and the expected accuracy, and its interval, in percent."""
        is_included = np.ones(len(self.targets), bool) if class_index is None else self.targets == class_index
        is_correct = self.is_correct[is_included]
        weights = compute_sample_weights(self.targets[is_included], metric, self.importance_weights[is_included])
        measured_accuracy = min(1.0, float(weights @ is_correct))
        expected_accuracy = min(1, expected_accuracy)
        sample_size = compute_effective_sample_size(is_correct, self.cluster_ids[is_included], weights)
        bounds = [
            *compute_wilson_interval(measured_accuracy, sample_size, INTERVAL_Z_SCORE),
            *compute_wilson_interval(expected_accuracy, sample_size, INTERVAL_Z_SCORE),
        ]
        measured_weight = len(self.targets) / (len(self.targets) + CONFIDENCE_WEIGHT)
        accuracy = measured_weight * measured_accuracy + (1 - measured_weight) * expected_accuracy
        return 100 * float(accuracy), 100 * np.array([min(bounds), max(bounds)])


def estimate_accuracy(
    classes: list[str],
    targets: IntArray,
    cluster_ids: IntArray,
    held_out_indices: IntArray,
    held_out_logits: Tensor,
    unlabeled_logits: Tensor,
    importance_weights: Array | None = None,
    threshold: ThresholdEstimate | None = None,
) -> AccuracyEstimate | None:
    """Combine cross-validation with the calibrated confidence on unlabeled images.

    Each interval covers the Wilson intervals of both. A class without a held-out label may have any recall.

    Args:
        classes: The K class names.
        targets: Class indices of all labels, of shape (N,).
        cluster_ids: Ids of shape (N,) that are equal for duplicates and for the images of one group.
        held_out_indices: Indices of the cross-validated labels, of shape (M,).
        held_out_logits: Their calibrated logits, of shape (M, K).
        unlabeled_logits: The final probe's calibrated logits on unlabeled images, of shape (U, K). If U is 0, the
            confidence on the held-out images is used.
        importance_weights: Weights (N,) of the labels, if they may have been selected by their anomaly scores.
        threshold: The decision threshold, or None to predict the most probable class.

    Returns:
        The estimate, or None if fewer than 2 independent labels were held out.
    """
    held_out_targets = targets[held_out_indices]
    held_out_cluster_ids = cluster_ids[held_out_indices]
    if len(np.unique(held_out_cluster_ids)) < 2:
        return None
    is_correct = _predict_classes(held_out_logits, classes, threshold) == held_out_targets
    weights = np.ones(len(targets)) if importance_weights is None else importance_weights
    held_out = _CrossValidationResult(held_out_targets, held_out_cluster_ids, is_correct, weights[held_out_indices])

    has_unlabeled = len(unlabeled_logits) > 0
    logits = unlabeled_logits if has_unlabeled else held_out_logits
    if has_unlabeled and importance_weights is not None:  # The unlabeled images then lack the clearest anomalies.
        logits = torch.cat([unlabeled_logits, held_out_logits])
    probabilities = logits.softmax(1).cpu().numpy()
    predictions = _predict_classes(logits, classes, threshold)
    # If the probabilities are calibrated, these are the expected counts of correct predictions.
    expected_correct_counts = np.bincount(predictions, probabilities[np.arange(len(logits)), predictions], len(classes))
    expected_recalls = expected_correct_counts / probabilities.sum(0).clip(min=MIN_EXPECTED_COUNT)

    label_counts = np.bincount(targets, minlength=len(classes))
    is_tested = np.bincount(held_out_targets, minlength=len(classes)) > 0
    top1, top1_interval = held_out.combine_with_confidence(expected_correct_counts.sum() / len(predictions), "top1")
    top1_interval = _extend_interval(top1_interval, label_counts[~is_tested].sum() / len(targets))
    balanced_accuracy, balanced_interval = held_out.combine_with_confidence(
        expected_recalls[is_tested].mean(), "mean_per_class"
    )
    balanced_interval = _extend_interval(balanced_interval, float(np.mean(~is_tested)))

    # Equal label counts do not show that the data is balanced, so the predictions on unlabeled images must be too.
    is_balanced = (
        select_metric(targets) == "top1"
        and is_tested.all()
        and (not has_unlabeled or select_metric(predictions) == "top1")
    )
    metric: Metric = "top1" if is_balanced else "mean_per_class"
    lower_bound, _ = top1_interval if is_balanced else balanced_interval
    chance = compute_chance_level(targets, metric)
    is_above_chance = bool(lower_bound > chance)
    if not is_above_chance and importance_weights is not None:
        # One heavy label widens the interval. If the labels were unrelated to the images, selecting them by anomaly
        # score would not raise the accuracy, so the unweighted labels are a valid and more powerful test.
        unweighted_estimate = estimate_accuracy(
            classes, targets, cluster_ids, held_out_indices, held_out_logits, unlabeled_logits, threshold=threshold
        )
        is_above_chance = unweighted_estimate is not None and unweighted_estimate["above_chance"]
    estimate = AccuracyEstimate(
        metric=metric,
        top1=float(np.clip(top1, *top1_interval)),
        top1_interval=top1_interval.tolist(),
        mean_per_class=balanced_accuracy if is_tested.all() else None,
        mean_per_class_interval=balanced_interval.tolist(),
        per_class=_estimate_recalls(classes, label_counts, held_out, expected_recalls),
        chance=chance,
        above_chance=is_above_chance,
        labels=len(targets),
        held_out_labels=len(held_out_indices),
        unlabeled=len(unlabeled_logits),
    )
    if threshold is not None:
        estimate["decision_threshold"] = threshold
    return estimate


def _predict_classes(logits: Tensor, classes: list[str], threshold: ThresholdEstimate | None) -> IntArray:
    if threshold is None:
        return logits.argmax(1).cpu().numpy()
    class_index = classes.index(threshold["positive_class"])
    return predict_with_threshold(logits, class_index, threshold["probability"]).cpu().numpy()


def _estimate_recalls(
    classes: list[str], label_counts: IntArray, held_out: _CrossValidationResult, expected_recalls: Array
) -> list[ClassEstimate]:
    estimates = []
    for class_index, class_name in enumerate(classes):
        estimate = ClassEstimate(
            name=class_name, labels=int(label_counts[class_index]), recall=None, recall_interval=[0.0, 100.0]
        )
        if class_index in held_out.targets:
            recall, interval = held_out.combine_with_confidence(expected_recalls[class_index], "top1", class_index)
            estimate["recall"] = recall
            estimate["recall_interval"] = interval.tolist()
        estimates.append(estimate)
    return estimates


def _extend_interval(interval: Array, untested_fraction: float) -> Array:
    """Widen an interval in percent, for a fraction of the images whose accuracy may be anything from 0 to 100."""
    return np.asarray((1 - untested_fraction) * interval + [0, 100 * untested_fraction])

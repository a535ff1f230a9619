"""Precision and recall for each class, and the test of whether a classifier is better than chance."""

from typing import TypedDict

import numpy as np
from torch import Tensor

from twinview.metrics.classification import (
    AccuracyScores,
    Metric,
    compute_accuracy_interval,
    compute_accuracy_scores,
    compute_chance_level,
    compute_sample_weights,
    get_interval,
    select_metric,
)
from twinview.utils.typing import IntArray


class ClassScores(TypedDict):
    """The scores of one class, in percent.

    Attributes:
        name: The class name.
        images: The number of samples of the class.
        precision: None if the class was never predicted.
        recall: None if the class has no sample.
        recall_interval: The 95% interval of `recall`.
    """

    name: str
    images: int
    precision: float | None
    recall: float | None
    recall_interval: list[float] | None


class ClassificationScores(AccuracyScores):
    """Overall and per-class scores, in percent.

    Attributes:
        metric: The key of the primary metric.
        chance: The chance level of that metric.
        above_chance: Whether its whole 95% interval is above `chance`.
        per_class: One entry for each class, in the order of the logits.
    """

    metric: Metric
    chance: float
    above_chance: bool
    per_class: list[ClassScores]


def compute_classification_scores(
    logits: Tensor, targets: IntArray, cluster_ids: IntArray, classes: list[str], predictions: IntArray | None = None
) -> ClassificationScores:
    """Score a classifier's logits overall and for each class.

    Args:
        logits: Class scores of shape (N, K).
        targets: Class indices of shape (N,).
        cluster_ids: Ids of shape (N,) that are equal for dependent samples.
        classes: The K class names.
        predictions: The predicted classes, of shape (N,). The default is the class with the largest logit.

    Returns:
        The scores. The primary metric is balanced accuracy if `targets` is imbalanced.
    """
    accuracy_scores, is_correct = compute_accuracy_scores(logits, targets, cluster_ids, predictions)
    confusion = np.array(accuracy_scores["confusion"])
    per_class = []
    for class_index, class_name in enumerate(classes):
        is_member = targets == class_index
        class_scores = ClassScores(
            name=class_name, images=int(is_member.sum()), precision=None, recall=None, recall_interval=None
        )
        if predicted_count := int(confusion[:, class_index].sum()):
            class_scores["precision"] = 100 * int(confusion[class_index, class_index]) / predicted_count
        if is_member.any():
            weights = compute_sample_weights(targets[is_member], "top1")
            interval = compute_accuracy_interval(is_correct[is_member], cluster_ids[is_member], weights)
            class_scores["recall"] = 100 * float(is_correct[is_member].mean())
            class_scores["recall_interval"] = [100 * bound for bound in interval]
        per_class.append(class_scores)

    metric = select_metric(targets)
    # If all samples are of one class, a constant prediction is always correct, so uniform guessing is the reference.
    has_several_classes = len(np.unique(targets)) > 1
    chance = compute_chance_level(targets, metric) if has_several_classes else 100 / len(classes)
    lower_bound, _ = get_interval(accuracy_scores, metric)
    return ClassificationScores(
        **accuracy_scores, metric=metric, chance=chance, above_chance=lower_bound > chance, per_class=per_class
    )

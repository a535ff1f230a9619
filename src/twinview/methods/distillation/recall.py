"""Preservation of a teacher's recall of its positive class, measured without labels, against its own predictions."""

import math
from dataclasses import replace
from typing import Literal, TypedDict

import numpy as np
import torch
from torch import Tensor

from twinview.feature_cache import CachedFeatures, extract_features
from twinview.models.config import DecisionThreshold
from twinview.models.encoder import Encoder
from twinview.models.tasks import SingleLabelTask
from twinview.utils.typing import Array, IntArray

# The student may miss one in this many of the new images that the teacher assigns to the positive class.
MISS_DIVISOR = 20
STUDENT_RECALL = 1 - 1 / MISS_DIVISOR
# A new positive image scores below the k-th lowest of N held-out ones with probability k / (N + 1). This is the
# smallest N for which k = 1 satisfies `MISS_DIVISOR`.
MIN_POSITIVE_COUNT = MISS_DIVISOR - 1
# A low enough threshold gives any recall. So the student may assign the class to only this fraction of the images that
# the teacher assigns to another one.
MAX_FALSE_POSITIVE_RATE = 0.05
ARGMAX_PROBABILITY = 0.5  # The threshold that equals the argmax of two classes.
RARE_CLASS_FRACTION = 0.5  # A class is rare if it has less than this fraction of the mean class size.

RecallStatus = Literal["kept", "too_few_positives", "too_many_false_positives"]


class RecallComparison(TypedDict):
    """How well a student finds the held-out images that its teacher assigns to the positive class.

    Attributes:
        positive_class: The name of the class.
        positive_images: The number of those images.
        min_positive_images: The number that is needed to calibrate the student's threshold.
        recall: The percentage of them that the student assigns to the class, or None if there are none.
        false_positive_rate: The percentage of the other images that it assigns to the class, or None if there are none.
        max_false_positive_rate: The limit on that percentage.
        status: "kept" if both limits are met, and otherwise the one that is not.
    """

    positive_class: str
    positive_images: int
    min_positive_images: int
    recall: float | None
    false_positive_rate: float | None
    max_false_positive_rate: float
    status: RecallStatus


def predict_class_indices(features: CachedFeatures) -> IntArray:
    """Classify images as `predict` does.

    Args:
        features: A classifier's features of N images.

    Returns:
        Class indices of shape (N,).
    """
    return features.model.predict_classes(features.compute_head_outputs())


def select_positive_class(teacher: Encoder, predictions: IntArray) -> str | None:
    """Choose the class whose recall a student must keep.

    Args:
        teacher: The model to distill.
        predictions: Its class indices for the dataset, of shape (N,).

    Returns:
        The class of the teacher's decision threshold. Without one, its rarest class if that is rare and the teacher has
        an anomaly detector, since a student may lose the small defects that define it. Otherwise None.
    """
    if teacher.spec.decision_threshold is not None:
        return teacher.spec.decision_threshold.positive_class
    if teacher.anomaly_detector is None or not teacher.classes or not isinstance(teacher.task, SingleLabelTask):
        return None
    class_sizes = np.bincount(predictions, minlength=len(teacher.classes))
    if class_sizes.min() >= RARE_CLASS_FRACTION * class_sizes.mean():
        return None
    return teacher.classes[class_sizes.argmin()]


def compute_holdout_size(teacher: Encoder, predictions: IntArray, positive_class: str) -> int:
    """Compute the size of a stratified holdout that has enough positive images.

    Args:
        teacher: The model to distill.
        predictions: Its class indices for the dataset, of shape (N,).
        positive_class: The class whose recall the student must keep.

    Returns:
        The size at which twice `MIN_POSITIVE_COUNT` are expected. The margin is for groups, which are never split.
    """
    positive_count = int((predictions == teacher.classes.index(positive_class)).sum())
    return math.ceil(2 * MIN_POSITIVE_COUNT * len(predictions) / max(1, positive_count))


def calibrate_threshold(student: Encoder, teacher_features: CachedFeatures, positive_class: str) -> None:
    """Give a student the decision threshold at which it finds `STUDENT_RECALL` of the teacher's positive images.

    Args:
        student: A classifier, whose `spec` is replaced. If no image is positive, it gets the teacher's threshold.
            With fewer than `MIN_POSITIVE_COUNT`, it gets at most that threshold, or `ARGMAX_PROBABILITY` without one.
        teacher_features: The teacher's features of images that the student was not trained on.
        positive_class: The class whose recall the student must keep.
    """
    threshold = teacher_features.model.spec.decision_threshold
    class_index = student.classes.index(positive_class)
    is_positive = predict_class_indices(teacher_features) == class_index
    if is_positive.any():
        logits = torch.from_numpy(extract_features(student, teacher_features.images).compute_head_outputs())
        probability = select_threshold(logits.softmax(dim=1)[:, class_index], torch.from_numpy(is_positive))
        if is_positive.sum() < MIN_POSITIVE_COUNT:  # The lowest of N probabilities gives a recall of only N / (N + 1).
            probability = min(probability, ARGMAX_PROBABILITY if threshold is None else threshold.probability)
        target_recall = STUDENT_RECALL if threshold is None else threshold.target_recall
        threshold = DecisionThreshold(positive_class, probability, target_recall)
    student.spec = replace(student.spec, decision_threshold=threshold)


def select_threshold(probabilities: Tensor, is_positive: Tensor) -> float:
    """Select a probability that `STUDENT_RECALL` of new positive images are expected to reach (split conformal).

    Args:
        probabilities: The student's probabilities of the positive class, of shape (N,).
        is_positive: A mask of shape (N,), with at least one true value.

    Returns:
        The midpoint between that quantile and the next lower probability, so that rounding changes no label.
    """
    positive_probabilities = probabilities[is_positive]
    rank = max(1, (len(positive_probabilities) + 1) // MISS_DIVISOR)
    quantile = positive_probabilities.kthvalue(rank).values
    next_lower = probabilities.where(probabilities < quantile, 0).max()
    return float((quantile + next_lower) / 2)


def compare_recall(positive_class: str, is_positive: Array, is_predicted: Array) -> RecallComparison:
    """Decide whether a student keeps its teacher's recall.

    Args:
        positive_class: The name of the class.
        is_positive: Whether the teacher assigns each held-out image to the class, of shape (N,). N may be 0.
        is_predicted: Whether the student does, at its calibrated threshold, of shape (N,).

    Returns:
        The comparison.
    """
    positive_count = int(is_positive.sum())
    false_positive_rate = _compute_percentage(is_predicted[~is_positive])
    max_false_positive_rate = 100 * MAX_FALSE_POSITIVE_RATE
    status: RecallStatus = "kept"
    if positive_count < MIN_POSITIVE_COUNT:
        status = "too_few_positives"
    elif false_positive_rate is not None and false_positive_rate > max_false_positive_rate:
        status = "too_many_false_positives"
    return RecallComparison(
        positive_class=positive_class,
        positive_images=positive_count,
        min_positive_images=MIN_POSITIVE_COUNT,
        recall=_compute_percentage(is_predicted[is_positive]),
        false_positive_rate=false_positive_rate,
        max_false_positive_rate=max_false_positive_rate,
        status=status,
    )


def _compute_percentage(mask: Array) -> float | None:
    return 100 * float(mask.mean()) if len(mask) else None

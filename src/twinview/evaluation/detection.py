"""Score a classifier as a detector of one class: AUROC, the precision-recall curve and the false-positive rate."""

from typing import TypedDict

import numpy as np

from twinview.evaluation.predictions import LabeledPredictions
from twinview.metrics.classification import compute_accuracy_interval
from twinview.metrics.ranking import ThresholdCurve, compute_log_odds
from twinview.models.config import ModelConfig
from twinview.probes.recall_threshold import DEFAULT_TARGET_RECALL
from twinview.utils.typing import Array, IntArray

CURVE_RECALL_STEP_COUNT = 200  # The curve keeps one point for each step of recall, which bounds the size of a result.


class PrecisionRecallCurve(TypedDict):
    """Points in order of increasing recall.

    Attributes:
        recall: In percent.
        precision: In percent.
        threshold: The probability of the positive class from which it is predicted.
    """

    recall: list[float]
    precision: list[float]
    threshold: list[float]


class ThresholdScores(TypedDict):
    """The result of a classifier's stored decision threshold. Rates are in percent.

    Attributes:
        probability: The threshold.
        recall: The rate at which positives are predicted as positive.
        recall_interval: Its 95% interval.
        false_positive_rate: The rate at which other images are.
        false_positive_rate_interval: Its 95% interval.
    """

    probability: float
    recall: float
    recall_interval: list[float]
    false_positive_rate: float
    false_positive_rate_interval: list[float]


class DetectionScores(TypedDict):
    """How well the probability of one class separates it from all others. Scores are in percent.

    Attributes:
        positive_class: The class of the decision threshold or, without one, the rarer of the two classes.
        auroc: The area under the ROC curve. Chance is 50.
        average_precision: The area under the precision-recall curve. Chance is `prevalence`.
        prevalence: The percentage of the images that are of the positive class.
        target_recall: The recall of the decision threshold, or else `DEFAULT_TARGET_RECALL`, from 0 to 1.
        false_positive_rate_at_target_recall: The lowest rate of any threshold that reaches it on these images.
        precision_recall_curve: The precision at each recall.
        stored_threshold: The result of the decision threshold, or None if the classifier has none.
    """

    positive_class: str
    auroc: float
    average_precision: float
    prevalence: float
    target_recall: float
    false_positive_rate_at_target_recall: float
    precision_recall_curve: PrecisionRecallCurve
    stored_threshold: ThresholdScores | None


def compute_detection_scores(
    config: ModelConfig, predictions: LabeledPredictions, cluster_ids: IntArray
) -> DetectionScores | None:
    """Score the positive class of a classifier that has a decision threshold or two classes.

    Args:
        config: The classifier's config.
        predictions: Its predictions for N images.
        cluster_ids: Ids of shape (N,) that are equal for dependent images.

    Returns:
        The scores, or None if there is no positive class, or if none or all of the images are of that class.
    """
    threshold = config.decision_threshold
    if threshold is not None:
        class_index = config.classes.index(threshold.positive_class)
    elif len(config.classes) == 2:
        class_index = int(np.bincount(predictions.targets, minlength=2)[:2].argmin())
    else:
        return None
    is_positive = predictions.targets == class_index
    if is_positive.all() or not is_positive.any():
        return None

    stored_threshold = None
    if threshold is not None:
        is_flagged = predictions.predicted_classes == class_index
        stored_threshold = ThresholdScores(
            probability=threshold.probability,
            recall=100 * float(is_flagged[is_positive].mean()),
            recall_interval=_compute_rate_interval(is_flagged[is_positive], cluster_ids[is_positive]),
            false_positive_rate=100 * float(is_flagged[~is_positive].mean()),
            false_positive_rate_interval=_compute_rate_interval(is_flagged[~is_positive], cluster_ids[~is_positive]),
        )
    curve = ThresholdCurve.from_scores(compute_log_odds(predictions.logits, class_index), is_positive)
    target_recall = threshold.target_recall if threshold else DEFAULT_TARGET_RECALL
    target_index = curve.find_recall_index(target_recall)
    return DetectionScores(
        positive_class=config.classes[class_index],
        auroc=100 * curve.compute_auroc(),
        average_precision=100 * curve.compute_average_precision(),
        prevalence=100 * float(is_positive.mean()),
        target_recall=target_recall,
        false_positive_rate_at_target_recall=100 * float(curve.false_positive_rates[target_index]),
        precision_recall_curve=_sample_curve(curve),
        stored_threshold=stored_threshold,
    )


def summarize_detection_scores(scores: DetectionScores) -> str:
    """Format the scores as sentences, and state if the decision threshold significantly misses its target.

    Args:
        scores: A result of `compute_detection_scores`.

    Returns:
        The sentences.
    """
    target_percentage = 100 * scores["target_recall"]
    sentences = [
        f"For {scores['positive_class']!r}, AUROC is {scores['auroc']:.1f}%, and the false-positive rate at "
        f"{target_percentage:g}% recall is {scores['false_positive_rate_at_target_recall']:.1f}%."
    ]
    if stored := scores["stored_threshold"]:
        lower_bound, upper_bound = stored["recall_interval"]
        sentences.append(
            f"The stored threshold gives recall {stored['recall']:.1f}% ({lower_bound:.1f} to {upper_bound:.1f}) at "
            f"a false-positive rate of {stored['false_positive_rate']:.1f}%."
        )
        if stored["recall"] < 100 and upper_bound < target_percentage:
            sentences.append("That recall is significantly below the target: label more images of this class.")
    return " ".join(sentences)


def _compute_rate_interval(is_flagged: Array, cluster_ids: IntArray) -> list[float]:
    weights = np.full(len(is_flagged), 1 / len(is_flagged))
    return [100 * bound for bound in compute_accuracy_interval(is_flagged, cluster_ids, weights)]


def _sample_curve(curve: ThresholdCurve) -> PrecisionRecallCurve:
    """Keep the highest threshold that reaches each step of recall."""
    recall_steps = np.linspace(0, 1, CURVE_RECALL_STEP_COUNT + 1)[1:]
    indices = np.unique([curve.find_recall_index(recall) for recall in recall_steps])
    return PrecisionRecallCurve(
        recall=(100 * curve.recalls[indices]).tolist(),
        precision=(100 * curve.precisions[indices]).tolist(),
        threshold=np.exp(-np.logaddexp(0, -curve.thresholds[indices])).tolist(),
    )

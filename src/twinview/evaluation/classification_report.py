"""Evaluate a trained classifier on labeled images: its scores, its calibration and its errors."""

from typing import NamedTuple, TypedDict

import numpy as np

from twinview.data.image_dataset import ImageDataset
from twinview.evaluation.detection import DetectionScores, compute_detection_scores, summarize_detection_scores
from twinview.evaluation.predictions import list_unknown_classes, predict_labeled_images
from twinview.evaluation.scored_images import MAX_MISTAKES, ReportSummary, select_scored_images, sort_selected_indices
from twinview.metrics.classification import METRIC_DISPLAY_NAMES, compute_calibration_error, get_interval
from twinview.metrics.per_class import ClassificationScores
from twinview.models.encoder import Encoder
from twinview.utils.logging import logger
from twinview.utils.text import format_count

MAX_DETECTIONS = 24  # The review page shows a heat map of each of these images.


class Misclassification(TypedDict):
    """One image that was classified incorrectly.

    Attributes:
        path: The image's path.
        label: Its true class.
        predicted: The predicted class.
        confidence: The probability of the predicted class.
    """

    path: str
    label: str
    predicted: str
    confidence: float


class ClassificationReport(ClassificationScores, ReportSummary):
    """A classifier's scores on one dataset.

    Attributes:
        classes: The classifier's classes, followed by those that only the dataset has.
        calibration_error: The expected calibration error, from 0 to 1.
        detection: The AUROC and related scores of the positive class. None if the classifier has more than two classes
            and no decision threshold, or if none or all of the images are of that class.
        mistakes: The most confident errors, in order of decreasing confidence.
    """

    classes: list[str]
    calibration_error: float
    detection: DetectionScores | None
    mistakes: list[Misclassification]


class ClassificationReportWithImages(NamedTuple):
    """A report, and the images that a page needs to illustrate it.

    Attributes:
        report: The JSON-serializable report.
        misclassified_images: One image for each entry of `report["mistakes"]`.
        detected_images: For a classifier with an anomaly detector, the correctly classified images of all classes but
            the most common one, with the highest confidence first. Their heat maps show what the classifier found.
    """

    report: ClassificationReport
    misclassified_images: ImageDataset
    detected_images: ImageDataset


def evaluate_classifier(classifier: Encoder, dataset: ImageDataset) -> ClassificationReportWithImages:
    """Score a classifier's predictions, excluding the images whose labels it was trained on.

    Args:
        classifier: A model with classes.
        dataset: Labeled images. If it has a test or validation split, only that split is scored.

    Returns:
        The report, and the misclassified images that it lists.
    """
    scored_images = select_scored_images(classifier, dataset)
    unknown_classes = list_unknown_classes(classifier, scored_images.test_set.images)
    if unknown_classes:
        logger.warning(
            f"{classifier.name} cannot predict {format_count(len(unknown_classes), 'class')} of {dataset.name}, such "
            f"as {unknown_classes[0]!r}. Those images count as errors."
        )
    scored = scored_images.decoded

    predictions = predict_labeled_images(classifier, scored, unknown_classes)
    cluster_ids = scored_images.cluster_ids
    scores = predictions.compute_scores(cluster_ids)
    detection_scores = compute_detection_scores(classifier.spec, predictions, cluster_ids)
    predicted_classes = predictions.predicted_classes
    confidences = predictions.logits.softmax(1).numpy()[np.arange(len(scored)), predicted_classes]
    is_correct = predicted_classes == predictions.targets
    error_indices = sort_selected_indices(~is_correct, confidences)[:MAX_MISTAKES]
    misclassifications = [
        Misclassification(
            path=scored.images.paths[index],
            label=predictions.classes[predictions.targets[index]],
            predicted=predictions.classes[predicted_classes[index]],
            confidence=float(confidences[index]),
        )
        for index in error_indices
    ]
    report = ClassificationReport(
        **scores,
        **scored_images.create_summary(_format_accuracy(scores), _describe_scores(scores, detection_scores)),
        classes=predictions.classes,
        calibration_error=compute_calibration_error(confidences, is_correct),
        detection=detection_scores,
        mistakes=misclassifications,
    )
    is_detected = is_correct & (predictions.targets != np.bincount(predictions.targets).argmax())
    detected_indices = sort_selected_indices(is_detected & (classifier.anomaly_detector is not None), confidences)
    return ClassificationReportWithImages(
        report,
        misclassified_images=scored.images.select_subset(error_indices),
        detected_images=scored.images.select_subset(detected_indices[:MAX_DETECTIONS]),
    )


def find_top_confusions(report: ClassificationReport, max_count: int) -> list[tuple[str, str, int]]:
    """Find the largest off-diagonal entries of the confusion matrix.

    Args:
        report: A classifier's report.
        max_count: The maximum number of entries to return.

    Returns:
        Tuples of the true class, the predicted class and the image count, the most frequent first.
    """
    classes = report["classes"]
    confusion = np.array(report["confusion"])
    np.fill_diagonal(confusion, 0)
    confusions = []
    for flat_index in np.argsort(-confusion, axis=None, kind="stable")[:max_count].tolist():
        true_index, predicted_index = divmod(flat_index, len(classes))
        if image_count := int(confusion[true_index, predicted_index]):
            confusions.append((classes[true_index], classes[predicted_index], image_count))
    return confusions


def _format_accuracy(scores: ClassificationScores) -> str:
    metric = scores["metric"]
    lower_bound, upper_bound = get_interval(scores, metric)
    return f"{METRIC_DISPLAY_NAMES[metric]} {scores[metric]:.1f}% ({lower_bound:.1f} to {upper_bound:.1f})"


def _describe_scores(scores: ClassificationScores, detection_scores: DetectionScores | None) -> list[str]:
    """Format the chance level, the detection scores and the classes that the score omits as sentences."""
    sentences = [f"Chance is {scores['chance']:.1f}%."]
    if not scores["above_chance"]:
        sentences.append("On these images, it is not significantly better than chance.")
    if detection_scores:
        sentences.append(summarize_detection_scores(detection_scores))
    if empty_classes := [entry["name"] for entry in scores["per_class"] if not entry["images"]]:
        sentences.append(
            f"The score excludes {format_count(len(empty_classes), 'class')} without a test image, such as "
            f"{empty_classes[0]!r}."
        )
    return sentences

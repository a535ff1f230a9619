"""Score a finished classifier on its test images, and write scores.json."""

from dataclasses import replace
from typing import TypedDict

import numpy as np

from twinview.checkpoint.loading import load_initial_model
from twinview.checkpoint.run_directory import RunDirectory
from twinview.data.decoded_dataset import DecodedDataset
from twinview.evaluation.inferred_labels import describe_inferred_labels, format_inferred_label_advice
from twinview.evaluation.leakage import remove_leaked_samples
from twinview.evaluation.predictions import predict_labeled_images
from twinview.evaluation.splits import DataSplit
from twinview.evaluation.task_scoring import TASK_SCORERS, score_predictions
from twinview.methods.finetuning.data_selection import FinetuningData
from twinview.metrics.per_class import ClassificationScores
from twinview.metrics.regression import RegressionScores
from twinview.metrics.tags import TagScores
from twinview.models.embedding import decode_dataset
from twinview.models.encoder import Encoder
from twinview.utils.atomic_io import write_json
from twinview.utils.logging import logger
from twinview.utils.typing import IntArray


class ImageCounts(TypedDict):
    """The sample sizes in scores.json.

    Attributes:
        labels: The number of training labels.
        test_images: The number of scored images.
        test_images_copied_in_train: The number of test images that were excluded as duplicates of training images.
    """

    labels: int
    test_images: int
    test_images_copied_in_train: int


class TagModelScores(TagScores, ImageCounts):
    """The content of scores.json for a multi-label model."""


class ValueModelScores(RegressionScores, ImageCounts):
    """The content of scores.json for a regression model."""


class ClassifierScores(ClassificationScores, ImageCounts):
    """The content of scores.json for a single-label classifier. Accuracies are in percent.

    Attributes:
        classes: The classifier's classes, followed by those that only the test images have.
        frozen_probe_top1: The top-1 accuracy of the probe that the run started from, or None if there was none.
        frozen_probe_mean_per_class: The balanced accuracy of that probe.
    """

    classes: list[str]
    frozen_probe_top1: float | None
    frozen_probe_mean_per_class: float | None


def write_test_scores(classifier: Encoder, run: RunDirectory, data: FinetuningData, starts_from_probe: bool) -> None:
    """Replace scores.json, or delete it if no test image can be scored.

    The scores are recomputed by every call, because the test images of a finished run may have changed. That is fast,
    since the features are cached.

    Args:
        classifier: The finished model of `run`.
        run: The run directory.
        data: The images of this call.
        starts_from_probe: Whether to score the run's initial weights too.
    """
    run.scores_path.unlink(missing_ok=True)
    split = _select_scorable_split(data)
    if split is None:
        return
    decoded = decode_dataset(classifier, data.label_split.images.select_subset(split.test_indices))
    split = split.select_subset(split.test_indices[decoded.source_indices])
    split, (leakage,) = remove_leaked_samples(split, decoded, [classifier])
    if leakage.is_leaked:
        logger.warning(f"There is no test score: {classifier.name} was trained on nearly all test labels.")
        return

    decoded = decoded.select_subset(split.test_indices)
    cluster_ids = split.cluster_ids[split.test_indices]
    counts = ImageCounts(
        labels=run.read_metadata().image_count,
        test_images=len(decoded),
        test_images_copied_in_train=split.test_duplicate_count,
    )
    scorer = TASK_SCORERS.get(classifier.spec.task)
    if scorer is None:
        write_json(run.scores_path, _score_classes(classifier, decoded, cluster_ids, counts, starts_from_probe))
    elif scores := score_predictions(classifier, decoded, cluster_ids):
        write_json(run.scores_path, {**scores, **counts})
    else:
        logger.warning(f"There is no test score: the test images need {scorer.requirement}.")


def _score_classes(
    classifier: Encoder, decoded: DecodedDataset, cluster_ids: IntArray, counts: ImageCounts, starts_from_probe: bool
) -> ClassifierScores:
    probe_scores = None
    if starts_from_probe:
        probe_scores = predict_labeled_images(load_initial_model(classifier), decoded).compute_scores(cluster_ids)
    predictions = predict_labeled_images(classifier, decoded)
    return ClassifierScores(
        **predictions.compute_scores(cluster_ids),
        **counts,
        classes=predictions.classes,
        frozen_probe_top1=probe_scores["top1"] if probe_scores else None,
        frozen_probe_mean_per_class=probe_scores["mean_per_class"] if probe_scores else None,
    )


def _select_scorable_split(data: FinetuningData) -> DataSplit | None:
    """Return the split without the test images whose labels were inferred, or None if no test image remains."""
    split = data.label_split.split
    if split is None:
        return None
    if not len(split.test_indices):
        logger.warning("There is no test score: every test image is a duplicate of a training image.")
        return None
    paths = data.label_split.images.paths
    is_inferred = np.array([paths[index] in data.inferred_label_paths for index in split.test_indices])
    if is_inferred.any():
        logger.warning(
            f"The test score excludes {describe_inferred_labels(int(is_inferred.sum()))}, which cannot measure "
            f"accuracy. {format_inferred_label_advice()}"
        )
    if is_inferred.all():
        return None
    return replace(split, test_indices=split.test_indices[~is_inferred])

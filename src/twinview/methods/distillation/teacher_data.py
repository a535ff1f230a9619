"""The teacher's embeddings, which are the student's targets, and their split into a training set and a holdout."""

from typing import NamedTuple

import numpy as np
import torch

from twinview.checkpoint.run_directory import RunDirectory
from twinview.curation.deduplication import find_duplicate_ids
from twinview.data.statistics import DatasetStatistics
from twinview.distributed.process_group import DistributedContext
from twinview.evaluation.splits import compute_cluster_ids
from twinview.feature_cache import CachedFeatures, extract_features_distributed
from twinview.methods.distillation.heads import HEAD_DISTILLERS
from twinview.methods.distillation.recall import compute_holdout_size, select_positive_class
from twinview.models.embedding import decode_dataset
from twinview.models.encoder import Encoder
from twinview.utils.sampling import sample_indices
from twinview.utils.typing import HashArray, IntArray

# The holdout is only for calibration and for measuring agreement, so it takes at most 5% of the images, up to a limit.
HOLDOUT_DIVISOR = 20
MAX_HOLDOUT_IMAGES = 500
# For enough images of a rare positive class or for an interval, it may exceed both, and take up to a third of them.
MIN_HOLDOUT_DIVISOR = 3


class Holdout(NamedTuple):
    """The images that the student is not trained on.

    Attributes:
        features: The teacher's features of these N images.
        cluster_ids: Ids of shape (N,) that are equal for duplicates and for the images of one group.
    """

    features: CachedFeatures
    cluster_ids: IntArray


class TeacherData(NamedTuple):
    """The result of the teacher's pass over the images.

    Attributes:
        statistics: Statistics of the whole dataset.
        sample_size: The number of images that were sampled for the pass, including the holdout.
        training_features: The teacher's features of the images to train on.
        holdout: The other images, or None if the dataset is too small to spare any.
        positive_class: The class whose recall the student must keep, or None.
    """

    statistics: DatasetStatistics
    sample_size: int
    training_features: CachedFeatures
    holdout: Holdout | None
    positive_class: str | None

    @property
    def teacher(self) -> Encoder:
        """The model that computed the features."""
        return self.training_features.model


def extract_teacher_data(
    teacher: Encoder,
    statistics: DatasetStatistics,
    sample_size: int,
    existing_run: RunDirectory | None,
    distributed: DistributedContext,
) -> TeacherData:
    """Embed a sample of the images with the teacher, and set a holdout aside. Every process calls this.

    Args:
        teacher: The model to distill.
        statistics: Statistics of the whole dataset, which is `statistics.images`.
        sample_size: The number of images to embed.
        existing_run: The run to resume, whose training images are reused, or None for a new run.
        distributed: The processes that share the pass.

    Returns:
        The same data in every process.
    """
    decoded = decode_dataset(teacher, statistics.images.sample_subset(sample_size))
    features = extract_features_distributed(teacher, decoded, distributed)

    def split_on_main_process() -> tuple[IntArray, IntArray, IntArray]:
        cluster_ids = compute_cluster_ids(features.images, find_duplicate_ids(features.images))
        trained_hashes = existing_run.read_manifest().hash_array if existing_run else None
        return cluster_ids, *split_holdout(features, cluster_ids, trained_hashes)

    cluster_ids, training_indices, holdout_indices = distributed.run_on_main_process(split_on_main_process)
    holdout = None
    if len(holdout_indices):
        holdout = Holdout(features.select_subset(holdout_indices), cluster_ids[holdout_indices])
    positive_class = select_positive_class(teacher, _predict_strata(features))
    return TeacherData(statistics, sample_size, features.select_subset(training_indices), holdout, positive_class)


def split_holdout(
    features: CachedFeatures, cluster_ids: IntArray, trained_hashes: HashArray | None
) -> tuple[IntArray, IntArray]:
    """Choose the images to train on and to hold out. Duplicates and groups are never split.

    The holdout has the teacher's predicted classes in proportion, and each of them if it can.

    Args:
        features: The teacher's features of N images.
        cluster_ids: Ids of shape (N,) that are equal for duplicates and for the images of one group.
        trained_hashes: The training images of the run to resume. They are reused if they are all present, because the
            teacher's predictions, and so the split, may differ between devices.

    Returns:
        Sorted training indices and sorted holdout indices.
    """
    if trained_hashes is not None:
        training_indices = _find_subsequence(features.decoded.hashes, trained_hashes)
        if training_indices is not None:
            return training_indices, np.flatnonzero(~np.isin(cluster_ids, cluster_ids[training_indices]))

    predictions = _predict_strata(features)
    cluster_sizes = np.bincount(cluster_ids)
    remaining_capacity = _select_holdout_size(features.model, predictions)
    holdout_cluster_ids = []
    for cluster_id in dict.fromkeys(cluster_ids[_compute_stratified_order(predictions)].tolist()):
        if cluster_sizes[cluster_id] <= remaining_capacity:
            holdout_cluster_ids.append(cluster_id)
            remaining_capacity -= cluster_sizes[cluster_id]
    is_holdout = np.isin(cluster_ids, holdout_cluster_ids)
    return np.flatnonzero(~is_holdout), np.flatnonzero(is_holdout)


def _predict_strata(features: CachedFeatures) -> IntArray:
    """Group the images (N,) by the teacher's predictions. The ids are any class indices, and all 0 for an encoder."""
    teacher = features.model
    if not teacher.classes:
        return np.zeros(len(features), np.int64)
    return HEAD_DISTILLERS[teacher.task.name].predict_strata(teacher, torch.from_numpy(features.compute_head_outputs()))


def _select_holdout_size(teacher: Encoder, predictions: IntArray) -> int:
    default_size = min(MAX_HOLDOUT_IMAGES, len(predictions) // HOLDOUT_DIVISOR)
    required_size = HEAD_DISTILLERS[teacher.task.name].min_holdout_size
    if (positive_class := select_positive_class(teacher, predictions)) is not None:
        required_size = compute_holdout_size(teacher, predictions, positive_class)
    return max(default_size, min(required_size, len(predictions) // MIN_HOLDOUT_DIVISOR))


def _find_subsequence(hashes: HashArray, expected_hashes: HashArray) -> IntArray | None:
    """Return the increasing indices at which `hashes` has `expected_hashes`, or None if there are none."""
    remaining = enumerate(hashes.tolist())
    indices = []
    for expected_hash in expected_hashes.tolist():
        index = next((index for index, content_hash in remaining if content_hash == expected_hash), None)
        if index is None:
            return None
        indices.append(index)
    return np.array(indices)


def _compute_stratified_order(class_indices: IntArray) -> IntArray:
    """Return a random order of the samples in which every prefix has the classes in proportion."""
    order = sample_indices(len(class_indices))
    order = order[np.argsort(class_indices[order], kind="stable")]
    sorted_classes = class_indices[order]
    ranks_in_class = np.arange(len(order)) - np.searchsorted(sorted_classes, sorted_classes)
    class_sizes = np.bincount(class_indices)[sorted_classes]
    # The only sample of a class goes last, so that it is used for training.
    quantiles = np.where(class_sizes > 1, ranks_in_class / class_sizes, 1)
    return order[np.argsort(quantiles, kind="stable")]

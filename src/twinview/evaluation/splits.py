"""Stratified train, validation and test splits that keep duplicates and groups together.

Nothing here reads an image. The caller finds the duplicates once, and passes their ids in.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np

from twinview.data.image_dataset import ImageDataset
from twinview.errors import TwinviewError, format_parameter
from twinview.evaluation.strata import encode_strata
from twinview.metrics.classification import Metric, select_metric
from twinview.ops.graph import find_connected_components, link_equal_keys
from twinview.utils.logging import logger
from twinview.utils.sampling import sample_indices
from twinview.utils.text import format_count
from twinview.utils.typing import IntArray

# The fraction of each class that is held out if the dataset has no split for the purpose: the usual 80/20 split.
HOLDOUT_FRACTION = 0.2
# The validation set only selects one regularization strength, so it need not grow with a large training set.
MAX_VALIDATION_IMAGES = 5000
# A subsample keeps at least this many images of each class, so that a rare class is still trained on and scored.
MIN_SAMPLES_PER_CLASS = 2
# `sample_stratified` divides 1/4 of its sample equally among the classes, so that a rare one can be scored.
BALANCED_SAMPLE_DIVISOR = 4


@dataclass(frozen=True)
class DataSplit:
    """A division of N images into training and test indices.

    Attributes:
        classes: The K class names, or the tags.
        targets: Indices into `classes`, of shape (N,). An image without a label has -1. For tags and values, these are
            the strata of `encode_strata` instead.
        duplicate_ids: Ids of shape (N,) that are equal for duplicates.
        cluster_ids: Ids of shape (N,) that are equal for duplicates and for the images of one group.
        train_indices: The training images, which include the validation images.
        validation_indices: The training images that select a probe's hyperparameters.
        test_indices: The images to score on.
        test_description: Where the test images come from, as a phrase such as "its test split".
        test_duplicate_count: How many test images were excluded as duplicates of training images.
    """

    classes: list[str]
    targets: IntArray
    duplicate_ids: IntArray
    cluster_ids: IntArray
    train_indices: IntArray
    validation_indices: IntArray
    test_indices: IntArray
    test_description: str
    test_duplicate_count: int

    @property
    def metric(self) -> Metric:
        """The primary metric for the test images."""
        return select_metric(self.targets[self.test_indices])

    def select_subset(self, indices: IntArray) -> DataSplit:
        """Restrict the split to some of its images.

        Args:
            indices: Sorted indices of the images to keep.

        Returns:
            A split whose indices are positions in `indices`.
        """
        return replace(
            self,
            targets=self.targets[indices],
            duplicate_ids=self.duplicate_ids[indices],
            cluster_ids=self.cluster_ids[indices],
            train_indices=np.flatnonzero(np.isin(indices, self.train_indices)),
            validation_indices=np.flatnonzero(np.isin(indices, self.validation_indices)),
            test_indices=np.flatnonzero(np.isin(indices, self.test_indices)),
        )

    def subsample(self, train_count: int, test_count: int, seed: int) -> tuple[IntArray, DataSplit]:
        """Sample training and test images uniformly, and add a few of every class.

        Args:
            train_count: The size of the uniform sample of training images.
            test_count: The size of the uniform sample of test images.
            seed: The random seed.

        Returns:
            The sorted indices of the sample, and the split restricted to them.
        """
        rng = np.random.default_rng(seed)
        samples = []
        for indices, count in ((self.train_indices, train_count), (self.test_indices, test_count)):
            samples.append(indices[sample_indices(len(indices), count, seed=rng)])
            samples.append(sample_per_class_indices(indices, self.targets, MIN_SAMPLES_PER_CLASS, rng))
        sampled_indices = np.unique(np.concatenate(samples))
        return sampled_indices, self.select_subset(sampled_indices)


def get_test_split_name(dataset: ImageDataset) -> str | None:
    """Return the name of the dataset's split to score on. All other labels are for training.

    Args:
        dataset: The images. A split without labels is ignored.

    Returns:
        "test" if there is such a split, otherwise "val" if there is one, otherwise None.
    """
    labeled_splits = {split for split, label in zip(dataset.splits, dataset.labels, strict=True) if label is not None}
    return next((name for name in ("test", "val") if name in labeled_splits), None)


def compute_cluster_ids(dataset: ImageDataset, duplicate_ids: IntArray) -> IntArray:
    """Find the clusters of statistically dependent images, which are linked by being duplicates or sharing a group.

    Args:
        dataset: N images.
        duplicate_ids: Ids of shape (N,) that are equal for duplicates.

    Returns:
        Ids of shape (N,) that are equal within a cluster.
    """
    group_ids = dataset.encode_groups()
    if group_ids is None:
        return duplicate_ids
    edges = np.concatenate([link_equal_keys(duplicate_ids), link_equal_keys(group_ids)])
    return find_connected_components(len(dataset), edges)


def split_dataset(
    dataset: ImageDataset, seed: int, duplicate_ids: IntArray, test_fraction: float = HOLDOUT_FRACTION
) -> DataSplit:
    """Split the labeled images by the dataset's test split, or at random if it has none.

    Args:
        dataset: N images. Those without a label are in neither part.
        seed: The seed of the random test and validation sets.
        duplicate_ids: Ids of shape (N,) that are equal for duplicates.
        test_fraction: The fraction of each class in a random test set.

    Returns:
        A split in which no test image is a duplicate of a training image. It has no test image if all were duplicates.

    Raises:
        TwinviewError: If the training images have fewer than 2 classes, or no image can be held out.
    """
    rng = np.random.default_rng(seed)
    classes = dataset.classes
    targets = encode_strata(dataset)
    cluster_ids = compute_cluster_ids(dataset, duplicate_ids)
    labeled_indices = np.flatnonzero(targets >= 0)
    split_names = np.array([dataset.splits[index] or "train" for index in labeled_indices])

    test_split_name = get_test_split_name(dataset)
    if test_split_name:
        train_indices = labeled_indices[split_names != test_split_name]
        all_test_indices = labeled_indices[split_names == test_split_name]
        test_indices = _remove_test_duplicates(dataset, duplicate_ids, train_indices, all_test_indices)
        test_description = f"its {test_split_name} split"
    else:
        all_test_indices = select_holdout_indices(labeled_indices, targets, cluster_ids, test_fraction, rng)
        test_indices = all_test_indices
        train_indices = np.setdiff1d(labeled_indices, test_indices)
        test_description = f"a stratified {test_fraction:.0%} (seed {seed})"

    _validate_split(dataset, train_indices, test_indices, len(all_test_indices))

    if test_split_name == "test" and "val" in split_names and "train" in split_names:
        validation_indices = labeled_indices[split_names == "val"]
    else:
        validation_fraction = min(HOLDOUT_FRACTION, MAX_VALIDATION_IMAGES / len(train_indices))
        validation_indices = select_holdout_indices(train_indices, targets, cluster_ids, validation_fraction, rng)
    return DataSplit(
        classes=classes,
        targets=targets,
        duplicate_ids=duplicate_ids,
        cluster_ids=cluster_ids,
        train_indices=train_indices,
        validation_indices=validation_indices,
        test_indices=test_indices,
        test_description=test_description,
        test_duplicate_count=len(all_test_indices) - len(test_indices),
    )


def _validate_split(dataset: ImageDataset, train_indices: IntArray, test_indices: IntArray, holdout_count: int) -> None:
    """Raise if there is nothing to learn or to hold out, and warn about classes that only the test images have."""
    train_images = dataset.select_subset(train_indices)
    label_count = len(set(train_images.labels))
    if label_count < 2 or not holdout_count:
        noun = "class" if dataset.task in (None, "single-label") else "distinct label"
        raise TwinviewError(
            f"{dataset.name} has too few labeled images for both training and testing: the split has "
            f"{format_count(label_count, noun)} to train on and {format_count(holdout_count, 'test image')}. It needs "
            f"{format_count(2, noun)} outside its test split, and a {noun} with 2 images that are neither duplicates "
            "nor in the same group."
        )
    if untrained_classes := sorted(set(dataset.select_subset(test_indices).classes) - set(train_images.classes)):
        logger.warning(
            f"There is no training image for {format_count(len(untrained_classes), 'class')} of the test images, such "
            f"as {untrained_classes[0]!r}. Those test images count as errors."
        )


def _remove_test_duplicates(
    dataset: ImageDataset, duplicate_ids: IntArray, train_indices: IntArray, test_indices: IntArray
) -> IntArray:
    """Return `test_indices` without the duplicates of training images, and warn about those."""
    is_duplicate = np.isin(duplicate_ids[test_indices], duplicate_ids[train_indices])
    if is_duplicate.any():
        logger.warning(
            f"Not scoring {is_duplicate.sum():,} of {format_count(len(test_indices), 'test image')} that duplicate a "
            f"training image, such as {dataset.paths[test_indices[is_duplicate][0]]}."
        )
    return test_indices[~is_duplicate]


def select_holdout_indices(
    indices: IntArray, targets: IntArray, cluster_ids: IntArray, fraction: float, rng: np.random.Generator
) -> IntArray:
    """Select a stratified holdout set of whole clusters. The last image of a class is never held out.

    Args:
        indices: The images to select from.
        targets: Class indices of the whole dataset, of shape (N,).
        cluster_ids: Ids of shape (N,) that are equal for images that must stay together.
        fraction: The fraction of each class to aim for. Each class gets at least one image if possible.
        rng: The source of randomness.

    Returns:
        A sorted subset of `indices`.
    """
    indices_by_cluster: dict[int, list[int]] = defaultdict(list)
    for index in rng.permutation(indices).tolist():
        indices_by_cluster[int(cluster_ids[index])].append(index)
    clusters = list(indices_by_cluster.values())
    target_list = targets.tolist()  # Indexing a list is faster than indexing an array one element at a time.
    class_sizes = Counter(target_list[index] for index in indices.tolist())
    holdout_counts: Counter[int] = Counter()
    holdout_indices: list[int] = []
    for cluster_index in rng.permutation(len(clusters)):
        added_counts = Counter(target_list[index] for index in clusters[cluster_index])
        deficits = {target: max(1, fraction * class_sizes[target]) - holdout_counts[target] for target in added_counts}
        error_change = sum(
            abs(deficits[target] - count) - abs(deficits[target]) for target, count in added_counts.items()
        )
        adds_class = any(holdout_counts[target] == 0 for target in added_counts)
        if (error_change < 0 or adds_class) and all(
            holdout_counts[target] + count < class_sizes[target] for target, count in added_counts.items()
        ):
            holdout_counts += added_counts
            holdout_indices += clusters[cluster_index]
    return np.array(sorted(holdout_indices), dtype=np.int64)


def sample_per_class_indices(
    indices: IntArray, targets: IntArray, max_per_class: int, rng: np.random.Generator | None
) -> IntArray:
    """Select the same number of images from each class, or all images of a smaller class.

    Args:
        indices: The images to select from.
        targets: Class indices of the whole dataset, of shape (N,).
        max_per_class: The number of images to select from each class.
        rng: The source of randomness. If None, the first images of each class in `indices` are selected.

    Returns:
        A sorted subset of `indices`.
    """
    if rng is not None:
        indices = rng.permutation(indices)
    indices = indices[np.argsort(targets[indices], kind="stable")]
    sorted_targets = targets[indices]
    rank_in_class = np.arange(len(indices)) - np.searchsorted(sorted_targets, sorted_targets)
    return np.sort(indices[rank_in_class < max_per_class])


def sample_stratified(dataset: ImageDataset, sample_size: int) -> ImageDataset:
    """Draw a fixed random sample that includes images of every class in every split.

    Args:
        dataset: Labeled images.
        sample_size: The number of images to keep. It is exceeded if it is too small to include every class.

    Returns:
        The sample, in the order of `dataset`.
    """
    if sample_size >= len(dataset):
        return dataset
    stratum_names = [ascii(pair) for pair in zip(dataset.splits, encode_strata(dataset).tolist(), strict=True)]
    unique_names, strata = np.unique(stratum_names, return_inverse=True)
    min_per_stratum = max(MIN_SAMPLES_PER_CLASS, sample_size // (BALANCED_SAMPLE_DIVISOR * len(unique_names)))
    shuffled_indices = sample_indices(len(dataset))
    required_indices = sample_per_class_indices(shuffled_indices, strata, min_per_stratum, rng=None)
    remaining_count = max(0, sample_size - len(required_indices))
    other_indices = shuffled_indices[~np.isin(shuffled_indices, required_indices)][:remaining_count]
    return dataset.select_subset(np.union1d(required_indices, other_indices))


def parse_labels_per_class(label_budget: str | int, image_count: int, class_count: int) -> int:
    """Convert the `labels` argument of `finetune` to a number of labels for each class.

    Args:
        label_budget: A count for each class, or a percentage of all images that is divided equally among the classes.
        image_count: The number of labeled training images.
        class_count: The number of classes.

    Returns:
        A positive count. For "100%" it is `image_count`, so that no class is truncated.

    Raises:
        TwinviewError: If `label_budget` is neither a positive integer nor a percentage above 0 and at most 100.
    """
    text = str(label_budget).strip()
    if text.isdecimal() and int(text) > 0:
        return int(text)
    if match := re.fullmatch(r"(\d*\.?\d+)\s*%", text):
        percentage = float(match[1])
        if percentage == 100:
            return image_count
        if 0 < percentage < 100:
            return max(1, round(percentage / 100 * image_count / class_count))
    raise TwinviewError(
        f"{format_parameter('labels', label_budget)} is not valid. Expected a count for each class, such as 10, or a "
        "percentage, such as 1%."
    )

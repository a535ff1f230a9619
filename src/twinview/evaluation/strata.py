"""The strata in which labeled images are split and sampled: their classes, or a grouping of their tags or values."""

import numpy as np

from twinview.data.image_dataset import ImageDataset
from twinview.data.targets import parse_targets
from twinview.utils.typing import Array, IntArray

# Values are stratified by quantile. A stratum of this many images gives one to a holdout of 20%.
MIN_IMAGES_PER_VALUE_STRATUM = 5
MAX_VALUE_STRATUM_COUNT = 5


def encode_strata(dataset: ImageDataset) -> IntArray:
    """Assign each image a stratum, so that a stratified sample has every class, every tag or the range of the values.

    Args:
        dataset: N images. Their labels are classes, unless `parse_targets` has read them for another task.

    Returns:
        Ids of shape (N,), with -1 for an unlabeled image. For classes, they index `dataset.classes`.
    """
    if dataset.task is None or dataset.task not in _STRATIFIERS:
        return dataset.encode_labels(dataset.classes)
    targets = parse_targets(dataset)
    is_labeled = targets.is_labeled
    strata = np.full(len(dataset), -1)
    if is_labeled.any():
        strata[is_labeled] = _STRATIFIERS[dataset.task](targets.values[is_labeled])
    return strata


def stratify_tags(has_tag: Array) -> IntArray:
    """Group images by their rarest tag, because the combinations of tags may be as many as the images.

    Args:
        has_tag: Indicators of shape (N, K).

    Returns:
        Tag indices of shape (N,), with K for an image that has no tag.
    """
    tag_counts = np.where(has_tag, has_tag.sum(0), np.inf)
    return np.asarray(np.column_stack([tag_counts, np.full(len(has_tag), len(has_tag) + 1)]).argmin(1))


def stratify_values(values: Array) -> IntArray:
    """Group values by quantile. Equal values are in one stratum.

    Args:
        values: Shape (N,).

    Returns:
        Ids of shape (N,) that increase with the value.
    """
    stratum_count = np.clip(len(values) // MIN_IMAGES_PER_VALUE_STRATUM, 1, MAX_VALUE_STRATUM_COUNT)
    _, value_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    mean_ranks = counts.cumsum() - counts / 2
    return np.asarray((stratum_count * mean_ranks / len(values)).astype(np.int64)[value_indices])


_STRATIFIERS = {"multi-label": stratify_tags, "regression": stratify_values}

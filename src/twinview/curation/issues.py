"""Detect the issues of a dataset: outliers, label errors, duplicates, and leakage between splits."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch

from twinview.curation.deduplication import find_duplicate_ids, find_duplicated_indices
from twinview.curation.issue_scores import (
    MIDPOINT_Z_SCORE,
    KnnOutlierDetector,
    compute_outlier_scores,
)
from twinview.curation.label_errors import find_label_errors
from twinview.data.image_dataset import HELD_OUT_SPLITS
from twinview.feature_cache import CachedFeatures
from twinview.utils.sampling import sample_indices
from twinview.utils.typing import IntArray

IssueKind = Literal["leak", "label", "outlier", "duplicate"]

# Ordinary images reach 2 robust standard deviations, so only more distant outliers are listed.
MIN_OUTLIER_Z_SCORE = 2
MIN_OUTLIER_SCORE = MIN_OUTLIER_Z_SCORE / (MIN_OUTLIER_Z_SCORE + MIDPOINT_Z_SCORE)
# A duplicate does little harm, unless it leaks into another split or has a conflicting label.
DUPLICATE_SCORE = 0.5
MAX_SCORE = 1.0
# Outlier distances are measured to a sample of this size, so that their cost is linear in the dataset's size.
REFERENCE_SAMPLE_SIZE = 1000
DISTANCE_CHUNK_SIZE = 2048  # Bounds the features that are in memory at once.


class Issue(NamedTuple):
    """One problem with one image.

    Attributes:
        image_index: The image's index among the readable images.
        kind: The type of problem.
        score: The severity, from 0 to 1.
        detail: The evidence, as text for the user.
        original_index: For a duplicate or a leak, the index of the image that it duplicates.
        suggested_label: For a label error, the label that the other labels imply.
    """

    image_index: int
    kind: IssueKind
    score: float
    detail: str
    original_index: int | None = None
    suggested_label: str | None = None


def find_issues(features: CachedFeatures) -> list[Issue]:
    """Run every check on a dataset. Labels are checked only if `parse_targets` has read them, and they vary.

    Args:
        features: The features of the dataset's readable images.

    Returns:
        The issues in descending order of score. An image may have several.
    """
    duplicate_ids = find_duplicate_ids(features.images)
    issues = [
        *_find_duplicates(features, duplicate_ids),
        *_find_label_errors(features, duplicate_ids),
        *_find_outliers(features),
    ]
    return sorted(issues, key=lambda issue: -issue.score)


def _find_outliers(features: CachedFeatures) -> Iterator[Issue]:
    reference_indices = sample_indices(len(features), REFERENCE_SAMPLE_SIZE, sort=True)
    detector = KnnOutlierDetector(features.read_backbone_features(reference_indices))
    chunks = np.array_split(np.arange(len(features)), 1 + len(features) // DISTANCE_CHUNK_SIZE)
    distances = torch.cat(
        [detector.compute_distances(features.read_backbone_features(chunk)) for chunk in chunks]
    ).cpu()
    scores = compute_outlier_scores(distances).numpy()
    median_distance = max(float(distances.median()), 1e-9)
    for index in np.flatnonzero(scores > MIN_OUTLIER_SCORE).tolist():
        detail = f"kNN distance is {distances[index] / median_distance:.2f} times the median"
        yield Issue(index, "outlier", float(scores[index]), detail)


def _find_label_errors(features: CachedFeatures, duplicate_ids: IntArray) -> Iterator[Issue]:
    labels = features.images.labels
    for index, score, suggestion in find_label_errors(features, duplicate_ids):
        yield Issue(
            index, "label", score, f"labeled {labels[index]}, predicted {suggestion}", suggested_label=suggestion
        )


def _find_duplicates(features: CachedFeatures, duplicate_ids: IntArray) -> Iterator[Issue]:
    """Report every member of a duplicate group but its original: the largest image in the earliest split."""
    dataset = features.images
    split_order = ("train", *HELD_OUT_SPLITS)
    splits = [split if split in HELD_OUT_SPLITS else "train" for split in dataset.splits]
    areas = features.decoded.areas
    indices = sorted(
        find_duplicated_indices(duplicate_ids), key=lambda index: (split_order.index(splits[index]), -areas[index])
    )
    original_indices: dict[int, int] = {}
    for index in indices:
        original_index = original_indices.setdefault(duplicate_ids[index], index)
        if original_index == index:
            continue
        has_label_conflict = len({dataset.labels[index], dataset.labels[original_index]} - {None}) > 1
        detail = f"duplicate of {dataset.paths[original_index]}"
        if has_label_conflict:
            detail += f", which is labeled {dataset.labels[original_index]}"
        if splits[index] != splits[original_index]:
            yield Issue(index, "leak", MAX_SCORE, f"in the {splits[index]} split, and a {detail}", original_index)
        else:
            score = MAX_SCORE if has_label_conflict else DUPLICATE_SCORE
            yield Issue(index, "duplicate", score, detail, original_index)

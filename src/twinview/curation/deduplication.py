"""Group duplicate images: thumbnails propose candidate pairs in near-linear time, and full pixels verify them."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from twinview.curation.image_difference import ComparableImage, ImageQuality, compute_image_difference
from twinview.data.decoded_dataset import DecodedDataset, load_decoded_dataset
from twinview.data.image_dataset import ImageDataset
from twinview.data.intensity_window import IntensityWindow
from twinview.data.preprocessing import Preprocessing
from twinview.data.statistics import compute_dataset_statistics
from twinview.data.storage.files import StorageError
from twinview.errors import TwinviewError
from twinview.ops.graph import link_equal_keys
from twinview.ops.nearest_neighbors import find_approximate_neighbors
from twinview.transforms.color import compute_luma
from twinview.utils.array_store import KEY_ONLY_DTYPE, ArrayStore
from twinview.utils.cpu import get_core_count
from twinview.utils.disk_cache import open_cache_entry
from twinview.utils.progress import track_progress
from twinview.utils.typing import IntArray

# Thumbnail features hold luma at 16 x 16 pixels, and chroma at only 4 x 4 because compression distorts it more.
# Saved image signatures are computed from them, so these sizes are part of the model file format.
THUMBNAIL_SIZE = 32
LUMA_SIZE = 16
CHROMA_SIZE = 4
LUMA_DIM = LUMA_SIZE**2
# The number of nearest thumbnails that are verified for each image. A larger group is joined over several passes.
CANDIDATE_COUNT = 4
# A pair is verified only if the RMS difference of its thumbnails is at most this many 8-bit levels, plus this fraction
# of the image's contrast. Verification decodes both images, so it dominates the run time.
MAX_DISTANCE_LEVELS = 2.5
MAX_DISTANCE_CONTRAST_FRACTION = 0.2
# After a candidate is rejected, only those within this multiple of its distance are still verified.
MAX_DISTANCE_RATIO_AFTER_REJECTION = 1.3
CHUNK_SIZE = 256  # Images per batch of thumbnails, and per progress update.


class _Match(NamedTuple):
    """A verified pair of duplicates, with `first_index < second_index`."""

    difference: float
    first_index: int
    second_index: int


def find_duplicate_ids(dataset: ImageDataset) -> IntArray:
    """Group a dataset's duplicates at the default tolerance. The result is cached by the content of the files.

    Args:
        dataset: N images.

    Returns:
        Non-negative ids of shape (N,) that are equal for duplicates. Each unreadable image has a unique id.
    """
    thumbnails = decode_thumbnails(dataset, ignore_errors=True)
    duplicate_ids = len(dataset) + np.arange(len(dataset))
    if dataset.is_in_memory:
        duplicate_ids[thumbnails.source_indices] = group_duplicates(thumbnails)
    else:
        duplicate_ids[thumbnails.source_indices] = _group_duplicates_with_cache(thumbnails)
    return duplicate_ids


def find_duplicated_indices(duplicate_ids: IntArray) -> list[int]:
    """List the images that have at least one duplicate.

    Args:
        duplicate_ids: Non-negative group ids of shape (N,).

    Returns:
        The indices, in ascending order, whose id occurs more than once.
    """
    return np.flatnonzero(np.bincount(duplicate_ids)[duplicate_ids] > 1).tolist()


def list_duplicate_paths(thumbnails: DecodedDataset, tolerance: float) -> list[list[str]]:
    """List the paths of each group of two or more duplicates.

    Args:
        thumbnails: The result of `decode_thumbnails`.
        tolerance: As for `group_duplicates`.

    Returns:
        The groups in sorted order, each from its largest image to its smallest.
    """
    dataset = thumbnails.images
    duplicate_ids = group_duplicates(thumbnails, tolerance)
    areas = thumbnails.areas

    def get_sort_key(index: int) -> tuple[int, bool]:
        # Users keep the first file of a group and delete the others, so a symbolic link must follow its target.
        return -areas[index], os.path.islink(dataset.get_location(index))  # noqa: PTH114

    paths_by_id = defaultdict(list)
    for index in sorted(find_duplicated_indices(duplicate_ids), key=get_sort_key):
        paths_by_id[duplicate_ids[index]].append(dataset.paths[index])
    return sorted(paths_by_id.values())


def decode_thumbnails(
    dataset: ImageDataset, windows: Mapping[str, IntensityWindow] | None = None, ignore_errors: bool = False
) -> DecodedDataset:
    """Decode each image at `THUMBNAIL_SIZE`, with the dataset's own channel count.

    Args:
        dataset: The images.
        windows: Intensity windows by bit depth. Those with the dataset's channel count replace the estimated ones.
        ignore_errors: Skip unreadable images silently.

    Returns:
        The thumbnails of the readable images.

    Raises:
        TwinviewError: If most images are unreadable, unless `ignore_errors` is set.
    """
    statistics = compute_dataset_statistics(dataset)
    num_channels = statistics.num_channels
    matching_windows = {
        bit_depth: window for bit_depth, window in (windows or {}).items() if len(window.low) == num_channels
    }
    windows = statistics.estimate_windows(num_channels, should_stretch=False) | matching_windows
    preprocessing = Preprocessing(THUMBNAIL_SIZE, THUMBNAIL_SIZE, num_channels, windows=windows)
    return load_decoded_dataset(dataset, preprocessing, ignore_errors=ignore_errors)


def compute_thumbnail_features(thumbnails: DecodedDataset) -> Tensor:
    """Reduce thumbnails to low-resolution luma and chroma, in 8-bit levels.

    Args:
        thumbnails: N images of `THUMBNAIL_SIZE` with C channels.

    Returns:
        Shape (N, LUMA_DIM + C * CHROMA_SIZE²). The luma comes first.
    """
    num_channels = thumbnails.preprocessing.num_channels
    features = torch.empty(len(thumbnails), LUMA_DIM + num_channels * CHROMA_SIZE**2)
    for indices in np.array_split(np.arange(len(thumbnails)), 1 + len(thumbnails) // CHUNK_SIZE):
        images = torch.from_numpy(thumbnails[indices]).permute(0, 3, 1, 2)  # (B, C, H, W)
        levels = images.float() if images.dtype == torch.uint8 else images.float() * 255
        pooled = F.avg_pool2d(levels, THUMBNAIL_SIZE // LUMA_SIZE)
        luma = compute_luma(pooled) if num_channels == 3 else pooled.mean(1, keepdim=True)
        chroma = F.avg_pool2d(pooled - luma, LUMA_SIZE // CHROMA_SIZE)
        features[torch.from_numpy(indices)] = torch.cat([luma.flatten(1), chroma.flatten(1)], dim=1)
    return features


def group_duplicates(thumbnails: DecodedDataset, tolerance: float = 1.0) -> IntArray:
    """Group images that are identical, or that differ only by resizing and compression.

    Args:
        thumbnails: N images from `decode_thumbnails`.
        tolerance: The largest `compute_image_difference` of two duplicates.

    Returns:
        For each image, the index of its group's highest-quality image, of shape (N,).
    """
    features = compute_thumbnail_features(thumbnails)
    comparator = _PairComparator(thumbnails)
    areas = thumbnails.areas
    # A union-find forest, in which the root of each tree is its highest-quality image.
    parents = np.arange(len(thumbnails))
    identical_pairs = link_equal_keys(thumbnails.hashes)
    parents[identical_pairs[:, 0]] = identical_pairs[:, 1]

    def find_root(index: int) -> int:
        while parents[index] != index:
            index = int(parents[index])
        return index

    def get_merge_priority(match: _Match) -> tuple[int, _Match]:
        return -max(areas[match.first_index], areas[match.second_index]), match

    while len(root_indices := np.flatnonzero(parents == np.arange(len(parents)))) > 1:
        matches = _find_matches(comparator, root_indices, features[torch.from_numpy(root_indices)], tolerance)
        # A low-quality duplicate may match two different images. It joins the larger one, then the closer one, and two
        # groups merge only if their roots match.
        for match in sorted(matches, key=get_merge_priority):
            roots = sorted((find_root(match.first_index), find_root(match.second_index)))
            if roots[0] != roots[1] and comparator.compute_difference(*roots) <= tolerance:
                lower_quality_root, higher_quality_root = sorted(roots, key=comparator.qualities.__getitem__)
                parents[lower_quality_root] = higher_quality_root
        # An image with more duplicates than candidates may have been split into several groups, and needs another pass.
        if np.bincount([find_root(index) for index in root_indices.tolist()]).max() <= CANDIDATE_COUNT:
            break
    return np.array([find_root(index) for index in range(len(parents))])


def _group_duplicates_with_cache(thumbnails: DecodedDataset) -> IntArray:
    """Cache `group_duplicates` by content, because it is slow on a dataset of many similar images."""
    with open_cache_entry("copies", thumbnails.images.name, thumbnails.compute_fingerprint()) as directory:
        store = ArrayStore(directory, (len(thumbnails),), np.int64)
        if not len(store.metadata):
            store.append([(np.zeros(1, KEY_ONLY_DTYPE), group_duplicates(thumbnails))])
        return np.asarray(store.get_rows(np.arange(1))[:][0])


class _PairComparator:
    """Compares each pair of images at most once, and caches the most recently decoded images.

    Attributes:
        qualities: The quality of every image that has been decoded, by index.
        compute_difference: Maps two indices to their `compute_image_difference`, or to infinity if they cannot be
            compared.
    """

    def __init__(self, thumbnails: DecodedDataset) -> None:
        self._thumbnails = thumbnails
        self.qualities: dict[int, ImageQuality] = {}
        self._load_image = lru_cache(2 * get_core_count())(self._decode_image)  # One pair for each thread.
        self.compute_difference = cache(self._compare_images)

    def _decode_image(self, index: int) -> ComparableImage:
        image = ComparableImage.from_dataset(self._thumbnails.images, index)
        self.qualities[index] = image.quality
        return image

    def _compare_images(self, first_index: int, second_index: int) -> float:
        windows = self._thumbnails.preprocessing.windows
        try:
            return compute_image_difference(self._load_image(first_index), self._load_image(second_index), windows)
        except StorageError:
            raise
        except TwinviewError, OSError:  # The channel counts are incompatible, or a file has been removed.
            return math.inf


def _find_matches(
    comparator: _PairComparator, indices: IntArray, features: Tensor, tolerance: float
) -> Iterator[_Match]:
    """Verify the nearest thumbnails of the images `indices` (M,), whose thumbnail features are `features` (M, D)."""
    squared_distances, neighbors = find_approximate_neighbors(features, CANDIDATE_COUNT)
    distances = (squared_distances / LUMA_DIM).sqrt().numpy()  # (M, K)
    candidate_indices = indices[neighbors.numpy()]
    contrasts = features[:, :LUMA_DIM].std(1)
    max_distances = max(1, tolerance) * (MAX_DISTANCE_LEVELS + MAX_DISTANCE_CONTRAST_FRACTION * contrasts).numpy()

    def verify_candidates(position: int) -> list[_Match]:
        matches = []
        max_distance = max_distances[position]
        for distance, candidate_index in zip(distances[position], candidate_indices[position].tolist(), strict=True):
            first_index, second_index = sorted((int(indices[position]), candidate_index))
            difference = (
                comparator.compute_difference(first_index, second_index) if distance <= max_distance else math.inf
            )
            if difference <= tolerance:
                matches.append(_Match(difference, first_index, second_index))
            else:
                max_distance = min(max_distance, MAX_DISTANCE_RATIO_AFTER_REJECTION * distance)
        return matches

    positions = np.flatnonzero(distances[:, 0] <= max_distances)
    with ThreadPoolExecutor(get_core_count()) as executor, track_progress("Verifying duplicates") as report_progress:
        for start in range(0, len(positions), CHUNK_SIZE):
            chunk = positions[start : start + CHUNK_SIZE]
            yield from itertools.chain.from_iterable(executor.map(verify_candidates, chunk))
            report_progress((start + len(chunk)) / len(positions))

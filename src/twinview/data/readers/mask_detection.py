"""Detection of segmentation masks among images.

A mask has a paired image with a matching name, and a few intensity levels cover nearly all of its pixels.
"""

import re
from collections import defaultdict
from itertools import permutations

import numpy as np
from PIL import Image

from twinview.data.codecs.registry import get_suffix, has_image_suffix
from twinview.data.image_dataset import ImageDataset
from twinview.utils.typing import Array

MASK_KEYWORD_PATTERN = re.compile(
    r"(?<![a-z])"
    r"(?:masks?|labels?|label_?ids|annotations?|ann|gt|ground_?truths?|seg|segmentations?(?:class|object)?|trimaps?)"
    r"(?![a-z])"
)
IMAGE_KEYWORD_PATTERN = re.compile(r"(?<![a-z])(?:images?|imgs?|sat|rgb)(?![a-z])")
# Files of one naming scheme are classified together, from about this many pairs, so that few files are decoded.
SAMPLE_PAIR_COUNT = 8
# The approximate edge length in pixels at which the sampled files are analyzed, to bound the time for large ones.
ANALYSIS_SIZE = 256
# In a mask, the DOMINANT_LEVEL_COUNT most frequent intensity levels cover more than MIN_DOMINANT_FRACTION of the
# pixels. The remainder allows for compression artifacts along the edges.
DOMINANT_LEVEL_COUNT = 8
MIN_DOMINANT_FRACTION = 0.85
# Two files show the same image if their thumbnails of this size correlate at least this strongly.
THUMBNAIL_SIZE = 32
MIN_DUPLICATE_CORRELATION = 0.995

# The indices of a possible mask and of the image that it would belong to.
IndexPair = tuple[int, int]


def find_masks(dataset: ImageDataset) -> set[str]:
    """Find the files that are segmentation masks of other images.

    Args:
        dataset: The files of a directory. Only a sample of those with a matching name is decoded.

    Returns:
        The subset of `dataset.paths` that are masks.
    """
    return _find_masks_by_keyword(dataset) | _find_masks_by_stem(dataset)


def _find_masks_by_keyword(dataset: ImageDataset) -> set[str]:
    """Find masks whose paths contain a keyword, such as masks/12.png or 12_mask.png."""
    # The grouping by depth and keywords ensures that a class named `mask` is tested separately from real masks.
    candidate_groups = defaultdict(list)
    for index, path in enumerate(dataset.paths):
        if keywords := MASK_KEYWORD_PATTERN.findall(path.lower()):
            candidate_groups[path.count("/"), *keywords].append(index)
    if not candidate_groups:
        return set()
    pairing_keys = [_compute_pairing_key(path) for path in dataset.paths]
    mask_paths: set[str] = set()
    for indices in candidate_groups.values():
        pairs = _match_pairs_by_key(indices, pairing_keys)
        if len(pairs) > len(indices) / 2 and _has_mask_histograms(dataset, _sample_pairs(pairs)):
            mask_paths.update(dataset.paths[index] for index in indices)
    return mask_paths


def _compute_pairing_key(path: str) -> str:
    """Reduce a path to what 12_sat.jpg, 12_mask.png and masks/12.png have in common, as space-separated words."""
    stem = path.lower().rpartition("/")[2].rpartition(".")[0]
    stem = IMAGE_KEYWORD_PATTERN.sub("", MASK_KEYWORD_PATTERN.sub("", stem))
    return " ".join(re.findall(r"[^\W_]+", stem))


def _match_pairs_by_key(candidate_indices: list[int], pairing_keys: list[str]) -> list[IndexPair]:
    """Pair each candidate with a non-candidate of the same key, if there is one."""
    candidate_set = set(candidate_indices)
    image_index_by_key = {key: index for index, key in enumerate(pairing_keys) if index not in candidate_set}
    pairs = []
    for index in candidate_indices:
        key = pairing_keys[index]
        if key not in image_index_by_key:  # The last word may number the masks of one image, as in 12_mask_1.png.
            key = key.rpartition(" ")[0]
        if key in image_index_by_key:
            pairs.append((index, image_index_by_key[key]))
    return pairs


def _find_masks_by_stem(dataset: ImageDataset) -> set[str]:
    """Find masks that differ from their images only in the extension, such as 12.png next to 12.jpg."""
    indices_by_stem = defaultdict(list)
    for index, path in enumerate(dataset.paths):
        if has_image_suffix(path):
            indices_by_stem[path.rpartition(".")[0]].append(index)
    pairs_by_suffixes = defaultdict(list)
    for indices in indices_by_stem.values():
        for mask_index, image_index in permutations(indices, 2):
            suffixes = (get_suffix(dataset.paths[mask_index]), get_suffix(dataset.paths[image_index]))
            pairs_by_suffixes[suffixes].append((mask_index, image_index))

    mask_paths: set[str] = set()
    for pairs in pairs_by_suffixes.values():
        sampled_pairs = _sample_pairs(pairs)
        if not _has_mask_histograms(dataset, sampled_pairs):
            continue
        # A drawing that was saved in both formats also has few levels.
        duplicate_count = sum(_are_duplicates(dataset, *pair) for pair in sampled_pairs)
        if duplicate_count < len(sampled_pairs) / 2:
            mask_paths.update(dataset.paths[mask_index] for mask_index, _ in pairs)
    return mask_paths


def _sample_pairs(pairs: list[IndexPair]) -> list[IndexPair]:
    return pairs[:: max(1, len(pairs) // SAMPLE_PAIR_COUNT)]


def _has_mask_histograms(dataset: ImageDataset, pairs: list[IndexPair]) -> bool:
    """Check that a few levels dominate the possible masks, and more so than their paired images."""
    mask_fraction = _compute_dominant_fraction(dataset, [mask_index for mask_index, _ in pairs])
    image_fraction = _compute_dominant_fraction(dataset, [image_index for _, image_index in pairs])
    return mask_fraction > max(MIN_DOMINANT_FRACTION, image_fraction)


def _compute_dominant_fraction(dataset: ImageDataset, indices: list[int]) -> float:
    """Compute the median fraction of an image's pixels that have one of its most frequent intensity levels."""
    fractions = []
    for image in dataset.read_images(indices, ANALYSIS_SIZE):
        if isinstance(image, Exception):  # An unreadable file is reported when the dataset is decoded.
            continue
        height, width, num_channels = image.pixels.shape
        subsampled = image.pixels[:: 1 + height // ANALYSIS_SIZE, :: 1 + width // ANALYSIS_SIZE]
        levels = subsampled.sum(axis=-1) / num_channels
        if image.pixels.dtype == np.uint8:
            levels = levels // 2  # Adjacent levels are merged to tolerate JPEG noise.
        _, level_counts = np.unique(levels, return_counts=True)
        fractions.append(np.sort(level_counts)[-DOMINANT_LEVEL_COUNT:].sum() / levels.size)
    return float(np.median(fractions)) if fractions else 0.0


def _are_duplicates(dataset: ImageDataset, first_index: int, second_index: int) -> bool:
    first_image, second_image = dataset.read_images([first_index, second_index], ANALYSIS_SIZE)
    if isinstance(first_image, Exception) or isinstance(second_image, Exception):
        return False
    first = _create_thumbnail(first_image.pixels)
    second = _create_thumbnail(second_image.pixels)
    return bool((first * second).sum() > MIN_DUPLICATE_CORRELATION * np.linalg.norm(first) * np.linalg.norm(second))


def _create_thumbnail(pixels: Array) -> Array:
    """Create a grayscale thumbnail with zero mean from pixels of shape (H, W, C)."""
    grayscale = Image.fromarray(pixels.mean(axis=-1, dtype=np.float32))
    thumbnail = np.asarray(grayscale.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR))
    return np.asarray(thumbnail - thumbnail.mean())

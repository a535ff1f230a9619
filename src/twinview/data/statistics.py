"""Estimates a dataset's image size, channel count, bit depths, intensities and orientation from a sample."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinview.data.decoded_dataset import create_unreadable_dataset_error
from twinview.data.image_dataset import ImageDataset
from twinview.data.intensity_window import (
    IntensityWindow,
    compute_peak_magnitude,
    estimate_dataset_window,
    get_bit_depth,
    sample_pixel_values,
)
from twinview.data.preprocessing import can_convert_channels, convert_channels
from twinview.data.samples import download_samples
from twinview.data.spatial_asymmetry import compute_spatial_asymmetry, is_orientation_invariant
from twinview.data.storage.files import describe_error
from twinview.utils.cpu import get_core_count
from twinview.utils.logging import logger
from twinview.utils.sampling import sample_indices

# The sample exceeds the 200 images that the test of orientation invariance needs, even if a few are unreadable.
MAX_SAMPLED_IMAGES = 256
# Images are read in batches of this size, and sampling may stop after any batch.
SAMPLING_BATCH_SIZE = 32
# Sampling stops early if all images are 8-bit and above this size: they are slow to decode, and need no window.
LARGE_IMAGE_PIXELS = 2_000_000
# The statistics need little detail, so the decoder may downscale an image to this edge length.
SAMPLE_DECODE_SIZE = 64
# An 8-bit image contributes only to the mean and std, so fewer of its pixels are sampled than for a window.
MAX_SAMPLED_8_BIT_PIXELS = 256
# The dataset is rejected above this many unreadable images per readable one. That is more lenient than the limit on
# the whole dataset, one half, since this is only a sample.
MAX_FAILURES_PER_READABLE_IMAGE = 3
# At inference, an image whose peak is this many times lower than any in the sample is taken to be in other units.
MIN_PEAK_MARGIN = 8
# Standardization divides by the std, which a constant channel would make zero.
MIN_CHANNEL_STD = 0.01
STATISTICS_DECIMALS = 4


class ImageStatistics(NamedTuple):
    """The statistics of one sampled image.

    Attributes:
        width: The width at full resolution.
        height: The height at full resolution.
        bit_depth: The result of `get_bit_depth`.
        pixel_values: A sample of the pixels, of shape (pixels, C), with NaN for missing values.
        peak_magnitude: The largest absolute value, or 255 for an 8-bit image.
        spatial_asymmetry: The result of `compute_spatial_asymmetry`, of shape (4,).
        has_modality_values: Whether it is a DICOM image that is also available in modality units.
        frame_count: The number of frames, slices or pages in the file.
    """

    width: int
    height: int
    bit_depth: str
    pixel_values: NDArray[np.float32]
    peak_magnitude: float
    spatial_asymmetry: NDArray[np.float64]
    has_modality_values: bool
    frame_count: int


@dataclass(frozen=True)
class DatasetStatistics:
    """The statistics of a dataset, from a fixed random sample of its images.

    Attributes:
        images: The whole dataset.
        width: The width of an image with the median short edge and the median aspect ratio.
        height: The height of that image.
        num_channels: The most common channel count. Grayscale images count as RGB if any image is RGB.
        image_statistics: One entry for each readable image in the sample.
    """

    images: ImageDataset
    width: int
    height: int
    num_channels: int
    image_statistics: list[ImageStatistics]

    @property
    def short_edge(self) -> int:
        """The median length of the shorter edge, in pixels."""
        return min(self.width, self.height)

    @property
    def is_orientation_invariant(self) -> bool:
        """Whether the images have no preferred orientation or center, like the tiles of a map or a slide."""
        return is_orientation_invariant([image.spatial_asymmetry for image in self.image_statistics])

    def estimate_windows(self, num_channels: int, should_stretch: bool = True) -> dict[str, IntensityWindow]:
        """Estimate an intensity window for each bit depth above 8 bits in the sample.

        Args:
            num_channels: The channel count of the model. Images that cannot be converted to it are ignored.
            should_stretch: Whether dim data gets a window that spans its values, rather than the standard range of
                its bit depth. Such windows also record the lowest peak magnitude that inference accepts.

        Returns:
            The windows by bit depth, in sorted order. It is empty for 8-bit data.
        """
        windows = {}
        for bit_depth, values in sorted(self._group_pixel_values(num_channels).items()):
            if bit_depth == "8-bit":
                continue
            window = estimate_dataset_window(values, bit_depth, should_stretch)
            if should_stretch:
                lowest_peak = min([window.max_magnitude, *self._get_nonzero_peaks(bit_depth)])
                window = replace(window, min_peak_magnitude=lowest_peak / MIN_PEAK_MARGIN)
            windows[bit_depth] = window
        return windows

    def find_bit_depths_without_window(self, windows: Mapping[str, IntensityWindow]) -> list[str]:
        """Find the bit depths above 8 bits in the sample that a model has no window for.

        Args:
            windows: The model's windows by bit depth. A "float" window also covers DICOM images with modality values.

        Returns:
            The bit depths, in sorted order.
        """
        bit_depths = {
            image.bit_depth for image in self.image_statistics if not (image.has_modality_values and "float" in windows)
        }
        return sorted(bit_depths - {"8-bit", *windows})

    def compute_mean_and_std(
        self, num_channels: int, windows: Mapping[str, IntensityWindow]
    ) -> tuple[list[float], list[float]]:
        """Compute the statistics with which a model standardizes its input.

        Args:
            num_channels: The channel count of the model.
            windows: A window for each bit depth above 8 bits in the sample.

        Returns:
            The mean and the standard deviation of each channel, on the scale on which the window is [0, 1].
        """
        scaled_values = np.concatenate(
            [
                values / 255 if bit_depth == "8-bit" else windows[bit_depth].scale_pixels(values)
                for bit_depth, values in self._group_pixel_values(num_channels).items()
            ]
        )
        mean = scaled_values.mean(0, dtype=float)
        std = scaled_values.std(0, dtype=float).clip(min=MIN_CHANNEL_STD)
        return mean.round(STATISTICS_DECIMALS).tolist(), std.round(STATISTICS_DECIMALS).tolist()

    def _group_pixel_values(self, num_channels: int) -> dict[str, NDArray[np.float32]]:
        """Return the sampled values (pixels, num_channels) of each bit depth."""
        values_by_bit_depth = defaultdict(list)
        for image in self.image_statistics:
            if can_convert_channels(image.pixel_values.shape[1], num_channels):
                values_by_bit_depth[image.bit_depth].append(convert_channels(image.pixel_values, num_channels))
        return {bit_depth: np.concatenate(values) for bit_depth, values in values_by_bit_depth.items()}

    def _get_nonzero_peaks(self, bit_depth: str) -> list[float]:
        return [
            image.peak_magnitude
            for image in self.image_statistics
            if image.bit_depth == bit_depth and image.peak_magnitude > 0
        ]


def compute_dataset_statistics(dataset: ImageDataset) -> DatasetStatistics:
    """Decode a fixed random sample of a dataset, and summarize it.

    Args:
        dataset: The dataset.

    Returns:
        The statistics of the readable images in the sample.

    Raises:
        TwinviewError: If more than three quarters of the sample are unreadable.
    """
    image_statistics, failures = _read_sample(dataset)
    if not image_statistics or len(failures) > MAX_FAILURES_PER_READABLE_IMAGE * len(image_statistics):
        raise create_unreadable_dataset_error(dataset.name, failures, len(failures) + len(image_statistics))
    max_frame_count = max(image.frame_count for image in image_statistics)
    if max_frame_count > 1:
        _warn_about_frames(dataset.name, max_frame_count)

    channel_counts = Counter(image.pixel_values.shape[1] for image in image_statistics)
    if channel_counts[3]:  # One RGB image makes the dataset RGB, so that no color is discarded.
        channel_counts[3] += channel_counts.pop(1, 0)
    short_edge = float(np.median([min(image.width, image.height) for image in image_statistics]))
    aspect_ratio = float(np.median([image.width / image.height for image in image_statistics]))
    return DatasetStatistics(
        images=dataset,
        width=round(short_edge * max(1, aspect_ratio)),
        height=round(short_edge / min(1, aspect_ratio)),
        num_channels=channel_counts.most_common(1)[0][0],
        image_statistics=image_statistics,
    )


def _read_sample(dataset: ImageDataset) -> tuple[list[ImageStatistics], dict[str, str]]:
    """Return the statistics of the readable sampled images, and the reason for each unreadable path."""
    image_statistics: list[ImageStatistics] = []
    failures: dict[str, str] = {}
    sampled_indices = sample_indices(len(dataset), MAX_SAMPLED_IMAGES).tolist()
    with ThreadPoolExecutor(get_core_count()) as executor:
        for start in range(0, len(sampled_indices), SAMPLING_BATCH_SIZE):
            batch_indices = sampled_indices[start : start + SAMPLING_BATCH_SIZE]
            download_samples(dataset.get_samples(batch_indices))  # It makes more requests at once than there are cores.
            results = executor.map(partial(_compute_image_statistics, dataset), batch_indices)
            for index, result in zip(batch_indices, results, strict=True):
                if isinstance(result, str):
                    failures[dataset.paths[index]] = result
                else:
                    image_statistics.append(result)
            if image_statistics and all(map(_is_large_8_bit_image, image_statistics)):
                break
    return image_statistics, failures


def _is_large_8_bit_image(image: ImageStatistics) -> bool:
    return image.bit_depth == "8-bit" and image.width * image.height > LARGE_IMAGE_PIXELS


def _compute_image_statistics(dataset: ImageDataset, index: int) -> ImageStatistics | str:
    """Return the statistics of one image, or the reason why it is unreadable."""
    (decoded,) = dataset.read_images([index], min_size=SAMPLE_DECODE_SIZE)
    if isinstance(decoded, Exception):
        return describe_error(decoded)
    pixels = decoded.pixels
    bit_depth = get_bit_depth(pixels)
    if bit_depth == "8-bit":
        pixel_values = sample_pixel_values(pixels, MAX_SAMPLED_8_BIT_PIXELS)
        peak_magnitude = 255.0
    else:
        pixel_values = sample_pixel_values(pixels)
        peak_magnitude = compute_peak_magnitude(pixels)
    return ImageStatistics(
        width=decoded.width,
        height=decoded.height,
        bit_depth=bit_depth,
        pixel_values=pixel_values,
        peak_magnitude=peak_magnitude,
        spatial_asymmetry=compute_spatial_asymmetry(pixels),
        has_modality_values=decoded.modality_values is not None,
        frame_count=decoded.frame_count,
    )


@cache  # One command computes the statistics of its dataset several times, but should warn once.
def _warn_about_frames(dataset_name: str, max_frame_count: int) -> None:
    logger.warning(
        f"Files in {dataset_name} contain up to {max_frame_count:,} frames, slices or pages, and only the first is "
        "used. To use them all, save each as a separate file."
    )

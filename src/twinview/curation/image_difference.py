"""Measure whether two images differ by more than resizing and compression explain.

Both images are resized to the smaller size. The error that compression could cause is measured by compressing each
image with the other file's parameters, and the error that resizing could cause follows from the local contrast. Any
difference beyond that, at any position and scale, makes them distinct. A uniform surface is therefore identified by
its texture, and a static scene by one small object that has moved.
"""

import io
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, JpegImagePlugin

from twinview.data.codecs.array_utils import DecodedImage
from twinview.data.codecs.pillow import open_image_header
from twinview.data.image_dataset import ImageDataset
from twinview.data.intensity_window import IntensityWindow
from twinview.data.preprocessing import Preprocessing
from twinview.data.storage.files import StoredFile
from twinview.errors import TwinviewError
from twinview.utils.typing import Array

JpegOptions = dict[str, Any]  # Keyword arguments of Pillow's JPEG encoder.

MAX_COMPARISON_SIZE = 768  # The long edge, in pixels. It bounds the time that one pair takes.

LOSSLESS_FORMATS = {"PNG", "BMP", "DIB", "PPM", "TIFF", "TGA", "QOI", "PCX"}
# A lossy format that does not record its quality is assumed to be as lossy as this JPEG, and ranks below an ordinary
# JPEG of the same size.
UNKNOWN_COMPRESSION: JpegOptions = {"quality": 20}
UNKNOWN_QUANTIZATION_STEP = 99

# The error that a duplicate may have is the sum of three terms: rounding, in 8-bit levels; a multiple of the simulated
# compression error; and the local contrast times the shift, in pixels, that resizing can cause. A single pixel may
# deviate more than the RMS of the whole image, so each has its own limits.
MAX_RMS_ROUNDING_ERROR = 0.4
MAX_PIXEL_ROUNDING_ERROR = 2.0
COMPRESSION_ERROR_FACTOR = 1.6
MAX_RESIZE_SHIFT_PIXELS = 0.5
RMS_RESIZE_ERROR_FACTOR = 0.5
PIXEL_RESIZE_ERROR_FACTOR = 2

# The largest standard deviation of the residual, relative to that of the images. Unrelated images give 2. A duplicate
# of the same size can be reproduced exactly, so its limit is stricter.
MAX_RESIDUAL_RATIO = 0.5
MAX_RESIDUAL_RATIO_RESIZED = 1.3
MAX_FLAT_RESIDUAL_STD = 0.02  # In 8-bit levels. It keeps the limit positive for images without any contrast.
# No other resampling method could explain a difference above this multiple of the limit, so the comparison stops.
MAX_EXPLAINABLE_DIFFERENCE = 8

# A file may show the artifacts of an earlier JPEG compression. These qualities are tried to reproduce them, on a
# central patch of this size to save time.
CANDIDATE_JPEG_QUALITIES = range(30, 100, 5)
PATCH_SIZE = 96
JPEG_BLOCK_SIZE = 16  # With chroma subsampling. The patch is aligned to this grid.
PATCH_BORDER = 2  # The chroma of this many outer pixels depends on pixels beyond the patch, so they are ignored.
MAX_RECOMPRESSED_ERROR_RATIO = 0.5  # A quality is accepted if it at least halves the patch's RMS error.


class ImageQuality(NamedTuple):
    """A sort key that is larger for the duplicate that has lost less information."""

    pixel_count: int
    negative_quantization_step: float


class ComparableImage(NamedTuple):
    """An image with what is known of its compression.

    Attributes:
        decoded: The pixels, and the size of the file's image.
        compression: The options of a JPEG that is as lossy as the file, or None if it is lossless or in memory.
    """

    decoded: DecodedImage
    compression: JpegOptions | None

    @classmethod
    def from_dataset(cls, dataset: ImageDataset, index: int) -> ComparableImage:
        """Decode one image, at a reduced size if it is large and its format allows that.

        Args:
            dataset: The dataset that holds the image.
            index: The image's index in it.

        Returns:
            The image, with the compression that its file header records.

        Raises:
            TwinviewError: If the file cannot be decoded.
            OSError: If the file cannot be read.
        """
        decoded = dataset.read_image(index, MAX_COMPARISON_SIZE // 2)
        if dataset.is_in_memory:
            return cls(decoded, None)
        file = dataset.get_file(index)
        return cls(decoded, _read_compression_options(file) if file else None)

    @property
    def quality(self) -> ImageQuality:
        """The resolution, then the fineness of the JPEG quantization."""
        quantization_step = 0.0
        if self.compression:
            quantization_step = float(np.mean(self.compression.get("qtables", [UNKNOWN_QUANTIZATION_STEP])[0]))
        return ImageQuality(self.decoded.width * self.decoded.height, -quantization_step)


ImagePair = tuple[ComparableImage, ComparableImage]


def compute_image_difference(
    first: ComparableImage, second: ComparableImage, windows: Mapping[str, IntensityWindow]
) -> float:
    """Compute the difference of two images, as a multiple of what resizing and compression explain.

    Args:
        first: One image.
        second: The other image. Its size may differ.
        windows: Intensity windows by bit depth, for images of more than 8 bits.

    Returns:
        A non-negative value, which is at most 1 for duplicates.

    Raises:
        TwinviewError: If the channel counts are incompatible.
    """
    is_resized = (first.decoded.width, first.decoded.height) != (second.decoded.width, second.decoded.height)
    degraded, original = sorted((first, second), key=lambda image: image.quality)
    difference = _compare_across_scales(original, degraded, windows, is_resized)
    max_difference = MAX_EXPLAINABLE_DIFFERENCE if is_resized else math.inf
    if not 1 < difference < max_difference:
        return difference
    simulate_history = _simulate_unfiltered_resizing if is_resized else _simulate_earlier_compression
    for pair in simulate_history(original, degraded):
        difference = min(difference, _compare_across_scales(*pair, windows, is_resized))
        if difference <= 1:
            break
    return difference


def _simulate_unfiltered_resizing(original: ComparableImage, degraded: ComparableImage) -> Iterator[ImagePair]:
    """Yield the pair with `original` resized without antialiasing, which leaves its own artifacts on fine detail."""
    pixels = original.decoded.pixels
    height, width, _ = degraded.decoded.pixels.shape
    channels = [Image.fromarray(channel.astype(np.float32)) for channel in pixels.transpose(2, 0, 1)]
    extent = (0, 0, *channels[0].size)
    nearest_channels = [channel.resize((width, height), Image.Resampling.NEAREST) for channel in channels]
    bilinear_channels = [
        channel.transform((width, height), Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR)
        for channel in channels
    ]
    for resized_channels in (nearest_channels, bilinear_channels):
        resized = np.dstack([np.asarray(channel) for channel in resized_channels])
        if pixels.dtype.kind != "f":
            resized = resized.round()
        yield original._replace(decoded=degraded.decoded._replace(pixels=resized.astype(pixels.dtype))), degraded


def _simulate_earlier_compression(first: ComparableImage, second: ComparableImage) -> Iterator[ImagePair]:
    """Yield the pair with one image compressed as the JPEG whose artifacts the other shows, in whatever format."""
    for source, duplicate in ((first, second), (second, first)):
        pixels = source.decoded.pixels
        compression = _infer_compression_options(pixels, duplicate)
        if compression is not None:
            compressed = (pixels + _simulate_jpeg_error(pixels, compression)).astype(np.uint8)
            yield ComparableImage(source.decoded._replace(pixels=compressed), None), duplicate


def _infer_compression_options(source_pixels: Array, duplicate: ComparableImage) -> JpegOptions | None:
    """Return the JPEG options that best turn `source_pixels` into `duplicate`, or None if none explain it."""
    duplicate_pixels = duplicate.decoded.pixels
    if source_pixels.shape != duplicate_pixels.shape or not source_pixels.dtype == duplicate_pixels.dtype == np.uint8:
        return None
    top, left = (
        max(0, size - PATCH_SIZE) // 2 // JPEG_BLOCK_SIZE * JPEG_BLOCK_SIZE for size in source_pixels.shape[:2]
    )
    patch = np.s_[top : top + PATCH_SIZE, left : left + PATCH_SIZE]
    source_patch = source_pixels[patch].astype(np.float32)
    duplicate_patch = duplicate_pixels[patch].astype(np.float32)
    border = PATCH_BORDER if min(source_patch.shape[:2]) > 2 * PATCH_BORDER else 0
    interior = np.s_[border : source_patch.shape[0] - border, border : source_patch.shape[1] - border]

    candidates: list[JpegOptions] = [{"quality": quality} for quality in CANDIDATE_JPEG_QUALITIES]
    if duplicate.compression:
        candidates.insert(0, duplicate.compression)
    errors = [
        _compute_rms((source_patch + _simulate_jpeg_error(source_patch, options) - duplicate_patch)[interior])
        for options in candidates
    ]
    if min(errors) > MAX_RECOMPRESSED_ERROR_RATIO * _compute_rms((source_patch - duplicate_patch)[interior]):
        return None
    return candidates[np.argmin(errors)]


def _compare_across_scales(
    first: ComparableImage, second: ComparableImage, windows: Mapping[str, IntensityWindow], is_resized: bool
) -> float:
    """Compare two images at each level of a pyramid, and return the largest multiple of the allowed error."""
    pyramid_level = _stack_error_maps(first, second, windows, is_resized)  # (M, H, W, C)
    if min(pyramid_level.shape[1:3]) < 2:  # There is no coarser level, so the pixels themselves must agree.
        return float(np.abs(pyramid_level[0]).max())
    max_residual_ratio = MAX_RESIDUAL_RATIO_RESIZED if is_resized else MAX_RESIDUAL_RATIO
    max_shift = MAX_RESIZE_SHIFT_PIXELS if is_resized else 0.0
    max_error = 0.0
    min_variation = math.inf
    while True:
        pyramid_level = _downsample_by_two(pyramid_level)
        max_shift /= 2
        residual, mean_image = pyramid_level[:2]
        compression_error = np.abs(pyramid_level[2:]).sum(0)
        max_error = max(max_error, _compute_relative_error(residual, mean_image, compression_error, max_shift))
        # Any two nearly uniform images are within the allowed error. Duplicates also share their little contrast, at
        # one level at least.
        allowed_std = max_residual_ratio * _compute_spatial_std(mean_image) + MAX_FLAT_RESIDUAL_STD
        min_variation = min(min_variation, _compute_spatial_std(residual) / allowed_std)
        if max_error > MAX_EXPLAINABLE_DIFFERENCE or min(residual.shape[:2]) < 4:
            return max(max_error, min_variation)


def _stack_error_maps(
    first: ComparableImage, second: ComparableImage, windows: Mapping[str, IntensityWindow], is_resized: bool
) -> Array:
    """Stack the residual, the mean image and one or two compression errors as (M, H, W, C), in 8-bit levels."""
    shapes = np.array([first.decoded.pixels.shape, second.decoded.pixels.shape])
    common_size = shapes[:, :2].min(0)
    height, width = np.maximum(1, common_size * min(1, MAX_COMPARISON_SIZE / common_size.max())).astype(int)
    preprocessing = Preprocessing(int(height), int(width), int(shapes[:, 2].max()), windows=windows)
    level_scale = np.float32(255 if windows else 1)  # With intensity windows, preprocessing gives values from 0 to 1.
    first_pixels = preprocessing(first.decoded) * level_scale
    second_pixels = preprocessing(second.decoded) * level_scale

    compression_errors = []
    # Files of equal size and compression, such as two frames of one camera, get no allowance for compression.
    if is_resized or first.compression != second.compression:
        for pixels, compression in ((first_pixels, second.compression), (second_pixels, first.compression)):
            if compression:
                compression_errors.append(_simulate_jpeg_error(pixels, compression))
    if not compression_errors:
        compression_errors.append(np.zeros_like(first_pixels))
    return np.stack([first_pixels - second_pixels, (first_pixels + second_pixels) / 2, *compression_errors])


def _compute_relative_error(residual: Array, image: Array, compression_error: Array, max_shift: float) -> float:
    """Divide `residual` (H, W, C) by the allowed error, both in RMS and per pixel, and return the largest ratio."""
    local_contrast = _reduce_neighborhoods(image, np.maximum) - _reduce_neighborhoods(image, np.minimum)
    resize_error = max_shift * local_contrast
    rms_compression_error = _compute_rms(compression_error)
    allowed_rms = (
        MAX_RMS_ROUNDING_ERROR
        + COMPRESSION_ERROR_FACTOR * rms_compression_error
        + RMS_RESIZE_ERROR_FACTOR * _compute_rms(resize_error)
    )
    allowed_errors = (
        MAX_PIXEL_ROUNDING_ERROR
        + COMPRESSION_ERROR_FACTOR * (_reduce_neighborhoods(compression_error, np.maximum) + rms_compression_error)
        + PIXEL_RESIZE_ERROR_FACTOR * resize_error
    )
    return max(_compute_rms(residual) / allowed_rms, float((np.abs(residual) / allowed_errors).max()))


def _compute_rms(values: Array) -> float:
    return float(np.sqrt(np.square(values).mean()))


def _compute_spatial_std(image: Array) -> float:
    """Return the RMS deviation of an (H, W, C) image from its mean color."""
    return _compute_rms(image - image.mean((0, 1)))


def _downsample_by_two(images: Array) -> Array:
    """Average 2 x 2 blocks of (M, H, W, C) images. An odd dimension repeats its last pixel."""
    padded = np.pad(images, ((0, 0), (0, images.shape[1] % 2), (0, images.shape[2] % 2), (0, 0)), mode="edge")
    row_sums = padded[:, ::2] + padded[:, 1::2]
    return np.asarray((row_sums[:, :, ::2] + row_sums[:, :, 1::2]) / 4)


def _reduce_neighborhoods(image: Array, reduction: np.ufunc) -> Array:
    """Apply `np.maximum` or `np.minimum` over each pixel's 3 x 3 neighborhood in an (H, W, C) image."""
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)), mode="edge")
    rows = reduction(reduction(padded[:-2], padded[1:-1]), padded[2:])
    return np.asarray(reduction(reduction(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:]))


def _simulate_jpeg_error(image: Array, options: JpegOptions) -> Array:
    """Return what a JPEG round trip adds to an (H, W, C) image in 8-bit levels, or zeros if C is not 1 or 3."""
    num_channels = image.shape[-1]
    if num_channels not in (1, 3):
        return np.zeros_like(image)
    pixels = image.round().clip(0, 255).astype(np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels[..., 0] if num_channels == 1 else pixels).save(buffer, "JPEG", **options)
    return np.asarray(np.asarray(Image.open(buffer), np.float32).reshape(image.shape) - pixels)


def _read_compression_options(stored_file: StoredFile) -> JpegOptions | None:
    """Return the options of a JPEG that is as lossy as `stored_file`, or None if the file is lossless."""
    with stored_file.open() as file:
        header = file.read(64)
        try:
            image = open_image_header(file)
        except TwinviewError, OSError:  # Pillow does not read this format.
            is_heif_or_avif = header[4:8] == b"ftyp"
            is_jpeg_xl = header[:2] == b"\xff\x0a"
            return UNKNOWN_COMPRESSION if is_heif_or_avif or is_jpeg_xl else None
        if isinstance(image, JpegImagePlugin.JpegImageFile):
            return {"qtables": image.quantization, "subsampling": JpegImagePlugin.get_sampling(image)}
        if "jpeg" in str(image.info.get("compression")):  # A TIFF can hold JPEG data.
            return UNKNOWN_COMPRESSION
        is_lossless_webp = header[12:16] == b"VP8L"
        return None if image.format in LOSSLESS_FORMATS or is_lossless_webp else UNKNOWN_COMPRESSION

"""Converts a decoded image to a fixed-size array, for training and for inference, and defines the evaluation crop."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from twinview.data.codecs.array_utils import DecodedImage, split_into_strips
from twinview.data.intensity_window import (
    IntensityWindow,
    estimate_image_window,
    get_bit_depth,
    sample_pixel_values,
    select_pixels,
)
from twinview.errors import TwinviewError
from twinview.utils.text import format_count
from twinview.utils.typing import Array

# Left, top, right and bottom, in pixels.
Box = tuple[float, float, float, float]

# Inference must see the pixels that an exported model gets: decoding a JPEG at 4 times the model's input size still
# changes DINOv2's embedding by 1%. This limit only bounds the memory for images of about 100 megapixels or more.
INFERENCE_DECODE_SIZE = 4096
# The ITU-R BT.601 weights of Pillow's `convert("L")`, so that an RGB file matches its grayscale copy, and a program
# that reads files with Pillow gives an exported model the same input. Augmentation uses torchvision's 0.2989 for red.
LUMA_WEIGHTS = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Preprocessing:
    """A callable that converts the channels and intensities of a decoded image, crops it and resizes it.

    Its `repr` is the key of the pixel cache, and the usage code of an export evaluates it.

    Attributes:
        height: The output height.
        width: The output width.
        num_channels: The output channel count. Grayscale and RGB images are converted to each other.
        center_crop: If set, the output is square and shows the central square of this fraction of the short edge.
            If None, it shows the whole image, without preserving the aspect ratio.
        interpolation: "bilinear" or "bicubic".
        windows: The intensity windows by bit depth. Empty for a model of 8-bit data.
        validates_intensity: Whether to reject an image whose values do not fit its window.
        uses_squash_crop: Whether `center_crop` is a fraction of each edge, as in timm's `crop_mode="squash"`.
        min_decode_size: A lower bound on `decode_size`.
    """

    height: int
    width: int
    num_channels: int
    center_crop: float | None = None
    interpolation: str = "bicubic"
    windows: Mapping[str, IntensityWindow] = field(default_factory=dict)
    validates_intensity: bool = False
    uses_squash_crop: bool = False
    min_decode_size: int = 0

    @property
    def dtype(self) -> np.dtype[np.generic]:
        """The output dtype: float16 if there are intensity windows, and otherwise uint8."""
        return np.dtype(np.float16 if self.windows else np.uint8)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The output shape, (H, W, C)."""
        return self.height, self.width, self.num_channels

    @property
    def nbytes(self) -> int:
        """The size of one output image."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def decode_size(self) -> int:
        """The edge length below which a decoder must not downscale an image."""
        return max(self.min_decode_size, math.ceil(max(self.height, self.width) / (self.center_crop or 1)))

    def __call__(self, decoded: DecodedImage) -> Array:
        """Preprocess one image.

        Args:
            decoded: An image of any size and bit depth.

        Returns:
            Pixels of `shape` and `dtype`. Floats are on the scale on which the intensity window is [0, 1].

        Raises:
            TwinviewError: If the channels cannot be converted, or the image's values do not fit its window.
        """
        pixels = select_pixels(decoded, self.windows)
        if pixels.shape == self.shape and pixels.dtype == self.dtype == np.uint8 and self.center_crop in (None, 1):
            return pixels
        box = self._compute_source_box(decoded)
        if pixels.dtype == np.uint8:
            resized = self._resize_box(convert_channels(pixels, self.num_channels), box, self.height)
            return (resized / np.float32(255)).astype(np.float16) if self.windows else resized
        resized = self._scale_and_resize(pixels, self._select_window(pixels), box)
        return resized.astype(np.float16) if self.windows else (resized * 255).round().clip(0, 255).astype(np.uint8)

    def prepare_resize(self, decoded: DecodedImage, max_size: int) -> tuple[Array, Box]:
        """Preprocess one image up to the resize, which the caller runs on a GPU. `windows` must be empty.

        Args:
            decoded: An image of any size and bit depth.
            max_size: An image with a longer edge, or with more than 8 bits, is resized here.

        Returns:
            uint8 pixels of shape (H, W, num_channels), and the box whose resize equals the result of `__call__`.

        Raises:
            TwinviewError: If the channels cannot be converted, or all values are missing.
        """
        if decoded.pixels.dtype == np.uint8 and max(decoded.pixels.shape[:2]) <= max_size:
            return convert_channels(decoded.pixels, self.num_channels), self._compute_source_box(decoded)
        return self(decoded), (0, 0, self.width, self.height)

    def _compute_source_box(self, decoded: DecodedImage) -> Box:
        """Return the region of `decoded.pixels` that the output shows."""
        height, width = decoded.pixels.shape[:2]
        if self.center_crop is not None:
            return compute_crop_box(width, height, self.width, self.center_crop, self.uses_squash_crop)
        # If the decoder downscaled the image, the source covers only a part of its last row and column.
        downscale_factor = max(math.ceil(decoded.width / width), math.ceil(decoded.height / height))
        return 0, 0, decoded.width / downscale_factor, decoded.height / downscale_factor

    def _select_window(self, pixels: Array) -> IntensityWindow:
        """Return the window for the bit depth of `pixels` or, if there is none, one estimated from this image."""
        bit_depth = get_bit_depth(pixels)
        sampled_values = convert_channels(sample_pixel_values(pixels), self.num_channels)
        window = self.windows.get(bit_depth)
        if window is None:
            return estimate_image_window(sampled_values, bit_depth)
        if self.validates_intensity:
            window.validate_image(pixels, sampled_values)
        return window

    def _scale_and_resize(self, pixels: Array, window: IntensityWindow, box: Box) -> Array:
        """Apply `window` and resize. The width is resized strip by strip, to avoid a float copy of a large image."""
        left, top, right, bottom = box
        resized_strips = []
        for strip in split_into_strips(pixels):
            scaled_strip = window.scale_pixels(convert_channels(strip, self.num_channels))
            resized_strips.append(self._resize_box(scaled_strip, (left, 0, right, len(strip)), len(strip)))
        return self._resize_box(np.concatenate(resized_strips), (0, top, self.width, bottom), self.height)

    def _resize_box(self, pixels: Array, box: Box, output_height: int) -> Array:
        """Resize the region `box` of `pixels` (H, W, C) to (output_height, self.width, C)."""
        size = (self.width, output_height)
        resample = Image.Resampling[self.interpolation.upper()]
        if pixels.shape[-1] == 3 and pixels.dtype == np.uint8:
            # For a small image, `Image.fromarray` and `np.asarray` would take longer than the resize.
            image = Image.frombytes("RGB", (pixels.shape[1], pixels.shape[0]), np.ascontiguousarray(pixels).data)
            resized = np.frombuffer(image.resize(size, resample, box).tobytes(), np.uint8)
            return resized.reshape(output_height, self.width, 3)
        channels = pixels.transpose(2, 0, 1)
        return np.dstack([np.asarray(Image.fromarray(channel).resize(size, resample, box)) for channel in channels])


def compute_resize_size(output_size: int, center_crop: float | None) -> int:
    """Compute the length to which the evaluation transform resizes the short edge, before it crops.

    Args:
        output_size: The edge length of the model's input.
        center_crop: The fraction of the short edge that the crop keeps, or None for no crop.

    Returns:
        The length in pixels, rounded down as in timm: 256 for an `output_size` of 224 and a `center_crop` of 0.875.
    """
    return math.floor(output_size / (center_crop or 1))


def compute_crop_box(width: int, height: int, output_size: int, center_crop: float, uses_squash_crop: bool) -> Box:
    """Compute the region of an image that torchvision's `Resize` followed by `CenterCrop` keeps.

    It rounds as those transforms do, so that an exported model sees the same pixels with either implementation.

    Args:
        width: The width of the image.
        height: The height of the image.
        output_size: The edge length of the model's input.
        center_crop: The fraction of the short edge that the crop keeps.
        uses_squash_crop: Whether the image is resized to a square, so that the crop keeps that fraction of each edge.

    Returns:
        The left, top, right and bottom of the region, in pixels of the image.
    """
    resize_size = compute_resize_size(output_size, center_crop)

    def compute_interval(length: int) -> tuple[float, float]:
        resized_length = resize_size if uses_squash_crop else int(resize_size * length / min(width, height))
        margin = round((resized_length - output_size) / 2)
        scale = length / resized_length
        return margin * scale, min(length, (margin + output_size) * scale)

    left, right = compute_interval(width)
    top, bottom = compute_interval(height)
    return left, top, right, bottom


def compute_relative_crop_boxes(aspect_ratios: Array, center_crop: float | None) -> NDArray[np.float32]:
    """Compute the region of `compute_crop_box` without its rounding, for images that are already resized.

    Args:
        aspect_ratios: The width divided by the height of each source image, of shape (N,).
        center_crop: The fraction of the short edge that the crop keeps. None keeps the largest central square.

    Returns:
        The top, left, height and width of each region as fractions of its image, of shape (N, 4).
    """
    aspect_ratios = aspect_ratios.astype(np.float32)
    extents = (center_crop or 1) * np.stack([aspect_ratios, 1 / aspect_ratios], axis=1).clip(max=1)
    return np.concatenate([(1 - extents) / 2, extents], axis=1, dtype=np.float32)


def can_convert_channels(input_channels: int, output_channels: int) -> bool:
    """Check whether `convert_channels` supports a conversion.

    Args:
        input_channels: The channel count of the image.
        output_channels: The channel count of the model.

    Returns:
        Whether the counts are equal, or are 1 and 3.
    """
    return input_channels == output_channels or {input_channels, output_channels} == {1, 3}


def convert_channels(pixels: Array, num_channels: int) -> Array:
    """Convert pixels between grayscale and RGB, preserving their dtype.

    Args:
        pixels: Values of shape (..., C).
        num_channels: The channel count of the result.

    Returns:
        Values of shape (..., num_channels). This is `pixels` itself if C equals `num_channels`.

    Raises:
        TwinviewError: If C differs from `num_channels` and the two are not 1 and 3.
    """
    input_channels = pixels.shape[-1]
    if input_channels == num_channels:
        return pixels
    if not can_convert_channels(input_channels, num_channels):
        raise TwinviewError(
            f"the image has {format_count(input_channels, 'channel')}, but the encoder expects {num_channels}"
        )
    if num_channels == 3:
        return pixels.repeat(3, axis=-1)
    luma: Array = (pixels * np.array(LUMA_WEIGHTS, np.float32)).sum(-1, keepdims=True)
    if pixels.dtype.kind != "f":
        luma = luma.round()
    return luma.astype(pixels.dtype)

"""Array operations that the decoders share: size limits, channel layout, EXIF orientation and alpha compositing."""

import math
from typing import NamedTuple

import numpy as np

from twinview.errors import TwinviewError
from twinview.utils.typing import Array

# The pixel limit admits 200-megapixel phones, 400-megapixel pixel-shift cameras, and A3 pages scanned at 1,200 dpi.
MAX_PIXELS = 500_000_000
# The limit on pixels times channels admits an RGBA image of `MAX_PIXELS`.
MAX_VALUES = 4 * MAX_PIXELS
# Large images are converted to float32 in strips of about this many values (1 MiB), which bounds the extra memory.
STRIP_VALUE_COUNT = 1 << 18
# An image is invisible on a white background if all its values are at least this fraction of the maximum.
NEAR_WHITE_THRESHOLD = 0.9
# An axis up to this long is taken for grayscale, RGB or RGBA channels.
MAX_COLOR_CHANNELS = 4
# An axis up to this long is taken for multispectral channels if it is the only one that short.
MAX_MULTISPECTRAL_CHANNELS = 16
# A longer axis holds channels only if both edges of the image are at least this many times as long.
MIN_EDGE_TO_CHANNEL_RATIO = 3
# Values of the EXIF Orientation tag. The first leaves the image as it is stored.
DEFAULT_ORIENTATION = 1
EXIF_ORIENTATIONS = range(1, 9)
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
VERTICALLY_FLIPPED_ORIENTATIONS = (3, 4, 7, 8)
HORIZONTALLY_FLIPPED_ORIENTATIONS = (2, 3, 6, 7)


class DecodedImage(NamedTuple):
    """One image in display orientation, at the bit depth of its source.

    Attributes:
        pixels: Values of shape (H, W, C). H and W are below `height` and `width` if the decoder downscaled the image.
        width: The width at full resolution.
        height: The height at full resolution.
        frame_count: The number of frames, slices or pages in the file. `pixels` is the first.
        modality_values: For a DICOM file whose `pixels` were scaled for display, its values (H, W, C) in modality
            units.
    """

    pixels: Array
    width: int
    height: int
    frame_count: int = 1
    modality_values: Array | None = None


def standardize_pixels(pixels: Array) -> Array:
    """Give pixels one channel axis, a numeric dtype and native byte order.

    Args:
        pixels: Values of shape (H, W, ...). Booleans become 0 and 255.

    Returns:
        Values of shape (H, W, C), without a copy where possible.
    """
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def wrap_pixels(pixels: Array) -> DecodedImage:
    """Wrap the output of a decoder that does not downscale.

    Args:
        pixels: Values of shape (H, W, ...), in display orientation.

    Returns:
        The image, with its pixels standardized to (H, W, C).
    """
    return DecodedImage(standardize_pixels(pixels), width=pixels.shape[1], height=pixels.shape[0])


def validate_image_size(width: int, height: int, num_channels: int = 1) -> None:
    """Check the dimensions of an image, if possible before its pixels are allocated.

    Args:
        width: The width in pixels.
        height: The height in pixels.
        num_channels: The number of values in each pixel.

    Raises:
        TwinviewError: If the image exceeds `MAX_PIXELS` or `MAX_VALUES`.
    """
    if width * height > MAX_PIXELS:
        raise TwinviewError(
            f"the image size {width:,} x {height:,} exceeds the limit of {MAX_PIXELS:,} pixels; split it into tiles"
        )
    if width * height * num_channels > MAX_VALUES:
        raise TwinviewError(
            f"the image size {width:,} x {height:,} with {num_channels} channels exceeds the limit of "
            f"{MAX_VALUES:,} values"
        )


def split_into_strips(pixels: Array) -> list[Array]:
    """Split an image horizontally, so that it can be converted to float piece by piece.

    Args:
        pixels: Values of shape (H, W, C).

    Returns:
        Views of consecutive rows, each of about `STRIP_VALUE_COUNT` values.
    """
    return np.array_split(pixels, min(len(pixels), math.ceil(pixels.size / STRIP_VALUE_COUNT)))


def parse_orientation(tag_value: object) -> int:
    """Parse an EXIF or TIFF Orientation tag.

    Args:
        tag_value: The tag's value, of any TIFF type.

    Returns:
        The orientation, from 1 to 8. An invalid value gives `DEFAULT_ORIENTATION`.
    """
    if isinstance(tag_value, bytes | tuple) and tag_value:
        tag_value = tag_value[0]
    for orientation in EXIF_ORIENTATIONS:
        if tag_value in (orientation, str(orientation)):
            return orientation
    return DEFAULT_ORIENTATION


def apply_exif_orientation(pixels: Array, orientation: int) -> Array:
    """Transpose and flip stored pixels to their display orientation.

    Args:
        pixels: Values of shape (H, W, C).
        orientation: The result of `parse_orientation`.

    Returns:
        A view of shape (H, W, C) or (W, H, C).
    """
    if orientation in TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    if orientation in VERTICALLY_FLIPPED_ORIENTATIONS:
        pixels = pixels[::-1]
    if orientation in HORIZONTALLY_FLIPPED_ORIENTATIONS:
        pixels = pixels[:, ::-1]
    return pixels


def remove_alpha(pixels: Array) -> Array:
    """Composite an image whose channel count implies an alpha channel.

    Args:
        pixels: Values of shape (H, W, ...). With 2 or 4 channels, the last is alpha.

    Returns:
        Standardized values of shape (H, W, C), without alpha.
    """
    pixels = standardize_pixels(pixels)
    return composite_alpha(pixels) if pixels.shape[-1] in (2, 4) else pixels


def composite_alpha(pixels: Array, is_premultiplied: bool = False) -> Array:
    """Composite an image over white, as a viewer does, or over black if it would be invisible on white.

    Args:
        pixels: Values of shape (H, W, C), with alpha as the last channel.
        is_premultiplied: Whether the color channels are already multiplied by alpha.

    Returns:
        Values of shape (H, W, C - 1), of the same dtype.
    """
    max_value = get_max_value(pixels)
    alpha = pixels[..., -1:]
    if alpha.min() == max_value or not alpha.any():  # Some encoders leave an unused alpha channel at zero.
        return pixels[..., :-1]
    over_white = _blend_with_background(pixels, max_value, is_premultiplied)
    if over_white.min() < NEAR_WHITE_THRESHOLD * max_value:
        return over_white
    return _blend_with_background(pixels, 0, is_premultiplied)


def get_max_value(pixels: Array) -> int:
    """Return the value of white and of full opacity.

    Args:
        pixels: Any array, of which only the dtype is used.

    Returns:
        The maximum of an integer dtype, and otherwise 1.
    """
    return int(np.iinfo(pixels.dtype).max) if pixels.dtype.kind in "iu" else 1


def _blend_with_background(pixels: Array, background: float, is_premultiplied: bool) -> Array:
    """Composite `pixels` over a constant, strip by strip, so that no float copy of the whole image is allocated."""
    max_value = get_max_value(pixels)
    output = np.empty(pixels[..., :-1].shape, pixels.dtype)
    strips = split_into_strips(pixels)
    for strip, output_strip in zip(strips, np.array_split(output, len(strips)), strict=True):
        opacity = strip[..., -1:].astype(np.float32) / max_value
        foreground = strip[..., :-1] if is_premultiplied else strip[..., :-1] * opacity
        blended = foreground + background * (1 - opacity)
        output_strip[...] = blended if max_value == 1 else blended.round().clip(0, max_value)
    return output


def convert_to_channels_last(array: Array) -> Array:
    """Validate that an array is one image, and move its channel axis to the end.

    Args:
        array: Values of shape (H, W), (H, W, C) or (C, H, W).

    Returns:
        A view of shape (H, W) or (H, W, C).

    Raises:
        TwinviewError: If the array is not a single image, is too large, or has an ambiguous channel axis.
    """
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
        raise TwinviewError(
            f"an array of shape {array.shape} and dtype {array.dtype} is not a single image; expected a non-empty "
            "numeric array of shape (H, W), (H, W, C) or (C, H, W)"
        )
    if array.ndim == 3:
        array = np.moveaxis(array, _find_channel_axis(array.shape), -1)
    validate_image_size(array.shape[1], array.shape[0], math.prod(array.shape[2:]))
    return array


def _find_channel_axis(shape: tuple[int, ...]) -> int:
    """Return 0 if an image of this shape is (C, H, W) and 2 if it is (H, W, C). Raise if both are plausible."""
    first, middle, last = shape
    if first != last:
        if middle in (first, last):  # The other two axes form a square.
            return 2 if middle == first else 0
        num_channels = min(first, last)
        outer_edge = max(first, last)
        short_edge = min(middle, outer_edge)
        is_color = num_channels <= MAX_COLOR_CHANNELS < outer_edge
        is_multispectral = num_channels <= MAX_MULTISPECTRAL_CHANNELS < short_edge
        if is_color or is_multispectral or MIN_EDGE_TO_CHANNEL_RATIO * num_channels <= short_edge:
            return 0 if first < last else 2
    raise TwinviewError(
        f"the channel axis of an array of shape {shape} is ambiguous: it could be (C, H, W) or (H, W, C); save it with "
        "tifffile.imwrite(path, array, metadata={'axes': 'CYX'}), or 'YXC' if the channels come last"
    )

"""HEIC, JPEG XL, JPEG 2000 and NumPy files, which Pillow does not read, or reads only at 8 bits."""

import io
from typing import BinaryIO

import numpy as np

from twinview.data.codecs.array_utils import (
    DecodedImage,
    composite_alpha,
    convert_to_channels_last,
    remove_alpha,
    validate_image_size,
    wrap_pixels,
)
from twinview.data.codecs.pillow import open_image_header
from twinview.errors import require_extra


def decode_heic(file: BinaryIO) -> DecodedImage:
    """Decode the primary image of a HEIC file, without registering pillow-heif as a Pillow plugin.

    Args:
        file: A seekable binary file.

    Returns:
        The image at its full bit depth, without alpha.

    Raises:
        TwinviewError: If the `heic` extra is not installed, or the image is too large.
    """
    with require_extra("heic", "Reading HEIC"):
        import pillow_heif

    image = pillow_heif.open_heif(file, convert_hdr_to_8bit=False)  # libheif applies the orientation.
    validate_image_size(*image.size)
    pixels = np.array(image)
    if image.has_alpha:
        pixels = composite_alpha(pixels, image.premultiplied_alpha)
    return wrap_pixels(pixels)


def decode_jpeg_xl_or_2000(file: BinaryIO) -> DecodedImage:
    """Decode the first frame of a JPEG XL or JPEG 2000 file with imagecodecs.

    Args:
        file: A seekable binary file, positioned at its start.

    Returns:
        The image at its full bit depth. A second or fourth channel is alpha at 8 bits, and data at more bits.

    Raises:
        TwinviewError: If the image is too large.
    """
    import imagecodecs

    content = file.read()
    if imagecodecs.jpegxl_check(content):
        pixels = imagecodecs.jpegxl_decode(content, index=0)
        validate_image_size(width=pixels.shape[1], height=pixels.shape[0])
    else:
        open_image_header(file)  # This validates the size before the pixels are allocated.
        pixels = imagecodecs.jpeg2k_decode(content)
    if pixels.dtype == np.uint8:
        pixels = remove_alpha(pixels)
    return wrap_pixels(pixels)


def decode_npy(file: BinaryIO) -> DecodedImage:
    """Load a `.npy` file that holds one image.

    Args:
        file: An in-memory file, or a file on disk. The latter is memory-mapped, so that an array above the size
            limit is rejected without being read.

    Returns:
        The image with its channels last.

    Raises:
        TwinviewError: If the array is not a single image, is too large, or has an ambiguous channel axis.
    """
    array = np.load(file) if isinstance(file, io.BytesIO) else np.load(file.name, mmap_mode="r")
    return wrap_pixels(convert_to_channels_last(array))

"""Decoding with Pillow, without changing its process-wide settings."""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

from twinview.data.codecs.array_utils import (
    DEFAULT_ORIENTATION,
    TRANSPOSED_ORIENTATIONS,
    DecodedImage,
    apply_exif_orientation,
    parse_orientation,
    remove_alpha,
    standardize_pixels,
    validate_image_size,
    wrap_pixels,
)
from twinview.data.codecs.jpeg import OversizedJpegFile, is_oversized_jpeg
from twinview.errors import TwinviewError
from twinview.utils.typing import Array

# An image above this many pixels (4096 x 4096) is reduced before it becomes an array, which bounds the memory.
MAX_UNREDUCED_PIXELS = 1 << 24
# The reduction leaves this many times the requested edge length, so that the final resize hides its box filter.
REDUCTION_MARGIN = 3
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# A Pillow plugin recognizes its format by this many bytes.
PLUGIN_PREFIX_BYTES = 16
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_BIT_DEPTH_OFFSET = 24
PNG_CHUNK_HEADER_BYTES = 8  # Length and type.
PNG_CHUNK_OVERHEAD_BYTES = 12  # Length, type and checksum.
PNG_METADATA_CHUNK_TYPES = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")


def open_image_header(file: BinaryIO) -> Image.Image:
    """Open an image lazily, as `PIL.Image.open` does, but with twinview's pixel limit in place of Pillow's.

    `PIL.Image.MAX_IMAGE_PIXELS` is below the resolution of real cameras. It applies to every thread of the process, so
    it is left unchanged, and the format plugins are called directly. The plugins for WebP and a few rare formats
    enforce that limit themselves.

    Args:
        file: A seekable binary file. It must stay open until the pixels are loaded.

    Returns:
        The image, with its header parsed.

    Raises:
        TwinviewError: If no plugin recognizes the file, or the image is too large.
    """
    if is_oversized_jpeg(file):
        file.seek(0)
        image: Image.Image = OversizedJpegFile(file)
    else:
        image = _open_with_plugins(file)
    validate_image_size(*image.size)
    return image


def _open_with_plugins(file: BinaryIO) -> Image.Image:
    file.seek(0)
    prefix = file.read(PLUGIN_PREFIX_BYTES)
    message = "not an image in a supported format"
    for format_name in _iterate_pillow_formats():
        create_image, accept_prefix = Image.OPEN[format_name]
        # By Pillow's convention, a plugin raises one of these exceptions for a file that is not in its format.
        with suppress(SyntaxError, IndexError, TypeError, struct.error):
            acceptance = accept_prefix is None or accept_prefix(prefix)
            if isinstance(acceptance, str):  # The plugin recognizes the format, but Pillow was built without it.
                message = acceptance
            elif acceptance:
                file.seek(0)
                return create_image(file, "")
    raise TwinviewError(message)


def _iterate_pillow_formats() -> Iterator[str]:
    """Yield the formats in the order of `PIL.Image.open`, which imports the rare plugins only if it needs them."""
    Image.preinit()
    loaded_formats = Image.ID.copy()
    yield from loaded_formats
    Image.init()
    yield from (format_name for format_name in Image.ID if format_name not in loaded_formats)


def decode_with_pillow(file: BinaryIO, prefix: bytes, min_size: int | None) -> DecodedImage:
    """Decode the first frame of a file in any format that Pillow reads.

    Args:
        file: A seekable binary file.
        prefix: The first bytes of the file, including its header.
        min_size: If set, a large image may be downscaled while it is decoded, but neither edge below this length.

    Returns:
        The image in grayscale or RGB, without alpha.

    Raises:
        TwinviewError: If the file is empty, its format is unknown, or the image is too large.
    """
    if not prefix:
        raise TwinviewError("an empty file")
    try:
        return _decode_first_frame(file, prefix, min_size)
    except ValueError as error:
        # Pillow limits the size of a PNG's metadata. The limit is process-wide, so the metadata is removed instead.
        if "MAX_TEXT_" not in str(error):
            raise
    file.seek(0)
    content = _strip_png_metadata(file.read())
    return _decode_first_frame(io.BytesIO(content), content, min_size)


def _decode_first_frame(file: BinaryIO, prefix: bytes, min_size: int | None) -> DecodedImage:
    image = open_image_header(file)
    if image.format == "PNG" and prefix[PNG_BIT_DEPTH_OFFSET] == 16:
        return _decode_16_bit_png(file, image)
    stored_size = image.size
    if min_size:
        image.draft(None, (min_size, min_size))
    is_transposed = read_orientation(image) in TRANSPOSED_ORIENTATIONS
    width, height = stored_size[::-1] if is_transposed else stored_size
    return DecodedImage(convert_pillow_image(image, min_size), width, height)


def _decode_16_bit_png(file: BinaryIO, image: Image.Image) -> DecodedImage:
    """Decode with imagecodecs, since Pillow keeps only the high byte of 16-bit color."""
    import imagecodecs

    file.seek(0)
    content = file.read()
    # Pillow may decode all pixels to look for EXIF data, so it is asked only if the chunk is present.
    orientation = read_orientation(image) if b"eXIf" in content else DEFAULT_ORIENTATION
    return wrap_pixels(apply_exif_orientation(remove_alpha(imagecodecs.png_decode(content)), orientation))


def _strip_png_metadata(content: bytes) -> bytes:
    """Remove a PNG's ICC profile and text chunks, except for the text chunk that holds EXIF data."""
    chunks = [PNG_SIGNATURE]
    offset = len(PNG_SIGNATURE)
    while offset + PNG_CHUNK_OVERHEAD_BYTES <= len(content):
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        end = offset + length + PNG_CHUNK_OVERHEAD_BYTES
        is_exif = content.startswith(b"Raw profile type exif", offset + PNG_CHUNK_HEADER_BYTES)
        if is_exif or chunk_type not in PNG_METADATA_CHUNK_TYPES:
            chunks.append(content[offset:end])
        offset = end
    return b"".join(chunks)


def convert_pillow_image(image: Image.Image, min_size: int | None = None) -> Array:
    """Load a PIL image, apply its EXIF orientation and composite its transparency.

    Args:
        image: An image in any mode.
        min_size: If set, a large 8-bit image may be downscaled, but neither edge below this length.

    Returns:
        Pixels of shape (H, W, C), where C is 1 or 3. Integer and float modes keep their bit depth.
    """
    image.load()
    # ImageOps.exif_transpose also serializes the EXIF data, which fails on any tag of an unexpected type.
    if (transpose := EXIF_TRANSPOSES.get(read_orientation(image))) is not None:
        image = image.transpose(transpose)
    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
        if image.mode == "I" and image.format == "PPM":  # Pillow widens these from 16 bits to 32.
            pixels = pixels.astype(np.uint16)
        return standardize_pixels(pixels)
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    if image.mode != mode:
        image = image.convert(mode)
    if min_size and image.width * image.height > MAX_UNREDUCED_PIXELS:
        image = image.reduce(max(1, min(image.size) // (REDUCTION_MARGIN * min_size)))
    return remove_alpha(np.asarray(image))


def read_orientation(image: Image.Image) -> int:
    """Read an image's EXIF orientation.

    Args:
        image: An open image.

    Returns:
        The orientation, from 1 to 8. A missing or corrupt tag gives `DEFAULT_ORIENTATION`.
    """
    try:
        tag_value = image.getexif().get(ExifTags.Base.Orientation, DEFAULT_ORIENTATION)
    except SyntaxError, struct.error:  # Pillow's errors for a corrupt EXIF block, which leaves the pixels intact.
        return DEFAULT_ORIENTATION
    return parse_orientation(tag_value)

"""The size of an image, from its header where the format allows it."""

import os
import re
from typing import BinaryIO

from twinview.data.codecs.array_utils import TRANSPOSED_ORIENTATIONS
from twinview.data.codecs.pillow import PNG_SIGNATURE, open_image_header, read_orientation
from twinview.data.codecs.registry import DECODERS, DICOM_SUFFIXES, MAX_SIGNATURE_BYTES, decode_image

# EXIF data that follows a PNG's pixels is searched for in this many bytes. Cameras write at most 64 KiB of it.
PNG_TRAILER_BYTES = 1 << 17
PNG_EXIF_PATTERN = re.compile(rb"eXIf|Raw profile type exif")
# The keys of `Image.info` under which Pillow stores what can hold an orientation and precedes the pixels.
PNG_EXIF_KEYS = {"exif", "Raw profile type exif", "XML:com.adobe.xmp"}


def read_display_size(file: BinaryIO, suffix: str) -> tuple[int, int]:
    """Get the size that `decode_image` returns. Only a format that Pillow does not read is decoded for it.

    Args:
        file: A seekable binary file.
        suffix: The file's suffix in lowercase, with the dot.

    Returns:
        The width and the height, after EXIF orientation.

    Raises:
        TwinviewError: If the format is unknown. For a corrupt file, the decoding libraries raise their own types.
    """
    file.seek(0)
    prefix = file.read(MAX_SIGNATURE_BYTES)
    if suffix in DICOM_SUFFIXES or any(signature.match(prefix) for signature in DECODERS):
        file.seek(0)
        decoded = decode_image(file, suffix)
        return decoded.width, decoded.height
    file.seek(max(0, file.seek(0, os.SEEK_END) - PNG_TRAILER_BYTES))
    may_have_trailing_exif = prefix.startswith(PNG_SIGNATURE) and PNG_EXIF_PATTERN.search(file.read())
    image = open_image_header(file)
    # Pillow decodes all pixels of a PNG to look for EXIF data after them, so it is asked only if there is some.
    if image.format == "PNG" and not may_have_trailing_exif and not PNG_EXIF_KEYS & image.info.keys():
        return image.size
    return (image.height, image.width) if read_orientation(image) in TRANSPOSED_ORIENTATIONS else image.size

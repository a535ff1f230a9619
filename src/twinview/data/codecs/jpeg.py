"""JPEG special cases: a fast path for small files, and files above Pillow's pixel limit."""

import io
import struct
from collections.abc import Iterator
from typing import IO

import simplejpeg
from PIL import Image, JpegImagePlugin

from twinview.data.codecs.array_utils import DecodedImage

JPEG_SIGNATURE = b"\xff\xd8"
START_OF_SCAN_MARKER = b"\xff\xda"
# The markers from 0xC0 to 0xCF start a frame, except for DHT, JPG and DAC (ITU-T T.81, Table B.1).
START_OF_FRAME_MARKERS = {bytes([0xFF, code]) for code in range(0xC0, 0xD0) if code not in (0xC4, 0xC8, 0xCC)}
# In a frame header, the height and the width follow the marker, the segment length and the sample precision.
FRAME_SIZE_OFFSET = 5
FRAME_SIZE_FORMAT = ">HH"
# The fast path cannot downscale, so it leaves images above this many pixels (4096 x 4096) to Pillow.
MAX_FAST_PATH_PIXELS = 1 << 24


def decode_simple_jpeg(content: bytes, min_size: int | None) -> DecodedImage | None:
    """Decode a small JPEG file with simplejpeg, since Pillow would spend most of its time parsing in Python.

    Args:
        content: The whole file.
        min_size: The edge length to which the caller allows the image to be downscaled.

    Returns:
        The pixels that Pillow would return. None if the file needs Pillow: it has EXIF data, is neither YCbCr nor
        grayscale, can be downscaled while it is decoded, or is corrupt.
    """
    # A search of the whole file would hold the GIL for far longer than a search of its metadata.
    metadata = content[: _find_scan_offset(content)]
    if b"Exif" in metadata or b"Orientation" in metadata:
        return None
    try:
        height, width, color_space, _ = simplejpeg.decode_jpeg_header(content)
        can_downscale = bool(min_size and min(height, width) >= 2 * min_size)
        if color_space not in ("YCbCr", "Gray") or can_downscale or height * width > MAX_FAST_PATH_PIXELS:
            return None
        return DecodedImage(simplejpeg.decode_jpeg(content, "GRAY" if color_space == "Gray" else "RGB"), width, height)
    except ValueError, KeyError:
        return None


def is_oversized_jpeg(file: IO[bytes]) -> bool:
    """Check whether a file needs `OversizedJpegFile`.

    Args:
        file: A seekable binary file in any format. Its position changes.

    Returns:
        Whether it is a JPEG image that Pillow would report as a decompression bomb.
    """
    file.seek(0)
    if Image.MAX_IMAGE_PIXELS is None or file.read(len(JPEG_SIGNATURE)) != JPEG_SIGNATURE:
        return False
    _, height, width = _read_frame_size(file)
    return height * width > Image.MAX_IMAGE_PIXELS


class OversizedJpegFile(JpegImagePlugin.JpegImageFile):
    """A JPEG image to which `PIL.Image.MAX_IMAGE_PIXELS` does not apply.

    Pillow checks that process-wide limit inside its JPEG header parser. This class has the parser read a copy of the
    file that declares 1 x 1 pixels, and then sets the true size. The pixels are decoded from the original file.
    """

    def _open(self) -> None:
        file = self.fp
        assert file is not None
        size_offset, height, width = _read_frame_size(file)
        file.seek(0)
        content = bytearray(file.read())
        struct.pack_into(FRAME_SIZE_FORMAT, content, size_offset, 1, 1)
        self.fp = io.BytesIO(content)
        super()._open()
        self.fp = file
        self._size = (width, height)


def _read_frame_size(file: IO[bytes]) -> tuple[int, int, int]:
    """Return the offset of the frame header's size fields, the height and the width. All are 0 if it is not found."""
    for marker, offset in _iterate_segments(file):
        if marker in START_OF_FRAME_MARKERS:
            file.seek(offset + FRAME_SIZE_OFFSET)
            return offset + FRAME_SIZE_OFFSET, int.from_bytes(file.read(2)), int.from_bytes(file.read(2))
    return 0, 0, 0


def _iterate_segments(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yield the marker and offset of each segment before the scan, skipping bytes between segments as Pillow does."""
    offset = len(JPEG_SIGNATURE)
    while True:
        file.seek(offset)
        header = file.read(4)
        marker = header[:2]
        if len(header) < 4 or marker == START_OF_SCAN_MARKER:
            return
        if _is_segment_marker(marker):
            yield marker, offset
            offset += 2 + int.from_bytes(header[2:])
        else:
            offset += 1


def _find_scan_offset(content: bytes) -> int:
    """Return the offset at which the metadata ends, or the file's length if its segments are irregular."""
    offset = len(JPEG_SIGNATURE)
    while (marker := content[offset : offset + 2]) != START_OF_SCAN_MARKER:
        if not _is_segment_marker(marker):
            return len(content)
        offset += 2 + int.from_bytes(content[offset + 2 : offset + 4])
    return offset


def _is_segment_marker(marker: bytes) -> bool:
    return b"\xff\xc0" <= marker <= b"\xff\xfe"

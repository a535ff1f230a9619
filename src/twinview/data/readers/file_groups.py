"""The group that the boxes of one image, or the frames of one video, share."""

import os
import posixpath
from typing import BinaryIO

import xxhash

from twinview.utils.csv_io import escape_non_utf8

# A file is represented by its size and by this many bytes from each end, since a video may have gigabytes.
SAMPLE_BYTES = 1 << 14


def compute_file_group(name: str, file: BinaryIO) -> str:
    """Name the group of a file's samples.

    A model recognizes the groups that it was trained on by their names. So the name must not depend on the directory
    that the file was read from, and must tell train/1.mp4 from test/1.mp4.

    Args:
        name: The file's name or path.
        file: Its seekable binary content.

    Returns:
        The name without directories, and a hash of the content, such as "1.mp4:9f86d081".
    """
    size = file.seek(0, os.SEEK_END)
    hasher = xxhash.xxh32(str(size).encode())
    for offset in (0, max(0, size - SAMPLE_BYTES)):
        file.seek(offset)
        hasher.update(file.read(SAMPLE_BYTES))
    return f"{escape_non_utf8(posixpath.basename(name.replace(os.sep, '/')))}:{hasher.hexdigest()}"

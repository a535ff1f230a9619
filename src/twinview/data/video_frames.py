"""Video frames as samples. `clip.mp4#t=1.5` identifies one by its time, in the syntax of W3C Media Fragments."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing

from twinview.data.codecs.video import TIME_DECIMALS, FrameReader
from twinview.data.storage.files import StorageError, StoredFile
from twinview.errors import TwinviewError
from twinview.utils.typing import Array

FRAME_FRAGMENT_PATTERN = re.compile(r"t=\d+(\.\d+)?", re.ASCII)


def format_frame_path(video_path: str, seconds: float) -> str:
    """Build the identifier of a frame.

    Args:
        video_path: The video.
        seconds: The frame's time from the start of the video.

    Returns:
        Text such as `clip.mp4#t=1.5`.
    """
    return f"{video_path}#t={seconds:.{TIME_DECIMALS}f}".rstrip("0").removesuffix(".")


def read_frames(file: StoredFile, fragments: Sequence[str]) -> Iterator[Array | Exception]:
    """Decode frames of a video. If their times ascend, that takes one pass.

    Args:
        file: The video.
        fragments: Texts that match `FRAME_FRAGMENT_PATTERN`.

    Yields:
        For each fragment, RGB pixels of shape (H, W, 3), or an error if the frame is missing or corrupt.
    """
    with file.open() as stream, closing(FrameReader(stream)) as reader:
        for fragment in fragments:
            try:
                yield reader.read_frame(float(fragment.removeprefix("t=")))
            except StorageError:
                raise
            except TwinviewError as error:
                yield error

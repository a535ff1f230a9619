"""Video decoding with PyAV. A frame is addressed by its presentation time, in seconds from the start of the stream."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from twinview.data.codecs.array_utils import validate_image_size
from twinview.data.codecs.registry import get_suffix
from twinview.errors import TwinviewError, require_extra
from twinview.utils.typing import Array

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".mts", ".m2ts", ".ts")
# FFmpeg selects a demuxer by content, and those of playlists would open the files and URLs that a playlist names.
ALLOWED_DEMUXERS = "mov,matroska,avi,asf,flv,mpegts"
# Times are written with this many decimals, and compared at that precision.
TIME_DECIMALS = 6
TIME_TOLERANCE_SECONDS = 10.0**-TIME_DECIMALS
# A frame up to this far ahead is reached by decoding. A seek restarts at a keyframe, which may be seconds earlier.
MAX_DECODE_AHEAD_SECONDS = 5.0
# Some demuxers seek past the requested time. The seek is then repeated from this far before it, doubling each time.
INITIAL_SEEK_MARGIN_SECONDS = 1.0
# A file is truncated if its packets end this long before its declared duration.
MAX_MISSING_SECONDS = 1.0
MICROSECONDS_PER_SECOND = 1_000_000  # The unit of a container's start time and duration.
# Pairs of a frame's time and the frame. A frame of None marks a packet that could not be decoded.
TimedFrames = Iterator[tuple[float, "VideoFrame | None"]]


class VideoIndex(NamedTuple):
    """The frames of a video.

    Attributes:
        times: The time of each frame, in ascending order, of shape (N,).
        is_truncated: Whether the file ends before the duration that it declares.
    """

    times: Array
    is_truncated: bool


def has_video_suffix(filename: str) -> bool:
    """Check whether a file is named like a video.

    Args:
        filename: A file name or path. In a URL, a query may follow the suffix.

    Returns:
        Whether its suffix, in any letter case, is that of a supported format.
    """
    if get_suffix(filename) in VIDEO_SUFFIXES:
        return True
    # A name with a fragment is that of one frame.
    return "?" in filename and "#" not in filename and get_suffix(filename.partition("?")[0]) in VIDEO_SUFFIXES


def require_video_extra() -> None:
    """Raise TwinviewError, with the command that installs it, if PyAV is missing."""
    with require_extra("video", "Reading video"):
        import av  # noqa: F401


def index_video(file: BinaryIO) -> VideoIndex:
    """List a video's frames from the timestamps of its packets, without decoding them.

    Args:
        file: A seekable binary file.

    Returns:
        The frames from the first keyframe on, since earlier ones cannot be decoded.

    Raises:
        TwinviewError: If the file is not a video, or has no frame.
    """
    container, stream = _open_video(file)
    with container:
        times: list[float] = []
        end_seconds = 0.0
        for packet in _read_intact_packets(container):
            if (timestamp := _get_timestamp(packet, container)) is None or packet.is_corrupt:
                continue
            # The declared duration is that of the longest stream, which may be the audio.
            end_seconds = max(end_seconds, (timestamp + (packet.duration or 0)) * float(packet.time_base))
            if packet.stream_index == stream.index and not packet.is_discard and (times or packet.is_keyframe):
                times.append(_convert_to_seconds(timestamp, stream))
            elif packet.stream_index == stream.index and packet.is_keyframe:  # It precedes the start of an edit list.
                times.append(-math.inf)
        declared_seconds = (container.duration or 0) / MICROSECONDS_PER_SECOND
    # The leading B-frames of the first keyframe refer to a frame that the file lacks.
    frame_times = np.unique([time for time in times if time >= max(0, times[0])])
    if len(frame_times) == 0:
        raise TwinviewError("the video has no frames")
    return VideoIndex(frame_times, is_truncated=declared_seconds - end_seconds > MAX_MISSING_SECONDS)


class FrameReader:
    """Decodes the frames of one video by time. It holds one frame, and seeks only to go backward or far ahead.

    Args:
        file: A seekable binary file, which must stay open until `close`.

    Raises:
        TwinviewError: If the file is not a video.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._container, self._stream = _open_video(file)
        self._frames = self._decode_frames()
        self._position_seconds = -math.inf  # The time of the last item that was taken from `_frames`.

    def close(self) -> None:
        """Release the decoder."""
        self._container.close()

    def read_frame(self, seconds: float) -> Array:
        """Decode the first frame at or after a time.

        Args:
            seconds: The time from the start of the video.

        Returns:
            8-bit RGB pixels of shape (H, W, 3), in display orientation.

        Raises:
            TwinviewError: If the video ends earlier, or the frame is corrupt.
        """
        min_seconds = seconds - TIME_TOLERANCE_SECONDS
        is_behind = self._position_seconds >= min_seconds
        if is_behind or seconds - max(0, self._position_seconds) > MAX_DECODE_AHEAD_SECONDS:
            self._seek_to_keyframe(min_seconds)
        has_lost_frames = False
        for time, frame in self._frames:
            if frame is None:
                has_lost_frames = True
                continue
            self._position_seconds = time
            if time < min_seconds:
                continue
            # A later frame must not stand in for one that was lost.
            if frame.is_corrupt or (has_lost_frames and time > seconds + TIME_TOLERANCE_SECONDS):
                raise TwinviewError("the frame is corrupt")
            return _convert_to_display_pixels(frame)
        self._position_seconds = math.inf
        raise TwinviewError("the frame is corrupt" if has_lost_frames else "the video ends before this time")

    def _seek_to_keyframe(self, seconds: float) -> None:
        """Position `_frames` so that it yields every frame from `seconds` on."""
        import av

        margin_seconds = 0.0
        while margin_seconds < seconds:
            offset = round((seconds - margin_seconds) / float(self._stream.time_base))
            with suppress(av.FFmpegError):  # A truncated file may lack its index.
                self._container.seek((self._stream.start_time or 0) + offset, stream=self._stream)
                self._frames = self._decode_frames()
                # Decoding from a keyframe gives that keyframe first, or frames that depend on an earlier one.
                time = next((time for time, frame in self._frames if frame is not None and frame.key_frame), math.inf)
                if time < seconds:
                    self._position_seconds = time
                    return
            margin_seconds = max(INITIAL_SEEK_MARGIN_SECONDS, 2 * margin_seconds)
        self._container.close()
        self._container, self._stream = _open_video(self._file)
        self._frames = self._decode_frames()
        self._position_seconds = -math.inf

    def _decode_frames(self) -> TimedFrames:
        """Decode from the demuxer's position to the end of the file."""
        import av

        # A decoder outputs each frame `video_delay` packets late. That dates a frame that has no timestamp of its own.
        decode_timestamps = deque[int](maxlen=self._stream.video_delay + 1)
        for packet in _read_intact_packets(self._container, self._stream):
            if packet.dts is not None:
                decode_timestamps.append(packet.dts)
            try:
                frames = self._stream.decode(packet)
            except av.FFmpegError:
                yield math.nan, None
                continue
            for frame in frames:
                timestamp = frame.pts
                if not _has_presentation_times(self._container):
                    timestamp = decode_timestamps.popleft() if decode_timestamps else None
                if timestamp is not None:
                    yield _convert_to_seconds(timestamp, self._stream), frame


def _open_video(file: BinaryIO) -> tuple[InputContainer, VideoStream]:
    require_video_extra()
    import av

    file.seek(0)
    try:
        container = av.open(file, "r", container_options={"format_whitelist": ALLOWED_DEMUXERS})
    except (av.FFmpegError, EOFError) as error:
        raise TwinviewError("not a video in a supported format, or truncated before its index") from error
    # Cover art is stored as a video stream of one frame.
    streams = [
        stream for stream in container.streams.video if av.stream.Disposition.attached_pic not in stream.disposition
    ]
    if not streams:
        container.close()
        raise TwinviewError("the file has no video stream")
    return container, streams[0]


def _read_intact_packets(container: InputContainer, *streams: VideoStream) -> Iterator[Packet[Any]]:
    """Yield the packets of `streams`, or of all streams, up to the end of the file or of its intact part."""
    import av

    with suppress(av.InvalidDataError, av.EOFError):
        yield from container.demux(*streams)


def _has_presentation_times(container: InputContainer) -> bool:
    """Check for a format other than AVI, for which FFmpeg guesses presentation times, often out of order."""
    return container.format.name != "avi"


def _get_timestamp(packet: Packet[Any], container: InputContainer) -> int | None:
    return packet.pts if _has_presentation_times(container) else packet.dts


def _convert_to_seconds(timestamp: int, stream: VideoStream) -> float:
    return (timestamp - (stream.start_time or 0)) * float(stream.time_base)


def _convert_to_display_pixels(frame: VideoFrame) -> Array:
    """Convert a frame to RGB, and apply the rotation and the reflection of its display matrix."""
    validate_image_size(frame.width, frame.height)
    pixels = frame.to_ndarray(format="rgb24", threads=1)  # The caller decodes on all cores already.
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    # The matrix maps the stored point (x, y) to (a x + c y, b x + d y).
    a, b, _, c, d, *_ = np.frombuffer(matrix, np.int32).tolist()
    if abs(b) > abs(a):
        return pixels.swapaxes(0, 1)[:: -1 if b < 0 else 1, :: -1 if c < 0 else 1]
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]

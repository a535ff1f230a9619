"""Listing and decoding the frames of a video."""

import io
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest
from helpers.videos import create_numbered_frame, read_frame_number, write_video

from twinview.data.codecs.video import FrameReader, index_video
from twinview.errors import TwinviewError

FRAME_COUNT = 160
ENCODINGS = {
    "h264.mp4": {},
    "open-gop.mp4": {"options": {"x264-params": "open-gop=1"}},
    "ntsc.mov": {"rate": Fraction(30000, 1001)},
    "h264.mkv": {},
    "h264.ts": {},
    "h264.flv": {},
    "h264.avi": {},
    "mpeg4.avi": {"codec": "mpeg4"},
    "vp8.webm": {"codec": "libvpx", "options": {"deadline": "realtime"}},
    "wmv2.wmv": {"codec": "wmv2", "options": {"bf": "0"}},
}


def read_numbers(content, times):
    with closing(FrameReader(io.BytesIO(content))) as reader:
        return [read_frame_number(reader.read_frame(round(seconds, 6))) for seconds in times]


@pytest.mark.parametrize("name", ENCODINGS)
def test_frame_reader_returns_indexed_frames_in_any_order(name, tmp_path):
    content = write_video(tmp_path / name, range(FRAME_COUNT), **ENCODINGS[name]).read_bytes()
    times, is_truncated = index_video(io.BytesIO(content))
    assert not is_truncated
    assert times == pytest.approx(np.arange(FRAME_COUNT) / float(ENCODINGS[name].get("rate", 10)))
    numbers = [*range(FRAME_COUNT), *np.random.default_rng(0).integers(FRAME_COUNT, size=40), 5, 5, 0]
    assert read_numbers(content, times[numbers]) == numbers


def test_index_video_follows_variable_frame_rate(tmp_path):
    ticks = [0, 1, 2, 30, 31, 90, 95, 200]
    content = write_video(tmp_path / "clip.mp4", ticks).read_bytes()
    times, _ = index_video(io.BytesIO(content))
    assert times == pytest.approx(np.divide(ticks, 10))
    assert read_numbers(content, [20, 3, 2.5, 9.5]) == [7, 3, 3, 6]


def test_index_video_omits_frames_that_edit_list_hides(tmp_path):
    """A clip that was trimmed without encoding it again starts with frames that have negative times."""
    content = write_video(tmp_path / "clip.mp4", range(-5, 20)).read_bytes()
    times, _ = index_video(io.BytesIO(content))
    assert read_numbers(content, times) == list(range(5, 25))


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_frame_reader_applies_display_matrix(degrees, is_mirrored, tmp_path):
    path = write_video(tmp_path / "clip.mp4", [0], first_number=3, display={"degrees": degrees, "hflip": is_mirrored})
    expected = np.rot90(create_numbered_frame(3), degrees // 90)[:, :: -1 if is_mirrored else 1]
    with path.open("rb") as file, closing(FrameReader(file)) as reader:
        np.testing.assert_array_equal(reader.read_frame(0) > 127, expected > 127)


@pytest.mark.parametrize(("name", "muxer_options"), [("clip.mp4", {"movflags": "faststart"}), ("clip.mkv", None)])
def test_index_video_lists_intact_part_of_truncated_file(name, muxer_options, tmp_path):
    content = write_video(tmp_path / name, range(FRAME_COUNT), muxer_options=muxer_options).read_bytes()
    content = content[: len(content) * 2 // 3]
    times, is_truncated = index_video(io.BytesIO(content))
    assert is_truncated
    assert 20 < len(times) < FRAME_COUNT
    assert read_numbers(content, times) == (times * 10).round().tolist()
    with pytest.raises(TwinviewError, match=r"ends before|corrupt"):
        read_numbers(content, [15.9])


def test_frame_reader_does_not_substitute_next_frame_for_corrupt_one(tmp_path):
    path = write_video(tmp_path / "clip.mp4", range(6), options={"g": "1"})
    with av.open(path) as container:
        offset = [packet.pos for packet in container.demux()][3]
    content = bytearray(path.read_bytes())
    content[offset : offset + 8] = b"\xff" * 8
    assert read_numbers(content, [0.2, 0.4]) == [2, 4]
    with pytest.raises(TwinviewError, match="corrupt"):
        read_numbers(content, [0.3])


def test_index_video_rejects_mp4_without_index(tmp_path):
    content = write_video(tmp_path / "clip.mp4", range(20)).read_bytes()
    with pytest.raises(TwinviewError, match="truncated before its index"):
        index_video(io.BytesIO(content[: len(content) // 2]))


def test_index_video_does_not_follow_playlist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "clip.mp4", range(3))
    with pytest.raises(TwinviewError, match="not a video"):
        index_video(io.BytesIO(b"ffconcat version 1.0\nfile clip.mp4\n"))

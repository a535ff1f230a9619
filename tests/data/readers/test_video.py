"""Videos as a source of frames."""

import shutil
import sys

import numpy as np
import pytest
from helpers.synthetic_data import create_smooth_image, write_image
from helpers.videos import read_frame_number, write_video
from hypothesis import given
from hypothesis import strategies as st

from twinview.data.codecs.video import FrameReader
from twinview.data.factory import load_dataset
from twinview.data.readers.video import select_frame_times
from twinview.errors import TwinviewError


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    write_video(directory / "cat" / "1.mp4", range(25))
    write_video(directory / "dog" / "1.mp4", range(12), first_number=100)
    return directory


def read_numbers(dataset):
    return [read_frame_number(image.pixels) for image in dataset.read_images(range(len(dataset)))]


def test_video_directory_gives_labeled_groups_at_one_frame_per_second(video_directory):
    dataset = load_dataset(video_directory)
    assert dataset.paths == ["cat/1.mp4#t=0", "cat/1.mp4#t=1", "cat/1.mp4#t=2", "dog/1.mp4#t=0", "dog/1.mp4#t=1"]
    assert dataset.labels == ["cat"] * 3 + ["dog"] * 2
    assert dataset.encode_groups().tolist() == [0, 0, 0, 1, 1]
    assert read_numbers(dataset) == [0, 10, 20, 100, 110]


@pytest.mark.parametrize(("fps", "expected"), [(0.1, [0]), (1.5, [0, 7, 14, 20]), (60, list(range(25)))])
def test_video_file_is_sampled_at_fps(fps, expected, video_directory):
    assert read_numbers(load_dataset(video_directory / "cat" / "1.mp4", fps=fps)) == expected


@given(st.sets(st.integers(0, 500), min_size=1), st.sampled_from([1, 2, 3, 10, 30]))
def test_select_frame_times_matches_integer_reference(ticks, fps):
    expected = {}
    for tick in sorted(ticks):
        expected.setdefault(tick * fps // 30, tick / 30)
    assert select_frame_times(np.array(sorted(ticks)) / 30, fps).tolist() == list(expected.values())


def test_listing_videos_decodes_no_frame(video_directory, monkeypatch):
    monkeypatch.delattr(FrameReader, "_decode_frames")
    assert len(load_dataset(video_directory, fps=5)) == 19


def test_videos_are_read_from_archive(video_directory, tmp_path):
    archive = shutil.make_archive(tmp_path / "videos", "zip", video_directory)
    assert read_numbers(load_dataset(archive)) == [0, 10, 20, 100, 110]


def test_manifest_of_videos_keeps_its_groups(video_directory, tmp_path):
    manifest = tmp_path / "videos.csv"
    manifest.write_text(f"path,label,group\n{video_directory}/cat/1.mp4,a,site\n{video_directory}/dog/1.mp4,b,\n")
    dataset = load_dataset(manifest)
    assert dataset.labels == list("aaabb")
    assert dataset.groups == ["site"] * 3 + load_dataset(video_directory).groups[3:]


def test_videos_among_images_are_read_only_with_fps(video_directory, tmp_path, caplog):
    directory = shutil.copytree(video_directory, tmp_path / "mixed")
    write_image(directory / "cat" / "a.png", create_smooth_image())
    dataset = load_dataset(directory)
    assert dataset.paths == ["cat/a.png"]
    assert list(dataset.excluded_files) == ["cat/1.mp4", "dog/1.mp4"]
    assert "Pass fps=1" in caplog.text
    assert len(load_dataset(directory, fps=1)) == 6


def test_unreadable_and_truncated_videos_are_listed(tmp_path):
    (tmp_path / "broken.mp4").write_bytes(b"text")
    with pytest.raises(TwinviewError, match=r"broken\.mp4: not a video"):
        load_dataset(tmp_path)
    path = write_video(tmp_path / "cut.mkv", range(160))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    dataset = load_dataset(tmp_path)
    assert list(dataset.excluded_files) == ["broken.mp4", "cut.mkv"]
    assert "truncated" in dataset.excluded_files["cut.mkv"]
    assert read_numbers(dataset)[:3] == [0, 10, 20]


@pytest.mark.parametrize("fps", [0, -1, float("nan")])
def test_invalid_fps_is_refused(fps, video_directory):
    with pytest.raises(TwinviewError, match="`fps` must"):
        load_dataset(video_directory, fps=fps)


def test_video_without_pyav_names_the_extra(video_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(TwinviewError, match='"video" extra'):
        load_dataset(video_directory)

"""The image cache, and the worker processes that fill it."""

import shutil
import sys
from pathlib import Path
from subprocess import PIPE
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from helpers.synthetic_data import create_smooth_image, write_image, write_smooth_images

import twinview
from twinview.data import decoded_dataset, parallel_decoder
from twinview.data.decoded_dataset import load_decoded_dataset
from twinview.data.factory import load_dataset
from twinview.data.preprocessing import Preprocessing
from twinview.data.storage.files import LocalFile

PREPROCESSING = Preprocessing(24, 32, 3)  # The size of the test images, so that decoding returns them unchanged.
# Starts worker processes, prints a line, and blocks.
BLOCKING_DECODER_PROGRAM = """
import sys
import numpy as np
from twinview.data import parallel_decoder
from twinview.data.factory import load_dataset
from twinview.data.preprocessing import Preprocessing

parallel_decoder.MIN_IMAGES_FOR_PROCESSES = 1
parallel_decoder.IDLE_WORKER_TIMEOUT_SECONDS = 600
decoder = parallel_decoder.ParallelDecoder(load_dataset(sys.argv[1]), Preprocessing(8, 8, 3), worker_count=2)
for _ in decoder.decode_chunks(np.arange(20)):
    print(flush=True)
    input()
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TWINVIEW_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def cached_image_directory(tmp_path):
    """Six images that are already in the cache."""
    directory = write_smooth_images(tmp_path / "images", 6)
    decode_directory(directory)
    return directory


@pytest.fixture
def read_paths(monkeypatch):
    """A list that receives the path of each file that this process reads."""
    paths = []
    read_if_small = LocalFile.read_if_small

    def record_read(file):
        paths.append(Path(file.name).name)
        return read_if_small(file)

    monkeypatch.setattr(LocalFile, "read_if_small", record_read)
    return paths


def decode_directory(directory, **options):
    return load_decoded_dataset(load_dataset(directory), PREPROCESSING, **options)


def read_all_pixels(decoded):
    return decoded[np.arange(len(decoded))]


def assert_images_have_seeds(decoded, seeds):
    np.testing.assert_array_equal(read_all_pixels(decoded), [create_smooth_image(seed) for seed in seeds])


def test_load_decoded_dataset_does_not_read_unchanged_files(cached_image_directory, read_paths):
    assert_images_have_seeds(decode_directory(cached_image_directory), range(6))
    assert read_paths == []


def test_load_decoded_dataset_reads_only_changed_files(cached_image_directory, read_paths):
    (cached_image_directory / "001.png").unlink()
    write_image(cached_image_directory / "003.png", create_smooth_image(30))
    write_image(cached_image_directory / "009.png", create_smooth_image(9))
    assert_images_have_seeds(decode_directory(cached_image_directory), [0, 2, 30, 4, 5, 9])
    assert sorted(read_paths) == ["003.png", "009.png"]


def test_load_decoded_dataset_recognizes_copied_files_by_content(cached_image_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(Preprocessing, "__call__", lambda *_: pytest.fail("An image was decoded again."))
    assert_images_have_seeds(decode_directory(shutil.copytree(cached_image_directory, tmp_path / "copy")), range(6))


def test_load_decoded_dataset_replaces_corrupt_cache_files(cached_image_directory, cache_directory):
    for path in cache_directory.rglob("*.rows"):
        path.write_bytes(bytes(path.stat().st_size))
    assert_images_have_seeds(decode_directory(cached_image_directory), range(6))


def test_load_decoded_dataset_decodes_on_demand_without_disk_space_or_memory(tmp_path, monkeypatch, caplog):
    full_disk = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full_disk)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=0))
    decoded = decode_directory(write_smooth_images(tmp_path / "images", 5))
    assert "GB of decoded images" in caplog.text
    np.testing.assert_array_equal(decoded[np.array([3, 0])], [create_smooth_image(3), create_smooth_image(0)])


def test_worker_processes_decode_like_threads(tmp_path, monkeypatch, read_paths):
    directory = write_smooth_images(tmp_path / "images", 20)
    (directory / "004.png").write_bytes(b"")
    expected = decode_directory(directory, use_cache=False)
    # After the move, some images are cached but recognizable only by their content.
    load_decoded_dataset(load_dataset(directory).select_subset(range(5, 12)), PREPROCESSING)
    moved_directory = shutil.move(directory, tmp_path / "moved")
    monkeypatch.setattr(parallel_decoder, "MIN_IMAGES_FOR_PROCESSES", 1)
    monkeypatch.setattr(decoded_dataset, "get_core_count", lambda: 2)
    read_paths.clear()

    actual = decode_directory(moved_directory)
    assert read_paths == []
    assert list(actual.skipped) == ["004.png"]
    assert actual.skipped == expected.skipped
    np.testing.assert_array_equal(actual.metadata, expected.metadata)
    np.testing.assert_array_equal(read_all_pixels(actual), read_all_pixels(expected))


def test_worker_processes_exit_when_parent_is_killed(tmp_path):
    command = [sys.executable, "-c", BLOCKING_DECODER_PROGRAM, write_smooth_images(tmp_path / "images", 20)]
    with psutil.Popen(command, stdin=PIPE, stdout=PIPE) as parent:
        parent.stdout.readline()
        assert len(parent.children()) >= 2
        parent.kill()
        parent.wait()
        parent.communicate(timeout=60)  # The pipe closes when the last worker has exited.


def test_cache_command_lists_decoded_images(cached_image_directory):
    (entry,) = twinview.cache()["entries"]
    assert entry["source"] == str(cached_image_directory)
    assert entry["bytes"] > 6 * PREPROCESSING.nbytes


def test_cache_command_clears_decoded_images(cached_image_directory):
    twinview.cache(clear=True)
    assert twinview.cache()["entries"] == []

"""Named benchmarks, read from miniature files in their original formats."""

import pickle

import numpy as np
import pytest
import scipy.io
import torchvision
from helpers.dataset_files import create_files
from helpers.synthetic_data import create_smooth_image

from twinview import TwinviewError
from twinview.data.factory import load_dataset

IMAGE_32 = create_smooth_image(0, 32, 32)
IMAGE_96 = create_smooth_image(0, 96, 96)


@pytest.fixture(autouse=True)
def datasets_directory(tmp_path, monkeypatch):
    """An empty download directory. Downloads fail, and any file passes torchvision's checksum."""

    def reject_request(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setenv("TWINVIEW_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torchvision.datasets.utils, "_get_redirect_url", reject_request)
    monkeypatch.setattr(torchvision.datasets.utils, "_urlretrieve", reject_request)
    monkeypatch.setattr(torchvision.datasets.utils, "check_md5", lambda *args, **kwargs: True)
    return tmp_path / "datasets"


@pytest.fixture
def stl10_images(datasets_directory):
    directory = datasets_directory / "stl10" / "stl10_binary"
    directory.mkdir(parents=True)
    for split in ("train", "test", "unlabeled"):
        (directory / f"{split}_X.bin").write_bytes(IMAGE_96.transpose(2, 1, 0).tobytes())
        (directory / f"{split}_y.bin").write_bytes(bytes([2]))
    (directory / "class_names.txt").write_text("airplane\nbird\n")
    return load_dataset("stl10")


def write_cifar_files(directory, batch_filenames, metadata_filename, key_prefix):
    directory.mkdir(parents=True)
    batch = {"data": IMAGE_32.transpose(2, 0, 1).reshape(1, -1), f"{key_prefix}labels": [1]}
    for filename in batch_filenames:
        (directory / filename).write_bytes(pickle.dumps(batch))
    (directory / metadata_filename).write_bytes(pickle.dumps({f"{key_prefix}label_names": ["plane", "car"]}))


def assert_last_test_image(images, expected_pixels, expected_label):
    np.testing.assert_array_equal(images.read_image(len(images) - 1).pixels, expected_pixels)
    assert images.labels[-1] == expected_label
    assert images.splits[-1] == "test"


def test_cifar10_gives_pixels_and_class_names(datasets_directory):
    batch_filenames = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    write_cifar_files(datasets_directory / "cifar10" / "cifar-10-batches-py", batch_filenames, "batches.meta", "")
    assert_last_test_image(load_dataset("cifar10"), IMAGE_32, "car")


def test_cifar100_gives_pixels_and_fine_class_names(datasets_directory):
    write_cifar_files(datasets_directory / "cifar100" / "cifar-100-python", ["train", "test"], "meta", "fine_")
    assert_last_test_image(load_dataset("cifar100"), IMAGE_32, "car")


def test_svhn_gives_pixels_and_digits(datasets_directory):
    (datasets_directory / "svhn").mkdir(parents=True)
    content = {"X": np.stack([IMAGE_32] * 2, axis=-1), "y": np.array([[3], [10]])}  # SVHN stores the digit 0 as 10.
    for split in ("train", "test"):
        scipy.io.savemat(datasets_directory / "svhn" / f"{split}_32x32.mat", content)
    assert_last_test_image(load_dataset("svhn"), IMAGE_32, "0")


def test_stl10_gives_pixels_and_class_names(stl10_images):
    assert_last_test_image(stl10_images, IMAGE_96, "bird")


def test_stl10_pretrains_on_unlabeled_split_only(stl10_images):
    assert stl10_images.select_pretraining_images().paths == ["unlabeled/0"]


def test_imagenette_is_read_as_directory(datasets_directory):
    root = datasets_directory / "imagenette" / "imagenette2-320"
    create_files(root, "train/n01440764/a.JPEG", "val/n01440764/b.JPEG")
    assert load_dataset("imagenette").splits == ["train", "val"]


def test_download_error_names_archive_and_directory(datasets_directory):
    with pytest.raises(TwinviewError, match=f"cifar-10-python.tar.gz in {datasets_directory}"):
        load_dataset("cifar10")

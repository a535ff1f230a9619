"""Named datasets with HF_HUB_OFFLINE set. Every download function is mocked, so no request is sent."""

import tarfile

import pytest
from helpers.mock_downloads import enable_offline_mode, mock_downloads
from helpers.synthetic_data import create_smooth_image, write_image

from twinview import TwinviewError
from twinview.data.factory import load_dataset
from twinview.data.readers.torchvision_datasets import ARCHIVE_FILENAMES


@pytest.fixture
def download(monkeypatch, tmp_path):
    mock = mock_downloads(monkeypatch, tmp_path)
    enable_offline_mode(monkeypatch)
    return mock


@pytest.fixture
def archive_path(tmp_path):
    """A minimal Imagenette archive in the cache directory."""
    for split in ("train", "val"):
        write_image(tmp_path / "source" / split / "n01440764" / "a.JPEG", create_smooth_image(0, 200, 200))
    path = tmp_path / "cache" / "datasets" / "imagenette" / "imagenette2-320.tgz"
    path.parent.mkdir(parents=True)
    with tarfile.open(path, "w:gz") as archive:
        archive.add(tmp_path / "source", "imagenette2-320")
    return path


@pytest.mark.parametrize("name", ARCHIVE_FILENAMES)
def test_load_dataset_offline_names_missing_archive(download, name):
    with pytest.raises(TwinviewError, match=f"HF_HUB_OFFLINE.*{ARCHIVE_FILENAMES[name]}"):
        load_dataset(name)
    download.assert_not_called()


def test_load_dataset_offline_extracts_local_archive(download, archive_path):
    assert load_dataset("imagenette").splits == ["train", "val"]
    download.assert_not_called()


def test_load_dataset_offline_extracts_nothing_from_truncated_archive(download, archive_path):
    content = archive_path.read_bytes()
    archive_path.write_bytes(content[: len(content) // 2])
    with pytest.raises(TwinviewError, match="no intact local copy"):
        load_dataset("imagenette")
    assert list(archive_path.parent.iterdir()) == [archive_path]
    download.assert_not_called()

"""Exclusion of files from a directory dataset."""

import pytest
from helpers.dataset_files import create_files

from twinview import TwinviewError
from twinview.data.readers.directory import read_directory
from twinview.utils.output_file import OutputFile


@pytest.fixture
def mixed_directory(tmp_path):
    return create_files(tmp_path, "a.png", "b.NEF", "c.svg", "labels.csv", "LICENSE", "meta.json")


def test_read_directory_lists_only_possible_images_as_excluded(mixed_directory):
    assert list(read_directory(mixed_directory).excluded_files) == ["b.NEF", "c.svg"]


def test_read_directory_warns_about_unsupported_formats(mixed_directory, caplog):
    read_directory(mixed_directory)
    assert ".nef (1), .svg (1)" in caplog.text


def test_read_directory_without_images_names_unsupported_formats(tmp_path):
    with pytest.raises(TwinviewError, match=r"Found no images in .*, only \.nef \(2\)"):
        read_directory(create_files(tmp_path, "a.nef", "b.nef"))


def test_read_directory_rejects_directory_with_only_outputs(tmp_path):
    OutputFile(tmp_path / "views.png").write_bytes(b"result")
    with pytest.raises(TwinviewError, match=r"own outputs, such as views\.png"):
        read_directory(tmp_path)


def test_read_directory_removes_labels_of_nested_copies(tmp_path):
    create_files(tmp_path, "cat/1.png", "dog/1.png")
    create_files(tmp_path / "copy", "cat/1.png", "dog/1.png", "dog/2.png")
    images = read_directory(tmp_path)
    assert dict(zip(images.paths, images.labels, strict=True)) == {
        "cat/1.png": "cat",
        "copy/cat/1.png": None,
        "copy/dog/1.png": None,
        "copy/dog/2.png": "dog",
        "dog/1.png": "dog",
    }

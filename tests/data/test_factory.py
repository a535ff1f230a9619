"""Selection of the reader for a source, and filtering by a class list."""

import pytest
from helpers.dataset_files import create_files, write_manifest
from helpers.synthetic_data import create_smooth_image

from twinview import TwinviewError
from twinview.data.factory import load_dataset, load_unlabeled_dataset


def test_load_dataset_prefers_directory_to_benchmark_of_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(create_files(tmp_path, "cifar10/local.png"))
    assert load_dataset("cifar10").paths == ["local.png"]


def test_load_dataset_reads_single_image_file(tmp_path):
    assert load_dataset(create_files(tmp_path, "a.png", "b.png") / "a.png").paths == ["a.png"]


@pytest.mark.parametrize(
    ("source", "pattern"),
    [
        ("", "no directory or file ''"),
        ("photos", "no directory or file 'photos'"),
        ("cifar1", "Did you mean cifar10"),
        ("photos.rar", r"photos\.rar is not a directory, an image, a zip or tar file, or a manifest"),
    ],
)
def test_load_dataset_names_unreadable_source(tmp_path, monkeypatch, source, pattern):
    monkeypatch.chdir(create_files(tmp_path, "a.png", "photos.rar"))
    with pytest.raises(TwinviewError, match=pattern):
        load_dataset(source)


@pytest.mark.parametrize("source", [".", "a.png", [create_smooth_image()]], ids=["directory", "image", "list"])
def test_load_dataset_rejects_label_column_for_source_without_columns(tmp_path, monkeypatch, source):
    monkeypatch.chdir(create_files(tmp_path, "a.png"))
    with pytest.raises(TwinviewError, match=r"label_column='grade'.*there are no columns"):
        load_dataset(source, label_column="grade")


def test_load_dataset_keeps_only_listed_classes(tmp_path):
    create_files(tmp_path, "cat/a.png", "dog/b.png", "fox/c.png")
    (tmp_path / "classes.txt").write_text("fox\n\ncat\n")
    assert load_dataset(tmp_path, tmp_path / "classes.txt").labels == ["cat", "fox"]


@pytest.mark.parametrize(("text", "pattern"), [("\n", "is empty"), ("cat\nowl\n", "lists 'owl'")])
def test_load_dataset_rejects_invalid_class_list(tmp_path, text, pattern):
    create_files(tmp_path, "cat/a.png", "dog/b.png")
    (tmp_path / "classes.txt").write_text(text)
    with pytest.raises(TwinviewError, match=rf"classes='.*classes\.txt' {pattern}"):
        load_dataset(tmp_path, tmp_path / "classes.txt")


def test_load_unlabeled_dataset_ignores_invalid_labels(tmp_path):
    manifest_path = write_manifest(tmp_path / "pool.csv", ["path", "label"], [["a.png", "cat"], ["b.png", "Cat"]])
    assert load_unlabeled_dataset(manifest_path, None).labels == [None, None]


def test_load_unlabeled_dataset_ignores_path_column_of_primary_source(tmp_path):
    manifest_path = write_manifest(tmp_path / "pool.csv", ["path"], [["a.png"]])
    assert load_unlabeled_dataset(manifest_path, "Scan File").paths == ["a.png"]

"""Metadata files that label the images of a directory."""

import pytest
from helpers.dataset_files import create_files, write_manifest

from twinview import TwinviewError
from twinview.data.factory import load_dataset

INVALID_METADATA = {
    "line 1 is not valid JSON": '{"path": "train/1.png"',
    "both test and train": '{"path": "train/1.png", "group": "p"}\n{"path": "test/2.png", "group": "p"}',
}


@pytest.fixture
def sharded_directory(tmp_path):
    """Numbered directories, and a metadata file whose label column has an unrecognized name."""
    create_files(tmp_path, "00/1.png", "01/2.png")
    write_manifest(tmp_path / "metadata.csv", ["file_name", "species"], [["00/1.png", "cat"], ["01/2.png", "dog"]])
    return tmp_path


def load_with_json_metadata(root, content):
    (create_files(root, "train/1.png", "test/2.png") / "metadata.jsonl").write_text(content)
    return load_dataset(root)


@pytest.mark.parametrize("filename", ["metadata.csv", "metadata.jsonl"])
def test_metadata_file_labels_each_split(tmp_path, filename):
    for split, labels in (("train", ["cat", "dog"]), ("test", ["dog", "cat"])):
        directory = create_files(tmp_path / "data" / split, "s0/1.png", "s1/2.png", "s1/unlisted.png")
        rows = zip(["s0/1.png", "s1/2.png"], labels, strict=True)
        # The Hugging Face cache links each file to a blob in another directory.
        blob_path = write_manifest(tmp_path / f"{split}-{filename}", ["file_name", "label"], rows)
        (directory / filename).symlink_to(blob_path)
    images = load_dataset(tmp_path / "data")
    assert images.labels == ["dog", "cat", None, "cat", "dog", None]
    assert images.splits == ["test"] * 3 + ["train"] * 3
    assert images.label_error is None


def test_metadata_file_with_unrecognized_header_requires_label_column(sharded_directory):
    with pytest.raises(TwinviewError, match=r"metadata\.csv.*'species'.*`label_column`"):
        load_dataset(sharded_directory).select_labeled_images()


def test_metadata_file_provides_named_label_column(sharded_directory):
    assert load_dataset(sharded_directory, label_column="species").select_labeled_images().labels == ["cat", "dog"]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        pytest.param(["file_name", "caption"], [["cat/1.png", "text"]], id="no_label_column"),
        pytest.param(["key", "value"], [["cat/1.png", "text"]], id="no_path_column"),
        pytest.param(["id", "label"], [[0, "dog"], [9, "cat"]], id="no_existing_file"),
    ],
)
def test_metadata_file_without_labels_keeps_directory_classes(tmp_path, header, rows):
    write_manifest(create_files(tmp_path, "cat/1.png", "dog/2.png") / "metadata.csv", header, rows)
    assert load_dataset(tmp_path).select_labeled_images().labels == ["cat", "dog"]


@pytest.mark.parametrize("content", INVALID_METADATA.values(), ids=INVALID_METADATA)
def test_invalid_metadata_file_is_accepted_for_pretraining(tmp_path, content):
    assert load_with_json_metadata(tmp_path, content).select_pretraining_images().paths == ["train/1.png"]


@pytest.mark.parametrize(("pattern", "content"), INVALID_METADATA.items(), ids=INVALID_METADATA)
def test_invalid_metadata_file_is_rejected_where_labels_are_needed(tmp_path, pattern, content):
    images = load_with_json_metadata(tmp_path, content)
    with pytest.raises(TwinviewError, match=pattern):
        images.select_labeled_images()


def test_one_hot_marker_column_is_not_a_class(tmp_path):
    rows = [["1.png", 1, 0, 0], ["2.png", 0, 1, 0], ["3.png", 0, 0, 1]]
    write_manifest(tmp_path / "_classes.csv", ["filename", "Unlabeled", "cat", "dog"], rows)
    assert load_dataset(create_files(tmp_path, "1.png", "2.png", "3.png")).labels == [None, "cat", "dog"]


@pytest.mark.parametrize(
    ("test_labels", "expected"), [(["-1", "-1"], [None, None]), (["1", "-1"], ["1", None]), (["1.0", ""], ["1", None])]
)
def test_metadata_files_of_splits_use_common_class_names(tmp_path, test_labels, expected):
    paths = ["000/a.png", "001/b.png"]
    for split, labels in (("train", ["0", "1"]), ("test", test_labels)):
        create_files(tmp_path / split, *paths)
        write_manifest(tmp_path / split / "metadata.csv", ["file_name", "label"], zip(paths, labels, strict=True))
    images = load_dataset(tmp_path)
    assert images.labels == [*expected, "0", "1"]
    assert images.classes == ["0", "1"]

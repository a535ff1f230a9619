"""Inference of classes and splits from directory names."""

import os
from pathlib import Path

import pytest
from helpers.dataset_files import create_files

from twinview import TwinviewError
from twinview.data.readers.directory import read_directory

# For each layout, the expected class and split of each directory.
SPLIT_LAYOUTS = {
    "flat": {"": (None, None)},
    "spellings": {"Test/x": ("x", "test"), "Train/y": ("y", "train"), "valid/x": ("x", "val")},
    "wrapper": {"set/test/x": ("x", "test"), "set/train/y": ("y", "train")},
    "class_first": {"x/test": ("x", "test"), "x/train": ("x", "train"), "y/train": ("y", "train")},
    "no_classes": {"test": (None, "test"), "train": (None, "train"), "unlabeled/0": (None, "unlabeled")},
    "suffix": {"test_set/x": ("x", "test"), "training_set/y": ("y", "train")},
    "repeated_prefix": {
        "seg_pred/seg_pred": (None, "unlabeled"),
        "seg_test/seg_test/x": ("x", "test"),
        "seg_train/seg_train/x": ("x", "train"),
    },
    "camel_case": {"TestData/x": ("x", "test"), "TrainData/x": ("x", "train")},
    "year": {"train2017": (None, "train"), "val2017": (None, "val")},
    "eval_as_val": {"eval/x": ("x", "val"), "train/x": ("x", "train")},
    "eval_as_test": {"evaluation/x": ("x", "test"), "training/x": ("x", "train"), "validation/x": ("x", "val")},
    "generic_names": {
        "test/images": (None, "test"),
        "train/x/images": ("x", "train"),
        "train/y/images": ("y", "train"),
    },
    "wrapper_in_one_split": {"test/x": ("x", "test"), "train/train/x": ("x", "train"), "train/train/y": ("y", "train")},
    "one_training_class": {
        "test/bad": ("bad", "test"),
        "test/good": ("good", "test"),
        "train/good": ("good", "train"),
    },
    "train_as_class_and_split": {
        "test/bus": ("bus", "test"),
        "test/train": ("train", "test"),
        "train/bus": ("bus", "train"),
        "train/train": ("train", "train"),
    },
    "second_copy": {"again/test/x": (None, "test"), "test/x": ("x", "test"), "train/x": ("x", "train")},
    "keyword_in_class": {"test_tube": ("test_tube", None), "train_station": ("train_station", None)},
    "train_as_class": {"bus": ("bus", None), "car": ("car", None), "train": ("train", None)},
}
# For each layout, the expected class of each directory.
CLASS_LAYOUTS = {
    "subdirectories": {"cat": "cat", "cat/deep/er": "cat", "dog": "dog"},
    "initials": {"a/abbey": "abbey", "a/alley": "alley", "c/church/in": "church/in", "c/church/out": "church/out"},
    "initials_in_splits": {
        "train/a/Abbey": "Abbey",
        "train/b/Beach": "Beach",
        "val/a/Abbey": "Abbey",
        "val/b/Beach": "Beach",
    },
    "letters_by_writer": {"a/writer1": "a", "b/writer2": "b"},
    "letters_by_number": {"a/a_01": "a", "b/b_01": "b"},
    "nested": {"cat": "cat", "dog": "dog", "pets/cat": "cat", "pets/v2/dog": "dog"},
    "nested_in_split": {
        "train/cat": "cat",
        "train/dog": "dog",
        "train/train/cat": "cat",
        "train/train/dog": "dog",
        "val/cat": "cat",
    },
    "numbered_subdirectories": {"0/1": "0", "0/2": "0", "1/1": "1", "1/2": "1", "2/1": "2", "2/2": "2"},
    "markers": {"cat": "cat", "dog": "dog", "no_label": None, "_unlabeled": None, "-1": None},
    "marker_in_split": {"train/cat": "cat", "train/dog": "dog", "train/Unlabeled": None, "test/cat": "cat"},
    "labeled_wrapper": {"labeled/cat": "cat", "labeled/dog": "dog", "unlabeled": None},
    "no_label_as_class": {"with_label": "with_label", "no_label": "no_label"},
}
AMBIGUOUS_LAYOUTS = [
    pytest.param(["site1/cat", "site1/dog", "site2/cat", "site2/dog"], "ambiguous.*site1, site2.*cat, dog", id="depth"),
    pytest.param(["images", "depth"], "'images'.*unlikely to be a class next to 'depth'", id="generic_name"),
    pytest.param(["part-000", "part-001"], "part-000, part-001.*look like shards", id="shards"),
]


def read_layout(root, directories):
    """Read a dataset that has one image in each of `directories`."""
    return read_directory(create_files(root, *(Path(directory, "1.png") for directory in directories)))


def index_by_directory(images, values):
    return dict(zip(map(os.path.dirname, images.paths), values, strict=True))


@pytest.mark.parametrize("expected", SPLIT_LAYOUTS.values(), ids=SPLIT_LAYOUTS)
def test_layout_gives_expected_splits(tmp_path, expected):
    images = read_layout(tmp_path, expected)
    assert index_by_directory(images, zip(images.labels, images.splits, strict=True)) == expected


@pytest.mark.parametrize("expected", CLASS_LAYOUTS.values(), ids=CLASS_LAYOUTS)
def test_layout_gives_expected_classes(tmp_path, expected):
    images = read_layout(tmp_path, expected)
    assert index_by_directory(images, images.labels) == expected
    assert images.label_error is None


@pytest.mark.parametrize(("directories", "pattern"), AMBIGUOUS_LAYOUTS)
def test_ambiguous_layout_is_rejected_where_labels_are_needed(tmp_path, directories, pattern):
    images = read_layout(tmp_path, directories)
    with pytest.raises(TwinviewError, match=pattern):
        images.select_labeled_images()


def test_ambiguous_layout_is_accepted_for_pretraining(tmp_path):
    assert len(read_layout(tmp_path, ["images", "depth"]).select_pretraining_images()) == 2

"""Conversion of label cells to class names."""

import pytest
from helpers.dataset_files import load_label_column, load_manifest_text

from twinview import TwinviewError
from twinview.data.readers.label_parsing import match_class_spellings, parse_added_labels


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        pytest.param(["cat", "?", "#N/A", "#REF!"], ["cat", None, None, None], id="missing_values"),
        pytest.param(["cat", "dog", "no_label", "_unlabeled", "-1"], ["cat", "dog", None, None, None], id="markers"),
        pytest.param(["0", "1", "-1.0", "−1"], ["0", "1", None, None], id="minus_one_spellings"),
        pytest.param(["1", "1.0", "2.0"], ["1", "1", "2.0"], id="integer_spellings"),
        pytest.param(["2", "２", "cat", "cat\0"], ["2", "2", "cat", "cat"], id="full_width_and_padding"),
        pytest.param(["['cat']", '{"choices": ["dog"]}', "[]"], ["cat", "dog", None], id="single_tags"),
    ],
)
def test_parse_labels_normalizes_cells(tmp_path, cells, expected):
    images = load_label_column(tmp_path, cells)
    assert images.labels == expected
    assert images.label_error is None


@pytest.mark.parametrize(
    "cells",
    [
        pytest.param(["1.10", "1.1", "01"], id="numeric_text"),
        pytest.param(["-1", "1"], id="binary_encoding"),
        pytest.param(["-2", "-1", "0"], id="signed_scale"),
        pytest.param(["!", "?", "x", "X"], id="characters"),
        pytest.param(["tench, Tinca", "tench", "hot dog"], id="synonyms"),
        pytest.param(["Paris, France", "Lyon, France", "hot dog", "dog"], id="compound_names"),
    ],
)
def test_parse_labels_preserves_class_names(tmp_path, cells):
    images = load_label_column(tmp_path, cells)
    assert images.labels == cells
    assert images.label_error is None


def test_parse_labels_rejects_case_variants(tmp_path):
    with pytest.raises(TwinviewError, match="'cat' and 'Cat' differ only in letter case"):
        load_label_column(tmp_path, ["cat", "Cat"])


def test_one_hot_columns_give_labels(tmp_path):
    images = load_manifest_text(tmp_path, "id,cat,dog,notes\na,1,0,x\nb,0.0,1.0,\nc,,,")
    assert images.labels == ["cat", "dog", None]
    assert images.label_error is None


def test_one_hot_row_with_two_classes_is_rejected(tmp_path):
    images = load_manifest_text(tmp_path, "id,cat,dog\na,1,0\nb,0,1\nc,1,1")
    with pytest.raises(TwinviewError, match="line 4 marks 2 classes"):
        images.select_labeled_images()


def test_parse_added_labels_removes_markers():
    assert parse_added_labels("new.csv", ["1", "-1"], classes=["0", "1"]) == ["1", None]


def test_parse_added_labels_rejects_combination_of_existing_classes():
    with pytest.raises(TwinviewError, match=r"new\.csv.*'cat dog' looks like several labels"):
        parse_added_labels("new.csv", ["cat dog"], classes=["cat", "dog"])


def test_match_class_spellings_replaces_only_equal_integers():
    assert match_class_spellings(["1.0", "3.0", "cat", None], ["1", "2"]) == ["1", "3.0", "cat", None]

"""Selection of a manifest's path and label columns."""

import pytest
from helpers.dataset_files import load_manifest_text, write_manifest

from twinview import TwinviewError
from twinview.data.factory import load_dataset
from twinview.errors import use_command_line_syntax


@pytest.fixture
def manifest_path(tmp_path):
    header = ["Scan File", "finding", "cat", "dog", "blurred"]
    return write_manifest(tmp_path / "scans.csv", header, [["1.png", "a", 1, 0, 1], ["2.png", "b", 0, 1, 1]])


def test_path_column_matches_header_up_to_case_and_punctuation(manifest_path):
    assert load_dataset(manifest_path, path_column="scan_file").paths == ["1.png", "2.png"]


@pytest.mark.parametrize(("label_column", "expected"), [("finding", ["a", "b"]), (["cat", "dog"], ["cat", "dog"])])
def test_label_column_selects_labels(manifest_path, label_column, expected):
    images = load_dataset(manifest_path, path_column="Scan File", label_column=label_column)
    assert images.select_labeled_images().labels == expected


def test_recognized_headers_of_one_tier_are_ambiguous(tmp_path):
    with pytest.raises(TwinviewError, match=r"both 'file' and 'image' could be the path column.*`path_column`"):
        load_manifest_text(tmp_path, "file,image\na,b\n")


def test_recognized_header_of_higher_tier_takes_precedence(tmp_path):
    assert load_manifest_text(tmp_path, "id,file\n1,a.png\n").paths == ["a.png"]


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({}, "'Scan File'.*`path_column` and `label_column`"),
        ({"path_column": "scan"}, "path_column='scan' matches no columns.*'Scan File'"),
        ({"path_column": "Scan File", "label_column": "grade"}, "label_column='grade' matches no columns.*'finding'"),
        (
            {"path_column": "Scan File", "label_column": ["cat", "finding"]},
            r"label_column=\['cat', 'finding'\].*only 0 and 1",
        ),
    ],
    ids=["unrecognized_header", "missing_path_column", "missing_label_column", "not_one_hot"],
)
def test_column_error_names_python_parameter(manifest_path, arguments, pattern):
    with pytest.raises(TwinviewError, match=pattern):
        load_dataset(manifest_path, **arguments)


def test_column_error_names_command_line_flag(manifest_path):
    with use_command_line_syntax(), pytest.raises(TwinviewError, match="--path-column scan matches no columns"):
        load_dataset(manifest_path, path_column="scan")

"""Reading of CSV and JSON Lines manifests."""

import pytest
from helpers.dataset_files import create_files, list_annotations, load_manifest_text, write_manifest

from twinview import TwinviewError
from twinview.data.factory import load_dataset

# The same manifest, as different tools save it.
CSV_DIALECTS = {
    "standard": "path,label,split,group\nim/a.png,007,train,p1\nim/b.png,NA,test,p2\nim/c.png,,,\n",
    "windows_spreadsheet": (
        "\ufeffPath;Label;Split;Group\r\nim\\a.png;007;Train;p1\r\n;;;\r\n\r\nim\\b.png;NA;TEST;p2\r\nim\\c.png\r\n"
    ),
    "title_and_padding": (
        'sep=,\nMy images\n\n"group", "File Name", notes, class, split\n'
        'p1, ./im/a.png, "x, y", 007 , training\np2, im/b.png,, NA, test\n, im/c.png,,,'
    ),
    "tabs_and_repeated_row": (
        "path\tlabel\tsplit\tgroup\r"
        "im/a.png\t007\ttrain\tp1\rim/a.png\t007\ttrain\tp1\rim/b.png\tNA\ttest\tp2\rim/c.png\r"
    ),
}


@pytest.fixture
def predictions_path(tmp_path):
    header = ["path", "label", "confidence", "unfamiliar", "p(a)", "p(b)"]
    rows = [["1.png", "a", 0.9, "false", 0.9, 0.1], ["2.png", "b", 0.8, "false", 0.2, 0.8]]
    return write_manifest(tmp_path / "predictions.csv", header, rows)


@pytest.mark.parametrize("text", CSV_DIALECTS.values(), ids=CSV_DIALECTS)
def test_read_manifest_accepts_csv_dialect(tmp_path, text):
    images = load_manifest_text(tmp_path, text, "manifest.CSV").drop_repeated_paths()
    assert list_annotations(images) == [
        ("im/a.png", "007", "train", "p1"),
        ("im/b.png", "NA", "test", "p2"),
        ("im/c.png", None, None, None),
    ]


def test_read_manifest_uses_its_directory_as_root(tmp_path):
    assert load_manifest_text(tmp_path, CSV_DIALECTS["standard"]).root == tmp_path


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        pytest.param("a.png,cat\n", "no column named path; its first row is 'a.png', 'cat'", id="no_header"),
        pytest.param("path,label\n", "lists no images", id="no_rows"),
        pytest.param("path,label\n,cat\n", "line 2: the row has no path", id="no_path"),
        pytest.param("path,split\na.png,fold1\n", "line 2: the split 'fold1'", id="unknown_split"),
        pytest.param(
            "path,label\na.png,cat\n./a.png,dog\n",
            "lines 2 and 3 give a.png different labels: 'cat' and 'dog'",
            id="conflicting_labels",
        ),
        pytest.param(
            "path,group\na.png,p\na.png,\n",
            "lines 2 and 3 give a.png different groups: 'p' and ''",
            id="conflicting_groups",
        ),
        pytest.param(
            "path,split,group\na.png,train,p\nb.png,test,p\n", "group 'p' is in both train and test", id="group_leakage"
        ),
    ],
)
def test_read_manifest_error_names_file_and_cause(tmp_path, text, pattern):
    with pytest.raises(TwinviewError, match=rf"manifest\.csv.*{pattern}"):
        load_manifest_text(tmp_path, text)


def test_read_manifest_warns_about_unused_columns(tmp_path, caplog):
    load_manifest_text(tmp_path, "path,label,notes,confidence\na.png,cat,blurred,0.9\n")
    assert "Ignoring 'notes' in" in caplog.text


def test_predictions_are_rejected_as_ground_truth(predictions_path):
    with pytest.raises(TwinviewError, match=r"not ground truth.*label_column='label'"):
        load_dataset(predictions_path).select_labeled_images()


def test_predictions_are_accepted_for_training(predictions_path):
    assert load_dataset(predictions_path).select_labeled_images(allow_predictions=True).has_predicted_labels


def test_predictions_are_ground_truth_if_label_column_is_named(predictions_path):
    assert load_dataset(predictions_path, label_column="label").select_labeled_images().labels == ["a", "b"]


@pytest.mark.parametrize("filename", ["labels.csv", "labels.jsonl", "metadata.csv"])
@pytest.mark.parametrize(
    ("label_column", "expected"), [(None, {"0.png", "1.png"}), ("cluster", {"0.png", "1.png", "2.png", "3.png"})]
)
def test_fully_labeled_clusters_give_inferred_labels(tmp_path, filename, label_column, expected):
    rows = [("0.png", 1, "cat"), ("1.png", 1, "cat"), ("2.png", 2, "dog"), ("3.png", 2, None)]
    create_files(tmp_path, *(row[0] for row in rows))
    manifest_path = write_manifest(tmp_path / filename, ["file_name", "cluster", "label"], rows)
    data = tmp_path if filename == "metadata.csv" else manifest_path
    assert load_dataset(data, label_column=label_column).inferred_label_paths == expected

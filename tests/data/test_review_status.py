"""The columns with which a review marks images as excluded or unsure."""

import pytest
from helpers.dataset_files import create_files, list_annotations, load_manifest_text

from twinview import TwinviewError
from twinview.curation.review_manifest import list_review_rows
from twinview.data.factory import load_dataset, load_unlabeled_dataset

MANIFEST = '''path,label,split,group,review_status,review_classes
a.png,cat,train,p1,,"[""dog"", """", ""cat""]"
b.png,dog,train,p2,Unsure,
c.png,Cat,test,p1,excluded,
'''


@pytest.mark.parametrize("filename", ["labels.csv", "metadata.csv"])
def test_review_status_withholds_labels_and_lists_excluded_images(tmp_path, filename):
    create_files(tmp_path, "a.png", "b.png", "c.png")
    images = load_manifest_text(tmp_path, MANIFEST, filename)
    if filename == "metadata.csv":
        images = load_dataset(tmp_path)
    assert list_annotations(images) == [("a.png", "cat", "train", "p1"), ("b.png", None, "train", "p2")]
    assert images.unsure_labels == {"b.png": "dog"}
    assert list_annotations(images.excluded_images) == [("c.png", "Cat", "test", "p1")]
    assert images.excluded_files == {"c.png": "marked as excluded"}


def test_review_classes_give_class_order(tmp_path):
    assert load_manifest_text(tmp_path, MANIFEST).class_order == ("dog", "", "cat")


def test_review_status_leaves_the_labels_of_a_named_cluster_inferred(tmp_path):
    text = "path,label,cluster,review_status\na.png,cat,1,\nb.png,cat,1,unsure\nc.png,cat,1,excluded\nd.png,dog,,\n"
    images = load_manifest_text(tmp_path, text)
    assert images.inferred_label_paths == {"a.png"}
    assert [row.is_inferred for row in list_review_rows(images)] == [True, True, False, True]


def test_review_status_column_of_another_tool_is_ignored(tmp_path, caplog):
    images = load_manifest_text(tmp_path, "path,label,Review Status\na.png,cat,approved\nb.png,dog,pending\n")
    assert images.labels == ["cat", "dog"]
    assert "values such as 'approved'" in caplog.text


def test_unlabeled_dataset_omits_excluded_images(tmp_path):
    load_manifest_text(tmp_path, MANIFEST)
    assert load_unlabeled_dataset(tmp_path / "manifest.csv", None).paths == ["a.png", "b.png"]


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("path,review_status\na,done\nb,unsure", "line 2: the review_status 'done' is not excluded or unsure"),
        ("path,review_status\na,excluded", "marks every image as excluded"),
        ("path,label,label_task\na,1,tags", "line 2: the label_task is 'tags'.*multi-label"),
        ("path,label,label_task\na,1,regression\nb,2,single-label", "line 3.*the same in every row"),
    ],
)
def test_invalid_review_column_is_rejected(tmp_path, text, pattern):
    with pytest.raises(TwinviewError, match=pattern):
        load_manifest_text(tmp_path, text)

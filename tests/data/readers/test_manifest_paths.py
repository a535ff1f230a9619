"""Resolution of incomplete paths in a manifest."""

import pytest
from helpers.dataset_files import create_files, load_manifest_text

from twinview import TwinviewError


@pytest.fixture
def root(tmp_path):
    """A directory in which the name `a` matches two files."""
    return create_files(tmp_path, "train/a.png", "train/b.png", "test/a.png")


@pytest.mark.parametrize("text", ["id\na\nb", "image_id\ntrain/a\ntrain/b", "file\na.png\nb.png"])
def test_incomplete_paths_resolve_to_directory_with_most_matches(root, text):
    assert load_manifest_text(root, text).paths == ["train/a.png", "train/b.png"]


def test_incomplete_path_resolves_to_directory_of_its_split(root):
    assert load_manifest_text(root, "id,split\na,test\nb,train").paths == ["test/a.png", "train/b.png"]


def test_incomplete_path_resolves_to_split_in_manifest_name(root):
    assert load_manifest_text(root, "id\na", "test_labels.csv").paths == ["test/a.png"]


def test_incomplete_path_without_match_is_kept(root):
    assert load_manifest_text(root, "id\nb\nmissing").paths == ["train/b.png", "missing"]


def test_incomplete_path_with_two_matches_is_rejected(tmp_path):
    create_files(tmp_path, "a.png", "d.png", "d.jpg")
    with pytest.raises(TwinviewError, match=r"'d' could be d\.jpg or d\.png"):
        load_manifest_text(tmp_path, "id\na\nd")

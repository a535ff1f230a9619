"""Selection, encoding and reading of the images in an ImageDataset."""

import numpy as np
import pytest
from helpers.dataset_files import list_annotations
from helpers.synthetic_data import create_smooth_image, write_image

from twinview import TwinviewError
from twinview.data.image_dataset import ImageDataset, LazySubset, hash_group_names
from twinview.data.samples import read_samples


@pytest.fixture
def images():
    return ImageDataset(
        "photos",
        paths=["a.png", "b.png", "c.png", "a.png", "d.png"],
        labels=["cat", "dog", None, "cat", "dog"],
        splits=["train", None, "val", "train", "test"],
        groups=["p1", None, None, "p1", "p2"],
    )


def create_numbered_dataset(count):
    return ImageDataset.from_paths("photos", [f"{index:03}.png" for index in range(count)])


def test_select_subset_keeps_annotations_aligned(images):
    expected = [("d.png", "dog", "test", "p2"), ("b.png", "dog", None, None)]
    assert list_annotations(images.select_subset(np.array([4, 1]))) == expected


def test_select_subset_fetches_in_memory_images_on_demand():
    fetched_indices = []

    def fetch_image(index):
        fetched_indices.append(index)
        return create_smooth_image(index)

    images = ImageDataset.from_paths("memory", ["0", "1", "2"], in_memory_images=LazySubset(fetch_image, range(3)))
    images.select_subset([2, 0]).read_image(0)
    assert fetched_indices == [2]


def test_sample_subset_contains_smaller_sample():
    images = create_numbered_dataset(100)
    assert set(images.sample_subset(10).paths) < set(images.sample_subset(20).paths)


def test_sample_subset_changes_little_when_images_are_added():
    previous_paths = set(create_numbered_dataset(100).sample_subset(20).paths)
    paths = set(create_numbered_dataset(102).sample_subset(20).paths)
    assert paths - previous_paths <= {"100.png", "101.png"}


def test_select_paths_gives_unknown_path_no_annotations(images):
    expected = [("new.png", None, None, None), ("d.png", "dog", "test", "p2")]
    assert list_annotations(images.select_paths(["new.png", "d.png"])) == expected


def test_drop_repeated_paths_keeps_first_occurrence(images):
    assert images.drop_repeated_paths().paths == ["a.png", "b.png", "c.png", "d.png"]


def test_select_pretraining_images_removes_held_out_and_repeated_paths(images):
    assert images.select_pretraining_images().paths == ["a.png", "b.png"]


def test_select_pretraining_images_reports_held_out_count(images, caplog):
    images.select_pretraining_images()
    assert "Excluding 2 images in val and test" in caplog.text


def test_select_pretraining_images_rejects_dataset_without_training_images(images):
    with pytest.raises(TwinviewError, match="photos has no training images"):
        images.select_subset([2, 4]).select_pretraining_images()


def test_select_labeled_images_removes_unlabeled_and_repeated_paths(images):
    assert images.select_labeled_images().paths == ["a.png", "b.png", "d.png"]


def test_select_labeled_images_reports_unlabeled_held_out_split(images, caplog):
    images.select_labeled_images()
    assert "The val images of photos have no labels" in caplog.text


def test_select_labeled_images_rejects_single_class(images):
    with pytest.raises(TwinviewError, match=r"photos has 1 class\b"):
        images.select_subset([0, 2]).select_labeled_images()


def test_encode_labels_marks_missing_and_unknown_labels(images):
    assert images.encode_labels(["fox", "dog"]).tolist() == [-1, 1, -1, -1, 1]


def test_encode_groups_gives_ungrouped_images_unique_ids(images):
    assert images.encode_groups().tolist() == [0, 1, 2, 0, 3]


def test_encode_groups_returns_none_without_groups():
    assert create_numbered_dataset(3).encode_groups() is None


def test_hash_group_names_gives_zero_only_without_group():
    assert (hash_group_names(["p1", None]) == 0).tolist() == [False, True]


def test_iterate_input_files_omits_in_memory_identifiers():
    images = ImageDataset.from_paths("memory", ["0"], in_memory_images=[create_smooth_image()])
    assert list(images.iterate_input_files()) == []


def test_read_samples_skips_decoding_of_known_content(tmp_path):
    for filename in ("original.png", "copy.png"):
        write_image(tmp_path / filename, create_smooth_image())
    images = ImageDataset.from_paths("photos", ["original.png", "copy.png"], root=tmp_path)
    [(content_hash, _)] = read_samples(images.get_samples([0]), None)
    assert list(read_samples(images.get_samples([1]), None, {content_hash})) == [(content_hash, None)]

from collections import Counter

from twinview.data.factory import load_dataset
from twinview.methods.finetuning.data_selection import split_labels


def test_split_labels_holds_out_nothing_by_default(labeled_directory):
    assert split_labels(load_dataset(labeled_directory / "train"), None, seed=0).split is None


def test_split_labels_holds_out_a_fifth_with_a_budget(labeled_directory):
    label_split = split_labels(load_dataset(labeled_directory / "train"), "4", seed=0)
    assert len(label_split.split.train_indices) == 12
    assert len(label_split.split.test_indices) == 12
    assert label_split.train_fraction == 12 / 48


def test_split_labels_drops_the_training_images_outside_the_budget(labeled_directory):
    label_split = split_labels(load_dataset(labeled_directory), "10%", seed=0)
    assert Counter(label_split.images.splits) == {"train": 6, "test": 30}

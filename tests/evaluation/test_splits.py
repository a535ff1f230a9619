import numpy as np
import pytest
from helpers.probe_data import create_label_only_dataset, create_random_split
from hypothesis import given
from hypothesis import strategies as st

from twinview import TwinviewError
from twinview.evaluation.splits import (
    compute_cluster_ids,
    parse_labels_per_class,
    sample_per_class_indices,
    sample_stratified,
    split_dataset,
)

random_split_arguments = given(
    class_sizes=st.lists(st.integers(1, 60), min_size=2, max_size=6),
    group_size=st.integers(1, 3),
    seed=st.integers(0, 9),
)


def split_grouped_dataset(class_sizes, group_size, seed):
    """Split a class of 50 images, 3 of which are duplicates, and further classes of `class_sizes`."""
    labels = [str(class_index) for class_index, size in enumerate([50, *class_sizes]) for _ in range(size)]
    groups = [f"{label}-{index // group_size}" for index, label in enumerate(labels)]
    duplicate_ids = np.arange(len(labels))
    duplicate_ids[[20, 40]] = 0
    return split_dataset(create_label_only_dataset(labels, groups), seed, duplicate_ids), np.array(groups)


@random_split_arguments
def test_split_dataset_partitions_the_images(class_sizes, group_size, seed):
    split, groups = split_grouped_dataset(class_sizes, group_size, seed)
    assert sorted([*split.train_indices, *split.test_indices]) == list(range(len(groups)))
    assert set(split.validation_indices) <= set(split.train_indices)


@random_split_arguments
def test_split_dataset_keeps_groups_and_duplicates_together(class_sizes, group_size, seed):
    split, groups = split_grouped_dataset(class_sizes, group_size, seed)
    assert set(groups[split.train_indices]).isdisjoint(groups[split.test_indices])
    assert np.isin([0, 20, 40], split.test_indices).sum() in (0, 3)


@random_split_arguments
def test_split_dataset_is_stratified(class_sizes, group_size, seed):
    split, _ = split_grouped_dataset(class_sizes, group_size, seed)
    test_counts = np.bincount(split.targets[split.test_indices], minlength=len(class_sizes) + 1)[1:]
    assert np.abs(test_counts - 0.2 * np.array(class_sizes)).max() <= group_size
    assert set(split.targets[split.train_indices]) == set(split.targets)


def test_split_dataset_matches_classes_by_name(caplog):
    dataset = create_label_only_dataset(list("abcbcd"), splits=["train"] * 3 + ["test"] * 3)
    split = split_dataset(dataset, 0, np.arange(6))
    assert [split.classes[target] for target in split.targets[split.test_indices]] == list("bcd")
    assert "such as 'd'" in caplog.text


def test_split_dataset_excludes_test_duplicates_of_training_images():
    dataset = create_label_only_dataset(list("abab"), splits=["train"] * 2 + ["test"] * 2)
    split = split_dataset(dataset, 0, duplicate_ids=np.array([0, 1, 0, 3]))
    assert split.test_indices.tolist() == [3]
    assert split.test_duplicate_count == 1


def test_split_dataset_rejects_one_image_per_class():
    with pytest.raises(TwinviewError, match="2 classes to train on and 0 test images"):
        split_dataset(create_label_only_dataset(list("ab")), 0, np.arange(2))


def test_cluster_ids_join_duplicates_and_groups_transitively():
    dataset = create_label_only_dataset(list("aaaa"), groups=["first", "first", "second", "third"])
    cluster_ids = compute_cluster_ids(dataset, duplicate_ids=np.array([0, 1, 1, 3]))
    assert (cluster_ids == cluster_ids[0]).tolist() == [True, True, True, False]


def test_subsample_keeps_a_rare_class():
    _, subsample = create_random_split([0] * 500 + [1] * 10).subsample(5, 5, seed=0)
    assert np.sum(subsample.targets[subsample.train_indices] == 1) >= 2
    assert np.sum(subsample.targets[subsample.test_indices] == 1) == 2


def test_sample_per_class_indices_is_balanced_up_to_the_class_size():
    targets = np.repeat([0, 1, 2], [100, 50, 2])
    indices = sample_per_class_indices(np.arange(152), targets, 5, np.random.default_rng(0))
    assert np.bincount(targets[indices]).tolist() == [5, 5, 2]


def test_sample_stratified_keeps_every_class_in_every_split():
    labels = (["common"] * 500 + ["rare"] * 3) * 2
    sample = sample_stratified(create_label_only_dataset(labels, splits=["train"] * 503 + ["test"] * 503), 48)
    rare_splits = [split for split, label in zip(sample.splits, sample.labels, strict=True) if label == "rare"]
    assert len(sample) == 48
    assert rare_splits == ["train"] * 3 + ["test"] * 3


@pytest.mark.parametrize(("label_budget", "expected"), [("1%", 50), ("10 %", 500), ("100%", 50_000), (7, 7)])
def test_parse_labels_per_class_accepts_counts_and_percentages(label_budget, expected):
    assert parse_labels_per_class(label_budget, 50_000, 10) == expected


@pytest.mark.parametrize("label_budget", ["0.01", "0", "0%", "101%"])
def test_parse_labels_per_class_names_an_invalid_value(label_budget):
    with pytest.raises(TwinviewError, match=f"labels='{label_budget}' is not valid.*such as 1%"):
        parse_labels_per_class(label_budget, 100, 2)

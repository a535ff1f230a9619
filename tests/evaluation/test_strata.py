import numpy as np
import pytest

from twinview.data.image_dataset import ImageDataset
from twinview.evaluation.splits import sample_stratified, split_dataset


def create_dataset(labels, task, groups=None):
    count = len(labels)
    return ImageDataset(
        "data", list(map(str, range(count))), labels, [None] * count, groups or [None] * count, task=task
    )


@pytest.mark.parametrize("seed", range(5))
def test_split_dataset_puts_rare_tag_on_both_sides(seed):
    labels = ["a;rare", "b;rare", *["a", "a;b", "b", "(none)", None] * 20]
    split = split_dataset(create_dataset(labels, "multi-label"), seed, np.arange(len(labels)))
    assert (split.test_indices < 2).sum() == (split.train_indices < 2).sum() == 1
    assert len(split.test_indices) + len(split.train_indices) == 82


@pytest.mark.parametrize("seed", range(5))
def test_split_dataset_spans_values_and_keeps_groups(seed):
    dataset = create_dataset(
        [str(index) for index in range(100)], "regression", [str(index // 2) for index in range(100)]
    )
    split = split_dataset(dataset, seed, np.arange(100))
    assert np.bincount(split.test_indices // 20).tolist() == [4] * 5
    assert set(split.test_indices // 2).isdisjoint(split.train_indices // 2)


def test_sample_stratified_limits_distinct_values():
    assert len(sample_stratified(create_dataset([str(index) for index in range(100)], "regression"), 30)) == 30

import pytest
import torch

from twinview.curation.active_learning import (
    select_anomalous_indices,
    select_inspection_indices,
    select_small_cluster_indices,
)


def test_select_anomalous_indices_spans_the_highest_five_percent():
    indices = select_anomalous_indices(-torch.arange(2000.0), 5)
    assert indices == [0, 2, 9, 31, 99]


@pytest.mark.parametrize("count", [0, 1, 7, 20])
def test_select_anomalous_indices_takes_the_highest_scores_of_a_small_pool(count):
    assert select_anomalous_indices(-torch.arange(20.0), count) == list(range(count))


def test_select_small_cluster_indices_prefers_a_cluster_to_an_outlier():
    generator = torch.Generator().manual_seed(0)
    cluster_indices = torch.tensor([0] * 150 + [1] * 150 + [2] * 5 + [3])
    features = torch.randn(4, 32, generator=generator)[cluster_indices]
    features += 0.2 * torch.randn(features.shape, generator=generator)
    assert cluster_indices[select_small_cluster_indices(features, [0, 150], 1)].tolist() == [2]


@pytest.mark.parametrize("has_uncertainty", [False, True])
@pytest.mark.parametrize(("labeled_count", "count"), [(0, 1), (0, 2), (0, 30), (5, 10), (5, 25)])
def test_select_inspection_indices_returns_distinct_unlabeled_indices(labeled_count, count, has_uncertainty):
    uncertainty = torch.ones(30 - labeled_count) if has_uncertainty else None
    indices = select_inspection_indices(torch.ones(30, 8), 3, labeled_count, count, uncertainty)
    assert len(indices) == len(set(indices) & set(range(labeled_count, 30))) == count

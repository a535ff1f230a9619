import numpy as np
import torch
from helpers.gaussian_blobs import create_gaussian_blobs

from twinview.curation.active_learning import compute_margin_uncertainty, select_representative_indices


def test_select_representative_indices_covers_every_cluster():
    features, targets = create_gaussian_blobs([50] * 4, std=0.6)
    assert set(targets[select_representative_indices(features, 0, 8)]) == {0, 1, 2, 3}


def test_select_representative_indices_avoids_labeled_clusters():
    features, targets = create_gaussian_blobs([50] * 4, std=0.6)
    labeled_indices = np.flatnonzero(targets < 3)[:30]
    order = np.concatenate([labeled_indices, np.setdiff1d(np.arange(200), labeled_indices)])
    assert targets[order[select_representative_indices(features[order], 30, 1)]].tolist() == [3]


def test_select_representative_indices_returns_distinct_indices_for_identical_features():
    assert sorted(select_representative_indices(torch.ones(45, 8), 5, 40)) == list(range(5, 45))


def test_compute_margin_uncertainty_decreases_with_the_margin():
    logits = torch.tensor([[0.5, 0.5, 0.0], [0.7, 0.2, 0.1], [1.0, 0.0, 0.0]]).log()
    uncertainty = compute_margin_uncertainty(logits, torch.zeros(3, dtype=torch.bool))
    torch.testing.assert_close(uncertainty, torch.tensor([1.01, 0.51, 0.01]))


def test_compute_margin_uncertainty_ignores_confidence_out_of_distribution():
    assert compute_margin_uncertainty(torch.tensor([[20.0, 0.0]]), torch.tensor([True])).tolist() == [1.0]

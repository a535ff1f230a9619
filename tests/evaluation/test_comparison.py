import numpy as np
import pytest
import torch
from helpers.probe_data import create_correlated_features, create_random_split

from twinview.evaluation import comparison
from twinview.evaluation.comparison import Candidate, compare_candidates


@pytest.fixture(scope="module")
def compare_by_name():
    """A function that compares informative features, a near duplicate of them, a leaked duplicate, and noise."""
    features, targets = create_correlated_features(1500)
    noise = torch.randn(1500, 20, generator=torch.Generator().manual_seed(1))
    candidates = {
        "informative": Candidate("informative", features),
        "similar": Candidate("similar", features + 0.05 * noise),
        "leaked": Candidate("leaked", features, is_leaked=True),
        "noise": Candidate("noise", noise),
    }
    split = create_random_split(targets)
    return lambda *names: compare_candidates(map(candidates.get, names), split, "lbfgs", 0, include_few_shot=False)


@pytest.mark.parametrize(
    ("names", "expected_outcome", "expected_text"),
    [
        (("informative", "noise"), "helped", "informative outperforms the best baseline, noise"),
        (("noise", "informative"), "worse", "noise is less accurate than the best baseline, informative"),
        (("informative", "noise", "similar"), "noise", "does not differ significantly from the best baseline, similar"),
        (("informative", "leaked", "noise"), "helped", "leaked is excluded"),
        (("leaked", "noise"), "leaked", "No valid comparison"),
    ],
)
def test_comparison_tests_against_the_best_valid_baseline(compare_by_name, names, expected_outcome, expected_text):
    result = compare_by_name(*names)
    assert result["outcome"] == expected_outcome
    assert expected_text in result["verdict"]


def test_comparison_reports_a_probe_at_chance(compare_by_name):
    result = compare_by_name("noise", "informative")
    assert not result["above_chance"]
    assert "not significantly better than chance (25.0%)" in result["verdict"]


def test_comparison_scores_knn_on_one_sample_of_a_large_test_split(monkeypatch):
    features, targets = create_correlated_features(600)
    separable_features = features + 9 * torch.eye(4, 20)[targets]
    candidates = [Candidate(name, separable_features) for name in ("first", "second")]
    monkeypatch.setattr(comparison, "MAX_KNN_QUERIES", 40)
    result = compare_candidates(candidates, create_random_split(targets), "lbfgs", 0, include_few_shot=False)
    first, second = result["models"]
    assert first["knn"] == second["knn"]
    assert first["knn"]["top1"] > 90  # The sampled queries are paired with their labels.
    assert 40 <= np.sum(first["knn"]["confusion"]) <= 48
    assert np.sum(first["linear"]["confusion"]) == 120

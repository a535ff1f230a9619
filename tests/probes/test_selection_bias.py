import numpy as np
import pytest
import torch

from twinview.probes.accuracy_estimate import estimate_accuracy
from twinview.probes.selection_bias import compute_importance_weights


def test_compute_importance_weights_recovers_the_sampling_rate_of_each_stratum():
    scores = np.arange(210.0)
    is_labeled = (scores >= 200) | (scores % 20 == 0)
    weights = compute_importance_weights(scores[is_labeled], scores[~is_labeled])
    assert weights == pytest.approx([20] * 10 + [1] * 10)


def test_compute_importance_weights_is_uniform_without_information_in_the_scores():
    assert compute_importance_weights(np.arange(3.0), np.empty(0)).tolist() == [1, 1, 1]
    assert compute_importance_weights(np.ones(2), np.ones(6)).tolist() == [4, 4]


def test_compute_importance_weights_accounts_for_images_below_every_label():
    assert compute_importance_weights(np.array([5.0, 9.0]), np.arange(4.0)).sum() == pytest.approx(6)


def test_estimate_accuracy_counts_a_missed_defect_by_its_importance_weight():
    targets = np.array([0] * 20 + [1] * 11)
    logits = 5 * torch.eye(2)[[0] * 21 + [1] * 10]  # The first defect is missed.
    indices = np.arange(len(targets))
    arguments = (["good", "defect"], targets, indices, indices, logits, logits[:0])
    unweighted = estimate_accuracy(*arguments)["per_class"][1]
    weighted = estimate_accuracy(*arguments, np.array([10.0] * 21 + [1.0] * 10))["per_class"][1]
    assert weighted["recall"] < unweighted["recall"] - 15
    assert weighted["recall_interval"][0] < 50 < weighted["recall_interval"][1]


@pytest.mark.parametrize(("detected_count", "expected"), [(14, True), (2, False)])
def test_estimate_accuracy_tests_against_chance_without_importance_weights(detected_count, expected):
    targets = np.array([0] * 25 + [1] * 15)
    logits = 5 * torch.eye(2)[[0] * (40 - detected_count) + [1] * detected_count]
    indices = np.arange(len(targets))
    weights = np.array([20.0] * 26 + [1.0] * 14)
    estimate = estimate_accuracy(["good", "defect"], targets, indices, indices, logits, logits[:0], weights)
    assert estimate["mean_per_class_interval"][0] < estimate["chance"]
    assert estimate["above_chance"] is expected

from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers.gaussian_blobs import create_gaussian_blobs
from sklearn.datasets import load_digits

from twinview.curation.active_learning import select_representative_indices
from twinview.metrics.classification import compute_calibration_error
from twinview.probes.calibrated_probe import fit_calibrated_probe

LABEL_COUNT = 40
DRAW_COUNT = 20


class DrawResult(NamedTuple):
    test_accuracy: float
    lower_bound: float
    upper_bound: float
    calibration_error: float


def estimate_without_unlabeled(features, targets, cluster_ids):
    classes = [str(target) for target in np.unique(targets)]
    return fit_calibrated_probe(features, targets, cluster_ids, classes, features[:0])[1]


def sample_blobs(std, seed):
    return create_gaussian_blobs([100] * 4, seed, std), create_gaussian_blobs([400] * 4, 1000, std)


def sample_digits(digits, seed):
    """Split handwritten digits into a pool and a test set. Unlike blobs, the classes have several modes."""
    features = torch.from_numpy(digits.data).float()
    targets = digits.target // 2  # Each class is a pair of digits.
    pool_indices, test_indices = np.split(np.random.default_rng(seed).permutation(len(targets)), [400])
    return (features[pool_indices], targets[pool_indices]), (features[test_indices], targets[test_indices])


def run_draw(pool, test_set, use_picked_labels):
    features, targets = pool
    test_features, test_targets = test_set
    indices = np.arange(LABEL_COUNT)
    if use_picked_labels:
        indices = np.array(select_representative_indices(features, 0, LABEL_COUNT))
    classes = [str(target) for target in np.unique(targets)]
    probe, estimate = fit_calibrated_probe(features[indices], targets[indices], indices, classes, features)
    confidences, predictions = probe(test_features).softmax(1).max(1)
    is_correct = predictions.numpy() == test_targets
    calibration_error = compute_calibration_error(confidences.numpy(), is_correct)
    return DrawResult(100 * is_correct.mean(), *estimate["top1_interval"], calibration_error)


@pytest.fixture(scope="module")
def draws_by_case():
    """The results of repeated labeling, for each type of data and each way to select the labels."""
    digits = load_digits()
    samplers = {
        "separated blobs": lambda seed: sample_blobs(1.5, seed),
        "overlapping blobs": lambda seed: sample_blobs(3.0, seed),
        "digits": lambda seed: sample_digits(digits, seed),
    }
    return {
        (name, use_picked_labels): [run_draw(*sample_data(seed), use_picked_labels) for seed in range(DRAW_COUNT)]
        for name, sample_data in samplers.items()
        for use_picked_labels in (False, True)
    }


def compute_coverage(draws):
    return np.mean([draw.lower_bound <= draw.test_accuracy <= draw.upper_bound for draw in draws])


def test_estimate_interval_has_its_nominal_coverage_overall(draws_by_case):
    assert compute_coverage([draw for draws in draws_by_case.values() for draw in draws]) >= 0.95


def test_estimate_interval_covers_the_test_accuracy_in_every_case(draws_by_case):
    coverages = {case: compute_coverage(draws) for case, draws in draws_by_case.items()}
    assert min(coverages.values()) >= 0.9, coverages


def test_estimate_interval_is_informative(draws_by_case):
    widths = [draw.upper_bound - draw.lower_bound for draws in draws_by_case.values() for draw in draws]
    assert np.quantile(widths, 0.95) < 55


def test_calibrated_probe_confidence_matches_test_accuracy(draws_by_case):
    errors = {case: np.mean([draw.calibration_error for draw in draws]) for case, draws in draws_by_case.items()}
    assert max(errors.values()) < 0.09, errors


def test_estimate_holds_out_duplicates_together():
    original_indices = np.repeat(np.arange(30), 3)
    noise = torch.randn(30, 200, generator=torch.Generator().manual_seed(0))[original_indices]
    targets = original_indices % 3
    grouped = estimate_without_unlabeled(noise, targets, cluster_ids=original_indices)
    ungrouped = estimate_without_unlabeled(noise, targets, cluster_ids=np.arange(90))
    assert grouped["top1_interval"][0] < 33
    assert ungrouped["top1_interval"][0] > 80


def test_estimate_leaves_the_recall_of_a_single_label_unknown():
    estimate = estimate_without_unlabeled(*create_gaussian_blobs([30, 1], std=0.3), np.arange(31))
    assert estimate["per_class"][1]["recall"] is None
    assert estimate["mean_per_class"] is None
    assert estimate["chance"] == pytest.approx(50)
    assert estimate["mean_per_class_interval"][0] < estimate["chance"]


def test_estimate_is_none_if_no_label_can_be_held_out():
    assert estimate_without_unlabeled(*create_gaussian_blobs([1, 1]), np.arange(2)) is None

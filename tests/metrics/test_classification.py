import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score, confusion_matrix

from twinview.metrics.classification import (
    compute_accuracy_interval,
    compute_accuracy_scores,
    compute_calibration_error,
    compute_chance_level,
    compute_paired_difference,
    select_metric,
)

TARGETS = np.repeat([0, 1], [80, 20])
PREDICTIONS = np.repeat([0, 1], [90, 10])
INDEPENDENT_IDS = np.arange(100)
UNIFORM_WEIGHTS = np.full(100, 0.01)


@pytest.fixture
def scores():
    return compute_accuracy_scores(torch.eye(2)[PREDICTIONS], TARGETS, INDEPENDENT_IDS)[0]


def test_accuracy_scores_match_scikit_learn(scores):
    assert scores["top1"] == 90
    assert scores["mean_per_class"] == pytest.approx(100 * balanced_accuracy_score(TARGETS, PREDICTIONS))
    assert scores["confusion"] == confusion_matrix(TARGETS, PREDICTIONS).tolist()


def test_accuracy_interval_matches_scipy_for_independent_samples(scores):
    expected = binomtest(90, 100).proportion_ci(method="wilson")
    assert scores["top1_interval"] == pytest.approx([100 * expected.low, 100 * expected.high], abs=0.1)


def test_accuracy_interval_widens_for_clustered_errors():
    patient_ids = np.arange(100) // 10
    lower_bound, upper_bound = compute_accuracy_interval(PREDICTIONS == TARGETS, patient_ids, UNIFORM_WEIGHTS)
    assert upper_bound - lower_bound > 0.3


@pytest.mark.parametrize(
    ("class_sizes", "expected"),
    [([20, 29], "top1"), ([20, 30], "mean_per_class"), ([1, 2], "top1"), ([1, 3], "mean_per_class")],
)
def test_select_metric_uses_balanced_accuracy_for_imbalanced_classes(class_sizes, expected):
    assert select_metric(np.repeat([0, 1], class_sizes)) == expected


@pytest.mark.parametrize(("metric", "expected"), [("top1", 80), ("mean_per_class", 50)])
def test_chance_level_is_that_of_the_majority_class(metric, expected):
    assert compute_chance_level(TARGETS, metric) == pytest.approx(expected)


def test_paired_difference_has_a_margin_without_any_disagreement():
    is_correct = PREDICTIONS == TARGETS
    assert compute_paired_difference(is_correct, is_correct, INDEPENDENT_IDS, UNIFORM_WEIGHTS) == pytest.approx((0, 3))


def test_calibration_error_weights_the_gap_of_each_bin():
    confidences = np.array([0.95, 0.95, 1.0, 0.55])
    is_correct = np.array([True, False, True, True])
    assert compute_calibration_error(confidences, is_correct) == pytest.approx((0.9 + 0.45) / 4)

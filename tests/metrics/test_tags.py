import itertools

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, average_precision_score, f1_score

from twinview.metrics.tags import (
    compute_average_precision_interval,
    compute_mean_average_precision,
    compute_precision_pseudovalues,
    compute_tag_calibration_error,
    compute_tag_chance_level,
    compute_tag_scores,
)


def create_tag_predictions(seed, sample_count, separation=1.5):
    generator = np.random.default_rng(seed)
    targets = generator.random((sample_count, 3)) < [0.5, 0.3, 0.15]
    return generator.normal(size=targets.shape) + separation * (targets - 0.5), targets


@pytest.mark.parametrize("seed", range(4))
def test_compute_tag_scores_matches_scikit_learn_with_ties_and_weights(seed):
    logits, targets = create_tag_predictions(seed, 60)
    logits = logits.round()
    weights = np.random.default_rng(seed).uniform(0.5, 3, 60)

    scores = compute_tag_scores(logits, targets, np.arange(60), ["a", "b", "c"], weights)

    expected = 100 * average_precision_score(targets, logits, average=None, sample_weight=weights)
    assert [tag["average_precision"] for tag in scores["per_tag"]] == pytest.approx(expected)
    assert scores["mean_average_precision"] == pytest.approx(expected.mean())
    expected_f1 = f1_score(targets, logits >= 0, average="macro", sample_weight=weights)
    assert scores["macro_f1"] == pytest.approx(100 * expected_f1)
    assert scores["exact_match"] == pytest.approx(100 * accuracy_score(targets, logits >= 0, sample_weight=weights))


def test_compute_precision_pseudovalues_matches_finite_differences():
    logits, targets = create_tag_predictions(0, 25)
    logits = logits.round(1)
    weights = np.full(25, 1 / 25)
    step = 1e-7
    reference = average_precision_score(targets, logits)
    shifted = [average_precision_score(targets, logits, sample_weight=weights + step * row) for row in np.eye(25)]

    expected = reference + (np.array(shifted) - reference) / step
    assert compute_precision_pseudovalues(logits, targets) == pytest.approx(expected, abs=1e-4)


def test_compute_tag_chance_level_is_mean_over_all_rankings():
    targets = np.array([[1, 0], [1, 0], [0, 1], [0, 0], [0, 0]])
    rankings = [np.tile(np.array(order)[:, None], 2) for order in itertools.permutations(range(5))]

    expected = np.mean([compute_mean_average_precision(ranking, targets) for ranking in rankings])
    assert compute_tag_chance_level(targets) == pytest.approx(expected)


@pytest.mark.parametrize("copy_count", [1, 8])
def test_compute_average_precision_interval_covers_population_value(copy_count):
    expected = compute_mean_average_precision(*create_tag_predictions(0, 50_000))
    estimates = []
    intervals = []
    for seed in range(1, 101):
        logits, targets = (array.repeat(copy_count, 0) for array in create_tag_predictions(seed, 100))
        estimates.append(compute_mean_average_precision(logits, targets))
        intervals.append(compute_average_precision_interval(logits, targets, np.arange(100).repeat(copy_count)))

    lower, upper = np.array(intervals).T
    assert ((lower <= expected) & (expected <= upper)).mean() >= 0.9
    assert (upper - lower).mean() < 1.5 * 2 * 1.96 * np.std(estimates)


def test_compute_tag_scores_keeps_interval_open_for_perfect_ranking():
    logits, targets = create_tag_predictions(0, 20, separation=100)

    scores = compute_tag_scores(logits, targets, np.arange(20), ["a", "b", "c"])

    assert scores["mean_average_precision"] == pytest.approx(100)
    assert scores["mean_average_precision_interval"][0] < 90


def test_compute_tag_scores_skips_constant_tags():
    targets = np.array([[1, 0, 1], [0, 0, 1], [1, 0, 1]])

    scores = compute_tag_scores(2.0 * targets - 1, targets, np.arange(3), ["mixed", "absent", "universal"])

    assert [tag["average_precision"] for tag in scores["per_tag"]] == [pytest.approx(100), None, None]
    assert [tag["f1"] for tag in scores["per_tag"]] == [100, None, 100]
    assert compute_tag_scores(np.zeros((3, 2)), targets[:, 1:], np.arange(3), ["absent", "universal"]) is None


def test_compute_tag_calibration_error_detects_overconfidence():
    generator = np.random.default_rng(0)
    probabilities = generator.random((5000, 2))
    targets = generator.random((5000, 2)) < probabilities

    assert compute_tag_calibration_error(probabilities, targets) < 0.02
    assert compute_tag_calibration_error(probabilities.round(), targets) == pytest.approx(0.25, abs=0.02)

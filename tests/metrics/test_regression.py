import numpy as np
import pytest

from twinview.metrics.regression import compute_regression_chance_level, compute_regression_scores


def test_compute_regression_scores_matches_manual_computation():
    targets = np.array([0.0, 1, 2, 7])
    values = np.array([1.0, 0, 2, 5])

    scores = compute_regression_scores(values, targets, np.arange(4), values[:, None] + [-1, 1.5])

    assert scores["mean_absolute_error"] == pytest.approx(1)
    assert scores["root_mean_squared_error"] == pytest.approx(1.5**0.5)
    assert scores["r2"] == pytest.approx(1 - 6 / 29)
    assert scores["rank_correlation"] == pytest.approx(0.8)
    assert (scores["chance"], scores["coverage"], scores["interval_width"]) == pytest.approx((2, 75, 2.5))
    assert not scores["above_chance"]


@pytest.mark.parametrize("copy_count", [1, 8])
def test_compute_regression_scores_interval_covers_population_error(copy_count):
    generator = np.random.default_rng(0)
    covered_count = 0
    for _ in range(100):
        targets = generator.normal(size=30)
        arrays = targets + generator.laplace(size=30), targets, np.arange(30)
        scores = compute_regression_scores(*(array.repeat(copy_count) for array in arrays))
        lower, upper = scores["mean_absolute_error_interval"]
        covered_count += lower <= 1 <= upper
    assert 89 <= covered_count < 100


@pytest.mark.parametrize("seed", range(4))
def test_compute_regression_chance_level_is_error_of_best_constant(seed):
    targets, weights = np.random.default_rng(seed).exponential(size=(2, 20))

    expected = min(np.average(np.abs(targets - constant), weights=weights) for constant in targets)
    assert compute_regression_chance_level(targets, weights) == pytest.approx(expected)


def test_compute_regression_scores_handles_constant_inputs():
    values = np.arange(4.0)

    assert compute_regression_scores(values, np.ones(4), np.arange(4)) is None
    assert compute_regression_scores(values, values, np.zeros(4, int)) is None
    assert compute_regression_scores(np.ones(4), values, np.arange(4))["rank_correlation"] is None
    assert compute_regression_scores(values, values, np.arange(4))["mean_absolute_error_interval"] == [0, 0]

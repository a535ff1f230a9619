import numpy as np
import pytest
import torch
from helpers.tag_and_value_data import create_latent_features
from hypothesis import assume, given
from hypothesis import strategies as st

from twinview.probes.selection_bias import SampleDesign
from twinview.probes.task_estimates import estimate_value_scores
from twinview.probes.value_probe import fit_value_probe
from twinview.probes.value_transforms import create_value_transforms

LABEL_COUNT = 40
DESIGN = SampleDesign(np.arange(LABEL_COUNT), np.ones(LABEL_COUNT, bool), None)
VALUE_FUNCTIONS = {
    "negative": lambda factors: factors - 50,
    "huge": lambda factors: 1e15 + 1e6 * factors,
    "tiny": lambda factors: 1e-30 * factors,
    "heavy_tailed": lambda factors: np.exp(2 * factors),
    "counts": lambda factors: (20 * factors).clip(min=0).round(),
    "grades": lambda factors: (factors + 2).round().clip(0, 4),
}


def fit_and_predict(features, values):
    """Return the fit, and the lower bounds, values and upper bounds of the unlabeled samples."""
    fit = fit_value_probe(features[:LABEL_COUNT], values[:LABEL_COUNT], DESIGN.cluster_ids, features[LABEL_COUNT:])
    outputs = fit.probe(features[LABEL_COUNT:])[:, 0].double()
    return fit, [fit.mapping.apply(outputs + sign * fit.mapping.interval_radius).numpy() for sign in (-1, 0, 1)]


@pytest.mark.parametrize("distribution", VALUE_FUNCTIONS)
def test_value_probe_beats_the_median_and_covers_new_values(distribution):
    coverages = []
    error_ratios = []
    for seed in range(30):
        features, factors = create_latent_features(300, seed)
        values = VALUE_FUNCTIONS[distribution](factors[:, 0])
        _, (lower, predictions, upper) = fit_and_predict(features, values)
        expected = values[LABEL_COUNT:]
        coverages.append(np.mean((lower <= expected) & (expected <= upper)))
        error_ratios.append(np.abs(predictions - expected).mean() / np.abs(np.median(expected) - expected).mean())
    assert 0.85 < np.mean(coverages) < 0.95
    assert np.mean(error_ratios) < 0.8


def test_value_probe_is_not_distorted_by_one_mistyped_label():
    features, factors = create_latent_features(600, seed=0)
    values = 50 + 10 * factors[:, 0]
    values[0] *= 1000
    _, (_, predictions, _) = fit_and_predict(features, values)
    assert np.median(np.abs(predictions - values[LABEL_COUNT:])) < 5


@pytest.mark.parametrize("is_learnable", [True, False])
def test_value_estimate_covers_the_true_error_and_detects_chance(is_learnable):
    features, factors = create_latent_features(600, seed=0)
    values = factors[:, 0] if is_learnable else np.random.default_rng(1).normal(size=600)
    fit, (_, predictions, _) = fit_and_predict(features, values)
    estimate = estimate_value_scores(fit, values[:LABEL_COUNT], DESIGN)
    lower, upper = estimate["mean_absolute_error_interval"]
    assert lower < np.abs(predictions - values[LABEL_COUNT:]).mean() < upper
    assert estimate["above_chance"] == is_learnable


def test_value_probe_gives_no_estimate_for_one_group():
    features, factors = create_latent_features(LABEL_COUNT, seed=0)
    design = DESIGN._replace(cluster_ids=np.zeros(LABEL_COUNT, int))
    fit = fit_value_probe(features, factors[:, 0], design.cluster_ids, features[:0])
    assert fit.mapping.interval_radius > 0
    assert estimate_value_scores(fit, factors[:, 0], design) is None


@given(st.lists(st.integers(-3, 3) | st.floats(-1e12, 1e12, allow_subnormal=False), min_size=2, max_size=60))
def test_value_transforms_give_monotonic_invertible_mappings(numbers):
    values = np.array(numbers, np.float64)
    assume(np.ptp(values) > 0)
    for targets, mapping in create_value_transforms(values):
        assert (targets.mean(), targets.std()) == pytest.approx((0, 1), abs=1e-6)
        assert (np.diff(np.float32(mapping.outputs)) > 0).all()
        assert (np.diff(mapping.values) >= 0).all()
        tolerance = 1e-9 * np.abs(mapping.values).max()
        outputs = np.linspace(-12, 12, 97)
        expected = np.interp(outputs, mapping.outputs, mapping.values)
        np.testing.assert_allclose(mapping.apply(torch.from_numpy(outputs)), expected, atol=tolerance)
        for bounds in mapping.find_output_ranges(values):
            np.testing.assert_allclose(mapping.apply(torch.from_numpy(bounds.clip(-99, 99))), values, atol=tolerance)

import numpy as np
import pytest

from twinview.models.anomaly_threshold import estimate_threshold


@pytest.mark.parametrize(("defect_count", "is_reference"), [(0, True), (0, False), (30, False)])
def test_estimate_threshold_gives_requested_false_positive_rate(defect_count, is_reference):
    rng = np.random.default_rng(0)
    new_scores = rng.lognormal(1, 0.3, 20_000)
    rates = []
    for _ in range(30):
        scores = np.concatenate([rng.lognormal(1, 0.3, 270), rng.lognormal(3, 0.3, defect_count)])
        rates.append(
            np.mean(new_scores > estimate_threshold(scores, 0.01, is_reference=is_reference, min_quantile=0.3))
        )
    assert 0.006 < np.mean(rates) < 0.016


@pytest.mark.parametrize("is_reference", [True, False])
@pytest.mark.parametrize("scores", [[1.0, 2.0], [1.0, 2.0, 2.5], [0.0, 0.0, 0.0, 0.0], [-1.0, 5.0]])
def test_estimate_threshold_is_finite_for_few_scores(scores, is_reference):
    threshold = estimate_threshold(np.array(scores), 0.01, is_reference=is_reference, min_quantile=0.3)
    assert max(scores) < threshold < np.inf


def test_estimate_threshold_follows_heavy_tail_of_reference_scores():
    rng = np.random.default_rng(0)
    scores = np.exp(1 + 0.2 * rng.exponential(size=(100, 200)))
    thresholds = [estimate_threshold(row, 0.01, is_reference=True, min_quantile=0.3) for row in scores]
    assert np.mean([np.mean(scores > threshold) for threshold in thresholds]) < 0.025

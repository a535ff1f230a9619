import pytest
import torch

from twinview.probes.calibration import compute_mean_confidence, find_scale_for_confidence, fit_logit_scale


@pytest.fixture
def logits():
    return 2 * torch.randn(5000, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("true_scale", [0.3, 2.0])
def test_fit_logit_scale_recovers_the_scale_of_sampled_labels(logits, true_scale):
    probabilities = (true_scale * logits).softmax(1)
    targets = torch.multinomial(probabilities, 1, generator=torch.Generator().manual_seed(1))[:, 0]
    assert fit_logit_scale(logits, targets, prior_scale=1.0) == pytest.approx(true_scale, rel=0.1)


def test_fit_logit_scale_returns_the_prior_without_samples(logits):
    assert fit_logit_scale(logits[:0], torch.empty(0, dtype=torch.long), prior_scale=0.6) == pytest.approx(0.6)


def test_find_scale_for_confidence_reaches_the_requested_confidence(logits):
    scale = find_scale_for_confidence(logits, 0.85)
    assert compute_mean_confidence(scale * logits) == pytest.approx(0.85, abs=0.01)

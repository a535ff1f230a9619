import numpy as np
import pytest
import torch

from twinview.models import anomaly_fitting
from twinview.models.anomaly_detector import PatchAnomalyDetector
from twinview.models.anomaly_fitting import calibrate_detector, compute_held_out_scores, fit_detector
from twinview.models.config import AnomalyConfig

IMAGE_INDICES = torch.arange(40)


@pytest.fixture
def detector():
    return PatchAnomalyDetector(AnomalyConfig(32, 64, 1, 2), (2, 8, 3, 3))


@pytest.fixture
def tokens(detector):
    """Tokens with a different mean at each position, and a different scale in each channel."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(40, *detector.token_shape, generator=generator) * torch.linspace(0.5, 2, 8)
    return noise + 30 * torch.randn(detector.token_shape[1:], generator=generator)


def test_fit_detector_gives_mahalanobis_distances(detector, tokens):
    fit_detector(detector, tokens, IMAGE_INDICES, is_reference=True)
    layer_tokens = tokens[:, :, :, 1].double().numpy()
    residuals = (layer_tokens - layer_tokens.mean((0, 1))).reshape(-1, 8)
    covariance = np.cov(residuals.T, bias=True)
    precision = np.linalg.inv(covariance + 0.01 * np.trace(covariance) / 8 * np.eye(8))
    expected = np.sqrt(np.einsum("nd,de,ne->n", residuals, precision, residuals))
    np.testing.assert_allclose(detector.whiten_layer(tokens, 1).norm(dim=-1).flatten(), expected, atol=0.01)
    assert not detector.direction.any()


def test_fit_detector_excludes_defective_images(detector, tokens):
    tokens[:4, 1, :4, :, 0] += 20
    fit_detector(detector, tokens, IMAGE_INDICES, is_reference=True)
    contaminated_scores = detector(tokens).scores
    fit_detector(detector, tokens, IMAGE_INDICES, is_reference=False)
    scores = detector(tokens).scores
    assert scores[:4].min() > 3 * max(scores[4:].max(), contaminated_scores.max())
    assert detector.direction.argmax(1).tolist() == [0, 0]


@pytest.mark.parametrize("image_count", [10, 40])
def test_fit_detector_adds_no_direction_to_scores_without_defects(image_count):
    detector = PatchAnomalyDetector(AnomalyConfig(32, 32), (3, 128, 6, 6))
    tokens = torch.randn(image_count, *detector.token_shape, generator=torch.Generator().manual_seed(0))
    fit_detector(detector, tokens, torch.arange(image_count), is_reference=False)
    scores = detector(tokens).scores
    detector.direction.zero_()
    torch.testing.assert_close(scores, detector(tokens).scores, atol=0.05, rtol=0)


def test_fit_detector_is_finite_for_identical_images(detector, tokens):
    tokens = tokens[:1].expand_as(tokens)
    fit_detector(detector, tokens, IMAGE_INDICES, is_reference=False)
    scores, _, summaries = detector(tokens)
    calibrate_detector(detector, scores, summaries, image_vector_dim=16)
    assert detector.standardize_summaries(summaries).isfinite().all()
    assert np.isfinite(detector.get_threshold(0.01))


def test_compute_held_out_scores_keeps_groups_in_one_fold(detector, tokens, monkeypatch):
    fitted_indices = []
    monkeypatch.setattr(anomaly_fitting, "fit_detector", lambda *arguments, **_: fitted_indices.append(arguments[2]))
    compute_held_out_scores(detector, tokens, np.arange(40) // 5, is_reference=True)
    assert torch.cat(fitted_indices).bincount().tolist() == [3] * 40
    assert all(set((indices // 5).bincount().tolist()) <= {0, 5} for indices in fitted_indices)


def test_calibrate_detector_scales_summary_relative_to_image_vector(detector, tokens):
    fit_detector(detector, tokens, IMAGE_INDICES, is_reference=True)
    scores, _, summaries = detector(tokens)
    calibrate_detector(detector, scores, summaries, image_vector_dim=80)
    mean_squares = detector.standardize_summaries(summaries).square().mean(0)
    assert (float(mean_squares[0]), float(mean_squares[1:].sum())) == pytest.approx((10, 10), rel=1e-3)
    torch.testing.assert_close(detector.held_out_scores, scores)


@pytest.mark.parametrize(("memory_size", "is_detected"), [(0, False), (256, True)])
def test_fit_detector_finds_blend_of_normal_patches_with_memory(memory_size, is_detected):
    detector = PatchAnomalyDetector(AnomalyConfig(32, 32, memory_size=memory_size), (1, 8, 6, 6))
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randn(80, *detector.token_shape, generator=generator)
    tokens[..., 0] += 40 * torch.randint(2, tokens.shape[:-1], generator=generator)
    tokens[-10:, 0, 0, 0, 0] = 20  # Halfway between the two kinds of normal patch.
    fit_detector(detector, tokens, IMAGE_INDICES, is_reference=True)
    scores = detector(tokens).scores
    assert bool(scores[-10:].min() > scores[40:-10].max()) is is_detected

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.encoders import create_encoder

from twinview import TwinviewError
from twinview.checkpoint.loading import resolve_encoder
from twinview.models import encoder
from twinview.models.config import AnomalyConfig, DecisionThreshold


def create_images(height, width):
    return torch.rand(2, 3, height, width, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("backbone_name", ["test_vit", "test_resnet", "compact"])
@torch.no_grad()
def test_forward_features_averages_plain_features_over_tiles(backbone_name, monkeypatch):
    monkeypatch.setattr(encoder, "CPU_TILE_CHUNK_PIXELS", 5 * 32 * 32)
    plain_model = create_encoder(backbone_name, has_adapter=True)
    model = create_encoder(backbone_name, has_adapter=True, anomaly=AnomalyConfig(64, 96, 2, 3))
    images = model.standardize(create_images(64, 96))
    tiles = [tile for row in images.chunk(2, dim=2) for tile in row.chunk(3, dim=3)]
    expected = torch.stack([plain_model.forward_features(tile) for tile in tiles]).mean(0)
    features = model.forward_features(images)
    assert features.shape[1] == model.backbone_dim == plain_model.backbone_dim + model.anomaly_detector.output_dim
    torch.testing.assert_close(model.select_image_features(features), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_detect_anomalies_resizes_images_to_input_shape():
    model = create_encoder("test_vit", anomaly=AnomalyConfig(32, 96, 1, 2))
    assert model.detect_anomalies(create_images(50, 50)).maps.shape == (2, 2, 6)


def test_detect_anomalies_requires_detector():
    with pytest.raises(TwinviewError, match="patches=True"):
        create_encoder().detect_anomalies(create_images(32, 32))


def test_detect_ood_ignores_patch_summary():
    model = create_encoder(anomaly=AnomalyConfig(32, 32))
    features = np.random.default_rng(0).standard_normal((60, model.backbone_dim), np.float32)
    model.fit_ood_detector(torch.from_numpy(features))
    features[:, model.image_feature_dim :] += 100
    assert not model.detect_ood(features).any()
    assert model.detect_ood(features + 100).all()


@pytest.mark.parametrize(("threshold", "expected"), [(None, [0, 1, 2]), (0.2, [1, 1, 2]), (0.6, [0, 2, 2])])
def test_predict_classes_applies_decision_threshold(threshold, expected):
    decision_threshold = None if threshold is None else DecisionThreshold("crack", threshold, 0.95)
    model = create_encoder(classes=["good", "crack", "stain"], decision_threshold=decision_threshold)
    logits = torch.tensor([[0.6, 0.3, 0.1], [0.1, 0.5, 0.4], [0.2, 0.1, 0.7]]).log()
    assert model.predict_classes(logits).tolist() == expected
    np.testing.assert_array_equal(model.predict_classes(logits.numpy()), expected)


@pytest.mark.parametrize("size_factor", [1, 3])
def test_resolve_encoder_rejects_image_size_for_tiled_input(size_factor):
    model = create_encoder(anomaly=AnomalyConfig(32, 64, 1, 2))
    with pytest.raises(TwinviewError, match=r"image_size=.* with patches=False"):
        resolve_encoder(model, image_size=size_factor * model.spec.image_size)


@pytest.mark.parametrize(("edge_length", "expected_count"), [(None, 8000), (224, 8000), (560, 2000), (2000, 500)])
def test_scale_image_count_is_inverse_to_large_input_area(edge_length, expected_count):
    anomaly = None if edge_length is None else AnomalyConfig(edge_length, edge_length)
    assert replace(create_encoder().spec, anomaly=anomaly).scale_image_count(8000, min_count=500) == expected_count

import numpy as np
import pytest
import torch

from twinview import TwinviewError
from twinview.models.anomaly_detector import PatchAnomalyDetector
from twinview.models.config import AnomalyConfig


@pytest.fixture
def config():
    return AnomalyConfig(64, 120, 2, 3, memory_size=600)


@pytest.fixture
def detector(config):
    """A detector with random buffers, for 2 x 3 tiles of 4 x 5 patches, with 2 layers of 6 channels."""
    detector = PatchAnomalyDetector(config, (2, 6, 4, 5))
    generator = torch.Generator().manual_seed(0)
    for tensor in detector.scoring_tensors:
        tensor.uniform_(0.5, 1.5, generator=generator)
    return detector


@pytest.fixture
def tokens(detector):
    return torch.randn(2, *detector.token_shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(
    ("config", "memory_weight", "rank_weights"),
    [
        (AnomalyConfig(64, 120, 2, 3, memory_size=600), 0.4, [8, 4, 2, 1]),
        (AnomalyConfig(64, 120, 2, 3, memory_size=0, rank_decay=1.0), 0, [1, 1, 1, 1]),
    ],
)
def test_detector_matches_loop_over_patches(detector, tokens, memory_weight, rank_weights):
    expected_map = torch.zeros(8, 15)
    token_grid = torch.zeros(8, 15, 12)
    for row, column in np.ndindex(8, 15):
        patch_index = row % 4 * 5 + column % 5
        patch_tokens = tokens[1, row // 4 * 3 + column // 5, patch_index]
        token_grid[row, column] = patch_tokens.flatten()
        for layer in range(2):
            whitened = detector.whitening[layer] @ (patch_tokens[layer] - detector.mean[layer, patch_index])
            distance = (whitened.norm() - detector.distance_mean[layer]) / detector.distance_std[layer]
            expected_map[row, column] += (1 - memory_weight) * distance / 2 + whitened @ detector.direction[layer]
        if memory := detector.memory:
            point = memory.projection @ (patch_tokens.flatten() - memory.center)
            distance = ((point - memory.entries).norm(dim=1).min() - memory.distance_mean) / memory.distance_std
            expected_map[row, column] += memory_weight * max(0, distance)
    top_scores, top_indices = expected_map.flatten().topk(4)
    expected_score = float(np.average(top_scores, weights=rank_weights)) - expected_map.mean() / 2

    scores, maps, summaries = detector(tokens)
    torch.testing.assert_close(maps[1], expected_map, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(scores[1], expected_score, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(summaries[:, 0], scores)
    torch.testing.assert_close(summaries[1, 1:13], token_grid.flatten(0, 1)[top_indices].mean(0))
    region_indices = expected_map.flatten().topk(15).indices
    torch.testing.assert_close(summaries[1, 13:], token_grid.flatten(0, 1)[region_indices].mean(0))


def test_detector_ignores_autocast(detector, tokens):
    with torch.autocast("cpu", torch.bfloat16):
        actual = detector(tokens)
    torch.testing.assert_close(actual, detector(tokens), atol=0, rtol=0)


@pytest.mark.parametrize("false_positive_rate", [0, 1, -0.1, float("nan")])
def test_get_threshold_rejects_invalid_rate(detector, false_positive_rate):
    with pytest.raises(TwinviewError, match="false_positive_rate"):
        detector.get_threshold(false_positive_rate)

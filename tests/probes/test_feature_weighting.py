import numpy as np
import pytest
import torch
from helpers.probe_data import compute_recalls

from twinview.probes.calibrated_probe import fit_calibrated_probe
from twinview.probes.feature_weighting import EmbeddingParts, estimate_part_weights, split_embeddings

IMAGE_VECTOR_DIM = 100
PATCH_SUMMARY_DIM = 101


def create_features(targets, informative_parts):
    """Sample noise features. Class 0 is normal, and the other classes differ in `informative_parts`."""
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(len(targets), IMAGE_VECTOR_DIM + PATCH_SUMMARY_DIM, generator=generator)
    for name, part in split_embeddings(features, PATCH_SUMMARY_DIM)._asdict().items():
        if name == "anomaly_score" and name in informative_parts:
            part += 4 * torch.from_numpy(targets > 0)[:, None]
        elif name in informative_parts:
            part += 0.6 * torch.randn(targets.max() + 1, part.shape[1], generator=generator)[targets]
    return features


@pytest.mark.parametrize("part_name", EmbeddingParts._fields)
def test_estimate_part_weights_favors_the_informative_part(part_name):
    targets = np.arange(40) % 2
    parts = split_embeddings(create_features(targets, [part_name]), PATCH_SUMMARY_DIM)
    assert estimate_part_weights(parts, torch.from_numpy(targets), 2)._asdict()[part_name] > 0.5


@pytest.mark.parametrize("label_count", [16, 100])
def test_fit_calibrated_probe_uses_the_single_score_column(label_count):
    targets = np.arange(400) % 2
    features = create_features(targets, ["anomaly_score"])
    arguments = (features[:label_count], targets[:label_count], np.arange(label_count), ["good", "defect"], features)
    weighted_probe, _ = fit_calibrated_probe(*arguments, patch_summary_dim=PATCH_SUMMARY_DIM)
    unweighted_probe, _ = fit_calibrated_probe(*arguments)
    weighted_accuracy = compute_recalls(weighted_probe, features[100:], targets[100:]).mean()
    assert weighted_accuracy > 0.93
    assert weighted_accuracy > compute_recalls(unweighted_probe, features[100:], targets[100:]).mean() + 0.05


def test_fit_calibrated_probe_separates_defect_types_by_their_patch_tokens():
    targets = np.arange(300) % 3
    features = create_features(targets, ["anomaly_score", "patch_tokens"])
    classes = ["good", "crack", "stain"]
    probe, _ = fit_calibrated_probe(
        features[:18], targets[:18], np.arange(18), classes, features[18:], patch_summary_dim=PATCH_SUMMARY_DIM
    )
    assert compute_recalls(probe, features[18:], targets[18:]).min() > 0.9

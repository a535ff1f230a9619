import numpy as np
import pytest
import torch
from helpers.gaussian_blobs import create_gaussian_blobs
from helpers.probe_data import compute_recalls
from sklearn.kernel_ridge import KernelRidge

from twinview.probes import self_training
from twinview.probes.self_training import NeighborGraph, fit_semi_supervised_probe


@pytest.fixture(scope="module")
def recall_gains():
    """What unlabeled samples add to each class's recall, with one label per class. The last class is rare."""
    gains = []
    for seed in range(8):
        features, targets = create_gaussian_blobs([300, 300, 300, 300, 15], seed, std=1.6)
        test_set = create_gaussian_blobs([100] * 5, seed + 50, std=1.6)
        labeled_targets, labeled_indices = np.unique(targets, return_index=True)
        recalls = []
        for unlabeled_features in (features[:0], features):
            graph = NeighborGraph.from_features(features[labeled_indices], unlabeled_features)
            probe = fit_semi_supervised_probe(features[labeled_indices], torch.tensor(labeled_targets), 5, graph)
            recalls.append(compute_recalls(probe, *test_set))
        gains.append(recalls[1] - recalls[0])
    return np.mean(gains, axis=0)


def test_self_training_raises_balanced_accuracy(recall_gains):
    assert recall_gains.mean() > 0.05


def test_self_training_preserves_the_recall_of_a_rare_class(recall_gains):
    assert recall_gains[-1] > -0.02


def test_self_training_without_unlabeled_samples_matches_class_balanced_kernel_ridge():
    features, targets = create_gaussian_blobs([12, 6, 3])
    graph = NeighborGraph.from_features(features, features[:0])
    scaled_features = graph.scaler.transform(features).double().numpy()
    kernel = scaled_features @ scaled_features.T + self_training.INTERCEPT_VARIANCE
    harmonic_mean_class_size = 36 / 7
    sample_weights = harmonic_mean_class_size / np.bincount(targets)[targets]
    reference = KernelRidge(alpha=self_training.RIDGE_PENALTY, kernel="precomputed")
    reference.fit(kernel, np.eye(3)[targets] - 1 / 3, sample_weight=sample_weights)
    logits = fit_semi_supervised_probe(features, torch.tensor(targets), 3, graph)(features)
    np.testing.assert_allclose(logits / self_training.RIDGE_LOGIT_SCALE, reference.predict(kernel), atol=1e-4)


def test_self_training_is_skipped_for_unclustered_classes():
    features = torch.randn(600, 48, generator=torch.Generator().manual_seed(0))
    labeled_features = features[:20]
    targets = (labeled_features[:, 0] > 0).long()
    graph = NeighborGraph.from_features(labeled_features, features)
    actual = fit_semi_supervised_probe(labeled_features, targets, 2, graph)
    expected = fit_semi_supervised_probe(labeled_features, targets, 2, graph._replace(points=features[:0]))
    torch.testing.assert_close(actual.weight, expected.weight)

import numpy as np
import pytest
from helpers.gaussian_blobs import create_gaussian_blobs
from helpers.probe_data import compute_recalls

from twinview.probes.calibrated_probe import fit_calibrated_probe

RARE_LABEL_COUNT = 6


def measure_mean_recalls(common_label_count):
    """Return the test recall of the common and the rare class, averaged over 8 draws of labels."""
    test_set = create_gaussian_blobs([500, 500], seed=100, std=4.0)
    recalls = []
    for seed in range(8):
        features, targets = create_gaussian_blobs([common_label_count, RARE_LABEL_COUNT], seed, std=4.0)
        probe, _ = fit_calibrated_probe(features, targets, np.arange(len(targets)), ["common", "rare"], features[:0])
        recalls.append(compute_recalls(probe, *test_set))
    return np.mean(recalls, axis=0)


@pytest.fixture(scope="module")
def balanced_recalls():
    return measure_mean_recalls(RARE_LABEL_COUNT)


@pytest.fixture(scope="module", params=[60, 200], ids=["ridge", "softmax"])
def imbalanced_recalls(request):
    return measure_mean_recalls(request.param)


def test_logit_adjustment_preserves_rare_recall_as_a_common_class_gains_labels(balanced_recalls, imbalanced_recalls):
    assert imbalanced_recalls[1] > balanced_recalls[1] - 0.05


def test_logit_adjustment_lets_common_labels_raise_balanced_accuracy(balanced_recalls, imbalanced_recalls):
    assert imbalanced_recalls.mean() > balanced_recalls.mean()

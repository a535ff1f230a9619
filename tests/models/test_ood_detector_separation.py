import pytest
from helpers.gaussian_blobs import create_gaussian_blobs

from twinview.models.ood_detector import SubspaceOODDetector


@pytest.fixture(params=[40, 1000])
def detector(request):
    features, _ = create_gaussian_blobs([request.param // 4] * 4)
    return SubspaceOODDetector.from_features(features)


def test_ood_detector_accepts_new_in_distribution_features(detector):
    features, _ = create_gaussian_blobs([200] * 4, seed=1)
    assert (detector(features) > 1).float().mean() < 0.06


def test_ood_detector_flags_features_of_another_class(detector):
    features, _ = create_gaussian_blobs([0] * 7 + [200])
    assert (detector(1.5 * features) > 1).float().mean() > 0.95

import numpy as np
import pytest
import torch
from sklearn.preprocessing import StandardScaler, normalize

from twinview.ops.standardization import FeatureScaler, standardize_and_normalize


@pytest.fixture
def features():
    return 3 + torch.arange(1, 7) * torch.randn(200, 6, generator=torch.Generator().manual_seed(0))


def test_feature_scaler_matches_scikit_learn(features):
    expected = StandardScaler().fit_transform(features.numpy())
    np.testing.assert_allclose(FeatureScaler.fit(features).transform(features), expected, atol=1e-5)


def test_feature_scaler_does_not_amplify_a_nearly_constant_dimension(features):
    features[:, 0] *= 1e-6
    assert FeatureScaler.fit(features).transform(features)[:, 0].abs().max() < 1e-3


def test_standardize_and_normalize_matches_scikit_learn(features):
    expected = normalize(StandardScaler().fit_transform(normalize(features.numpy())))
    np.testing.assert_allclose(standardize_and_normalize(features), expected, atol=1e-5)


def test_standardize_and_normalize_preserves_its_input(features):
    original = features.clone()
    standardize_and_normalize(features)
    assert torch.equal(features, original)

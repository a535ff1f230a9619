import numpy as np
import pytest
import torch
from helpers.probe_data import create_correlated_features
from sklearn.linear_model import LogisticRegression

from twinview.ops.standardization import FeatureScaler
from twinview.probes.logistic_regression import LogisticRegressionSolver, fit_logistic_probe


@pytest.mark.parametrize("sample_count", [12, 600])
def test_solver_reaches_the_optimum_of_scikit_learn(sample_count):
    features, targets = create_correlated_features(sample_count)
    scaler = FeatureScaler.fit(features)
    solver = LogisticRegressionSolver(features, targets, 4, scaler)
    standardized = scaler.transform(features).double()
    for l2 in (10, 0.1, 1e-3):
        reference = LogisticRegression(alpha=l2 * sample_count, tol=1e-10, max_iter=10_000).fit(standardized, targets)
        errors = solver.fit(l2)(features).softmax(1).numpy() - reference.predict_proba(standardized)
        assert np.abs(errors).mean() < 2e-3


def test_logistic_probe_ignores_constant_features():
    features, targets = create_correlated_features(1500, dim=200)
    padded_features = torch.cat([features, torch.zeros(1500, 400)], dim=1)
    expected = fit_logistic_probe(features, targets, 4)(features)
    actual = fit_logistic_probe(padded_features, targets, 4)(padded_features)
    torch.testing.assert_close(actual, expected, atol=0.1, rtol=0)

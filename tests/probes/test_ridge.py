import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from twinview.probes.ridge import fit_dual_ridge, fit_ridge, predict_leave_one_out

PENALTY = 0.7


@pytest.fixture(params=[(24, 10), (10, 24)], ids=["more_samples", "more_dimensions"])
def regression_problem(request):
    sample_count, feature_dim = request.param
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(sample_count, feature_dim, generator=generator)
    targets = torch.randn(sample_count, 3, generator=generator)
    return features, targets


def test_fit_ridge_matches_scikit_learn(regression_problem):
    features, targets = regression_problem
    expected = Ridge(PENALTY, fit_intercept=False).fit(features.double().numpy(), targets.numpy()).coef_
    np.testing.assert_allclose(fit_ridge(features, targets, PENALTY), expected, atol=1e-4)


def test_fit_dual_ridge_matches_weighted_kernel_ridge(regression_problem):
    features, targets = regression_problem
    sample_weights = torch.linspace(0.5, 3, len(features))
    kernel = (features @ features.T + 0.1).double().numpy()
    reference = KernelRidge(PENALTY, kernel="precomputed").fit(kernel, targets.numpy(), sample_weights.numpy())
    coefficients = fit_dual_ridge(features, targets, PENALTY, sample_weights, intercept_variance=0.1)
    np.testing.assert_allclose(coefficients, reference.dual_coef_, atol=1e-4)


def test_predict_leave_one_out_matches_refitting_without_each_sample(regression_problem):
    features, targets = regression_problem
    estimator = Ridge(PENALTY, fit_intercept=False)
    expected = cross_val_predict(estimator, features.double().numpy(), targets.numpy(), cv=LeaveOneOut())
    np.testing.assert_allclose(predict_leave_one_out(features, targets, PENALTY, scale=2.0), 2 * expected, atol=2e-3)

"""Ridge regression in closed form.

The matrix products run on the device of the features. The linear systems are small, and are solved on the CPU.
"""

import torch
from torch import Tensor

from twinview.ops.linalg import matmul_transposed


def fit_ridge(features: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """Minimize `|features @ weight.T - targets|² + penalty * |weight|²`, by solving a D x D system.

    Args:
        features: Shape (N, D). There is no intercept, so center them first.
        targets: Shape (N, K).
        penalty: The positive L2 penalty.

    Returns:
        The weight, of shape (K, D).
    """
    gram = _compute_regularized_gram(features, penalty)
    solution: Tensor = torch.linalg.solve(gram, matmul_transposed(features.T, targets.T).cpu())
    return solution.T.to(features.device)


def fit_dual_ridge(
    features: Tensor, targets: Tensor, penalty: float, sample_weights: Tensor, intercept_variance: float
) -> Tensor:
    """Fit a weighted ridge regression in its dual form, which solves an N x N system and so suits N < D.

    Args:
        features: Shape (N, D).
        targets: Shape (N, K).
        penalty: The positive L2 penalty.
        sample_weights: Positive weights of the squared errors, of shape (N,).
        intercept_variance: The constant that is added to the linear kernel. A larger one penalizes the bias less.

    Returns:
        The dual coefficients A, of shape (N, K). The weight is `A.T @ features`, and the bias is
        `intercept_variance * A.sum(0)`.
    """
    kernel = matmul_transposed(features, features) + intercept_variance + torch.diag(penalty / sample_weights)
    coefficients: Tensor = torch.linalg.solve(kernel.cpu(), targets.cpu())
    return coefficients.to(features.device)


def predict_leave_one_out(features: Tensor, targets: Tensor, penalty: float, scale: float = 1.0) -> Tensor:
    """Predict each sample with the `fit_ridge` solution of all other samples, at the cost of one fit.

    Args:
        features: Shape (N, D).
        targets: Shape (N, K).
        penalty: The positive L2 penalty.
        scale: A factor on the predictions.

    Returns:
        Predictions of shape (N, K).
    """
    inverse_gram = torch.cholesky_inverse(torch.linalg.cholesky(_compute_regularized_gram(features, penalty)))
    solved_features = matmul_transposed(features, inverse_gram.to(features.device))  # (N, D)
    leverage = (solved_features * features).sum(1, keepdim=True)
    fitted_values = solved_features @ (features.T @ targets)
    return scale * (fitted_values - leverage * targets) / (1 - leverage)


def _compute_regularized_gram(features: Tensor, penalty: float) -> Tensor:
    """Return `features.T @ features + penalty * I` on the CPU."""
    return matmul_transposed(features.T, features.T).cpu() + penalty * torch.eye(features.shape[1])

"""Multinomial logistic regression on frozen features, fitted by L-BFGS: SimCLR's transfer probe.

The objective is the mean cross-entropy plus `l2 / 2 * |weight|²`, on standardized features.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from twinview.ops.linalg import iterate_row_blocks, matmul_transposed
from twinview.ops.standardization import FeatureScaler
from twinview.probes.linear_probe import LinearProbe
from twinview.utils.typing import IntArray

# The SimCLR paper's 45 values of the L2 penalty. The strongest comes first, and each fit warm-starts the next.
L2_GRID = tuple(np.logspace(5, -6, 45).tolist())
# The sweep stops after this many consecutive penalties, which span a factor of 10, that fit the validation labels
# worse than an earlier one.
EARLY_STOPPING_PATIENCE = 4
EARLY_STOPPING_MIN_DELTA = 1e-4  # A smaller decrease of the validation log-likelihood counts as no change.
MIN_VALIDATION_SAMPLES_PER_CLASS = 2  # With fewer on average, the validation set cannot rank the penalties.
DEFAULT_INVERSE_PENALTY = 0.1  # scikit-learn's `C`, for when the penalty cannot be tuned.

CONVERGENCE_TOLERANCE = 3e-3  # A fit stops when the remaining relative decrease is about its square, 1e-5.
SWEEP_TOLERANCE = 3e-2  # Ranking the penalties needs far less precision than the final fit.
MAX_ITERATIONS = 200  # Bounds the time of a fit that does not reach its tolerance.
HISTORY_SIZE = 10  # The number of curvature pairs that L-BFGS keeps, as in SciPy.
MAX_LINE_SEARCH_STEPS = 12  # Each one halves the step size.
ARMIJO_COEFFICIENT = 1e-4  # The customary fraction of the predicted decrease that a step must achieve.

# The preconditioner needs only a rough covariance, so it is estimated from this many rows, or from this many per
# dimension if that is more.
MIN_COVARIANCE_SAMPLES = 8192
MIN_COVARIANCE_SAMPLES_PER_DIM = 8
# Added to the covariance's diagonal. Constant dimensions give rows of zeros, on which `eigh` can fail to converge.
COVARIANCE_JITTER = 1e-4
MIN_RELATIVE_EIGENVALUE = 1e-6  # Smaller eigenvalues of a float32 Gram matrix are rounding noise.


class _ObjectiveValue(NamedTuple):
    """A loss, its gradient of shape (K, D + 1), and the mean diagonal of the softmax's Hessian."""

    loss: float
    gradient: Tensor
    curvature: float


class _CurvaturePair(NamedTuple):
    """The changes of the parameters and of the gradient in one L-BFGS iteration, each of shape (K, D + 1)."""

    step: Tensor
    gradient_change: Tensor

    def compute_inner_product(self) -> Tensor:
        return (self.step * self.gradient_change).sum()


class _SweepResult(NamedTuple):
    """The validation scores of one penalty, and its solution of shape (K, D + 1)."""

    accuracy: float
    log_likelihood: float
    l2: float
    parameters: Tensor


class LogisticRegressionSolver:
    """Fits one training set at any L2 penalty, each time warm-started from the previous solution.

    L-BFGS is preconditioned with the feature covariance. Learned features are so strongly correlated that this
    reduces the number of iterations many times over.

    Attributes:
        eigenvalues: Variances of the standardized features along `eigenvectors`, of shape (R,).
        eigenvectors: Orthonormal columns that span the features, of shape (D, R).
        parameters: The current solution for standardized features, of shape (K, D + 1). The last column is the bias.
    """

    def __init__(
        self,
        features: Tensor,
        targets: Tensor,
        class_count: int,
        scaler: FeatureScaler,
        eigenbasis: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """Standardize the training set, and start from the log class frequencies.

        Args:
            features: Shape (N, D).
            targets: Class indices of shape (N,).
            class_count: The number of classes, K.
            scaler: The standardization under which the weight is penalized.
            eigenbasis: `eigenvalues` and `eigenvectors` of a solver for nearly the same rows, which saves an
                eigendecomposition. They must have full rank.
        """
        self.scaler = scaler
        self.features = scaler.transform(features)
        self.feature_mean = self.features.mean(0)
        self.features -= self.feature_mean
        self.one_hot_targets = F.one_hot(targets, class_count).T.to(self.features.dtype).contiguous()  # (K, N)
        self.eigenvalues, self.eigenvectors = eigenbasis or _decompose_covariance(self.features)
        self.parameters = self.features.new_zeros(class_count, self.features.shape[1] + 1)
        self.parameters[:, -1] = self.one_hot_targets.mean(1).clamp(min=1e-12).log()
        self._cached_cross_entropy: tuple[Tensor, _ObjectiveValue] | None = None

    def fit(self, l2: float, tolerance: float = CONVERGENCE_TOLERANCE) -> LinearProbe:
        """Minimize the objective, and update `parameters`.

        Args:
            l2: The positive L2 penalty.
            tolerance: The fit stops when the remaining decrease, relative to the loss, is about its square.

        Returns:
            A probe for features that are not standardized.
        """
        objective = self._evaluate_objective(self.parameters, l2)
        history: list[_CurvaturePair] = []
        for _ in range(MAX_ITERATIONS):
            direction = self._compute_direction(objective, history, l2)
            slope = float((objective.gradient * direction).sum())
            # The slope is about twice the remaining decrease. It is compared with the distance of the loss both
            # from 0 and from the chance level, which is of the order of 1 / l2.
            if slope <= tolerance**2 * min(objective.loss, 1 / l2):
                break
            accepted_step = self._search_line(objective.loss, direction, slope, l2)
            if accepted_step is None:  # No further decrease is resolvable in float32.
                break
            step, self.parameters, next_objective = accepted_step
            pair = _CurvaturePair(step, next_objective.gradient - objective.gradient)
            if pair.compute_inner_product() > 0:
                history = [*history, pair][-HISTORY_SIZE:]
            objective = next_objective
        weight = self.parameters[:, :-1] / self.scaler.std
        bias = self.parameters[:, -1] - self.parameters[:, :-1] @ self.feature_mean - weight @ self.scaler.mean
        return LinearProbe(weight, bias, l2)

    def _search_line(
        self, loss: float, direction: Tensor, slope: float, l2: float
    ) -> tuple[Tensor, Tensor, _ObjectiveValue] | None:
        """Backtrack along `-direction`, and return the first step that decreases enough, its end and its objective."""
        for halving_count in range(MAX_LINE_SEARCH_STEPS):
            step_size = 0.5**halving_count
            step = -step_size * direction
            parameters = self.parameters + step
            objective = self._evaluate_objective(parameters, l2)
            if objective.loss <= loss - ARMIJO_COEFFICIENT * step_size * slope:
                return step, parameters, objective
        return None

    def _evaluate_objective(self, parameters: Tensor, l2: float) -> _ObjectiveValue:
        """Add the penalty to the cross-entropy, which is cached because a fit starts where the previous one ended."""
        if self._cached_cross_entropy is None or self._cached_cross_entropy[0] is not parameters:
            self._cached_cross_entropy = (parameters, self._compute_cross_entropy(parameters))
        loss, gradient, curvature = self._cached_cross_entropy[1]
        weight = F.pad(parameters[:, :-1], (0, 1))  # The bias is not penalized.
        return _ObjectiveValue(loss + l2 / 2 * float(weight.square().sum()), gradient + l2 * weight, curvature)

    def _compute_cross_entropy(self, parameters: Tensor) -> _ObjectiveValue:
        """Make one pass over the training set."""
        sample_count, feature_dim = self.features.shape
        weight = parameters[:, :-1].contiguous()
        bias = parameters[:, -1:]
        gradient = torch.zeros_like(parameters)
        totals = parameters.new_zeros(2)
        # Both matrix products use a block while it is in the CPU cache.
        for block in iterate_row_blocks(sample_count, feature_dim, self.features.device):
            features = self.features[block]
            one_hot_targets = self.one_hot_targets[:, block]
            log_probabilities = (matmul_transposed(weight, features) + bias).log_softmax(0)  # (K, B)
            probabilities = log_probabilities.exp()
            block_loss = -(log_probabilities * one_hot_targets).sum()
            totals += torch.stack([block_loss, (probabilities * (1 - probabilities)).sum()])
            residuals = probabilities.sub_(one_hot_targets)
            gradient[:, :-1] += matmul_transposed(residuals, features.T)
            gradient[:, -1] += residuals.sum(1)
        loss, curvature = (totals / sample_count).tolist()
        return _ObjectiveValue(loss, gradient / sample_count, curvature / len(parameters) + 1e-8)

    def _compute_direction(self, objective: _ObjectiveValue, history: list[_CurvaturePair], l2: float) -> Tensor:
        """Multiply the gradient by the approximate inverse Hessian, with the two-loop recursion of L-BFGS."""
        direction = objective.gradient.clone()
        coefficients = []
        for pair in reversed(history):
            coefficient = (pair.step * direction).sum() / pair.compute_inner_product()
            direction -= coefficient * pair.gradient_change
            coefficients.append(coefficient)
        direction = self._apply_preconditioner(direction, objective.curvature, l2)
        if history:  # The latest pair corrects the scale of the preconditioner.
            latest_pair = history[-1]
            predicted_step = self._apply_preconditioner(latest_pair.gradient_change, objective.curvature, l2)
            direction *= latest_pair.compute_inner_product() / (latest_pair.gradient_change * predicted_step).sum()
        for pair, coefficient in zip(history, reversed(coefficients), strict=True):
            correction = (pair.gradient_change * direction).sum() / pair.compute_inner_product()
            direction += (coefficient - correction) * pair.step
        return direction

    def _apply_preconditioner(self, gradient: Tensor, curvature: float, l2: float) -> Tensor:
        """Multiply the weight's gradient by the inverse of `curvature * covariance + l2 * I`."""
        rotated = matmul_transposed(gradient[:, :-1], self.eigenvectors.T) / (curvature * self.eigenvalues + l2)
        return torch.cat([matmul_transposed(rotated, self.eigenvectors), gradient[:, -1:] / curvature], dim=1)


def fit_logistic_probe(
    features: Tensor, targets: Tensor | IntArray, class_count: int, scaler: FeatureScaler | None = None
) -> LinearProbe:
    """Fit a probe at the default penalty, for when no labels can be spared for tuning it.

    Args:
        features: Shape (N, D).
        targets: Class indices of shape (N,).
        class_count: The number of classes, K.
        scaler: The standardization to use. By default it is fitted on `features`.

    Returns:
        A probe for features that are not standardized.
    """
    targets = torch.as_tensor(targets, device=features.device)
    solver = LogisticRegressionSolver(features, targets, class_count, scaler or FeatureScaler.fit(features))
    return solver.fit(1 / DEFAULT_INVERSE_PENALTY / len(features))


def fit_tuned_logistic_probe(features: Tensor, targets: Tensor, class_count: int, is_validation: Tensor) -> LinearProbe:
    """Select the penalty from `L2_GRID` by validation accuracy, then refit on all samples.

    Args:
        features: Shape (N, D).
        targets: Class indices of shape (N,).
        class_count: The number of classes, K.
        is_validation: Boolean mask of shape (N,). If it selects too few samples, the default penalty is used.

    Returns:
        A probe for features that are not standardized.
    """
    scaler = FeatureScaler.fit(features)
    if int(is_validation.sum()) < MIN_VALIDATION_SAMPLES_PER_CLASS * class_count:
        return fit_logistic_probe(features, targets, class_count, scaler)
    solver = LogisticRegressionSolver(features[~is_validation], targets[~is_validation], class_count, scaler)
    best_result = max(
        _sweep_penalties(solver, features[is_validation], targets[is_validation], L2_GRID),
        key=lambda result: (result.accuracy, result.log_likelihood),
    )
    has_full_rank = len(solver.eigenvalues) == features.shape[1]
    eigenbasis = (solver.eigenvalues, solver.eigenvectors) if has_full_rank else None
    del solver  # Frees its copy of the features before the next solver makes one.
    final_solver = LogisticRegressionSolver(features, targets, class_count, scaler, eigenbasis)
    final_solver.parameters = best_result.parameters
    return final_solver.fit(best_result.l2)


def _sweep_penalties(
    solver: LogisticRegressionSolver, validation_features: Tensor, validation_targets: Tensor, l2_grid: Sequence[float]
) -> Iterator[_SweepResult]:
    """Fit and score each penalty in turn, with early stopping on the validation log-likelihood."""
    best_log_likelihood = -np.inf
    worse_fit_count = 0
    for l2 in l2_grid:
        logits = solver.fit(l2, SWEEP_TOLERANCE)(validation_features)
        log_likelihood = -float(F.cross_entropy(logits, validation_targets))
        accuracy = float((logits.argmax(1) == validation_targets).float().mean())
        yield _SweepResult(accuracy, log_likelihood, l2, solver.parameters)
        if log_likelihood < best_log_likelihood - EARLY_STOPPING_MIN_DELTA:
            worse_fit_count += 1
        else:
            worse_fit_count = 0
        best_log_likelihood = max(best_log_likelihood, log_likelihood)
        if worse_fit_count == EARLY_STOPPING_PATIENCE:
            return


def _decompose_covariance(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return variances (R,) along orthonormal eigenvectors (D, R) that span the centered `features` (N, D)."""
    sample_count, feature_dim = features.shape
    if sample_count < feature_dim:  # The N x N Gram matrix is then the smaller one, with the same eigenvalues.
        eigenvalues, gram_eigenvectors = torch.linalg.eigh(matmul_transposed(features, features).cpu().double())
        is_nonzero = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1].clamp(min=1e-30)
        coefficients = gram_eigenvectors[:, is_nonzero] / eigenvalues[is_nonzero].sqrt()
        variances = (eigenvalues[is_nonzero] / sample_count).to(features)
        return variances, matmul_transposed(features.T, coefficients.T.to(features))
    stride = max(1, sample_count // max(MIN_COVARIANCE_SAMPLES, MIN_COVARIANCE_SAMPLES_PER_DIM * feature_dim))
    sample = features[::stride].T.contiguous()  # (D, M)
    covariance = matmul_transposed(sample, sample).cpu() / sample.shape[1]
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance + COVARIANCE_JITTER * torch.eye(feature_dim))
    return (eigenvalues - COVARIANCE_JITTER).clamp(min=0).to(features.device), eigenvectors.to(features.device)

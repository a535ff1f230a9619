"""Ridge regression whose penalty and feature weights are averaged under the marginal likelihood of each output.

Shapes: N labeled samples, U unlabeled samples, D feature columns and K outputs.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from twinview.ops.linalg import matmul_transposed
from twinview.probes.cross_validation import assign_folds
from twinview.probes.embedding_layout import EmbeddingLayout
from twinview.probes.feature_weighting import MAX_LIKELIHOOD_SAMPLE_SIZE
from twinview.probes.linear_probe import LinearProbe
from twinview.utils.sampling import sample_indices
from twinview.utils.typing import IntArray

# The candidate penalties, for features whose total variance is 1. Their logarithm has a normal prior.
PENALTY_GRID = torch.logspace(-4, 3, 29, dtype=torch.float64)
PRIOR_PENALTY = 0.1
PRIOR_PENALTY_LOG_STD = 1.5
# The candidate weights of the parts are draws from a Dirichlet prior, in most of which one or two parts dominate.
CANDIDATE_COUNT = 24
PART_CONCENTRATION = 0.5
# Above this many labels the folds are merged into fewer, since a fit takes seconds and gains little from more labels.
MAX_LABELS_FOR_ALL_FOLDS = 2000
MERGED_FOLD_COUNT = 3
MIN_SQUARED_ERROR = 1e-12  # Keeps the likelihood of a constant output finite.


class RidgeFit(NamedTuple):
    """A regression on all labels, with cross-validated outputs.

    Attributes:
        probe: Maps features to the K outputs.
        held_out_outputs: Each labeled sample's outputs (N, K) from a fit without its fold, in float64 on the CPU.
    """

    probe: LinearProbe
    held_out_outputs: Tensor


def fit_bayesian_ridge(
    features: Tensor, targets: Tensor, cluster_ids: IntArray, unlabeled: Tensor, layout: EmbeddingLayout | None
) -> RidgeFit:
    """Fit and cross-validate a regression. Each fold averages the hyperparameters under its own labels.

    Args:
        features: Shape (N, D), with N at least 2.
        targets: Shape (N, K), of about unit variance.
        cluster_ids: Ids of shape (N,) that are equal for samples that must be held out together. If all are equal,
            the samples are held out independently.
        unlabeled: Shape (U, D). They contribute to the standardization. U may be 0.
        layout: The parts of the features, or None if they are one part.

    Returns:
        The fit.
    """
    layout = layout or EmbeddingLayout(torch.empty(0, 0), [], [features.shape[1]])
    all_points = layout.separate_parts(torch.cat([features, unlabeled]))
    scaler = layout.fit_scaler(all_points)
    points = scaler.transform(all_points[: len(features)])
    targets = targets.to(points)
    candidates = _create_candidate_scales(layout.part_dims).to(points)
    if len(points) > MAX_LIKELIHOOD_SAMPLE_SIZE:  # The cost is cubic, and so many labels cannot overfit a few weights.
        sample = sample_indices(len(points), MAX_LIKELIHOOD_SAMPLE_SIZE).tolist()
        _, posterior = _fit_candidates(points[sample], targets[sample], candidates)
        candidates = (posterior.mean(1) @ candidates.square()).sqrt()[None]

    if len(np.unique(cluster_ids)) == 1:
        cluster_ids = np.arange(len(points))
    folds = assign_folds(targets[:, 0].cpu().numpy(), cluster_ids)
    if len(points) > MAX_LABELS_FOR_ALL_FOLDS:
        folds %= MERGED_FOLD_COUNT
    held_out_outputs = torch.empty_like(targets)
    for fold in np.unique(folds):
        is_held_out = torch.from_numpy(folds == fold).to(points.device)
        probe = _fit_model_average(points[~is_held_out], targets[~is_held_out], candidates)
        held_out_outputs[is_held_out] = probe(points[is_held_out])

    probe = _fit_model_average(points, targets, candidates)
    weight = probe.weight / scaler.std
    bias = probe.bias - weight @ scaler.mean
    return RidgeFit(LinearProbe(layout.mix_parts(weight), bias, probe.l2), held_out_outputs.cpu().double())


def _create_candidate_scales(part_dims: list[int]) -> Tensor:
    """Create factors (candidates, D) on standardized columns. Each row divides a variance of 1 among the parts."""
    candidate_count = CANDIDATE_COUNT if len(part_dims) > 1 else 1
    part_weights = np.random.default_rng(0).dirichlet([PART_CONCENTRATION] * len(part_dims), candidate_count)
    return torch.from_numpy(np.sqrt(part_weights / part_dims).repeat(part_dims, axis=1))


def _fit_model_average(points: Tensor, targets: Tensor, candidates: Tensor) -> LinearProbe:
    """Average the solutions of the candidate scales under their posterior probability, for each output."""
    weights, posterior = _fit_candidates(points, targets, candidates)
    weight = torch.einsum("ck,ckd->kd", posterior, weights)
    return LinearProbe(weight, targets.mean(0) - weight @ points.mean(0), PRIOR_PENALTY)


def _fit_candidates(points: Tensor, targets: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights (candidates, K, D), and the posterior probabilities (candidates, K)."""
    weights, log_evidences = zip(*(_solve_ridge_path(points, targets, scale) for scale in candidates), strict=True)
    return torch.stack(weights), torch.stack(log_evidences).softmax(0).to(points)


def _solve_ridge_path(points: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight (K, D) averaged over the penalties, and the log marginal likelihood (K,) up to a constant.

    One eigendecomposition, of the smaller of the two Gram matrices, gives the solution for every penalty.
    """
    inputs = (points - points.mean(0)) * scale
    centered_targets = targets - targets.mean(0)
    is_dual = len(inputs) <= inputs.shape[1]
    gram = matmul_transposed(inputs, inputs) if is_dual else matmul_transposed(inputs.T, inputs.T)
    eigenvalues, eigenvectors = torch.linalg.eigh(gram.cpu().double())
    eigenvalues = eigenvalues.clamp(min=0)[:, None]  # (R, 1)
    projections = eigenvectors.T @ (centered_targets if is_dual else inputs.T @ centered_targets).cpu().double()
    inverses = 1 / (eigenvalues + PENALTY_GRID)  # (R, penalties)

    # This is the likelihood of a Gaussian process, with its noise variance and its mean integrated out.
    total_squares = centered_targets.cpu().double().square().sum(0)
    explained_squares = inverses.T @ (projections.square() * eigenvalues if is_dual else projections.square())
    squared_errors = (total_squares - explained_squares).clamp(min=MIN_SQUARED_ERROR)  # (penalties, K)
    log_determinants = (eigenvalues / PENALTY_GRID).log1p().sum(0)
    log_priors = -((PENALTY_GRID / PRIOR_PENALTY).log() / PRIOR_PENALTY_LOG_STD).square() / 2
    log_posteriors = (log_priors - log_determinants / 2)[:, None] - (len(inputs) - 1) / 2 * squared_errors.log()

    solution = (eigenvectors @ (projections * (inverses @ log_posteriors.softmax(0)))).T.to(inputs)
    return (solution @ inputs if is_dual else solution) * scale, log_posteriors.logsumexp(0)

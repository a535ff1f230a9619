"""Decide from the labels how much the image vector, the anomaly score and the patch tokens each count in a probe.

Standardization alone would weight each part by its length, so the single column of the anomaly score would count for
nothing. Each part is therefore scaled to the variance that the marginal likelihood of the labels supports.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from twinview.ops.linalg import matmul_transposed
from twinview.ops.standardization import FeatureScaler
from twinview.probes.linear_probe import LinearProbe
from twinview.probes.logistic_regression import fit_logistic_probe
from twinview.probes.self_training import (
    INTERCEPT_VARIANCE,
    RIDGE_PENALTY,
    NeighborGraph,
    compute_balanced_weights,
    fit_semi_supervised_probe,
)

# The candidates for the relative variances of the three parts. Each part may count alone, so that an uninformative one
# adds no noise. The others favor the patch summary, which a model has only if its images differ in small regions.
CANDIDATE_PART_WEIGHTS = (
    (1.0, 0.0, 0.0),
    (0.0, 1.0, 0.0),
    (0.0, 0.0, 1.0),
    (0.0, 1.0, 1.0),
    (1.0, 1.0, 1.0),
    (1.0, 4.0, 4.0),
    (4.0, 1.0, 1.0),
    (1.0, 4.0, 1.0),
    (1.0, 1.0, 4.0),
)
MIN_PART_WEIGHT = 1e-4  # A part's columns are divided by the square root of its weight.
MAX_LIKELIHOOD_SAMPLE_SIZE = 256  # Bounds the cubic cost of each candidate's likelihood.


class EmbeddingParts[T](NamedTuple):
    """One value for each part of an embedding h that ends with a patch summary, in the order of the columns.

    Attributes:
        image_vector: The features of the whole image.
        anomaly_score: The logarithm of the anomaly score.
        patch_tokens: The mean tokens of the most anomalous patches.
    """

    image_vector: T
    anomaly_score: T
    patch_tokens: T


def split_embeddings(embeddings: Tensor, patch_summary_dim: int) -> EmbeddingParts[Tensor]:
    """Split embeddings into views of their parts.

    Args:
        embeddings: Shape (N, D).
        patch_summary_dim: The positive number of trailing columns that hold the patch summary, S.

    Returns:
        Tensors of shape (N, D - S), (N, 1) and (N, S - 1).
    """
    return EmbeddingParts(*embeddings.split([embeddings.shape[1] - patch_summary_dim, 1, patch_summary_dim - 1], dim=1))


def fit_weighted_probe(
    features: Tensor, targets: Tensor, class_count: int, graph: NeighborGraph | None, patch_summary_dim: int
) -> LinearProbe:
    """Weight the parts of the features by `estimate_part_weights`, and fit the probe of `fit_semi_supervised_probe`.

    Args:
        features: Labeled features of shape (N, D).
        targets: Class indices of shape (N,).
        class_count: The number of classes, K.
        graph: The unlabeled samples, or None for a logistic regression.
        patch_summary_dim: The number of trailing columns that hold the patch summary. If 0, nothing is weighted.

    Returns:
        A probe for features that are neither standardized nor weighted.
    """
    if not patch_summary_dim:
        return fit_semi_supervised_probe(features, targets, class_count, graph)
    scaler = graph.scaler if graph else FeatureScaler.fit(features)
    points = scaler.transform(features)
    if graph:
        points *= points.shape[1] ** 0.5  # The graph's scaler gives each column the variance 1 / D.
    parts = split_embeddings(points, patch_summary_dim)
    part_weights = estimate_part_weights(parts, targets, class_count)
    # These factors leave the total variance unchanged, so the probe's penalty keeps its meaning.
    column_factors = torch.cat(
        [
            points.new_full(part.shape[1:], (weight * points.shape[1] / part.shape[1]) ** 0.5)
            for part, weight in zip(parts, part_weights, strict=True)
        ]
    )
    scaler = FeatureScaler(scaler.mean, scaler.std / column_factors)
    if graph is None:
        return fit_logistic_probe(features, targets, class_count, scaler)
    weighted_graph = graph._replace(scaler=scaler, points=graph.points * column_factors)
    return fit_semi_supervised_probe(features, targets, class_count, weighted_graph)


def estimate_part_weights(parts: EmbeddingParts[Tensor], targets: Tensor, class_count: int) -> EmbeddingParts[float]:
    """Average `CANDIDATE_PART_WEIGHTS` under the marginal likelihood of the class-balanced ridge regression.

    With few labels no candidate dominates, so the average varies less than the best candidate would.

    Args:
        parts: The standardized features of N labeled samples.
        targets: Class indices of shape (N,).
        class_count: The number of classes, K.

    Returns:
        The fraction of the total variance that each part should have.
    """
    indices = _sample_evenly_by_class(targets.cpu(), class_count)
    one_hot_targets = F.one_hot(targets.cpu()[indices], class_count).double()
    centered_targets = one_hot_targets - 1 / class_count
    part_kernels = torch.stack([_compute_kernel(part[indices.to(part.device)]) for part in parts])  # (3, M, M)
    candidates = F.normalize(torch.tensor(CANDIDATE_PART_WEIGHTS, dtype=torch.float64), p=1)
    noise = torch.diag(RIDGE_PENALTY / compute_balanced_weights(one_hot_targets))
    kernels = torch.einsum("cp,pij->cij", candidates, part_kernels) + INTERCEPT_VARIANCE + noise

    # This is the likelihood of a Gaussian process with K - 1 independent outputs, maximized over its overall scale.
    squared_norms = (torch.linalg.solve(kernels, centered_targets[None]) * centered_targets).sum((1, 2))
    log_likelihoods = -(class_count - 1) / 2 * (len(indices) * squared_norms.log() + kernels.logdet())
    return EmbeddingParts(*(log_likelihoods.softmax(0) @ candidates).clamp(min=MIN_PART_WEIGHT).tolist())


def _compute_kernel(points: Tensor) -> Tensor:
    """Return the mean product over the columns for each pair of `points` (M, D), in float64 on the CPU."""
    return matmul_transposed(points, points).cpu().double() / points.shape[1]


def _sample_evenly_by_class(targets: Tensor, class_count: int) -> Tensor:
    """Return at most `MAX_LIKELIHOOD_SAMPLE_SIZE` indices, taken from the classes in rotation."""
    ranks_in_class = F.one_hot(targets, class_count).cumsum(0).gather(1, targets[:, None])[:, 0]
    return ranks_in_class.argsort(stable=True)[:MAX_LIKELIHOOD_SAMPLE_SIZE]

"""The losses that prevent collapse by decorrelating the dimensions of the embeddings."""

import math
from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from twinview.errors import TwinviewError
from twinview.losses.validation import disable_autocast, stack_views

# Added to a variance before its square root, as in VICReg's Algorithm 1.
VICREG_EPSILON = 1e-4
# The authors of Barlow Twins standardize with torch's batch norm, which has this default.
BARLOW_TWINS_EPSILON = 1e-5


@disable_autocast
def vicreg(
    *views: Tensor, invariance_weight: float = 25.0, variance_weight: float = 25.0, covariance_weight: float = 1.0
) -> Tensor:
    """Compute the VICReg loss (Bardes et al., "Variance-Invariance-Covariance Regularization", 2022).

    As in the authors' code, the variance term is the mean over a pair of views, and the covariance term their sum.

    Args:
        *views: Two or more embeddings of shape (N, D).
        invariance_weight: The weight λ of the mean squared difference between two views.
        variance_weight: The weight μ of the amount by which a dimension's standard deviation is below 1.
        covariance_weight: The weight ν of the squared covariances between dimensions.

    Returns:
        The mean loss of all pairs of views, as a scalar tensor.

    Raises:
        TwinviewError: If the shapes are inconsistent, or there are fewer than two views or images.
    """
    embeddings = _stack_batches(views)
    _, image_count, embedding_dim = embeddings.shape
    # The mean squared difference of all pairs of values is twice their unbiased variance.
    invariance_term = 2 * (embeddings - embeddings.mean(0)).square().mean() * len(views) / (len(views) - 1)
    scaled = (embeddings - embeddings.mean(1, keepdim=True)) / math.sqrt(image_count - 1)
    variances = scaled.square().sum(1)  # (V, D)
    variance_term = (1 - (variances + VICREG_EPSILON).sqrt()).relu().mean()
    off_diagonal_sums = _sum_squared_products(scaled, scaled) - variances.square().sum(1)
    covariance_term = 2 * off_diagonal_sums.mean() / embedding_dim
    return invariance_weight * invariance_term + variance_weight * variance_term + covariance_weight * covariance_term


@disable_autocast
def barlow_twins(*views: Tensor, redundancy_weight: float = 0.005) -> Tensor:
    """Compute the Barlow Twins loss (Zbontar et al., 2021, Equation 1).

    With C the cross-correlation matrix of two views' dimensions, it is `Σ (1 - C_ii)² + λ Σ C_ij²` for `i ≠ j`.

    Args:
        *views: Two or more embeddings of shape (N, D).
        redundancy_weight: The weight λ. The default is the paper's, for D = 8,192.

    Returns:
        The mean loss of all pairs of views, as a scalar tensor.

    Raises:
        TwinviewError: If the shapes are inconsistent, or there are fewer than two views or images.
    """
    embeddings = _stack_batches(views)
    centered = embeddings - embeddings.mean(1, keepdim=True)
    variances = centered.square().mean(1, keepdim=True)
    scaled = centered * ((variances + BARLOW_TWINS_EPSILON) * embeddings.shape[1]).rsqrt()
    first, second = (torch.stack(members) for members in zip(*combinations(scaled, 2), strict=True))  # (pairs, N, D)
    diagonals = (first * second).sum(1)
    off_diagonal_sums = _sum_squared_products(first, second) - diagonals.square().sum(1)
    return ((1 - diagonals).square().sum(1) + redundancy_weight * off_diagonal_sums).mean()


def _stack_batches(views: Sequence[Tensor]) -> Tensor:
    embeddings = stack_views(views, min_view_count=2)
    if embeddings.shape[1] < 2:
        raise TwinviewError(f"A batch of size {embeddings.shape[1]} has no variance. Pass at least 2 images.")
    return embeddings


def _sum_squared_products(first: Tensor, second: Tensor) -> Tensor:
    """Return the squared Frobenius norms (P,) of `first.mT @ second`, for inputs of shape (P, N, D)."""
    _, image_count, embedding_dim = first.shape
    if embedding_dim <= 2 * image_count:
        return (first.mT @ second).square().sum((1, 2))
    # The norm equals the inner product of the N x N Gram matrices, which avoids a D x D matrix for a wide head.
    return ((first @ first.mT) * (second @ second.mT)).sum((1, 2))

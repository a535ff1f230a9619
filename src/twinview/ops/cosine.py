"""Cosine similarity statistics of a set of vectors."""

from torch import Tensor
from torch.nn import functional as F


def compute_mean_cosine_similarity(features: Tensor) -> float:
    """Compute the mean cosine similarity over all pairs of rows, in O(N) time.

    Args:
        features: Vectors of shape (N, D).

    Returns:
        The squared norm of the mean unit vector. It equals the mean over all N² pairs, including self-pairs.
    """
    return float(F.normalize(features).mean(0).square().sum())

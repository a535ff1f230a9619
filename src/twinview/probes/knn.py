"""The weighted k-nearest-neighbor classifier of Wu et al."""

from torch import Tensor

from twinview.ops.linalg import normalize_rows
from twinview.ops.nearest_neighbors import find_nearest_neighbors

# The number of neighbors and the temperature are lightly's, so that accuracies are comparable with its benchmarks.
MAX_NEIGHBOR_COUNT = 200
KNN_TEMPERATURE = 0.1
# A small training set gets one neighbor per this many samples of a class, so that k stays well below the class size.
SAMPLES_PER_NEIGHBOR = 10


def compute_knn_votes(
    train_features: Tensor, targets: Tensor, class_count: int, queries: Tensor, k: int | None = None
) -> Tensor:
    """Sum `exp((cosine - 1) / temperature)` by class over each query's k nearest training samples.

    Args:
        train_features: Shape (M, D).
        targets: Their class indices, of shape (M,).
        class_count: The number of classes, K.
        queries: Shape (N, D).
        k: The number of neighbors. By default it grows with the mean class size, up to `MAX_NEIGHBOR_COUNT`.

    Returns:
        Unnormalized votes of shape (N, K).
    """
    k = k or min(MAX_NEIGHBOR_COUNT, max(1, len(train_features) // (SAMPLES_PER_NEIGHBOR * class_count)))
    similarities, neighbor_indices = find_nearest_neighbors(normalize_rows(queries), normalize_rows(train_features), k)
    weights = ((similarities - 1) / KNN_TEMPERATURE).exp()
    return weights.new_zeros(len(queries), class_count).scatter_add_(1, targets[neighbor_indices], weights)

"""Cluster images by the cosine similarity of their embeddings.

scikit-learn and SciPy are imported where they are used, because importing them takes about a second.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn import functional as F

from twinview.errors import TwinviewError, format_parameter
from twinview.feature_cache import CachedFeatures
from twinview.ops.linalg import matmul_transposed, normalize_rows
from twinview.ops.nearest_neighbors import find_nearest_neighbors
from twinview.ops.standardization import FeatureScaler, standardize_and_normalize
from twinview.utils.sampling import sample_indices
from twinview.utils.typing import Array, IntArray

# The centroids are fitted on a sample of this size, or of this many images per cluster if that is more, and on the
# leading principal components. The time of the fit is then independent of the dataset and the encoder.
FIT_SAMPLE_SIZE = 5000
MIN_SAMPLES_PER_CLUSTER = 20
PCA_DIM = 64
KMEANS_RESTARTS = 8  # k-means finds a local optimum, so the best of this many initializations is kept.
KMEANS_MAX_ITERATIONS = 20  # Bounds the time of each restart, since there is one fit for each candidate count.
# The cluster counts that are tried if none is given. Each costs one fit, so the steps grow with the count.
CANDIDATE_CLUSTER_COUNTS = (*range(2, 13), 14, 16, 18, 20, 24, 28, 32, 40, 50)
# The smallest count wins whose silhouette is within this fraction of the best, because fewer clusters are less work
# to review.
SILHOUETTE_TOLERANCE = 0.05
MAX_COSINE_DISTANCE = 2


def cluster_features(features: CachedFeatures, count: int | None, seed: int) -> tuple[IntArray, Array]:
    """Fit centroids on a sample of the images, and assign every image to its nearest centroid.

    Args:
        features: The embeddings of N images. They are read in batches.
        count: The number of clusters, from 2 to N, or None to select it by the silhouette coefficient.
        seed: Seeds the sample and the initializations.

    Returns:
        Cluster indices of shape (N,), where 0 is the largest cluster, and each image's cosine similarity to its
        centroid, of shape (N,).

    Raises:
        TwinviewError: If there are fewer than 2 images, or `count` is out of range.
    """
    if count is not None and not 2 <= count <= len(features):
        raise TwinviewError(
            f"{format_parameter('count', count)} is out of range: it must be from 2 to the number of images, "
            f"{len(features):,}."
        )
    if len(features) < 2:
        raise TwinviewError(f"Clustering needs at least 2 images, and {features.images.name} has {len(features)}.")
    sample_size = max(FIT_SAMPLE_SIZE, MIN_SAMPLES_PER_CLUSTER * (count or 0))
    sample = features.to_tensor(sample_indices(len(features), sample_size, seed=seed))
    scaler = FeatureScaler.fit(normalize_rows(sample))
    centroids = normalize_rows(fit_centroids(standardize_and_normalize(sample, scaler), count, seed))

    similarity_batches = []
    assignment_batches = []
    for _, embeddings in features.iterate_batches():
        points = standardize_and_normalize(torch.from_numpy(embeddings).to(sample.device), scaler)
        similarities, centroid_indices = find_nearest_neighbors(points, centroids, 1)
        similarity_batches.append(similarities[:, 0])
        assignment_batches.append(centroid_indices[:, 0])
    assignments = torch.cat(assignment_batches).cpu().numpy()
    size_ranks = np.argsort(-np.bincount(assignments), kind="stable").argsort()
    return size_ranks[assignments], torch.cat(similarity_batches).cpu().numpy()


def fit_centroids(points: Tensor, cluster_count: int | None, seed: int) -> Tensor:
    """Run k-means on the leading principal components of `points`.

    Args:
        points: Unit vectors of shape (N, D), from `standardize_and_normalize`.
        cluster_count: The number of clusters, K. If None, it is the smallest candidate, up to the square root of N,
            whose silhouette coefficient is within `SILHOUETTE_TOLERANCE` of the best.
        seed: Seeds the initializations.

    Returns:
        Unit-length centroids of shape (K, D).
    """
    projected, components = _project_on_principal_components(points, max(PCA_DIM, cluster_count or 0))
    if cluster_count is not None:
        (centroids,) = _run_kmeans(projected, [cluster_count], seed)
        return centroids @ components.T
    max_count = max(2, len(points) ** 0.5)
    solutions = _run_kmeans(projected, [count for count in CANDIDATE_CLUSTER_COUNTS if count <= max_count], seed)
    silhouettes = np.array([compute_silhouette(projected, centroids) for centroids in solutions])
    is_near_best = silhouettes >= silhouettes.max() - SILHOUETTE_TOLERANCE * abs(silhouettes.max())
    return solutions[int(is_near_best.argmax())] @ components.T


def compute_silhouette(points: Tensor, centroids: Tensor) -> float:
    """Compute the mean silhouette coefficient under cosine distance.

    A point's mean cosine distance to a cluster follows from the cluster's sum. This takes O(N * K) dot products, where
    `sklearn.metrics.silhouette_score` takes O(N²).

    Args:
        points: Unit vectors of shape (N, D).
        centroids: Unit vectors of shape (K, D). Each point belongs to the nearest.

    Returns:
        A value from -1 to 1. A point that is alone in its cluster contributes 0.
    """
    _, assignments = find_nearest_neighbors(points, centroids, 1)
    membership = F.one_hot(assignments[:, 0], len(centroids)).to(points.dtype)  # (N, K)
    cluster_sizes = membership.sum(0)
    assigned_sizes = membership @ cluster_sizes  # (N,)
    distance_sums = cluster_sizes - points @ (points.T @ membership)  # (N, K)
    intra_distances = (distance_sums * membership).sum(1) / (assigned_sizes - 1).clamp(min=1)
    is_excluded = (membership > 0) | (cluster_sizes == 0)
    inter_distances = (distance_sums / cluster_sizes.clamp(min=1)).masked_fill(is_excluded, MAX_COSINE_DISTANCE).amin(1)
    coefficients = (inter_distances - intra_distances) / torch.maximum(intra_distances, inter_distances).clamp(min=1e-9)
    return float(coefficients.masked_fill(assigned_sizes <= 1, 0).mean())


def compute_leaf_order(features: Tensor) -> IntArray:
    """Order samples so that similar ones are adjacent, by the leaves of a Ward dendrogram.

    Args:
        features: Shape (N, D).

    Returns:
        A permutation of shape (N,).
    """
    from scipy.cluster.hierarchy import leaves_list, linkage

    if len(features) < 3:
        return np.arange(len(features))
    projected, _ = _project_on_principal_components(standardize_and_normalize(features), PCA_DIM)
    return np.asarray(leaves_list(linkage(projected.cpu().numpy(), "ward")))


def _run_kmeans(points: Tensor, cluster_counts: Sequence[int], seed: int) -> list[Tensor]:
    """Return unit-length centroids (K, D) of `points` (N, D) for each cluster count K."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    point_array = points.cpu().numpy()
    random_state = np.random.RandomState(np.random.MT19937(seed))  # An integer `random_state` is limited to 32 bits.
    # With several threads, scikit-learn adds partial sums in the order of completion, so a seed would not fix the
    # result. It warns if there are fewer distinct points than clusters, which only leaves some clusters empty.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        estimators = [
            KMeans(count, n_init=KMEANS_RESTARTS, max_iter=KMEANS_MAX_ITERATIONS, random_state=random_state)
            for count in cluster_counts
        ]
        solutions = [estimator.fit(point_array).cluster_centers_ for estimator in estimators]
    return [normalize_rows(torch.from_numpy(centroids).to(points)) for centroids in solutions]


def _project_on_principal_components(points: Tensor, component_count: int) -> tuple[Tensor, Tensor]:
    """Return the L2-normalized projections (N, R) of `points` (N, D), and the leading components (D, R)."""
    _, eigenvectors = torch.linalg.eigh(matmul_transposed(points.T, points.T).cpu())
    components = eigenvectors[:, -component_count:].to(points.device)
    return normalize_rows(points @ components), components

"""Query strategies for active learning: diversity by k-means, weighted by margin uncertainty, and anomaly scores."""

import itertools

import numpy as np
import torch
from torch import Tensor

from twinview.ops.linalg import matmul_transposed, normalize_rows
from twinview.ops.nearest_neighbors import find_nearest_neighbors
from twinview.ops.standardization import standardize_and_normalize
from twinview.probes.feature_weighting import split_embeddings

MIN_UNCERTAINTY = 0.01  # Keeps every weight positive for `torch.multinomial`.
KMEANS_ITERATIONS = 20  # A fixed count needs no convergence test, which would synchronize with the GPU.
CENTROID_INERTIA = 1e-3  # The weight of a centroid in its own update, so that one without members does not move.
CENTROID_CHUNK_SIZE = 256  # Bounds the similarity matrix between centroids and candidates.
# Several centroids may have the same nearest sample, so each ranks this many and takes the first that is available.
CANDIDATES_PER_CENTROID = 32
# The parts of the budget that a model with an anomaly detector does not spend on representative samples. Those keep
# the majority, because the estimate of recall depends on the defects that have ordinary anomaly scores.
ANOMALOUS_BUDGET_FRACTION = 0.35
SMALL_CLUSTER_BUDGET_FRACTION = 0.1
ANOMALOUS_RANK_FRACTION = 0.05  # The anomalous samples are selected from this fraction of the highest scores.
SMALL_CLUSTER_SIZE = 6  # A cluster of this many samples is as likely to be selected as any larger one.


def select_representative_indices(
    features: Tensor, labeled_count: int, count: int, uncertainty: Tensor | None = None
) -> list[int]:
    """Select typical, diverse samples from the regions that the existing labels do not cover.

    The selected samples are those nearest to the centroids of a k-means in which every labeled sample is a fixed
    centroid. A region without labels, which may hold a new class, therefore attracts the free centroids.

    Args:
        features: Shape (N, D). The labeled samples come first, and the others follow in random order.
        labeled_count: The number of labeled samples.
        count: The number of samples to select, from 1 to N - `labeled_count`.
        uncertainty: Positive weights of the unlabeled samples, of shape (N - `labeled_count`,). Larger weights attract
            centroids.

    Returns:
        `count` distinct indices into `features`, none of them labeled.
    """
    labeled_points, candidates = standardize_and_normalize(features).tensor_split([labeled_count])
    if uncertainty is None:
        initial_centroids = candidates[:count]
    else:
        initial_indices = torch.multinomial(uncertainty.cpu(), count, generator=torch.Generator().manual_seed(0))
        initial_centroids = candidates[initial_indices.to(candidates.device)]
    centroids = _run_anchored_kmeans(candidates, initial_centroids, labeled_points, uncertainty)

    selected_indices: dict[int, None] = {}  # An ordered set.
    for centroid_chunk in centroids.split(CENTROID_CHUNK_SIZE):
        scores = matmul_transposed(centroid_chunk, candidates)
        if uncertainty is not None:
            scores *= uncertainty.sqrt()
        for best_indices in scores.topk(min(CANDIDATES_PER_CENTROID, len(candidates))).indices.tolist():
            ranked_indices = itertools.chain(best_indices, range(len(candidates)))
            selected_indices[next(index for index in ranked_indices if index not in selected_indices)] = None
    return [labeled_count + index for index in selected_indices]


def select_inspection_indices(
    features: Tensor, patch_summary_dim: int, labeled_count: int, count: int, uncertainty: Tensor | None = None
) -> list[int]:
    """Divide the budget among anomalous samples, representative samples and small clusters, in that order.

    Args:
        features: Shape (N, D), in the order that `select_representative_indices` requires.
        patch_summary_dim: The positive number of trailing columns that hold the patch summary.
        labeled_count: The number of labeled samples.
        count: The number of samples to select, from 1 to N - `labeled_count`.
        uncertainty: As for `select_representative_indices`.

    Returns:
        `count` distinct indices into `features`, none of them labeled.
    """
    parts = split_embeddings(features, patch_summary_dim)
    anomalous_count = round(ANOMALOUS_BUDGET_FRACTION * count)
    small_cluster_count = round(SMALL_CLUSTER_BUDGET_FRACTION * count)
    anomalous_indices = select_anomalous_indices(parts.anomaly_score[labeled_count:, 0], anomalous_count)

    # The anomalous samples join the labeled ones as fixed centroids.
    is_candidate = torch.ones(len(features) - labeled_count, dtype=torch.bool)
    is_candidate[anomalous_indices] = False
    covered_indices = [*range(labeled_count), *(labeled_count + index for index in anomalous_indices)]
    order = covered_indices + (labeled_count + is_candidate.nonzero()[:, 0]).tolist()
    positions = select_representative_indices(
        parts.image_vector[order],
        len(covered_indices),
        count - anomalous_count - small_cluster_count,
        None if uncertainty is None else uncertainty[is_candidate.to(uncertainty.device)],
    )
    covered_indices += [order[position] for position in positions]
    # With the patch tokens, a rare type of defect forms a cluster even if the rest of each image is typical.
    covered_indices += select_small_cluster_indices(features, covered_indices, small_cluster_count)
    return covered_indices[labeled_count:]


def select_anomalous_indices(scores: Tensor, count: int) -> list[int]:
    """Select samples with high anomaly scores, at geometrically spaced ranks.

    The highest ranks find a class however rare it is. The lower ones keep a few extreme images, such as blank frames,
    from taking the whole budget in a large dataset, and give examples nearer to the decision boundary.

    Args:
        scores: Anomaly scores of shape (N,).
        count: The number of samples to select, from 0 to N.

    Returns:
        `count` distinct indices, in descending order of score.
    """
    max_rank = max(1, count, ANOMALOUS_RANK_FRACTION * len(scores))
    offsets = np.arange(count)
    spaced_ranks = np.geomspace(1, max_rank, count).round().astype(int) - 1
    ranks = np.maximum.accumulate(spaced_ranks - offsets) + offsets  # Makes them strictly increasing.
    return scores.cpu().argsort(descending=True, stable=True)[ranks].tolist()


def select_small_cluster_indices(features: Tensor, covered_indices: list[int], count: int) -> list[int]:
    """Select samples of the clusters that are farthest from every covered sample, whatever their size.

    k-means gives a cluster centroids in proportion to its size, so it misses a small one. Here each selection greedily
    maximizes the gain in similarity of a sample's few nearest neighbors, which an isolated outlier does not have.

    Args:
        features: Shape (N, D).
        covered_indices: The samples that are labeled or already selected. There must be at least one.
        count: The number of samples to select, at most N - `len(covered_indices)`.

    Returns:
        `count` distinct indices, none of them covered.
    """
    points = standardize_and_normalize(features)
    # The first neighbor of a sample is the sample itself.
    similarities, neighbor_indices = find_nearest_neighbors(points, points, min(SMALL_CLUSTER_SIZE, len(points)))
    coverage = find_nearest_neighbors(points, points[covered_indices], 1)[0][:, 0]
    selected_indices: list[int] = []
    for _ in range(count):
        gains = (similarities - coverage[neighbor_indices])[:, 1:].clamp(min=0).sum(1)
        gains[covered_indices + selected_indices] = -1
        selected_indices.append(int(gains.argmax()))
        coverage = coverage.maximum(points @ points[selected_indices[-1]])
    return selected_indices


def compute_margin_uncertainty(logits: Tensor, is_ood: Tensor) -> Tensor:
    """Compute margin-sampling weights.

    Args:
        logits: Classifier outputs of shape (N, K).
        is_ood: Boolean mask of shape (N,). Out-of-distribution samples get weight 1, because a classifier's confidence
            in them is meaningless.

    Returns:
        Positive weights of shape (N,). A smaller top-2 margin gives a larger weight.
    """
    top1_probability, top2_probability = logits.softmax(1).topk(2).values.T
    return torch.where(is_ood, 1, 1 + MIN_UNCERTAINTY - top1_probability + top2_probability)


def _run_anchored_kmeans(points: Tensor, centroids: Tensor, fixed_centroids: Tensor, weights: Tensor | None) -> Tensor:
    """Run weighted spherical k-means on unit vectors (N, D), and return the updated `centroids` (K, D).

    `fixed_centroids` take members but do not move. scikit-learn's k-means has no fixed centroids, cannot use a GPU,
    and takes longer to import than this takes to run on a few thousand points.
    """
    weighted_points = points if weights is None else points * weights[:, None]
    for _ in range(KMEANS_ITERATIONS):
        all_centroids = torch.cat([centroids, fixed_centroids])
        _, assignments = find_nearest_neighbors(points, all_centroids, 1)
        cluster_sums = torch.zeros_like(all_centroids).index_add_(0, assignments[:, 0], weighted_points)
        centroids = normalize_rows(cluster_sums[: len(centroids)] + CENTROID_INERTIA * centroids)
    return centroids

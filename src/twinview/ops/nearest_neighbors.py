"""Exact and approximate nearest-neighbor search, in memory that is linear in the number of vectors."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from twinview.ops.linalg import iterate_row_blocks, matmul_transposed, normalize_rows, select_top_k

# A block of queries has at least this many rows, because thin blocks make the matrix product inefficient.
MIN_BLOCK_ROWS = 512
# That minimum is lowered if the similarity matrix would exceed this many elements, which is 128 MiB in float32.
MAX_BLOCK_ELEMENTS = 1 << 25
# All pairs within a leaf of a random projection tree are compared, so the cost per point grows with this size.
MAX_LEAF_SIZE = 512
PROJECTION_CHUNK_SIZE = 4096  # Bounds the copy of the points that one split of a tree makes.


def find_nearest_neighbors(queries: Tensor, keys: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Find the keys that have the largest dot products with each query.

    Args:
        queries: Shape (N, D).
        keys: Shape (M, D), with M > 0.
        k: The number of neighbors. K is min(k, M).

    Returns:
        Dot products in descending order, and indices into `keys`, each of shape (N, K).
    """
    k = min(k, len(keys))
    similarities = queries.new_empty(len(queries), k)
    indices = torch.empty(len(queries), k, dtype=torch.long, device=queries.device)
    min_rows = min(MIN_BLOCK_ROWS, MAX_BLOCK_ELEMENTS // len(keys))
    for block in iterate_row_blocks(len(queries), len(keys), queries.device, min_rows=min_rows):
        similarities[block], indices[block] = select_top_k(matmul_transposed(queries[block], keys), k)
    return similarities, indices


def find_cosine_neighbors(queries: Tensor, key_batches: Iterable[Tensor], k: int) -> tuple[Tensor, Tensor]:
    """Find the keys with the highest cosine similarity to each query, holding one batch of keys at a time.

    Args:
        queries: Shape (N, D), on the CPU.
        key_batches: Tensors of shape (B, D), with M rows in total.
        k: The number of neighbors. K is min(k, M).

    Returns:
        Cosine similarities in descending order, and indices into the concatenated keys, each of shape (N, K).
    """
    queries = normalize_rows(queries)
    similarities = queries.new_empty(len(queries), 0)
    indices = torch.empty(len(queries), 0, dtype=torch.long)
    offset = 0
    for keys in key_batches:
        similarity_matrix = matmul_transposed(queries, keys).div_(keys.norm(dim=1).clamp(min=1e-12))
        batch_similarities, batch_indices = similarity_matrix.topk(min(k, len(keys)))
        similarities, columns = torch.cat([similarities, batch_similarities], dim=1).topk(min(k, offset + len(keys)))
        indices = torch.cat([indices, batch_indices + offset], dim=1).gather(1, columns)
        offset += len(keys)
    return similarities, indices


def find_approximate_neighbors(points: Tensor, k: int, tree_count: int = 4) -> tuple[Tensor, Tensor]:
    """Find each point's Euclidean neighbors in near-linear time, with a forest of random projection trees.

    The search is exact for up to `tree_count * MAX_LEAF_SIZE` points, and deterministic for any number.

    Args:
        points: Shape (N, D).
        k: The number of neighbors. K is smaller if a leaf has fewer than k + 1 points.
        tree_count: The number of trees. More trees miss fewer neighbors.

    Returns:
        Squared distances in ascending order, and indices, each of shape (N, K). No point is its own neighbor.
    """
    point_count = len(points)
    if point_count > tree_count * MAX_LEAF_SIZE:
        depth = math.ceil(math.log2(point_count / MAX_LEAF_SIZE))
    else:
        depth = 0
        tree_count = 1
    k = min(k, (point_count >> depth) - 1)
    generator = torch.Generator().manual_seed(0)
    distances = points.new_empty(point_count, 0)
    indices = torch.empty(point_count, 0, dtype=torch.long, device=points.device)
    for _ in range(tree_count):
        leaves = _split_into_leaves(points, torch.arange(point_count, device=points.device), depth, generator)
        tree_distances, tree_indices = _search_leaves(points, leaves, k)
        is_repeated = (tree_indices[:, :, None] == indices[:, None]).any(2)
        tree_distances.masked_fill_(is_repeated, torch.inf)
        distances, columns = torch.cat([distances, tree_distances], dim=1).topk(k, largest=False)
        indices = torch.cat([indices, tree_indices], dim=1).gather(1, columns)
    return distances, indices


def _split_into_leaves(points: Tensor, indices: Tensor, depth: int, generator: torch.Generator) -> list[Tensor]:
    """Halve `indices` recursively, each time at the median along the line through two random points."""
    if depth == 0:
        return [indices]
    first_point, second_point = points[indices[torch.randint(len(indices), (2,), generator=generator)]]
    direction = first_point - second_point
    projections = torch.cat([points[chunk] @ direction for chunk in indices.split(PROJECTION_CHUNK_SIZE)])
    halves = indices[projections.argsort(stable=True)].tensor_split(2)
    return [leaf for half in halves for leaf in _split_into_leaves(points, half, depth - 1, generator)]


def _search_leaves(points: Tensor, leaves: list[Tensor], k: int) -> tuple[Tensor, Tensor]:
    """Return the squared distances and indices, each (N, k), of each point's nearest neighbors within its leaf."""
    distances = points.new_empty(len(points), k)
    indices = torch.empty(len(points), k, dtype=torch.long, device=points.device)
    for leaf in leaves:
        leaf_points = points[leaf]
        # Centering prevents catastrophic cancellation between close points that are far from the origin.
        leaf_points -= leaf_points.mean(0)
        squared_norms = leaf_points.square().sum(1)
        partial_distances = matmul_transposed(leaf_points, leaf_points).mul_(-2).add_(squared_norms)
        smallest_values, columns = partial_distances.fill_diagonal_(torch.inf).topk(k, largest=False)
        distances[leaf] = (smallest_values + squared_norms[:, None]).clamp_(min=0)
        indices[leaf] = leaf[columns]
    return distances, indices

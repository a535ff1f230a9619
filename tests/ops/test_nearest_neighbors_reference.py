"""The nearest-neighbor searches against the full distance matrix."""

import pytest
import torch
from helpers.random_tensors import create_random_embeddings
from torch.nn import functional as F

from twinview.ops.nearest_neighbors import find_approximate_neighbors, find_cosine_neighbors, find_nearest_neighbors


@pytest.fixture(scope="module")
def points():
    """5,000 points in a 4-dimensional subspace of 30 dimensions."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(5000, 4, generator=generator) @ torch.randn(4, 30, generator=generator)


@pytest.fixture(scope="module")
def approximate_neighbors(points):
    return find_approximate_neighbors(points, 3)


def test_find_nearest_neighbors_matches_full_matrix():
    queries = create_random_embeddings(700, 40, dtype=torch.float32)
    keys = create_random_embeddings(900, 40, seed=1, dtype=torch.float32)
    similarities, _ = find_nearest_neighbors(queries, keys, 5)
    torch.testing.assert_close(similarities, (queries @ keys.T).topk(5).values, atol=1e-4, rtol=1e-4)


def test_find_cosine_neighbors_in_batches_matches_full_matrix(points):
    similarities, _ = find_cosine_neighbors(points[:9], points.split(700), 5)
    torch.testing.assert_close(similarities, (F.normalize(points[:9]) @ F.normalize(points).T).topk(5).values)


def test_find_approximate_neighbors_has_high_recall(points, approximate_neighbors):
    _, indices = approximate_neighbors
    expected = torch.cdist(points, points).fill_diagonal_(torch.inf).topk(3, largest=False).indices
    assert (indices == expected).float().mean() > 0.97


def test_find_approximate_neighbors_returns_squared_distances(points, approximate_neighbors):
    distances, indices = approximate_neighbors
    torch.testing.assert_close(distances, (points[:, None] - points[indices]).square().sum(-1), atol=1e-3, rtol=1e-3)

import numpy as np
import pytest
import torch
from helpers.gaussian_blobs import create_gaussian_blobs
from sklearn.metrics import adjusted_rand_score, silhouette_score

from twinview.curation.clustering import compute_leaf_order, compute_silhouette, fit_centroids
from twinview.ops.standardization import standardize_and_normalize


@pytest.fixture
def unclustered_points():
    return standardize_and_normalize(torch.randn(300, 16, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("cluster_count", [2, 5, 9])
def test_fit_centroids_selects_the_number_of_separated_clusters(cluster_count):
    features, targets = create_gaussian_blobs([60] * cluster_count, std=0.6)
    points = standardize_and_normalize(features)
    assignments = (points @ fit_centroids(points, None, seed=0).T).argmax(1)
    assert adjusted_rand_score(targets, assignments) > 0.99


@pytest.mark.parametrize("seed", [0, 2**40])
def test_fit_centroids_is_reproducible_for_a_seed(unclustered_points, seed):
    assert torch.equal(fit_centroids(unclustered_points, 6, seed), fit_centroids(unclustered_points, 6, seed))


def test_fit_centroids_depends_on_the_seed(unclustered_points):
    assert not torch.equal(fit_centroids(unclustered_points, 6, seed=0), fit_centroids(unclustered_points, 6, seed=1))


@pytest.mark.filterwarnings("error")
def test_fit_centroids_accepts_fewer_distinct_points_than_clusters(unclustered_points):
    assert fit_centroids(unclustered_points[:2].repeat(5, 1), 4, seed=0).isfinite().all()


def test_fit_centroids_restores_the_thread_count(unclustered_points):
    thread_count = torch.get_num_threads()
    fit_centroids(unclustered_points, 3, seed=0)
    assert torch.get_num_threads() == thread_count


@pytest.mark.parametrize("cluster_count", [2, 9, 200])
def test_compute_silhouette_matches_scikit_learn(unclustered_points, cluster_count):
    centroids = unclustered_points[:cluster_count]
    assignments = (unclustered_points @ centroids.T).argmax(1)
    expected = silhouette_score(unclustered_points, assignments, metric="cosine")
    assert compute_silhouette(unclustered_points, centroids) == pytest.approx(expected, rel=1e-3)


def test_compute_leaf_order_makes_each_cluster_contiguous():
    features, targets = create_gaussian_blobs([20] * 4, std=0.6)
    assert np.count_nonzero(np.diff(targets[compute_leaf_order(features)])) == 3

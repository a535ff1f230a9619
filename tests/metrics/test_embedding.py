import itertools
import math

import numpy as np
import pytest
import torch
from helpers.random_tensors import create_random_embeddings
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from twinview import TwinviewError, losses, metrics
from twinview.ops import linalg

TEMPERATURES = (0.05, 0.1, 0.3, 1, 5)
COLLAPSED_EMBEDDINGS = torch.ones(50, 8)


def create_correlated_views(image_count, embedding_dim, seed):
    """Create two unnormalized views (2, N, D) that have one component in common."""
    common_component = create_random_embeddings(image_count, embedding_dim, seed=seed)
    return common_component + create_random_embeddings(2, image_count, embedding_dim, seed=seed + 100)


def compute_all_similarities(views):
    """Return each anchor's similarity (2N,) to its positive, and the full matrix (2N, 2N) of its negatives."""
    first_view, second_view = F.normalize(views, dim=-1)
    keys = torch.cat([first_view, second_view])
    image_indices = torch.arange(len(first_view)).repeat(2)
    negatives = (keys @ keys.T).masked_fill(image_indices[:, None] == image_indices, -torch.inf)
    return (first_view * second_view).sum(1).repeat(2), negatives


with_random_views = given(
    views=st.builds(create_correlated_views, st.integers(6, 400), st.integers(2, 12), st.integers(0, 99))
)


@pytest.fixture(scope="class")
def small_blocks():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(linalg, "get_block_element_count", lambda device: 2000)
        yield


@pytest.mark.usefixtures("small_blocks")
class TestAgainstFullMatrix:
    """Each blockwise metric is compared with its definition on the whole similarity matrix."""

    @with_random_views
    def test_alignment_matches_definition(self, views):
        first_view, second_view = F.normalize(views, dim=-1)
        assert metrics.alignment(*views) == pytest.approx(float((first_view - second_view).square().sum(1).mean()))

    @with_random_views
    def test_uniformity_matches_definition(self, views):
        expected = -torch.pdist(F.normalize(views[0])).square().mul(-2).exp().mean().log()
        assert metrics.uniformity(views[0]) == pytest.approx(float(expected))

    @with_random_views
    def test_tolerance_matches_definition(self, views):
        embeddings = F.normalize(views[0])
        labels = torch.randint(3, (len(embeddings),), generator=torch.Generator().manual_seed(0))
        is_same_class = (labels[:, None] == labels).fill_diagonal_(False)
        expected = (embeddings @ embeddings.T)[is_same_class].mean()
        assert metrics.tolerance(views[0], labels) == pytest.approx(float(expected))

    @with_random_views
    def test_relative_penalty_matches_definition(self, views):
        _, negatives = compute_all_similarities(views)
        penalties = metrics.relative_penalty(*views, temperature=0.2, anchors=slice(None))
        torch.testing.assert_close(penalties, (negatives / 0.2).softmax(1))

    @with_random_views
    def test_penalty_entropy_matches_definition(self, views):
        _, negatives = compute_all_similarities(views)
        expected = torch.special.entr((negatives / 0.2).softmax(1)).sum(1).mean()
        assert metrics.penalty_entropy(*views, temperature=0.2) == pytest.approx(float(expected))

    @with_random_views
    def test_nearest_similarities_match_definition(self, views):
        positives, negatives = compute_all_similarities(views)
        result = metrics.nearest_similarities(*views)
        assert result["positive"] == pytest.approx(float(positives.mean()))
        assert result["negatives"] == pytest.approx(negatives.topk(10).values.mean(0).tolist())

    @with_random_views
    def test_positive_rank_matches_definition(self, views):
        positives, negatives = compute_all_similarities(views)
        ranks = 1 + (negatives >= positives[:, None]).sum(1).numpy()
        expected = {"top1": (ranks == 1).mean(), "top5": (ranks <= 5).mean(), "mean_rank": ranks.mean()}
        assert metrics.positive_rank(*views) == pytest.approx(expected)

    @with_random_views
    def test_effective_rank_matches_definition(self, views):
        singular_values = torch.linalg.svdvals(views[0])
        expected = torch.special.entr(singular_values / singular_values.sum()).sum().exp()
        assert metrics.effective_rank(views[0]) == pytest.approx(float(expected))


def test_chance_loss_is_log_of_candidate_count():
    assert metrics.chance_loss(256) == pytest.approx(math.log(511))


def test_orthogonal_loss_is_far_above_zero_at_high_temperature():
    assert metrics.orthogonal_loss(256, 0.5) == pytest.approx(4.25, abs=0.005)


def test_orthogonal_loss_is_nt_xent_of_basis_vectors():
    expected = losses.nt_xent(*[torch.eye(9)] * 3, temperature=0.3)
    assert metrics.orthogonal_loss(9, 0.3, views=3) == pytest.approx(float(expected))


def test_positive_rank_is_worst_for_collapsed_embeddings():
    assert metrics.positive_rank(COLLAPSED_EMBEDDINGS, COLLAPSED_EMBEDDINGS) == {"top1": 0, "top5": 0, "mean_rank": 99}


def test_uniformity_is_zero_for_collapsed_embeddings():
    assert metrics.uniformity(COLLAPSED_EMBEDDINGS) == pytest.approx(0, abs=1e-5)


def test_effective_rank_is_one_for_collapsed_embeddings():
    assert metrics.effective_rank(COLLAPSED_EMBEDDINGS) == pytest.approx(1, abs=1e-4)


def test_uniformity_reaches_maximum_for_gaussian_array():
    embeddings = np.random.default_rng(0).normal(size=(2000, 128)).astype(np.float32)
    assert metrics.uniformity(embeddings) == pytest.approx(3.94, abs=0.01)


def test_tolerance_accepts_string_labels():
    assert metrics.tolerance(np.eye(4)[[0, 0, 1, 1]], ["cat", "cat", "dog", "dog"]) == pytest.approx(1)


def test_tolerance_rejects_distinct_labels():
    with pytest.raises(TwinviewError, match="two images of one class"):
        metrics.tolerance(np.eye(2), ["cat", "dog"])


def test_alignment_rejects_single_view():
    with pytest.raises(TwinviewError, match=r"2 or more arrays.*\[\(50, 8\)\]"):
        metrics.alignment(COLLAPSED_EMBEDDINGS)


def test_penalty_entropy_increases_with_temperature():
    embeddings = create_random_embeddings(30, 8)
    entropies = [metrics.penalty_entropy(embeddings, temperature=temperature) for temperature in TEMPERATURES]
    assert all(lower < higher for lower, higher in itertools.pairwise(entropies))


@pytest.mark.parametrize("temperature", TEMPERATURES)
def test_penalty_entropy_is_maximal_for_equidistant_negatives(temperature):
    assert metrics.penalty_entropy(torch.eye(9), temperature=temperature) == pytest.approx(math.log(8))


def test_penalty_entropy_is_accurate_at_very_low_temperature():
    views = create_random_embeddings(2, 1500, 3, dtype=torch.float32)
    penalties = metrics.relative_penalty(*views.double(), temperature=1e-3, anchors=slice(None))
    expected = float(torch.special.entr(penalties).sum(1).mean())
    assert metrics.penalty_entropy(*views, temperature=1e-3) == pytest.approx(expected, rel=1e-3)


def test_penalty_entropy_rejects_zero_temperature():
    with pytest.raises(TwinviewError, match="temperature=0"):
        metrics.penalty_entropy(COLLAPSED_EMBEDDINGS, temperature=0)

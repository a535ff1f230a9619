"""The losses of the methods after SimCLR, against lightly and pytorch-metric-learning, in value and gradient."""

from itertools import combinations

import pytest
import torch
from helpers.reference_losses import compute_loss_and_gradient
from hypothesis import given
from hypothesis import strategies as st
from lightly import loss as lightly_losses
from pytorch_metric_learning import losses as metric_losses
from torch.nn import functional as F

from twinview import TwinviewError, losses
from twinview.losses.queue import Queue
from twinview.self_supervised import average_over_view_pairs


@st.composite
def draw_views(draw, view_count=2):
    """Embeddings (V, N, D), with D on both sides of the size at which the Gram matrices are used."""
    shape = (view_count, draw(st.integers(3, 9)), draw(st.integers(2, 30)))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    return torch.randn(shape, generator=generator, dtype=torch.float64) * draw(st.sampled_from([0.3, 2]))


def assert_same_loss(compute_actual, compute_expected, views):
    actual = compute_loss_and_gradient(compute_actual, views)
    torch.testing.assert_close(actual, compute_loss_and_gradient(compute_expected, views), rtol=1e-5, atol=1e-6)


@given(draw_views(3))
def test_moco_matches_lightly(views):
    views = views.float()
    negatives = F.normalize(views[2], dim=1)

    def compute_expected(z):
        criterion = lightly_losses.NTXentLoss(0.2, memory_bank_size=tuple(negatives.shape))
        criterion.memory_bank.bank.copy_(negatives)
        return criterion(z[0], z[1].detach())

    assert_same_loss(lambda z: losses.moco(z[0], z[1], negatives), compute_expected, views)


@given(draw_views(3))
def test_moco_excludes_ignored_negatives(views):
    ignored = (torch.arange(views.shape[1]) == 0).expand(views.shape[1], -1)
    negatives = views[2]
    assert_same_loss(
        lambda z: losses.moco(z[0], z[1], negatives, ignored=ignored),
        lambda z: losses.moco(z[0], z[1], negatives[1:]),
        views,
    )


@given(draw_views())
def test_nnclr_matches_metric_learning(views):
    def compute_expected(z):
        labels = torch.arange(z.shape[1])
        return metric_losses.NTXentLoss(0.1)(z[1].detach(), labels, ref_emb=z[0], ref_labels=labels.clone())

    assert_same_loss(lambda z: losses.nnclr(z[0], z[1]), compute_expected, views)


@given(draw_views(3))
def test_supcon_matches_metric_learning(views):
    labels = torch.arange(views.shape[1]) % 2
    names = ["cat" if label else "dog" for label in labels]
    criterion = metric_losses.SupConLoss(0.1)
    assert_same_loss(
        lambda z: losses.supcon(*z, labels=names), lambda z: criterion(z.flatten(0, 1), labels.repeat(3)), views
    )


@given(draw_views())
def test_simsiam_and_byol_match_lightly(views):
    criterion = lightly_losses.NegativeCosineSimilarity()
    assert_same_loss(lambda z: losses.simsiam(*z), lambda z: criterion(z[0], z[1].detach()), views)
    assert_same_loss(lambda z: losses.byol(*z), lambda z: 2 + 2 * criterion(z[0], z[1].detach()), views)


@pytest.mark.parametrize(
    ("function", "criterion"),
    [(losses.vicreg, lightly_losses.VICRegLoss()), (losses.barlow_twins, lightly_losses.BarlowTwinsLoss())],
    ids=["vicreg", "barlow_twins"],
)
@given(views=st.one_of(draw_views(2), draw_views(3)))
def test_decorrelation_loss_matches_lightly_over_all_pairs(function, criterion, views):
    assert_same_loss(
        lambda z: function(*z), lambda z: torch.stack([criterion(*pair) for pair in combinations(z, 2)]).mean(), views
    )


@given(draw_views(7))
def test_dino_with_multi_crop_matches_lightly(views):
    center = views[6, 0]

    def compute_actual(z):
        return average_over_view_pairs(lambda student, teacher: losses.dino(student, teacher, center), z[:4], z[4:6])

    def compute_expected(z):
        criterion = lightly_losses.DINOLoss(len(center), warmup_teacher_temp_epochs=0).double()
        criterion.center.copy_(center)
        return criterion(list(z[4:6].detach()), list(z[:4]), teacher_temp=0.04)

    assert_same_loss(compute_actual, compute_expected, views)


def test_losses_ignore_autocast():
    views = torch.randn(2, 8, 16, generator=torch.Generator().manual_seed(0))
    expected = losses.barlow_twins(*views)
    with torch.autocast("cpu", torch.bfloat16):
        assert losses.barlow_twins(*views) == expected


@pytest.mark.parametrize(
    ("compute_loss", "message"),
    [
        (lambda z: losses.byol(z, z[:3]), r"got \(4, 5\) and \(3, 5\)"),
        (lambda z: losses.vicreg(z), "at least 2 `views`"),
        (lambda z: losses.barlow_twins(z[:1], z[:1]), "batch of size 1"),
        (lambda z: losses.supcon(z, z, labels=[0, 1]), r"`labels` of shape \(4,\)"),
        (lambda z: losses.nnclr(z, z, temperature=0), "temperature"),
    ],
)
def test_losses_reject_invalid_arguments(compute_loss, message):
    with pytest.raises(TwinviewError, match=message):
        compute_loss(torch.ones(4, 5))


@given(size=st.integers(1, 6), batch_sizes=st.lists(st.integers(1, 8), min_size=1, max_size=5))
def test_queue_holds_most_recent_vectors(size, batch_sizes):
    queue = Queue(size, 3)
    vectors = F.normalize(torch.randn(sum(batch_sizes), 3, generator=torch.Generator().manual_seed(0)), dim=1)
    for ids in torch.arange(len(vectors)).split(batch_sizes):
        queue.enqueue(2 * vectors[ids], ids)
    is_filled = queue.ids >= 0
    assert sorted(queue.ids[is_filled].tolist()) == list(range(len(vectors)))[-size:]
    torch.testing.assert_close(queue.vectors[is_filled], vectors[queue.ids[is_filled]])
    torch.testing.assert_close(queue.find_nearest(3 * vectors[-1]), vectors[-1])

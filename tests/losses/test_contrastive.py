from functools import partial

import pytest
import torch
from helpers.random_tensors import create_random_embeddings
from helpers.reference_losses import compute_loss_and_gradient, compute_reference_loss
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from twinview.config.schema import LossConfig
from twinview.losses import MemoryBank, contrastive, contrastive_loss
from twinview.losses.kernels import LOSS_KERNELS

pytestmark = pytest.mark.parametrize("loss_name", LOSS_KERNELS)


class MaxTensorSizeMode(TorchDispatchMode):
    """Records the element count of the largest tensor that any operator returns."""

    max_element_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.max_element_count = max(self.max_element_count, result.numel())
        return result


def iterate_small_blocks(row_count, column_count, device):
    return (slice(start, min(start + 3, row_count)) for start in range(0, row_count, 3))


def create_degenerate_embeddings(dtype):
    """Create large embeddings with zero vectors, duplicate images and identical views."""
    embeddings = (100 * create_random_embeddings(2, 8, 16)).to(dtype)
    embeddings[:, 0] = 0
    embeddings[0, 1] = 0
    embeddings[:, 3] = embeddings[:, 2]
    embeddings[1, 4] = embeddings[0, 4]
    return embeddings


@given(data=st.data())
def test_contrastive_loss_matches_reference(loss_name, data):
    has_bank = data.draw(st.booleans())
    seed = data.draw(st.integers(0, 999))
    view_count = data.draw(st.integers(1 if has_bank else 2, 3))
    image_count = data.draw(st.integers(2, 7))
    embedding_dim = data.draw(st.integers(2, 6))
    embeddings = create_random_embeddings(view_count, image_count, embedding_dim, seed=seed)
    config = LossConfig(
        loss=loss_name,
        temperature=data.draw(st.sampled_from([0.05, 0.5, 2.0])),
        normalize=data.draw(st.booleans()),
        negative_weight=data.draw(st.sampled_from([None, 0.3])),
        hard_share=data.draw(st.sampled_from([0.1, 0.5, 1.0])),
        hard_count=data.draw(st.sampled_from([None, 2, 1000])),
        group_role=data.draw(st.sampled_from(["ignore", "positive"])),
    )
    generator = torch.Generator().manual_seed(seed)
    dataset_size = image_count + 4 if has_bank else image_count
    bank = None
    indices = None
    if has_bank:
        bank = MemoryBank(dataset_size, embedding_dim)
        bank.vectors = F.normalize(create_random_embeddings(dataset_size, embedding_dim, seed=seed + 1))
        indices = torch.randperm(dataset_size, generator=generator)[:image_count]
    groups = torch.randint(3, (dataset_size,), generator=generator) if data.draw(st.booleans()) else None

    with pytest.MonkeyPatch.context() as monkeypatch:
        if data.draw(st.booleans()):
            monkeypatch.setattr(contrastive, "iterate_row_blocks", iterate_small_blocks)
        actual = compute_loss_and_gradient(
            lambda z: contrastive_loss(z, config, groups=groups, bank=bank, indices=indices), embeddings
        )

    bank_vectors = bank.vectors if has_bank else None
    expected = compute_loss_and_gradient(
        lambda z: compute_reference_loss(z, config, groups, bank_vectors, indices), embeddings
    )
    torch.testing.assert_close(actual, expected, atol=1e-9, rtol=1e-7)


@pytest.mark.parametrize("temperature", [0.01, 0.2])
def test_contrastive_loss_in_float32_matches_float64(loss_name, temperature):
    embeddings = create_random_embeddings(1, 700, 32) + create_random_embeddings(3, 700, 32, seed=1)
    compute_loss = partial(contrastive_loss, objective=LossConfig(loss=loss_name, temperature=temperature))
    expected_loss, expected_gradient = compute_loss_and_gradient(compute_loss, embeddings)
    loss, gradient = compute_loss_and_gradient(compute_loss, embeddings.float())
    assert float(loss) == pytest.approx(float(expected_loss), rel=1e-4)
    # In float32, a negative at the boundary of the hard or semi-hard selection may fall on its other side.
    max_relative_error = 0.05 if "hard" in loss_name else 1e-3
    assert (gradient - expected_gradient).norm() / expected_gradient.norm() < max_relative_error


def test_contrastive_loss_adds_up_over_row_shards(loss_name):
    embeddings = create_random_embeddings(3, 20, 8)
    compute_loss = partial(contrastive_loss, objective=LossConfig(loss=loss_name))
    actual = compute_loss_and_gradient(
        lambda z: compute_loss(z, rows=slice(7)) + compute_loss(z, rows=slice(7, 20)), embeddings
    )
    torch.testing.assert_close(actual, compute_loss_and_gradient(compute_loss, embeddings))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_contrastive_loss_is_finite_on_degenerate_input(loss_name, dtype):
    compute_loss = partial(contrastive_loss, objective=LossConfig(loss=loss_name, temperature=0.01))
    with torch.autocast("cpu", torch.bfloat16):
        loss, gradient = compute_loss_and_gradient(compute_loss, create_degenerate_embeddings(dtype))
    assert loss.isfinite()
    assert gradient.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_contrastive_loss_uses_float32_under_autocast(loss_name, dtype):
    embeddings = create_degenerate_embeddings(dtype)
    config = LossConfig(loss=loss_name, temperature=0.01)
    with torch.autocast("cpu", torch.bfloat16):
        loss = contrastive_loss(embeddings, config)
    assert loss.dtype == torch.float32
    assert loss == contrastive_loss(embeddings.float(), config)


def test_contrastive_loss_never_allocates_full_similarity_matrix(loss_name):
    embeddings = create_random_embeddings(2, 2048, 4, dtype=torch.float32)
    with MaxTensorSizeMode() as mode:
        compute_loss_and_gradient(partial(contrastive_loss, objective=LossConfig(loss=loss_name)), embeddings)
    assert 0 < mode.max_element_count <= 4096**2 / 16


def test_chance_loss_is_loss_of_equal_embeddings(loss_name):
    config = LossConfig(loss=loss_name)
    expected = float(compute_reference_loss(torch.ones(3, 20, 4), config))
    assert contrastive.compute_chance_loss(config, 3, 20) == pytest.approx(expected, abs=1e-4)

"""Training and inference when a batch does not fit in memory."""

import numpy as np
import pytest
import torch
from helpers.training_runs import pretrain_and_read_losses

import twinview
from twinview.checkpoint.run_directory import RunDirectory
from twinview.models.encoder import Encoder
from twinview.utils import hardware

MAX_BATCH_SIZE = 8
ALLOCATION_ERRORS = {
    "cuda": torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    "mps": RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB, other allocations: 464.00 KB)"),
    "windows": RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 85684224 bytes."),
    "linux": RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 85684224 bytes."),
}


@pytest.fixture(scope="module")
def chunked_losses(labeled_directory, tmp_path_factory):
    return pretrain_and_read_losses(labeled_directory, tmp_path_factory.mktemp("chunked"), chunk_size=MAX_BATCH_SIZE)


def limit_batch_size(monkeypatch, error):
    """Make the backbone raise `error` for more than MAX_BATCH_SIZE images."""
    forward_features = Encoder.forward_features

    def forward_with_memory_limit(encoder, images):
        if len(images) > MAX_BATCH_SIZE:
            raise error
        return forward_features(encoder, images)

    monkeypatch.setattr(Encoder, "forward_features", forward_with_memory_limit)


@pytest.mark.parametrize("platform_name", ALLOCATION_ERRORS)
def test_pretrain_retries_with_smaller_chunks(
    labeled_directory, tmp_path, monkeypatch, caplog, chunked_losses, platform_name
):
    limit_batch_size(monkeypatch, ALLOCATION_ERRORS[platform_name])
    assert pretrain_and_read_losses(labeled_directory, tmp_path) == chunked_losses
    assert f"chunks of {MAX_BATCH_SIZE} views" in caplog.text


@pytest.mark.parametrize("platform_name", ALLOCATION_ERRORS)
def test_embed_retries_with_smaller_batches(pretrained_run_directory, labeled_directory, monkeypatch, platform_name):
    expected = twinview.load(pretrained_run_directory).embed(labeled_directory)
    limit_batch_size(monkeypatch, ALLOCATION_ERRORS[platform_name])
    np.testing.assert_allclose(twinview.load(pretrained_run_directory).embed(labeled_directory), expected, atol=1e-5)


def test_pretrain_records_chunk_size_chosen_from_free_memory(labeled_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "get_free_memory_bytes", lambda device: 200_000)
    pretrain_and_read_losses(labeled_directory, tmp_path, batch_size=16, views=2)
    recipe = RunDirectory(tmp_path).read_metadata().recipe
    assert 2 <= recipe.chunk_size < 32
    assert recipe.batch_size == 16

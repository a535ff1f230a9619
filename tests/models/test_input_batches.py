"""Inference that decodes in threads and resizes on the device, against inference from the image cache."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.synthetic_data import create_smooth_image, write_image

import twinview
from twinview import feature_cache
from twinview.data import parallel_decoder
from twinview.data.samples import read_samples
from twinview.models import embedding, input_batches
from twinview.models.encoder import Encoder

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]
UNREADABLE_FILENAME = "09-truncated.jpg"


@pytest.fixture
def image_directory(tmp_path, monkeypatch):
    """Files of many sizes and formats, one of them unreadable, with an empty cache."""
    monkeypatch.setenv("TWINVIEW_CACHE", str(tmp_path / "cache"))
    directory = tmp_path / "images"
    for index in range(20):
        suffix = "png" if index % 3 else "jpg"
        write_image(directory / f"{index:02}.{suffix}", create_smooth_image(index, 11 + 3 * index, 60 - index))
    write_image(directory / "05-gray.jpg", create_smooth_image(20)[..., 0])
    np.save(directory / "07-16-bit.npy", create_smooth_image(21)[..., 0].astype(np.uint16) * 257)
    (directory / UNREADABLE_FILENAME).write_bytes((directory / "00.jpg").read_bytes()[:300])
    return directory


@pytest.fixture
def set_streaming(monkeypatch):
    """A function that forces streaming on or off. The limits are small, so that a few images reach every branch."""
    monkeypatch.setattr(input_batches, "IMAGES_PER_TASK", 3)
    monkeypatch.setattr(input_batches, "MAX_DEVICE_RESIZE_SIZE", 58)
    monkeypatch.setattr(embedding, "select_batch_size", lambda *_: 5)

    def set_enabled(is_enabled):
        for module in (feature_cache, embedding):
            monkeypatch.setattr(module, "should_stream", lambda *_: is_enabled)

    return set_enabled


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fit", ["whole", "crop"])
def test_streamed_embeddings_match_unstreamed(pretrained_run_directory, image_directory, set_streaming, device, fit):
    model = twinview.load(pretrained_run_directory, device, fit=fit)
    set_streaming(False)
    expected = model.embed(image_directory)
    set_streaming(True)
    for embeddings in (twinview.embed(model, image_directory)["embeddings"], model.embed(image_directory)):
        assert (np.linalg.norm(embeddings - expected, axis=1) < 0.01 * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.parametrize("device", DEVICES)
def test_streaming_reports_unreadable_file(pretrained_run_directory, image_directory, set_streaming, device):
    set_streaming(True)
    result = twinview.embed(pretrained_run_directory, image_directory, device=device)
    assert list(result["skipped"]) == [UNREADABLE_FILENAME]
    assert result["paths"] == sorted({path.name for path in image_directory.iterdir()} - {UNREADABLE_FILENAME})


def test_streaming_reuses_features_of_moved_files(
    pretrained_run_directory, image_directory, set_streaming, monkeypatch
):
    set_streaming(True)
    model = twinview.load(pretrained_run_directory)
    expected = twinview.embed(model, image_directory)["embeddings"]
    moved_directory = shutil.move(image_directory, image_directory.with_name("moved"))
    monkeypatch.setattr(Encoder, "forward_features", lambda *_: pytest.fail("The backbone ran again."))
    np.testing.assert_array_equal(twinview.embed(model, moved_directory)["embeddings"], expected)


def test_streaming_rereads_only_unreadable_files(pretrained_run_directory, image_directory, set_streaming, monkeypatch):
    set_streaming(True)
    expected = twinview.embed(pretrained_run_directory, image_directory, device="cpu")["embeddings"]
    read_paths = []

    def record_reads(samples, min_size, known_hashes):
        read_paths.extend(Path(sample.name).relative_to(image_directory).as_posix() for sample in samples)
        return read_samples(samples, min_size, known_hashes)

    monkeypatch.setattr(parallel_decoder, "read_samples", record_reads)
    result = twinview.embed(pretrained_run_directory, image_directory, device="cpu")
    np.testing.assert_array_equal(result["embeddings"], expected)
    assert read_paths == [UNREADABLE_FILENAME]

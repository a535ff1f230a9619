"""Uncached embedding."""

import numpy as np
import pytest
import torch
from helpers.encoders import create_encoder
from helpers.synthetic_data import create_smooth_image, write_smooth_images

import twinview
from twinview import TwinviewError
from twinview.data.factory import load_dataset
from twinview.errors import DivergenceError
from twinview.models.embedding import decode_dataset, embed_batch, embed_dataset, resolve_preprocessing

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]


@pytest.fixture
def student():
    """A model whose backbone features, embeddings and projections all differ in length."""
    return create_encoder(projection_dim=24)


@pytest.fixture
def decoded(student):
    return decode_dataset(student, load_dataset([create_smooth_image(seed) for seed in range(5)]))


@pytest.fixture
def image_directory(tmp_path):
    return write_smooth_images(tmp_path / "images", 6)


@pytest.mark.parametrize("layer", ["backbone", "h", "z"])
def test_embed_dataset_matches_module_output(student, decoded, layer):
    images = torch.from_numpy(decoded[np.arange(5)]).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        expected_by_layer = {
            "backbone": student.backbone(student.standardize(images)),
            "h": student(images),
            "z": student.head(student(images)),
        }
    np.testing.assert_allclose(embed_dataset(student, decoded, layer), expected_by_layer[layer], atol=1e-5)


def test_embed_batch_matches_embed_dataset(student, decoded):
    np.testing.assert_array_equal(embed_batch(student, decoded[np.arange(5)]), embed_dataset(student, decoded))


def test_embed_dataset_halves_batch_when_out_of_memory(student, decoded):
    expected = embed_dataset(student, decoded)

    def limit_batch_size(module, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    student.backbone.register_forward_pre_hook(limit_batch_size)
    np.testing.assert_allclose(embed_dataset(student, decoded), expected, atol=1e-5)


def test_embed_dataset_rejects_non_finite_features(student, decoded):
    student.backbone.conv_stem.conv.weight.data.fill_(torch.nan)
    with pytest.raises(DivergenceError, match="not finite"):
        embed_dataset(student, decoded)


@pytest.mark.parametrize("device", DEVICES)
def test_embed_recomputes_fp16_overflow_in_fp32(pretrained_run_directory, labeled_directory, device):
    model = twinview.load(pretrained_run_directory, device)
    model.backbone.conv_stem.conv.weight.data *= 1e6
    expected = model.embed(labeled_directory / "test", precision="fp32")
    np.testing.assert_allclose(model.embed(labeled_directory / "test", precision="fp16"), expected, rtol=0.05, atol=1e4)


def test_embed_skips_unreadable_file_in_directory(student, image_directory):
    all_embeddings = student.embed(image_directory)
    (image_directory / "004.png").write_bytes(b"")
    np.testing.assert_allclose(student.embed(image_directory), all_embeddings[[0, 1, 2, 3, 5]], atol=1e-5)


def test_embed_rejects_unreadable_file_in_explicit_list(student, image_directory):
    (image_directory / "004.png").write_bytes(b"")
    with pytest.raises(TwinviewError, match=r"004\.png.*would not line up"):
        student.embed(sorted(image_directory.iterdir()))


def test_embed_rejects_mostly_unreadable_directory(student, image_directory):
    for path in sorted(image_directory.iterdir())[:4]:
        path.write_text("<html>")
    with pytest.raises(TwinviewError, match=r"4 of the 6.*not an image"):
        student.embed(image_directory)


def test_resolve_preprocessing_rejects_other_channel_count(student):
    images = load_dataset([np.zeros((16, 16, 6), np.uint8)] * 2)
    with pytest.raises(TwinviewError, match=r"6 channels, but compact was trained on 3"):
        resolve_preprocessing(student, images)

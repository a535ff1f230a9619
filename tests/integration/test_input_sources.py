"""The same images give the same results through every kind of source."""

import numpy as np
import pytest
import torch
from helpers.synthetic_data import create_smooth_image, write_smooth_images
from PIL import Image

import twinview

IMAGE_COUNT = 5
PIXELS = np.stack([create_smooth_image(seed) for seed in range(IMAGE_COUNT)])
TENSORS = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)


@pytest.fixture(scope="module")
def encoder(pretrained_run_directory):
    return twinview.load(pretrained_run_directory)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_smooth_images(tmp_path_factory.mktemp("images"), IMAGE_COUNT)


@pytest.fixture(scope="module")
def expected_embeddings(encoder, image_directory):
    return encoder.embed(image_directory)


@pytest.fixture
def repeated_path_manifest(tmp_path):
    (write_smooth_images(tmp_path, 2) / "manifest.csv").write_text("path\n000.png\n001.png\n./000.png\n")
    return tmp_path / "manifest.csv"


@pytest.mark.parametrize(
    "create_source",
    [
        pytest.param(lambda paths: paths, id="paths"),
        pytest.param(lambda paths: [Image.open(path) for path in paths], id="pil_images"),
        pytest.param(lambda paths: PIXELS, id="array"),
        pytest.param(lambda paths: torch.utils.data.TensorDataset(TENSORS, torch.arange(IMAGE_COUNT)), id="dataset"),
    ],
)
def test_embed_python_source_matches_directory(encoder, image_directory, expected_embeddings, create_source):
    source = create_source(sorted(image_directory.iterdir()))
    np.testing.assert_allclose(encoder.embed(source), expected_embeddings, atol=1e-5)


def test_embed_float_tensor_matches_directory(encoder, expected_embeddings):
    np.testing.assert_allclose(encoder.embed(TENSORS / 255), expected_embeddings, atol=0.03)


def test_embed_single_array_gives_one_row(encoder, expected_embeddings):
    np.testing.assert_allclose(encoder.embed(PIXELS[2]), expected_embeddings[2:3], atol=1e-5)


def test_embed_returns_row_for_each_repeated_path(encoder, repeated_path_manifest):
    embeddings = twinview.embed(encoder, repeated_path_manifest)["embeddings"]
    assert len(embeddings) == 3
    np.testing.assert_array_equal(embeddings[0], embeddings[2])


def test_duplicates_ignores_repeated_path(encoder, repeated_path_manifest):
    assert twinview.duplicates(encoder, repeated_path_manifest)["groups"] == []

"""The feature cache: what it reuses, and what invalidates it."""

import shutil

import numpy as np
import pytest
from helpers.encoders import create_encoder
from helpers.synthetic_data import write_smooth_images

import twinview
from twinview.data.factory import load_dataset
from twinview.feature_cache import compute_cached_fraction, extract_features
from twinview.models.embedding import decode_dataset
from twinview.utils import disk_cache


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TWINVIEW_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def model():
    return create_encoder(image_size=16, projection_dim=24)


@pytest.fixture
def image_directory(tmp_path):
    return write_smooth_images(tmp_path / "images", 4)


def test_extract_features_matches_uncached_embedding(model, image_directory):
    features = extract_features(model, load_dataset(image_directory))
    np.testing.assert_allclose(features.to_numpy(), model.embed(image_directory), atol=1e-5)
    np.testing.assert_allclose(features.compute_head_outputs(), model.embed(image_directory, "z"), atol=1e-5)


def test_extract_features_embeds_only_new_content(model, image_directory, tmp_path, embedded_image_counts):
    extract_features(model, load_dataset(image_directory))
    larger_directory = write_smooth_images(shutil.copytree(image_directory, tmp_path / "larger"), 2, first_seed=4)
    assert len(extract_features(model, load_dataset(larger_directory))) == 6
    assert embedded_image_counts == [4, 2]


def test_extract_features_embeds_identical_files_once(model, image_directory, embedded_image_counts):
    shutil.copy(image_directory / "000.png", image_directory / "004.png")
    embeddings = extract_features(model, load_dataset(image_directory)).to_numpy()
    assert embedded_image_counts == [4]
    np.testing.assert_array_equal(embeddings[4], embeddings[0])


def test_extract_features_distinguishes_arrays_that_differ_only_in_shape(model):
    values = np.random.default_rng(0).integers(256, size=12 * 24 * 3, dtype=np.uint8)
    arrays = [values.reshape(12, 24, 3), values.reshape(24, 12, 3)]
    np.testing.assert_allclose(extract_features(model, load_dataset(arrays)).to_numpy(), model.embed(arrays), atol=1e-5)


def test_extract_features_recomputes_after_weights_change(model, image_directory):
    extract_features(model, load_dataset(image_directory))
    model.backbone.blocks[0][0].conv.weight.data.neg_()
    features = extract_features(model, load_dataset(image_directory))
    np.testing.assert_allclose(features.to_numpy(), model.embed(image_directory), atol=1e-5)


def test_extract_features_recomputes_after_preprocessing_change(model, image_directory):
    extract_features(model, load_dataset(image_directory))
    resized_model = model.clone_with_config(model.spec.with_image_size(24))
    features = extract_features(resized_model, load_dataset(image_directory))
    np.testing.assert_allclose(features.to_numpy(), resized_model.embed(image_directory), atol=1e-5)


def test_extract_features_falls_back_to_memory_on_full_disk(model, image_directory, monkeypatch):
    decoded = decode_dataset(model, load_dataset(image_directory))
    expected = model.embed(image_directory)
    monkeypatch.setattr(disk_cache, "MAX_FREE_SPACE_FRACTION", 0)
    np.testing.assert_allclose(extract_features(model, decoded).to_numpy(), expected, atol=1e-5)
    assert compute_cached_fraction(model, decoded) == 0


def test_compute_cached_fraction_counts_stored_images(model, image_directory):
    decoded = decode_dataset(model, load_dataset(image_directory))
    extract_features(model, decoded.select_subset(np.arange(1)))
    assert compute_cached_fraction(model, decoded) == 0.25


def test_embed_command_keeps_rows_aligned_with_paths_of_readable_files(model, image_directory, caplog):
    all_embeddings = model.embed(image_directory)
    (image_directory / "001.png").write_bytes((image_directory / "001.png").read_bytes()[:200])
    (image_directory / "002.png").write_bytes(b"")
    result = twinview.embed(model, image_directory)
    assert list(result["skipped"]) == ["001.png", "002.png"]
    assert result["paths"] == ["000.png", "003.png"]
    np.testing.assert_allclose(result["embeddings"], all_embeddings[[0, 3]], atol=1e-5)
    assert "002.png: an empty file" in caplog.text


def test_extract_features_evicts_old_entries_above_size_limit(model, image_directory, monkeypatch):
    entry_bytes = 4 * model.backbone_dim * np.dtype(np.float32).itemsize
    monkeypatch.setattr(disk_cache, "MAX_BYTES_PER_KIND", 1.5 * entry_bytes)
    for image_size in (16, 20, 24):
        twinview.embed(model, image_directory, image_size=image_size)
    assert [entry["kind"] for entry in disk_cache.list_cache_entries()].count("embeddings") == 2

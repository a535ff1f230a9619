"""The usage code that `export` prints reproduces twinview's outputs on the user's files."""

import sys
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from helpers.exports import create_noise_image, run_usage_code
from helpers.synthetic_data import QUICK_SETTINGS, create_smooth_image, write_image
from PIL import Image

import twinview
from twinview.checkpoint.run_directory import RunDirectory
from twinview.data.codecs.registry import convert_in_memory_image
from twinview.data.decoded_dataset import load_decoded_dataset
from twinview.data.factory import load_dataset
from twinview.data.preprocessing import Preprocessing
from twinview.models.embedding import decode_dataset


def write_dicom(path, pixels):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.CTImageStorage
    dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
    dataset.update({"Modality": "CT", "RescaleSlope": 2, "RescaleIntercept": -1024})
    dataset.save_as(path, enforce_file_format=True)


@pytest.fixture(scope="module", params=["model.onnx", "model.pt2", "model"])
def encoder_export(request, pretrained_run_directory, tmp_path_factory):
    """An export that was verified only on the run's opaque PNG files."""
    return twinview.export(pretrained_run_directory, tmp_path_factory.mktemp("export") / request.param)


@pytest.fixture(scope="module")
def dicom_directory(tmp_path_factory):
    """DICOM files in data/, and a run on them in run/."""
    directory = tmp_path_factory.mktemp("dicom")
    (directory / "data").mkdir()
    for index in range(16):
        write_dicom(directory / f"data/{index:02}.dcm", create_smooth_image(index)[..., 0] * np.uint16(4))
    twinview.pretrain(directory / "data", directory / "run", **QUICK_SETTINGS)
    return directory


def test_usage_code_needs_no_decoder_for_ordinary_files(encoder_export):
    assert encoder_export["extra_files"] == []


def test_usage_code_is_verified_on_training_files(encoder_export):
    assert encoder_export["files_checked"] == 32
    assert encoder_export["file_error"] < 0.01


def test_usage_code_matches_embed_on_ordinary_files(encoder_export, pretrained_run_directory, ordinary_image_paths):
    # All formats share the reader, and the torch formats are slow to load.
    paths = ordinary_image_paths if encoder_export["format"] == "onnx" else ordinary_image_paths[:2]
    for path, expected in zip(paths, twinview.load(pretrained_run_directory).embed(paths), strict=True):
        actual = np.asarray(run_usage_code(encoder_export, path)["embeddings"][0])
        assert np.linalg.norm(actual - expected) < 0.005 * np.linalg.norm(expected), path.name


def test_usage_code_reads_dicom(dicom_directory, tmp_path):
    model = twinview.load(dicom_directory / "run")
    result = twinview.export(model, tmp_path / "scans")
    path = dicom_directory / "data/05.dcm"
    assert result["extra_files"] == [str(tmp_path / "scans" / "decoder_scans.py")]
    np.testing.assert_allclose(run_usage_code(result, path)["embeddings"], model.embed(path), atol=1e-3)


def test_export_with_decoder_leaves_import_system_unchanged(dicom_directory, tmp_path):
    search_path = sys.path.copy()
    twinview.export(dicom_directory / "run", tmp_path / "isolated")
    assert sys.path == search_path
    assert "decoder_isolated" not in sys.modules


@pytest.mark.parametrize(("fit", "extra_file_count"), [("whole", 0), ("crop", 1)])
def test_usage_code_matches_embed_for_grayscale_model(pretrained_run_directory, tmp_path, fit, extra_file_count):
    model = twinview.load(pretrained_run_directory)
    model = model.clone_with_config(replace(model.spec.with_num_channels(1), fit=fit, center_crop=0.7))
    path = write_image(tmp_path / "color.png", create_smooth_image())
    result = twinview.export(model, tmp_path / "grayscale", data=path)
    assert len(result["extra_files"]) == extra_file_count
    np.testing.assert_allclose(run_usage_code(result, path)["embeddings"], model.embed(path), atol=0.01)


def test_training_decodes_jpeg_at_reduced_size(pretrained_run_directory):
    assert RunDirectory(pretrained_run_directory).read_metadata().preprocessing.decode_size < 64


def test_inference_decodes_jpeg_at_full_size_like_usage_code(pretrained_run_directory, tmp_path):
    path = write_image(tmp_path / "noise.jpg", create_noise_image(128, 128), quality=95)
    model = twinview.load(pretrained_run_directory)
    preprocessing = model.spec.create_preprocessing({})
    expected = preprocessing(convert_in_memory_image(Image.open(path)))
    # This puts the reduced decoding in the cache, where inference must not find it.
    reduced_preprocessing = Preprocessing(*preprocessing.shape, interpolation=preprocessing.interpolation)
    [reduced_pixels] = load_decoded_dataset(load_dataset(path), reduced_preprocessing)[np.arange(1)]
    assert not np.array_equal(reduced_pixels, expected)
    np.testing.assert_array_equal(decode_dataset(model, load_dataset(path))[np.arange(1)][0], expected)

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tifffile
from helpers.exports import run_onnx_file, run_usage_code, run_without_twinview, write_geotiff
from helpers.synthetic_data import QUICK_SETTINGS, create_smooth_image, write_image

import twinview
from twinview.exporters import onnx_exporter


@pytest.fixture(scope="module")
def example_path(labeled_directory):
    return labeled_directory / "test/down/00.png"


@pytest.fixture(scope="module")
def classifier_export(classifier_directory, example_path, tmp_path_factory):
    """An export whose filename needs quoting in the usage code."""
    return twinview.export(classifier_directory, tmp_path_factory.mktemp("onnx") / "it's.onnx", data=example_path)


@pytest.fixture(scope="module")
def geotiff_directory(tmp_path_factory):
    """Six-channel files with a no-data value in data/, and a run on them in run/."""
    directory = tmp_path_factory.mktemp("geotiff")
    (directory / "data").mkdir()
    for index in range(16):
        pixels = np.dstack([create_smooth_image(index), create_smooth_image(index + 50)]).astype(np.uint16)
        write_geotiff(directory / f"data/{index:02}.tif", 3000 + pixels * 8, no_data=60000)
    twinview.pretrain(directory / "data", directory / "run", **QUICK_SETTINGS)
    return directory


@pytest.fixture(scope="module")
def geotiff_export(geotiff_directory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(onnx_exporter, "MAX_EMBEDDED_WEIGHT_BYTES", 0)
        return twinview.export(geotiff_directory / "run", geotiff_directory / "exported" / "my model.onnx")


@pytest.fixture(scope="module")
def geotiff_embedding(geotiff_directory):
    return twinview.load(geotiff_directory / "run").embed(geotiff_directory / "data/00.tif")


def test_onnx_usage_code_prints_predicted_label(classifier_export, classifier_directory, example_path):
    [expected] = twinview.predict(classifier_directory, example_path)["labels"]
    assert run_without_twinview(classifier_export["load_with"]) == expected


def test_onnx_export_reports_verified_files(classifier_export):
    assert classifier_export["files_checked"] == 1
    assert classifier_export["file_error"] < 0.01
    assert classifier_export["labels_changed"] == 0


def test_onnx_export_is_valid_model(classifier_export):
    onnx.checker.check_model(classifier_export["out"], full_check=True)


def test_onnx_metadata_has_documented_keys(classifier_export):
    metadata = onnxruntime.InferenceSession(classifier_export["out"]).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == ["across", "dots", "down"]
    expected_keys = "bands image_size fit center_crop squashes interpolation mean std windows"
    assert list(json.loads(metadata["twinview"])["preprocessing"]) == expected_keys.split()


def test_onnx_export_holds_no_data_path(classifier_export, labeled_directory):
    assert str(labeled_directory).encode() not in Path(classifier_export["out"]).read_bytes()


@pytest.mark.parametrize(("height", "width"), [(9, 11), (16, 16), (131, 77)])
def test_onnx_export_matches_predict_at_any_size(classifier_export, classifier_directory, height, width):
    magenta_image = np.full((height, width, 3), (255, 0, 255), np.uint8)
    images = np.stack([create_smooth_image(0, height, width), magenta_image])
    expected = twinview.predict(classifier_directory, images)
    _, probabilities, is_ood = run_onnx_file(classifier_export["out"], images)
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=0.02)
    assert is_ood.tolist() == expected["unfamiliar"]
    assert is_ood[1]


@pytest.mark.parametrize(("dtype", "num_channels"), [(np.uint16, 1), (np.float32, 5)])
def test_onnx_export_applies_intensity_window(tmp_path, dtype, num_channels):
    (tmp_path / "data").mkdir()
    for seed in range(16):
        channels = np.dstack([create_smooth_image(seed), create_smooth_image(seed + 50)])[..., :num_channels]
        pixels = (3000 + channels * 2.0).astype(dtype)
        pixels[:2, :2] = -9999 if dtype == np.float32 else 3000
        path = tmp_path / f"data/{seed}.tif"
        tifffile.imwrite(path, pixels.squeeze(), photometric="minisblack", planarconfig="contig")
    model = twinview.pretrain(tmp_path / "data", tmp_path / "run", **QUICK_SETTINGS)
    result = twinview.export(model, tmp_path / "model.onnx")
    pixels[5, 5] = np.nan if dtype == np.float32 else 3100
    np.testing.assert_allclose(run_onnx_file(result["out"], pixels[None])[0], model.embed([pixels]), atol=0.02)
    assert run_without_twinview(result["load_with"] + "\nprint(embeddings.shape[1])") == str(model.embedding_dim)


def test_onnx_tensor_input_accepts_any_batch_size(model_and_layer, tmp_path):
    model, layer = model_and_layer
    images = np.stack([create_smooth_image(seed, 16, 16) for seed in range(5)])
    result = twinview.export(model, tmp_path / "model.onnx", "onnx", input="tensor")
    for batch in (images[:1], images):
        [actual] = run_onnx_file(result["out"], batch.transpose(0, 3, 1, 2) / np.float32(255))
        np.testing.assert_allclose(actual, model.embed(batch, layer), atol=1e-3)


def test_onnx_export_lists_decoder_and_external_weights(geotiff_export):
    filenames = sorted(Path(path).name for path in geotiff_export["extra_files"])
    assert filenames == ["decoder_my_model.py", "my model.onnx.data"]


def test_onnx_extra_files_hold_no_local_path(geotiff_export, geotiff_directory):
    for path in Path(geotiff_export["out"]).parent.iterdir():
        assert str(geotiff_directory).encode() not in path.read_bytes(), path.name


def test_onnx_export_with_external_weights_runs_after_move(geotiff_export, geotiff_embedding, tmp_path):
    export_directory = Path(geotiff_export["out"]).parent
    moved_directory = shutil.copytree(export_directory, tmp_path / "moved")
    code = geotiff_export["load_with"].replace(str(export_directory), str(moved_directory))
    hidden_directory = export_directory.rename(export_directory.with_name("hidden"))
    try:
        output = run_without_twinview(f"{code}\nprint(embeddings.tolist())")
    finally:
        hidden_directory.rename(export_directory)
    np.testing.assert_allclose(json.loads(output), geotiff_embedding, atol=0.01)


def test_onnx_graph_masks_declared_no_data_value(geotiff_export, geotiff_directory, geotiff_embedding):
    """A program in another language passes the file's raw values, including its no-data value."""
    raw_pixels = tifffile.imread(geotiff_directory / "data/00.tif").transpose(1, 2, 0)
    np.testing.assert_allclose(run_onnx_file(geotiff_export["out"], raw_pixels[None])[0], geotiff_embedding, atol=0.01)


def test_onnx_export_of_8_bit_model_matches_embed_on_16_bit_file(pretrained_run_directory, tmp_path):
    paths = [
        write_geotiff(tmp_path / "16-bit.tif", create_smooth_image() * np.uint16(13)),
        write_image(tmp_path / "8-bit.png", create_smooth_image()),
    ]
    result = twinview.export(pretrained_run_directory, tmp_path / "model.onnx", data=paths)
    for path, expected in zip(paths, twinview.load(pretrained_run_directory).embed(paths), strict=True):
        np.testing.assert_allclose(run_usage_code(result, path)["embeddings"][0], expected, atol=0.005)


def test_suppress_converter_output_restores_logger_level(caplog):
    caplog.set_level(logging.DEBUG, "torch.onnx")
    with onnx_exporter._suppress_converter_output():
        assert logging.getLogger("torch.onnx").level == logging.ERROR
    assert logging.getLogger("torch.onnx").level == logging.DEBUG

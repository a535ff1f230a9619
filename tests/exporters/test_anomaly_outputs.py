import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from helpers.defect_classifiers import create_defect_classifier, fit_shallow_detector
from helpers.defects import write_parts
from helpers.exports import run_usage_code

import twinview
from twinview import TwinviewError
from twinview.data.factory import load_dataset
from twinview.exporters import tracing
from twinview.feature_cache import extract_features, stream_anomaly_maps
from twinview.models.config import AnomalyConfig, DecisionThreshold
from twinview.models.embedding import decode_dataset

ANOMALY_OUTPUTS = ["anomaly_score", "anomaly_map", "is_anomalous"]


@pytest.fixture(scope="module")
def parts_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parts")
    write_parts(directory)
    return directory


@pytest.fixture(scope="module")
def image_paths(parts_directory):
    """One defective and one good part."""
    return [parts_directory / "defect_055.png", parts_directory / "good_003.png"]


@pytest.fixture(scope="module")
def encoder(parts_directory, tmp_path_factory):
    """It enlarges the parts to 96 x 128 px, which it splits into two tiles that are not square."""
    config = AnomalyConfig(96, 128, tile_columns=2)
    return fit_shallow_detector(parts_directory, tmp_path_factory.mktemp("backbone"), config)


@pytest.fixture(scope="module")
def tiled_classifier(encoder, parts_directory):
    return create_defect_classifier(encoder, parts_directory)


@pytest.fixture(scope="module")
def onnx_result(tiled_classifier, image_paths, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    return twinview.export(tiled_classifier, path, data=image_paths, false_positive_rate=0.001)


@pytest.fixture(scope="module")
def torch_result(encoder, image_paths, tmp_path_factory):
    return twinview.export(encoder, tmp_path_factory.mktemp("torch") / "model.pt2", data=image_paths)


def assert_anomaly_outputs_match(result, model, image_paths):
    (batch,) = stream_anomaly_maps(model, decode_dataset(model, load_dataset(image_paths)))
    for index, path in enumerate(image_paths):
        variables = run_usage_code(result, path)
        np.testing.assert_allclose(variables["anomaly_score"][0], batch.scores[index], rtol=0.05, atol=0.3)
        np.testing.assert_allclose(variables["anomaly_map"][0], batch.maps[index], rtol=0.05, atol=0.5)
        assert bool(variables["is_anomalous"][0]) == path.name.startswith("defect")


def test_onnx_export_appends_new_outputs(onnx_result):
    session = onnxruntime.InferenceSession(onnx_result["out"])
    expected_names = ["logits", "probabilities", "unfamiliar", "class_index", *ANOMALY_OUTPUTS]
    assert [output.name for output in session.get_outputs()] == onnx_result["outputs"] == expected_names


def test_onnx_export_carries_both_thresholds(onnx_result, tiled_classifier):
    properties = onnxruntime.InferenceSession(onnx_result["out"]).get_modelmeta().custom_metadata_map
    assert json.loads(properties["anomaly_threshold"]) == tiled_classifier.anomaly_detector.get_threshold(0.001)
    assert DecisionThreshold(**json.loads(properties["decision_threshold"])) == tiled_classifier.spec.decision_threshold
    assert json.loads(properties["twinview"])["preprocessing"]["input_shape"] == [96, 128]


def test_onnx_export_reproduces_scores_and_maps_of_tiles(onnx_result, tiled_classifier, image_paths):
    assert_anomaly_outputs_match(onnx_result, tiled_classifier, image_paths)
    assert onnx_result["anomaly_flags_changed"] == 0


def test_onnx_usage_code_prints_label_of_decision_threshold(onnx_result, image_paths, capsys):
    variables = run_usage_code(onnx_result, image_paths[0])
    assert variables["logits"].argmax() == 1
    assert capsys.readouterr().out.startswith("defect\nanomaly_score: ")
    assert onnx_result["labels_changed"] == 0


def test_torch_export_reproduces_scores_and_maps(torch_result, encoder, image_paths):
    assert torch_result["outputs"] == ["embeddings", *ANOMALY_OUTPUTS]
    assert_anomaly_outputs_match(torch_result, encoder, image_paths)


def test_torch_export_carries_default_threshold(torch_result, encoder):
    extra_files = {"twinview.json": ""}
    torch.export.load(torch_result["out"], extra_files=extra_files)
    assert json.loads(extra_files["twinview.json"])["anomaly_threshold"] == encoder.anomaly_detector.get_threshold(0.01)


def test_export_with_wrong_anomaly_map_is_not_written(encoder, image_paths, tmp_path, monkeypatch):
    forward = tracing._InferenceNetwork.forward

    def forward_incorrectly(network, images):
        embeddings, scores, maps, flags = forward(network, images)
        return embeddings, scores, maps.flip(2), flags

    monkeypatch.setattr(tracing._InferenceNetwork, "forward", forward_incorrectly)
    with pytest.raises(TwinviewError, match="anomaly map differs"):
        twinview.export(encoder, tmp_path / "model.pt2", data=image_paths)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("export_format", ["timm", "torchvision"])
def test_export_rejects_detector_in_weights_only_format(encoder, tmp_path, export_format):
    with pytest.raises(TwinviewError, match="cannot represent the anomaly detector"):
        twinview.export(encoder, tmp_path / "model", export_format)


def test_export_of_feature_maps_omits_anomaly_outputs(encoder, image_paths, tmp_path):
    result = twinview.export(encoder, tmp_path / "model", maps=True, data=image_paths)
    assert "anomaly_threshold" not in result
    assert result["files_checked"] == 2


def test_export_rejects_false_positive_rate_without_detector(pretrained_run_directory, tmp_path):
    with pytest.raises(TwinviewError, match=r"false_positive_rate=0\.05.* requires an anomaly detector"):
        twinview.export(pretrained_run_directory, tmp_path / "model.onnx", false_positive_rate=0.05)


def test_timm_usage_code_applies_decision_threshold(classifier_directory, labeled_directory, tmp_path):
    classifier = twinview.load(classifier_directory)
    features = extract_features(classifier, load_dataset(labeled_directory / "test"))
    logits = torch.from_numpy(features.compute_head_outputs())
    threshold = DecisionThreshold(classifier.classes[1], float(logits.softmax(1)[:, 1].quantile(0.1)), 0.95)
    classifier.spec = replace(classifier.spec, decision_threshold=threshold)
    assert (classifier.predict_classes(logits) != logits.argmax(1)).sum() > 5
    result = twinview.export(classifier, tmp_path / "model", data=labeled_directory / "test")
    assert result["labels_changed"] == 0
    config = json.loads((tmp_path / "model" / "config.json").read_text())
    assert DecisionThreshold(**config["decision_threshold"]) == threshold

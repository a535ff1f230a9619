import logging
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.exports import run_onnx_file
from PIL import Image

import twinview
from twinview import TwinviewError
from twinview.exporters import onnx_quantization


def test_int8_export_preserves_accuracy(classifier_directory, labeled_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_quantization, "MIN_SPEEDUP", 0)
    monkeypatch.setattr(onnx_quantization, "MIN_AGREEMENT", 0.8)
    result = twinview.export(classifier_directory, tmp_path / "model.onnx", int8=True)
    images = np.stack([Image.open(path) for path in sorted(labeled_directory.glob("test/*/*"))])
    predicted = run_onnx_file(result["out"], images)[0].argmax(1)
    assert b"QuantizeLinear" in Path(result["out"]).read_bytes()
    assert np.mean(predicted == np.arange(30) // 10) > 0.8


def test_int8_export_is_rejected_below_min_agreement(classifier_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_quantization, "MIN_SPEEDUP", 0)
    monkeypatch.setattr(onnx_quantization, "MIN_AGREEMENT", 1.1)
    with pytest.raises(TwinviewError, match=r"not written\. Omit `int8`"):
        twinview.export(classifier_directory, tmp_path / "model.onnx", int8=True)
    assert list(tmp_path.iterdir()) == []


def test_int8_export_requires_enough_images(classifier_directory, labeled_directory, tmp_path):
    image_path = labeled_directory / "test/down/00.png"
    with pytest.raises(TwinviewError, match=r"at least 32 real images .* got 1\."):
        twinview.export(classifier_directory, tmp_path / "model.onnx", int8=True, data=image_path)


def test_suppress_root_warnings_restores_disabled_level():
    logging.disable(logging.DEBUG)
    try:
        with onnx_quantization._suppress_root_warnings():
            assert not logging.root.isEnabledFor(logging.WARNING)
        assert logging.root.manager.disable == logging.DEBUG
    finally:
        logging.disable(logging.NOTSET)


def test_suppress_root_warnings_leaves_root_logger_without_handlers(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    with onnx_quantization._suppress_root_warnings():
        logging.warning("Advice from the quantizer.")
    assert logging.root.handlers == []


@pytest.mark.parametrize(
    ("score_shift", "flipped_count", "is_accepted"), [(0.05, 0, True), (0.5, 0, False), (0.05, 4, False)]
)
def test_compare_outputs_checks_anomaly_scores_and_flags(score_shift, flipped_count, is_accepted):
    rng = np.random.default_rng(0)
    scores = rng.standard_normal(100)
    flags = np.zeros(100, bool)
    float_outputs = {"embeddings": rng.standard_normal((100, 8)), "anomaly_score": scores, "is_anomalous": flags}
    changes = {"anomaly_score": scores + score_shift, "is_anomalous": np.arange(100) < flipped_count}
    encoder = SimpleNamespace(classes=[])
    is_accurate, description = onnx_quantization._compare_outputs(encoder, float_outputs, float_outputs | changes)
    assert is_accurate == is_accepted
    assert "anomaly scores that differ by" in description

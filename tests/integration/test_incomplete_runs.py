"""Commands on a run directory with a missing or corrupt file."""

import shutil

import pytest
import safetensors.torch
import torch

import twinview
from twinview import TwinviewError
from twinview.checkpoint.run_directory import RunDirectory


@pytest.fixture
def run_copy(pretrained_run_directory, tmp_path):
    return RunDirectory(shutil.copytree(pretrained_run_directory, tmp_path / "run"))


def test_evaluate_names_missing_initial_weights(run_copy, labeled_directory):
    run_copy.initial_model_path.unlink()
    with pytest.raises(TwinviewError, match=r"start\.safetensors is missing"):
        twinview.evaluate(run_copy.path, labeled_directory)


def test_load_names_file_with_non_finite_weight(run_copy):
    with safetensors.safe_open(run_copy.model_path, "pt") as model_file:
        metadata = model_file.metadata()
    tensors = safetensors.torch.load(run_copy.model_path.read_bytes())
    tensors["head.0.weight"][3, 3] = torch.nan
    safetensors.torch.save_file(tensors, run_copy.model_path, metadata)
    with pytest.raises(TwinviewError, match=r"model\.safetensors is corrupt.*not finite"):
        twinview.load(run_copy.path)


def test_report_skips_corrupt_metrics_lines(run_copy, caplog):
    run_copy.metrics_path.write_bytes(b'{"step": 1, "lo\0\xff\n7\n{}\n' + run_copy.metrics_path.read_bytes())
    assert twinview.report(run_copy.path)["findings"]
    assert "3 corrupt lines" in caplog.text


def test_report_names_empty_metrics_file(run_copy):
    run_copy.metrics_path.write_bytes(b"")
    with pytest.raises(TwinviewError, match=r"metrics\.jsonl"):
        twinview.report(run_copy.path)

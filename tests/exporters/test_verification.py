from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.synthetic_data import create_smooth_image, write_smooth_images

import twinview
from twinview import TwinviewError
from twinview.exporters import onnx_preprocessing, timm_exporter, verification
from twinview.exporters.usage_code import UsageCode

# Appended to the usage code, this inverts the pixels of one file.
FAULTY_READER = """
read_correctly = read_image
read_image = lambda path: 255 - read_correctly(path) if path.endswith("007.png") else read_correctly(path)"""


def test_export_with_wrong_weights_is_not_written(pretrained_run_directory, tmp_path, monkeypatch):
    def double_tensors(tensors):
        return {name: (2 * tensor).contiguous() for name, tensor in tensors.items()}

    monkeypatch.setattr(timm_exporter, "copy_tensors_to_cpu", double_tensors)
    with pytest.raises(TwinviewError, match="The export differs from the model"):
        twinview.export(pretrained_run_directory, tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


def test_export_with_wrong_preprocessing_is_not_written(pretrained_run_directory, tmp_path, monkeypatch):
    build_graph = onnx_preprocessing.build_preprocessing_graph

    def build_cropping_graph(preprocessing, *arguments):
        return build_graph(replace(preprocessing, center_crop=0.3), *arguments)

    monkeypatch.setattr(onnx_preprocessing, "build_preprocessing_graph", build_cropping_graph)
    with pytest.raises(TwinviewError, match="On real files"):
        twinview.export(pretrained_run_directory, tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []


def test_export_that_misreads_one_file_is_not_written(pretrained_run_directory, tmp_path, monkeypatch):
    data_directory = write_smooth_images(tmp_path / "data", 20)
    format_setup = UsageCode._format_setup
    monkeypatch.setattr(UsageCode, "_format_setup", lambda *arguments: format_setup(*arguments) + FAULTY_READER)
    with pytest.raises(TwinviewError, match=r"On real files .*\(image 007\.png\)"):
        twinview.export(pretrained_run_directory, tmp_path / "model", data=data_directory)
    assert list(tmp_path.iterdir()) == [data_directory]


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)], ids=["8-bit", "16-bit"])
def test_export_is_verified_on_in_memory_images(pretrained_run_directory, tmp_path, scale):
    images = [create_smooth_image(seed) * scale for seed in range(2)]
    result = twinview.export(pretrained_run_directory, tmp_path / "model", data=images)
    assert result["files_checked"] == 2
    assert result["file_error"] < 1e-3
    assert "# path = 'image.png'" in result["load_with"]


def test_mask_tie_errors_clears_only_first_output_of_files_with_other_top_patches():
    expected_maps = torch.tensor([[5, 4, 3, 2.001, 2]] * 2)
    actual_maps = torch.tensor([[4, 5, 3, 2.001, 2], [5, 4, 3, 2, 2.001]])
    errors = verification._mask_tie_errors(torch.ones(3, 2), [actual_maps], [expected_maps])
    assert errors.tolist() == [[1, 0], [1, 1], [1, 1]]

import sys
import zipfile
from pathlib import Path

import pytest
import torch
from helpers.exports import run_usage_code
from helpers.synthetic_data import QUICK_SETTINGS
from torch import nn

import twinview


class AutocastEncoder(nn.Conv2d):
    def forward(self, images):
        with torch.autocast("cpu", enabled=False):  # This block is traced into a separate graph.
            return super().forward(images).mean((2, 3))


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.fixture(scope="module")
def exported_classifier(classifier_directory, tmp_path_factory):
    result = twinview.export(classifier_directory, tmp_path_factory.mktemp("torch") / "model.pt2")
    return run_usage_code(result)["model"]


def test_torch_export_matches_model(exported_classifier, classifier_directory):
    images = torch.rand(5, 3, 16, 16)
    expected = twinview.load(classifier_directory)(images)
    torch.testing.assert_close(exported_classifier(images), expected, atol=1e-4, rtol=1e-4)


def test_torch_export_has_parameter_count_of_model(exported_classifier, classifier_directory):
    assert count_parameters(exported_classifier) == count_parameters(twinview.load(classifier_directory))


def test_torch_export_holds_no_source_paths_or_addresses(labeled_directory, tmp_path):
    settings = QUICK_SETTINGS | {"encoder": AutocastEncoder(3, 4, 3), "width": 1}
    twinview.export(twinview.pretrain(labeled_directory, tmp_path / "run", **settings), tmp_path / "model.pt2")
    with zipfile.ZipFile(tmp_path / "model.pt2") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert b"aten.conv2d" in content
    for private_text in (Path(__file__).name, str(labeled_directory), str(tmp_path), sys.prefix, "graph_id"):
        assert private_text.encode() not in content

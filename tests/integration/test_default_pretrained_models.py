"""`evaluate` and `distill` with their default pretrained weights, which the other tests hide or replace."""

import numpy as np
import pytest
from helpers.synthetic_data import write_class_directories

import twinview
from twinview.checkpoint.run_directory import RunDirectory
from twinview.models import pretrained

pytestmark = [pytest.mark.default_environment, pytest.mark.usefixtures("model_hub")]


def test_evaluate_compares_with_dinov2_by_default(pretrained_run_directory, labeled_directory):
    *_, baseline = twinview.evaluate(pretrained_run_directory, labeled_directory)["against_stock"]["models"]
    assert baseline["name"] == pretrained.DINOV2_SMALL
    assert baseline["linear"]["top1"] > 80


def test_distill_starts_from_pretrained_mobilenet_by_default(tmp_path):
    data_directory = write_class_directories(tmp_path / "images", per_class=8, seed=0)
    teacher = twinview.load(pretrained.DINOV2_SMALL, image_size=112)
    run = RunDirectory(tmp_path / "student")
    twinview.distill(teacher, data_directory, run.path, steps=2)

    initial_backbone = twinview.load(run.initial_model_path).backbone
    published_backbone = twinview.load(pretrained.MOBILENETV4_SMALL).backbone
    np.testing.assert_array_equal(
        initial_backbone.conv_stem.weight.detach().cpu(), published_backbone.conv_stem.weight.detach().cpu()
    )

"""A pretrained timm model as a baseline, as the initial weights of a run, and through an export."""

import pytest
import torch
from helpers.exports import assert_timm_export_matches

import twinview

IMAGE_SIZE = 42  # A multiple of DINOv2's patch size.


def flatten_backbone_weights(encoder):
    return torch.cat([weight.flatten().cpu() for weight in encoder.backbone.parameters()])


@pytest.fixture(scope="module", params=["resnet18.a1_in1k", "vit_small_patch14_dinov2.lvd142m"])
def model_name(request, model_hub):
    return request.param


@pytest.fixture(scope="module")
def pretrained_encoder(model_name):
    return twinview.load(model_name, image_size=IMAGE_SIZE)


@pytest.fixture(scope="module")
def continued_encoder(model_name, labeled_directory, tmp_path_factory):
    settings = {"steps": 2, "batch_size": 4, "image_size": IMAGE_SIZE, "view_size": 20, "report": False}
    return twinview.pretrain(
        labeled_directory, tmp_path_factory.mktemp("continued") / "run", init=model_name, **settings
    )


def test_evaluate_scores_a_pretrained_baseline(pretrained_encoder, pretrained_run_directory, labeled_directory):
    result = twinview.evaluate(pretrained_run_directory, labeled_directory, baseline=pretrained_encoder)
    assert result["models"][-1]["linear"]["top1"] > 80


def test_pretrain_starts_from_the_pretrained_weights(pretrained_encoder, continued_encoder):
    initial_weights = flatten_backbone_weights(pretrained_encoder)
    distance = (flatten_backbone_weights(continued_encoder) - initial_weights).norm()
    assert 0 < distance < 0.1 * initial_weights.norm()


def test_export_of_a_continued_model_matches_when_loaded_by_timm(continued_encoder, tmp_path):
    twinview.export(continued_encoder, tmp_path / "export")
    assert_timm_export_matches(continued_encoder, tmp_path / "export")

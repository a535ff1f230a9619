"""Training, loading and export with timm's architectures."""

import shutil

import numpy as np
import pytest
from helpers.exports import assert_timm_export_matches
from helpers.synthetic_data import QUICK_SETTINGS, create_smooth_image

import twinview
from twinview import TwinviewError

DISTILLED_DEIT = "deit_tiny_distilled_patch16_224"  # It has two prefix tokens and two classifiers.
LEVIT = "levit_128s"  # Its attention biases cannot be resampled.
SWIN = "swin_tiny_patch4_window7_224"  # It has no dynamic input size.


@pytest.fixture(scope="module")
def trained_model(request, labeled_directory, tmp_path_factory):
    """An encoder after one training step, with the backbone that the test's parameter names."""
    settings = QUICK_SETTINGS | {"encoder": request.param, "width": 1, "image_size": 32, "steps": 1, "batch_size": 4}
    return twinview.pretrain(labeled_directory / "test", tmp_path_factory.mktemp("run"), **settings)


@pytest.mark.parametrize(
    ("name", "image_size"), [("test_resnet", 32), ("test_efficientnet", 32), ("test_vit", 32), ("resnet18", 16)]
)
def test_load_reproduces_trained_timm_model(labeled_directory, tmp_path, name, image_size):
    settings = QUICK_SETTINGS | {"width": 1, "image_size": image_size, "view_size": image_size - 4, "steps": 2}
    settings["optimizer"] = "adamw"  # Muon takes seconds for each step on a ResNet.
    expected = twinview.pretrain(labeled_directory, tmp_path, encoder=name, **settings).embed(
        labeled_directory / "test"
    )
    np.testing.assert_array_equal(twinview.load(tmp_path).embed(labeled_directory / "test"), expected)


@pytest.mark.parametrize("trained_model", [DISTILLED_DEIT, SWIN], indirect=True)
def test_embed_runs_transformer_at_other_size(trained_model):
    assert twinview.embed(trained_model, [create_smooth_image()], image_size=64)["size"] == trained_model.embedding_dim


@pytest.mark.parametrize("trained_model", [DISTILLED_DEIT, SWIN, LEVIT], indirect=True)
def test_export_reproduces_transformer_classifier(trained_model, labeled_directory, tmp_path):
    classifier = twinview.finetune(trained_model, labeled_directory / "test", tmp_path / "classifier")
    twinview.export(classifier, tmp_path / "export")
    assert_timm_export_matches(classifier, tmp_path / "export")


def test_run_loads_after_its_timm_directory_is_deleted(pretrained_run_directory, labeled_directory, tmp_path):
    expected = twinview.load(pretrained_run_directory).embed(labeled_directory)
    twinview.export(pretrained_run_directory, tmp_path / "export")
    twinview.finetune(f"local-dir:{tmp_path / 'export'}", labeled_directory, tmp_path / "classifier")
    shutil.rmtree(tmp_path / "export")
    np.testing.assert_allclose(twinview.load(tmp_path / "classifier").embed(labeled_directory), expected, atol=1e-3)


@pytest.mark.parametrize(("name", "value"), [("width", 0.5), ("depth", 5), ("encoder", "resnet18")])
def test_pretrain_rejects_architecture_that_conflicts_with_init(
    pretrained_run_directory, labeled_directory, tmp_path, name, value
):
    with pytest.raises(TwinviewError, match=f"{name}={value!r}"):
        twinview.pretrain(labeled_directory, tmp_path, init=pretrained_run_directory, steps=1, **{name: value})

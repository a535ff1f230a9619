from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers.exports import run_usage_code
from helpers.synthetic_data import QUICK_SETTINGS, create_custom_encoder, create_smooth_image
from PIL import Image

import twinview
from twinview import TwinviewError


@pytest.fixture(scope="module")
def export_directory(pretrained_run_directory, tmp_path_factory):
    return Path(twinview.export(pretrained_run_directory, tmp_path_factory.mktemp("timm") / "model")["out"])


def test_timm_export_with_timm_transform_matches_embed(model_and_layer, tmp_path):
    model, layer = model_and_layer
    image = Image.fromarray(create_smooth_image(0, 40, 56))
    namespace = run_usage_code(twinview.export(model, tmp_path / "model"))
    with torch.no_grad():
        actual = namespace["model"](namespace["transform"](image)[None])
    np.testing.assert_allclose(actual, model.embed(image, layer), atol=0.03)


def test_timm_export_readme_shows_how_to_load_it(export_directory):
    assert "timm.create_model" in (export_directory / "README.md").read_text()


def test_timm_export_of_compact_backbone_supports_features_only(export_directory, pretrained_run_directory):
    exported = timm.create_model(f"local-dir:{export_directory}", pretrained=True, features_only=True).eval()
    model = twinview.load(pretrained_run_directory)
    extractor = model.feature_maps()
    images = torch.rand(1, 3, 40, 72)
    assert exported.feature_info.reduction() == extractor.strides
    assert exported.feature_info.channels() == extractor.channels
    torch.testing.assert_close(exported(model.standardize(images)), extractor(images), atol=1e-4, rtol=1e-4)


def test_timm_export_rejects_custom_backbone(labeled_directory, tmp_path):
    settings = QUICK_SETTINGS | {"encoder": create_custom_encoder(), "width": 1, "steps": 1}
    model = twinview.pretrain(labeled_directory, tmp_path / "run", **settings)
    with pytest.raises(TwinviewError, match="timm has no model"):
        twinview.export(model, tmp_path / "model")

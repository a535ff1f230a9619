import pytest
import torch
from helpers.exports import run_usage_code
from helpers.synthetic_data import QUICK_SETTINGS

import twinview
from twinview import TwinviewError

# The default optimizer, Muon, takes seconds per step on a ResNet.
RESNET_SETTINGS = QUICK_SETTINGS | {"width": 1, "steps": 1, "device": "cpu", "optimizer": "adamw"}


@pytest.mark.parametrize(
    ("encoder", "small_stem"), [("resnet18", False), ("simclr-resnet18", True), ("simclr-resnet18", False)]
)
def test_torchvision_export_matches_model(labeled_directory, tmp_path, encoder, small_stem):
    model = twinview.pretrain(
        labeled_directory, tmp_path / "run", encoder=encoder, small_stem=small_stem, **RESNET_SETTINGS
    )
    exported = run_usage_code(twinview.export(model, tmp_path / "model.pt", "torchvision"))["model"]
    images = torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(exported(model.standardize(images)), model(images), atol=1e-4, rtol=1e-4)


def test_torchvision_export_rejects_compact_backbone(pretrained_run_directory, tmp_path):
    with pytest.raises(TwinviewError, match="torchvision has no model with the layout of this compact"):
        twinview.export(pretrained_run_directory, tmp_path / "model.pt", "torchvision")

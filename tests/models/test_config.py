"""Derived model configs."""

import pytest
from helpers.encoders import create_model_config


@pytest.mark.parametrize(("name", "expected"), [("compact", False), ("resnet18", False), ("test_vit", True)])
def test_is_transformer_depends_on_backbone(name, expected):
    assert create_model_config(name).is_transformer is expected


@pytest.mark.parametrize(
    ("name", "expected"), [("compact", True), ("test_vit", True), ("swin_tiny_patch4_window7_224", False)]
)
def test_accepts_any_size_unless_position_embeddings_are_static(name, expected):
    assert create_model_config(name).accepts_any_size is expected


def test_with_image_size_updates_transformer_arguments():
    config = create_model_config("test_vit", image_size=32)
    assert config.with_image_size(64).backbone_arguments["img_size"] == 64
    assert config.backbone_arguments["img_size"] == 32


@pytest.mark.parametrize(("image_size", "expected_dim"), [(None, 8), (32, 8), (64, 0)])
def test_with_image_size_drops_ood_detector_only_for_other_size(image_size, expected_dim):
    config = create_model_config(image_size=32, ood_subspace_dim=8)
    assert config.with_image_size(image_size).ood_subspace_dim == expected_dim


def test_with_num_channels_averages_standardization():
    config = create_model_config(mean=[0.0, 0.25, 0.5], std=[1.0, 2.0, 3.0]).with_num_channels(2)
    assert (config.mean, config.std) == ([0.25, 0.25], [2.0, 2.0])


@pytest.mark.parametrize(("fit", "expected_crop"), [("crop", 0.8), ("whole", None)])
def test_create_preprocessing_crops_only_in_crop_mode(fit, expected_crop):
    assert create_model_config(fit=fit, center_crop=0.8).create_preprocessing({}).center_crop == expected_crop

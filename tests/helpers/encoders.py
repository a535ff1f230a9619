"""Untrained encoders and saved timm models, for tests that need no training run."""

import json

import safetensors.torch
import timm

from twinview.config.schema import ArchitectureConfig
from twinview.models.backbones.registry import get_backbone_builder
from twinview.models.config import ModelConfig
from twinview.models.encoder import Encoder


def create_model_config(backbone_name="compact", image_size=32, **config_fields):
    """Create the config of a small RGB model."""
    width = 0.25 if backbone_name == "compact" else 1
    architecture = ArchitectureConfig(encoder=backbone_name, width=width)
    default_fields = {"center_crop": 1.0, "interpolation": "bilinear", "mean": [0.5] * 3, "std": [0.25] * 3}
    return ModelConfig(
        architecture=architecture,
        backbone_arguments=get_backbone_builder(backbone_name).create_arguments(architecture, image_size),
        bands=3,
        image_size=image_size,
        **default_fields | config_fields,
    )


def create_encoder(backbone_name="compact", image_size=32, **config_fields):
    """Create a small RGB encoder with random weights."""
    return Encoder(create_model_config(backbone_name, image_size, **config_fields))


def save_timm_model(architecture, directory, **model_arguments):
    """Save a model with random weights in the layout that `local-dir:` reads, and return it."""
    model = timm.create_model(architecture, **model_arguments).eval()
    config = {"architecture": architecture, "model_args": model_arguments, "pretrained_cfg": model.pretrained_cfg}
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(model.state_dict(), directory / "model.safetensors")
    return model

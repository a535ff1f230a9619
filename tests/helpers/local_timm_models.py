"""Small timm models with random weights, which stand in for pretrained ones without a download."""

import json

import safetensors.torch
import timm
import torch


def write_local_timm_model(directory, architecture):
    """Save a model in the layout of timm's Hub repositories, and return the name that loads it."""
    torch.manual_seed(0)
    config = {"architecture": architecture, "num_classes": 0, "pretrained_cfg": {"input_size": [3, 160, 160]}}
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    weights = timm.create_model(architecture, num_classes=0).state_dict()
    safetensors.torch.save_file(weights, directory / "model.safetensors")
    return f"local-dir:{directory}"

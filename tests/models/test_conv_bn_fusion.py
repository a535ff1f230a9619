"""Fusion of batch norm into convolutions."""

import copy

import numpy as np
import pytest
import torch
from helpers.encoders import create_encoder
from torch import nn

from twinview.models import embedding
from twinview.models.conv_bn_fusion import fuse_conv_batch_norm


class ConvWithTwoConsumers(nn.Sequential):
    def forward(self, images):
        feature_maps = self[0](images)
        return self[1](feature_maps) + feature_maps


def list_batch_norm_layers(model):
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]


@pytest.fixture(scope="module", params=["compact", "simclr-resnet18", "regnety_002"])
def model(request):
    """An encoder whose batch norm layers are all far from the identity."""
    encoder = create_encoder(request.param)
    generator = torch.Generator().manual_seed(0)
    for norm in list_batch_norm_layers(encoder):
        for tensor in (norm.weight.data, norm.running_var):
            tensor.uniform_(0.5, 1.5, generator=generator)
        for tensor in (norm.bias.data, norm.running_mean):
            tensor.uniform_(-0.2, 0.2, generator=generator)
    return encoder


def test_fuse_batch_norm_removes_most_norm_layers(model):
    assert len(list_batch_norm_layers(model.fuse_batch_norm())) < 0.6 * len(list_batch_norm_layers(model))


def test_fuse_batch_norm_leaves_original_weights_unchanged(model):
    expected = copy.deepcopy(model.state_dict())
    model.fuse_batch_norm()
    torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)


def test_embed_gives_same_vectors_with_fusion(model, labeled_directory, monkeypatch):
    expected = model.embed(labeled_directory / "test")
    monkeypatch.setattr(embedding, "MIN_IMAGES_FOR_FUSION", 1)
    assert np.linalg.norm(model.embed(labeled_directory / "test") - expected) < 1e-3 * np.linalg.norm(expected)


def test_fuse_conv_batch_norm_skips_network_whose_conv_has_two_consumers():
    network = ConvWithTwoConsumers(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).eval()
    network[1].running_var.fill_(4)
    assert fuse_conv_batch_norm(network, torch.rand(1, 3, 4, 4)) is network

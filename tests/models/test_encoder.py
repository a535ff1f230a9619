"""The encoder as a module: construction, modes and clones."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers.encoders import create_encoder, create_model_config
from torch import nn

import twinview
from twinview import TwinviewError
from twinview.models.backbones.registry import CUSTOM_BACKBONE
from twinview.models.encoder import Encoder
from twinview.models.model import Model
from twinview.models.provenance import Provenance


@pytest.fixture
def images():
    return torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def adapted_model():
    model = create_encoder("test_resnet", has_adapter=True)
    model.adapter.init_buffers(torch.randn(20, model.backbone_dim), seed=0)
    return model


def test_documented_names_refer_to_encoder():
    assert Model is Encoder
    assert twinview.Encoder is Encoder


def test_init_leaves_global_random_state_unchanged():
    expected = torch.get_rng_state()
    create_encoder()
    assert torch.equal(torch.get_rng_state(), expected)


def test_init_names_image_size_that_backbone_rejects():
    with pytest.raises(TwinviewError, match=r"4 px and 3 channels.*`image_size`"):
        Encoder(create_model_config(CUSTOM_BACKBONE, image_size=4), nn.Conv2d(3, 4, kernel_size=7))


def test_forward_applies_head_only_for_classifier(images):
    classifier = create_encoder(classes=["cat", "dog"])
    encoder = create_encoder()
    assert classifier(images).shape == (2, 2)
    assert torch.equal(encoder(images), encoder.encode(images))


def test_forward_features_with_four_orientations_is_rotation_invariant(images):
    model = create_encoder(orientations=4)
    torch.testing.assert_close(model(images.rot90(1, (2, 3))), model(images))


def test_use_eval_mode_restores_mode_of_each_layer():
    model = create_encoder().train()
    model.head.eval()
    expected = [module.training for module in model.modules()]
    with model.use_eval_mode():
        assert not any(module.training for module in model.modules())
    assert [module.training for module in model.modules()] == expected


def test_feature_maps_have_declared_strides_and_channels(images):
    extractor = create_encoder().feature_maps()
    assert extractor.strides == [2, 4, 8]
    expected_shapes = [
        (2, channels, 32 // stride, 32 // stride)
        for channels, stride in zip(extractor.channels, extractor.strides, strict=True)
    ]
    assert [feature_map.shape for feature_map in extractor(images)] == expected_shapes


def test_feature_maps_rejects_backbone_without_spatial_output():
    model = Encoder(create_model_config(CUSTOM_BACKBONE, image_size=4), nn.Sequential(nn.Flatten(), nn.Linear(48, 8)))
    with pytest.raises(TwinviewError, match="feature map"):
        model.feature_maps()


def test_clone_with_config_keeps_provenance():
    model = create_encoder()
    model.provenance = Provenance("mine", Path("runs/mine"))
    assert model.clone_with_config(model.spec.with_image_size(48)).provenance is model.provenance


def test_clone_with_random_weights_drops_provenance():
    model = create_encoder()
    model.provenance = Provenance("mine", Path("runs/mine"))
    clone = model.clone_with_random_weights()
    assert (clone.name, clone.provenance.run_directory) == ("compact", None)


def test_clone_with_bypassed_adapter_outputs_backbone_embedding(adapted_model, images):
    expected = adapted_model.backbone(adapted_model.standardize(images))
    bypassed = adapted_model.clone_with_bypassed_adapter()
    torch.testing.assert_close(bypassed(images), expected)
    assert bypassed.embedding_dim == expected.shape[1]


def test_clone_with_bypassed_adapter_leaves_original_unchanged(adapted_model, images):
    expected = adapted_model(images)
    adapted_model.clone_with_bypassed_adapter()
    assert torch.equal(adapted_model(images), expected)


def test_clone_with_config_sizes_classifier_head_for_bypassed_adapter(adapted_model, images):
    bypassed = adapted_model.clone_with_bypassed_adapter()
    classifier = bypassed.clone_with_config(replace(bypassed.spec, classes=["a", "b", "c"]))
    assert classifier(images).shape == (2, 3)

"""Weight transfer and intermediate layers of timm backbones."""

import pytest
import torch
from helpers.encoders import create_encoder, save_timm_model

import twinview


@pytest.fixture(scope="module")
def hiera(tmp_path_factory):
    """A model whose `forward_intermediates` has no class token."""
    directory = tmp_path_factory.mktemp("hiera")
    save_timm_model("hiera_tiny_224", directory, embed_dim=8, stages=[1, 1, 1, 1], img_size=64)
    return twinview.load(f"local-dir:{directory}")


@pytest.mark.parametrize(("name", "num_channels"), [("mobileone_s0", 6), ("tresnet_m", 6), ("test_vit", 1)])
def test_transfer_weights_preserves_output_on_grayscale_for_other_channel_count(name, num_channels):
    source = create_encoder(name)
    target = source.clone_with_config(source.spec.with_num_channels(num_channels))
    grayscale = torch.randn(2, 1, 32, 32)
    expected = source.backbone(grayscale.expand(-1, 3, -1, -1))
    actual = target.backbone(grayscale.expand(-1, num_channels, -1, -1))
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=1e-2)


def test_transfer_weights_resamples_position_embeddings():
    source = create_encoder("test_vit", image_size=32)
    source.backbone.pos_embed.data.fill_(0.5)
    target = source.clone_with_config(source.spec.with_image_size(64))
    assert target.backbone.pos_embed.shape[1] == 1 + 4 * 4
    torch.testing.assert_close(target.backbone.pos_embed, torch.full_like(target.backbone.pos_embed, 0.5))


def test_extract_multilayer_features_gives_mean_and_std_of_three_layers(hiera):
    parts = hiera.builder.extract_multilayer_features(hiera.backbone, torch.rand(2, 3, 64, 64))
    assert [part.shape[1] for part in parts] == [64, 16, 32, 64, 16, 32, 64]


def test_extract_multilayer_features_starts_with_backbone_output(hiera):
    images = torch.rand(2, 3, 64, 64)
    parts = hiera.builder.extract_multilayer_features(hiera.backbone, hiera.standardize(images))
    torch.testing.assert_close(parts[0], hiera(images))


def test_extract_feature_maps_gives_one_map_for_each_stage(hiera):
    feature_maps = hiera.feature_maps()(torch.rand(2, 3, 64, 64))
    assert [feature_map.shape[-1] for feature_map in feature_maps] == [16, 8, 4, 2]

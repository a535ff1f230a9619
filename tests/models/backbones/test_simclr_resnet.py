"""The SimCLR ResNet against the paper and the authors' code."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from twinview.models.backbones.simclr_resnet import SameMaxPool, SimCLRResNet


@pytest.fixture(scope="module")
def resnet18():
    return SimCLRResNet("simclr-resnet18", width=1, in_channels=3, small_stem=True)


@pytest.mark.parametrize(("width", "expected_millions"), [(1, 24), (2, 94), (4, 375)])
def test_resnet50_parameter_count_matches_paper(width, expected_millions):
    with torch.device("meta"):
        model = SimCLRResNet("simclr-resnet50", width, in_channels=3, small_stem=False)
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6) == expected_millions


@pytest.mark.parametrize("width", [1, 2, 4])
def test_resnet50_output_dim_scales_with_width(width):
    with torch.device("meta"):
        model = SimCLRResNet("simclr-resnet50", width, in_channels=3, small_stem=False)
        assert model(torch.empty(2, 3, 64, 64)).shape == (2, 2048 * width)


def test_small_stem_does_not_downsample(resnet18):
    assert resnet18.conv1.kernel_size == (3, 3)
    assert resnet18.conv1.stride == (1, 1)
    assert isinstance(resnet18.maxpool, nn.Identity)


def test_first_stage_has_projection_shortcut(resnet18):
    assert resnet18.layer1[0].downsample is not None


def test_last_batch_norm_of_each_block_starts_at_zero(resnet18):
    for block in (*resnet18.layer1, *resnet18.layer4):
        assert not block.bn2.weight.any()


def test_conv_weight_variance_is_inverse_fan_in(resnet18):
    assert resnet18.layer4[1].conv1.weight.var().item() == pytest.approx(1 / (512 * 9), rel=0.01)


@pytest.mark.parametrize(("height", "width"), [(8, 8), (7, 10)])
def test_same_max_pool_pads_like_tensorflow(height, width):
    feature_maps = torch.randn(1, 2, height, width)
    expected = F.max_pool2d(feature_maps, 3, 2, (height % 2, width % 2), ceil_mode=True)
    assert torch.equal(SameMaxPool()(feature_maps), expected)

"""The SimCLR authors' ResNet, under torchvision's parameter names."""

import math
from typing import override

from torch import Tensor, nn
from torch.nn import functional as F

from twinview.models.backbones.base import BackboneBuilder, apply_global_average_pool
from twinview.models.backbones.config import BackboneConfig

# The number of residual blocks in each of the four stages, by backbone name.
STAGE_DEPTHS = {"simclr-resnet18": (2, 2, 2, 2), "simclr-resnet50": (3, 4, 6, 3)}
# ResNet's channel count in the stem and the first stage, at width 1.
BASE_CHANNELS = 64
# The standard deviation of a unit normal distribution that is truncated at ±2.
TRUNCATED_NORMAL_STD = 0.8796


class SimCLRResNetBuilder(BackboneBuilder):
    """Builds `SimCLRResNet`."""

    has_width = True
    has_classic_stem = True
    has_batch_norm = True

    @override
    def build(self, config: BackboneConfig) -> nn.Module:
        architecture = config.architecture
        return SimCLRResNet(
            self.name, architecture.width, config.bands, architecture.small_stem, architecture.zero_init
        )


class SimCLRResNet(nn.Module):
    """The ResNet of the SimCLR paper's code.

    It differs from torchvision's in three ways: the width multiplier also scales the stem, the first stage always has a
    projection shortcut, and the max-pool pads as TensorFlow does.

    Args:
        name: A key of `STAGE_DEPTHS`.
        width: The multiplier of all channel counts.
        in_channels: The number of image channels.
        small_stem: Use a 3x3 convolution of stride 1 and no max-pool, as the paper does for CIFAR-10.
        zero_init: Initialize the scale of each block's last batch norm to zero.
    """

    def __init__(self, name: str, width: float, in_channels: int, small_stem: bool, zero_init: bool = True) -> None:
        from timm.models.resnet import BasicBlock, Bottleneck

        super().__init__()
        block_type = Bottleneck if name == "simclr-resnet50" else BasicBlock
        stem_channels = max(1, round(BASE_CHANNELS * width))
        if small_stem:
            self.conv1 = nn.Conv2d(in_channels, stem_channels, kernel_size=3, stride=1, padding=1, bias=False)
        else:
            self.conv1 = nn.Conv2d(in_channels, stem_channels, kernel_size=7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(stem_channels)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.Identity() if small_stem else SameMaxPool()

        channels = stem_channels
        for stage_index, block_count in enumerate(STAGE_DEPTHS[name]):
            planes = stem_channels * 2**stage_index
            out_channels = planes * block_type.expansion
            stride = 1 if stage_index == 0 else 2
            shortcut = nn.Sequential(
                nn.Conv2d(channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels)
            )
            blocks = [block_type(channels, planes, stride, shortcut)]
            blocks += [block_type(out_channels, planes) for _ in range(block_count - 1)]
            if zero_init:
                for block in blocks:
                    block.zero_init_last()
            self.add_module(f"layer{stage_index + 1}", nn.Sequential(*blocks))
            channels = out_channels
        self._init_conv_weights()

    def forward(self, images: Tensor) -> Tensor:
        """Compute globally pooled features.

        Args:
            images: Standardized images of shape (B, C, H, W).

        Returns:
            Features of shape (B, D).
        """
        feature_maps = images
        for layer in self.children():
            feature_maps = layer(feature_maps)
        return apply_global_average_pool(feature_maps)

    def _init_conv_weights(self) -> None:
        """Draw the filters from a truncated normal distribution whose variance is 1 / fan-in."""
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                fan_in = module.weight[0].numel()
                std = 1 / math.sqrt(fan_in) / TRUNCATED_NORMAL_STD
                nn.init.trunc_normal_(module.weight, std=std, a=-2 * std, b=2 * std)


class SameMaxPool(nn.Module):
    """A 3x3 max-pool of stride 2 with TensorFlow's "SAME" padding, which pads an even dimension only at its end."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Pad with -inf, and pool.

        Args:
            inputs: Feature maps of shape (B, C, H, W).

        Returns:
            Feature maps of shape (B, C, ceil(H / 2), ceil(W / 2)).
        """
        height, width = inputs.shape[-2:]
        padded = F.pad(inputs, (width % 2, 1, height % 2, 1), value=-math.inf)
        return F.max_pool2d(padded, kernel_size=3, stride=2)

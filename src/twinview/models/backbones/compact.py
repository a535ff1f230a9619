"""The default backbone: a few plain convolutions, which both CPUs and GPUs run fastest.

It is built without timm, because importing timm takes as long as many commands do. Its layout nevertheless uses the
format of timm's block builder, so that timm alone can load an export.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from twinview.config.schema import ArchitectureConfig
from twinview.models.backbones.base import BackboneBuilder, apply_global_average_pool
from twinview.models.backbones.config import BackboneArguments, BackboneConfig

# Channel counts at width 1. They are small because, within minutes, many steps of a small network beat few of a large.
STEM_CHANNELS = 32
STAGE_CHANNELS = (64, 128)
# The stem stops growing at this width, which holds both signs of the 27 principal components of a 3x3 RGB patch.
MAX_STEM_CHANNELS = 64
# Length of the output at width 1 and above.
MAX_OUTPUT_DIM = 2048
# Channel counts are rounded to a multiple of this, which suits vector units and tensor cores.
CHANNEL_MULTIPLE = 16
STEM_KERNEL_SIZE = 3
STEM_STRIDE = 2
# Added to the patch variances, so that whitening does not amplify directions that hold only noise.
WHITENING_EPSILON = 5e-3
# Smaller images have so few interior patches that the whitening also uses the zero-padded border.
MIN_SIZE_FOR_UNPADDED_PATCHES = 8
# Two operations for each multiply-add, in the forward pass and in each of the two gradients.
TRAINING_FLOPS_PER_MULTIPLY_ADD = 6
# The AdamW learning rate for fine-tuning. It is higher than that of a pretrained timm model.
FINETUNE_LR = 5e-5

_ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU}


class CompactBuilder(BackboneBuilder):
    """Builds `CompactNet`."""

    has_width = True
    has_depth = True
    has_batch_norm = True
    is_sized_by_budget = True

    @override
    def create_arguments(self, architecture: ArchitectureConfig, image_size: int) -> BackboneArguments:
        return _create_layout(architecture.width, architecture.depth)

    @override
    def build(self, config: BackboneConfig) -> nn.Module:
        return CompactNet(config.bands, config.backbone_arguments)

    @override
    @torch.no_grad()
    def init_weights_from_data(self, backbone: Any, images: Tensor, seed: int) -> None:
        """Set the stem's filters so that they whiten the images' patches.

        Each principal direction appears with both signs, so that the ReLU loses no information. Any remaining filters
        are random combinations of the directions.
        """
        weight = backbone.conv_stem.conv.weight
        filter_count = len(weight)
        padding = 1 if images.shape[-1] < MIN_SIZE_FOR_UNPADDED_PATCHES else 0
        patches = F.unfold(images.cpu(), STEM_KERNEL_SIZE, padding=padding, stride=STEM_STRIDE)
        patches = patches.transpose(1, 2).flatten(0, 1)  # (patch count, C * 3 * 3)
        variances, directions = torch.linalg.eigh(patches.T.double() @ patches.double() / len(patches))
        whitening_filters = (directions / (variances + WHITENING_EPSILON).sqrt()).T.flip(0).float()  # Largest first.
        top_filters = whitening_filters[: filter_count // 2]
        generator = torch.Generator().manual_seed(seed)
        random_filters = torch.randn(filter_count, len(whitening_filters), generator=generator) @ whitening_filters
        weight.copy_(torch.cat([top_filters, -top_filters, random_filters])[:filter_count].view(weight.shape))

    @override
    def get_finetune_lr(self, config: BackboneConfig) -> float:
        return FINETUNE_LR

    @override
    def estimate_training_flops(self, width: float, depth: int, view_size: int) -> float:
        layout = _create_layout(width, depth)
        in_channels = layout["stem_size"]
        map_size = math.ceil(view_size / STEM_STRIDE)
        flops = 0
        for stage in layout["block_args"]:
            for block in stage:
                map_size = math.ceil(map_size / block["stride"])
                multiply_adds = (map_size * block["kernel_size"]) ** 2 * in_channels * block["out_chs"]
                flops += TRAINING_FLOPS_PER_MULTIPLY_ADD * multiply_adds
                in_channels = block["out_chs"]
        return flops


class CompactNet(nn.Module):
    """A frozen whitening stem, stages of `ConvBlock`s, and global average pooling, under timm's parameter names.

    Args:
        in_channels: The number of image channels.
        layout: The result of `CompactBuilder.create_arguments`.
    """

    def __init__(self, in_channels: int, layout: BackboneArguments) -> None:
        super().__init__()
        channels = layout["stem_size"]
        self.conv_stem = ConvBlock(in_channels, channels, STEM_KERNEL_SIZE, STEM_STRIDE, "relu", norm_name="bn")
        # The stem is initialized from the data. Freezing it ends the backward pass before the largest feature map.
        self.conv_stem.requires_grad_(False)
        self.blocks = nn.Sequential()
        for stage_layout in layout["block_args"]:
            stage = nn.Sequential()
            for block in stage_layout:
                stage.append(
                    ConvBlock(
                        in_channels=channels,
                        out_channels=block["out_chs"],
                        kernel_size=block["kernel_size"],
                        stride=block["stride"],
                        activation=block["act_layer"],
                        has_residual=block["skip"],
                    )
                )
                channels = block["out_chs"]
            self.blocks.append(stage)
        self._uses_fused_kernels = False

    def forward(self, images: Tensor) -> Tensor:
        """Compute globally pooled features.

        Args:
            images: Standardized images of shape (B, C, H, W).

        Returns:
            Features of shape (B, D).
        """
        if not self._uses_fused_kernels:
            return apply_global_average_pool(self.blocks(self.conv_stem(images)))
        blocks = [module for module in self.modules() if isinstance(module, ConvBlock)]
        outputs = images
        for block in blocks:
            outputs = block.forward_fused(outputs, pool=block is blocks[-1])
        return outputs

    @contextmanager
    def use_fused_kernels(self) -> Iterator[None]:
        """Run `forward` on the Triton kernels of `fused_norm`, which always use batch statistics."""
        self._uses_fused_kernels = True
        try:
            yield
        finally:
            self._uses_fused_kernels = False


class ConvBlock(nn.Module):
    """A convolution, batch norm and an activation, with an optional residual connection.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: Edge length of the filters.
        stride: The convolution's stride.
        activation: "relu" or "silu".
        has_residual: Whether the input is added to the output.
        norm_name: The attribute name of the batch norm layer. In timm it differs between the stem and the blocks.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int,
        activation: str,
        has_residual: bool = False,
        norm_name: str = "bn1",
    ) -> None:
        super().__init__()
        self.has_residual = has_residual
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
        self.add_module(norm_name, nn.BatchNorm2d(out_channels))
        self.activation = _ACTIVATIONS[activation](inplace=True)

    def forward(self, inputs: Tensor) -> Tensor:
        """Apply the block with PyTorch's own kernels.

        Args:
            inputs: Feature maps of shape (B, in_channels, H, W).

        Returns:
            Feature maps of shape (B, out_channels, H / stride, W / stride).
        """
        conv, norm, activation = self.children()
        outputs: Tensor = activation(norm(conv(inputs)))
        return outputs + inputs if self.has_residual else outputs

    def forward_fused(self, inputs: Tensor, pool: bool) -> Tensor:
        """Compute `forward` in training mode, with the Triton kernels.

        Args:
            inputs: Feature maps of shape (B, C, H, W).
            pool: Average the result over height and width.

        Returns:
            Feature maps or, with `pool`, features of shape (B, out_channels).
        """
        from twinview.models.backbones.fused_norm import apply_fused_norm  # Only CUDA builds of torch have Triton.

        conv, norm, activation = self.children()
        assert isinstance(norm, nn.BatchNorm2d)
        residual = inputs if self.has_residual else None
        return apply_fused_norm(conv(inputs), norm, isinstance(activation, nn.SiLU), residual, pool)


def _create_layout(width: float, depth: int) -> BackboneArguments:
    """Describe the network as keyword arguments of timm's `mobilenetv5_base`, the one model that takes a layout."""
    # The first stage gets the extra block of an odd depth, where it adds fewer weights for the optimizer to update.
    residual_counts = ((depth + 1) // 2, depth // 2)
    stages = []
    for base_channels, residual_count in zip(STAGE_CHANNELS, residual_counts, strict=True):
        channels = _scale_channels(base_channels, width)
        residual_blocks = [_describe_block(channels, has_residual=True) for _ in range(residual_count)]
        stages.append([_describe_block(channels, stride=2), *residual_blocks])
    output_dim = min(MAX_OUTPUT_DIM, _scale_channels(MAX_OUTPUT_DIM, width))
    # This ReLU makes the features non-negative, so the ReLU that timm applies after pooling does not change them.
    stages.append([_describe_block(output_dim, kernel_size=1, activation="relu")])
    return {
        "block_args": stages,
        "stem_size": min(MAX_STEM_CHANNELS, _scale_channels(STEM_CHANNELS, width)),
        "stem_bias": False,
        "num_features": output_dim,
        "use_msfa": False,
        "norm_layer": "batchnorm2d",
        "act_layer": "relu",
    }


def _scale_channels(base_channels: int, width: float) -> int:
    return CHANNEL_MULTIPLE * max(1, round(base_channels * width / CHANNEL_MULTIPLE))


def _describe_block(
    out_channels: int, kernel_size: int = 3, stride: int = 1, has_residual: bool = False, activation: str = "silu"
) -> dict[str, Any]:
    return {
        "block_type": "cn",
        "act_layer": activation,
        "out_chs": out_channels,
        "kernel_size": kernel_size,
        "stride": stride,
        "skip": has_residual,
    }

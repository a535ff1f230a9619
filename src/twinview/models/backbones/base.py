"""The interface behind which the types of backbone differ."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import ClassVar, override

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from twinview.config.schema import ArchitectureConfig
from twinview.errors import TwinviewError
from twinview.models.backbones.config import BackboneArguments, BackboneConfig
from twinview.models.state_dict import adapt_input_channels

# Most backbones downsample by up to 32, and the usual patch size is 16.
MIN_IMAGE_SIZE = 32
IMAGE_SIZE_MULTIPLE = 16
# The strides of a custom backbone are unknown, so it gets the images' own size, down to this one.
MIN_CUSTOM_IMAGE_SIZE = 4
# AdamW learning rates that are low enough for fine-tuning on few labels to preserve the pretrained features.
TRANSFORMER_FINETUNE_LR = 4e-6
CONVNET_FINETUNE_LR = 2e-5
# Patch tokens come from feature maps of at most this stride. Later stages locate a defect poorly.
MAX_PATCH_STRIDE = 16


@dataclass(frozen=True)
class BackboneBuilder(ABC):
    """Builds one type of backbone, and implements the operations that depend on that type. It holds no weights.

    Attributes:
        name: The backbone's name. A timm name may end in the tag of pretrained weights.
        has_width: Whether the `width` option applies.
        has_depth: Whether the `depth` option applies.
        has_classic_stem: Whether it has ResNet's 7x7 stem, which the `small_stem` option replaces.
        has_batch_norm: Whether batch norm follows every layer, which the Muon optimizer requires.
        is_sized_by_budget: Whether the automatic config selects its width and depth from the compute budget.
        memory_format: The memory format of its inputs and convolution weights.
        is_rebuildable: Whether `build` can recreate it from a saved config alone.
    """

    name: str

    has_width: ClassVar[bool] = False
    has_depth: ClassVar[bool] = False
    has_classic_stem: ClassVar[bool] = False
    has_batch_norm: ClassVar[bool] = False
    is_sized_by_budget: ClassVar[bool] = False
    memory_format: ClassVar[torch.memory_format] = torch.channels_last
    is_rebuildable: ClassVar[bool] = True

    @property
    def architecture(self) -> str:
        """The name without the tag of any pretrained weights."""
        return self.name.partition(".")[0]

    def create_arguments(self, architecture: ArchitectureConfig, image_size: int) -> BackboneArguments:
        """Create the `backbone_arguments` of a new backbone.

        Args:
            architecture: The requested width, depth and initialization.
            image_size: Edge length of the input in pixels.

        Returns:
            Keyword arguments for `build`, which are saved with the model.
        """
        return {}

    @abstractmethod
    def build(self, config: BackboneConfig) -> nn.Module:
        """Build a backbone with random weights.

        Args:
            config: The architecture and the input shape.

        Returns:
            A module from standardized images of shape (B, C, H, W) to features of shape (B, D).

        Raises:
            TwinviewError: If the backbone cannot be built from `config`.
        """

    def init_weights_from_data(self, backbone: nn.Module, images: Tensor, seed: int) -> None:  # noqa: B027
        """Apply a data-dependent initialization. By default there is none.

        Args:
            backbone: A newly built backbone, which is modified in place.
            images: A sample of standardized images, of shape (B, C, H, W).
            seed: Seed of any random weights.
        """

    def extract_multilayer_features(self, backbone: nn.Module, images: Tensor) -> list[Tensor]:
        """Compute the inputs of an `Adapter`.

        Args:
            backbone: The backbone.
            images: Standardized images of shape (B, C, H, W).

        Returns:
            The backbone's output, followed by any statistics of intermediate layers. Each has shape (B, D).
        """
        return [backbone(images).flatten(1)]

    def extract_patch_tokens(self, backbone: nn.Module, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """Compute the inputs of an `Adapter` and of a `PatchAnomalyDetector` in one forward pass.

        Args:
            backbone: The backbone.
            images: Standardized images of shape (B, C, H, W).

        Returns:
            The result of `extract_multilayer_features`, and the tokens of L layers, of shape (B, L, D, h, w).

        Raises:
            TwinviewError: If no layer of the backbone outputs a feature map.
        """
        output, feature_maps = _record_feature_maps(backbone, images)
        return [output.flatten(1)], merge_feature_maps(feature_maps, images.shape[-1])

    def extract_feature_maps(self, backbone: nn.Module, images: Tensor) -> list[Tensor]:
        """Collect the feature maps that the backbone's stages output.

        Args:
            backbone: The backbone.
            images: Standardized images of shape (B, C, H, W).

        Returns:
            Four-dimensional tensors, in the order in which they are computed.
        """
        _, feature_maps = _record_feature_maps(backbone, images)
        return feature_maps

    def compute_strides(self, backbone: nn.Module, image_size: int, feature_maps: list[Tensor]) -> list[int]:
        """Compute the downsampling factor of each feature map.

        Args:
            backbone: The backbone.
            image_size: Edge length of the input in pixels.
            feature_maps: The result of `extract_feature_maps` for that input.

        Returns:
            One stride for each map.
        """
        return [2 ** round(math.log2(image_size / feature_map.shape[-1])) for feature_map in feature_maps]

    def transfer_weights(
        self, source: nn.Module, source_config: BackboneConfig, target: nn.Module, target_config: BackboneConfig
    ) -> None:
        """Copy weights between two backbones of this type that may differ in channel count and image size.

        Args:
            source: The backbone to copy from.
            source_config: Its config.
            target: The backbone to overwrite.
            target_config: Its config.

        Raises:
            TwinviewError: If the weights cannot be adapted to `target_config`.
        """
        weights = adapt_input_channels(
            source.state_dict(), target.state_dict(), source_config.bands, target_config.bands
        )
        target.load_state_dict(weights)

    def select_image_size(self, short_edge: int) -> int:
        """Select an input size that suits the backbone.

        Args:
            short_edge: The typical short edge of the dataset's images, in pixels.

        Returns:
            An edge length near `short_edge`.
        """
        return max(MIN_IMAGE_SIZE, short_edge // IMAGE_SIZE_MULTIPLE * IMAGE_SIZE_MULTIPLE)

    def get_finetune_lr(self, config: BackboneConfig) -> float:
        """Return a conservative learning rate for fine-tuning.

        Args:
            config: The backbone's config.

        Returns:
            The peak learning rate for AdamW.
        """
        return TRANSFORMER_FINETUNE_LR if config.is_transformer else CONVNET_FINETUNE_LR

    def estimate_training_flops(self, width: float, depth: int, view_size: int) -> float:
        """Estimate the cost of the forward and backward pass for one view.

        Args:
            width: The width multiplier.
            depth: The number of residual layers.
            view_size: Edge length of the view in pixels.

        Returns:
            Floating-point operations if `is_sized_by_budget`. Otherwise only the ratio of two results is meaningful.
        """
        return (width * view_size) ** 2


class CustomBackboneBuilder(BackboneBuilder):
    """Stands for a user-supplied module. Only the user can build one, so `Encoder` copies it instead."""

    memory_format = torch.contiguous_format  # The module may call `view`, which fails on channels-last tensors.
    is_rebuildable = False

    @override
    def build(self, config: BackboneConfig) -> nn.Module:
        raise TwinviewError(
            "This model has a custom backbone, which is not saved as code. "
            "Load it in Python with twinview.load(RUN, encoder=module)."
        )

    @override
    def select_image_size(self, short_edge: int) -> int:
        return max(MIN_CUSTOM_IMAGE_SIZE, short_edge)


def apply_global_average_pool(feature_maps: Tensor) -> Tensor:
    """Average over height and width. In this formulation the gradient stays channels-last, which saves a slow copy.

    Args:
        feature_maps: Maps of shape (B, C, H, W).

    Returns:
        Features of shape (B, C).
    """
    return feature_maps.permute(0, 2, 3, 1).sum((1, 2)) / (feature_maps.shape[2] * feature_maps.shape[3])


def merge_feature_maps(feature_maps: list[Tensor], image_width: int) -> Tensor:
    """Join the last two stages of at most `MAX_PATCH_STRIDE` into one layer of patch tokens, on the coarser grid.

    Args:
        feature_maps: Maps of shape (B, C, h, w), in the order in which they are computed.
        image_width: The width of the backbone's input, in pixels.

    Returns:
        Tokens of shape (B, 1, D, h, w).

    Raises:
        TwinviewError: If `feature_maps` is empty.
    """
    if not feature_maps:
        raise TwinviewError(
            "No layer of this backbone outputs a feature map of shape (B, C, H, W), so it has no patch features for an "
            "anomaly model. Use another model."
        )
    stages = list({int(feature_map.shape[-1]): feature_map for feature_map in feature_maps}.values())
    min_width = max(2, image_width // MAX_PATCH_STRIDE)
    *finer_stages, last_stage = [stage for stage in stages if stage.shape[-1] >= min_width][-2:] or stages[:1]
    resized = [F.interpolate(stage.float(), last_stage.shape[2:], mode="bilinear") for stage in finer_stages]
    return torch.cat([*resized, last_stage.float()], dim=1)[:, None]


def _record_feature_maps(backbone: nn.Module, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Run the backbone. Return its output, and the four-dimensional outputs of its top-level layers."""
    outputs: list[object] = []

    def record_output(module: nn.Module, inputs: object, output: object) -> None:
        outputs.append(output)

    with ExitStack() as hooks:
        for layer in _iterate_top_level_layers(backbone):
            hooks.enter_context(layer.register_forward_hook(record_output))
        backbone_output = backbone(images)
    return backbone_output, [output for output in outputs if isinstance(output, Tensor) and output.ndim == 4]


def _iterate_top_level_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the children, expanding plain containers only: a layer inside a block does not output a stage's result."""
    for child in module.children():
        if type(child) in (nn.Sequential, nn.ModuleList):
            yield from _iterate_top_level_layers(child)
        else:
            yield child

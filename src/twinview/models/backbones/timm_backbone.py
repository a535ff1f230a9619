"""Builders for timm's architectures. Each function imports timm itself, because that import is slow."""

import copy
import inspect
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, override

import torch
from torch import Tensor, nn

from twinview.config.schema import ArchitectureConfig
from twinview.errors import TwinviewError, format_parameter, format_suggestions
from twinview.models.backbones.base import BackboneBuilder, merge_feature_maps
from twinview.models.backbones.config import BackboneArguments, BackboneConfig

# timm's prefixes for a Hub repository and a local directory. It accepts "-" or "_" between the words.
WEIGHTS_SOURCE_PATTERN = re.compile("(?:hf.hub|(?P<local>local.dir)):", re.IGNORECASE)
# The ResNet, Wide ResNet and ResNeXt variants that have the original 7x7 stem, with an optional weights tag.
RESNET_NAME_PATTERN = re.compile(r"(wide_)?resne(t\d+(_2)?|xt\d+_\d+x\d+d)(\..*)?")
RESNET_STEM_CHANNELS = 64
# Added to a variance, so that the gradient of its square root is finite.
VARIANCE_EPSILON = 1e-12
# The depths of the transformer blocks whose patch tokens the anomaly detector takes: blocks 4, 6 and 9 of 12.
PATCH_LAYER_DEPTHS = (1 / 3, 1 / 2, 3 / 4)


class TimmBuilder(BackboneBuilder):
    """Builds any timm architecture, without its classifier.

    Args:
        name: A timm model name.

    Raises:
        TwinviewError: If timm has no such architecture.
    """

    def __init__(self, name: str) -> None:
        import timm

        if WEIGHTS_SOURCE_PATTERN.match(name):
            raise TwinviewError(
                f"{format_parameter('encoder', name)} names weights, not an architecture. "
                f"Pass it as {format_parameter('init')}."
            )
        if not timm.is_model(name):
            known_names = ["compact", "simclr-resnet18", "simclr-resnet50", *timm.list_models()]
            raise TwinviewError(
                f"{format_parameter('encoder', name)} is not a known architecture."
                f"{format_suggestions(name, known_names)} "
                "Use compact, simclr-resnet18, simclr-resnet50 or a timm model name."
            )
        super().__init__(name)

    @override
    def create_arguments(self, architecture: ArchitectureConfig, image_size: int) -> BackboneArguments:
        import timm

        if not getattr(timm.get_pretrained_cfg(self.architecture), "fixed_input_size", False):
            return {}
        return self.select_size_arguments(image_size)

    def select_size_arguments(self, image_size: int) -> BackboneArguments:
        """Find the arguments that build this architecture for an input size.

        Args:
            image_size: Edge length of the input in pixels.

        Returns:
            The size, with dynamic sizing enabled if the architecture supports it. Empty if it takes no size.

        Raises:
            TwinviewError: If the architecture rejects `image_size`.
        """
        import timm

        fixed_size: BackboneArguments = {"img_size": image_size}
        dynamic_size = fixed_size | {"dynamic_img_size": True, "dynamic_img_pad": True}
        for arguments in (dynamic_size, fixed_size):
            with wrap_timm_errors(f"build {self.name} for {image_size} px"):
                try:
                    timm.create_model(self.architecture, device="meta", **arguments)
                except TypeError:  # timm offers no other way to find out which arguments a model accepts.
                    continue
            return arguments
        return {}

    @override
    def build(self, config: BackboneConfig, **timm_options: Any) -> nn.Module:
        import timm

        arguments = copy.deepcopy(config.backbone_arguments)
        arguments.update(num_classes=0, in_chans=config.bands)
        with wrap_timm_errors(f"build {self.name}"):
            backbone: nn.Module = timm.create_model(self.name, **arguments, **timm_options)
        return backbone

    @override
    def extract_multilayer_features(self, backbone: Any, images: Tensor) -> list[Tensor]:
        """Summarize three layers of the upper half by any class token, and the mean and std over positions."""
        if not hasattr(backbone, "forward_intermediates"):
            return super().extract_multilayer_features(backbone, images)
        layer_indices = _select_summarized_layers(backbone)
        if _has_prefix_tokens(backbone):
            last_output, intermediates = backbone.forward_intermediates(
                images, indices=layer_indices, return_prefix_tokens=True, norm=True, output_fmt="NLC"
            )
            sequences = [patch_tokens for patch_tokens, _ in intermediates]  # Each is (B, positions, D).
            class_tokens = [prefix_tokens[:, 0] for _, prefix_tokens in intermediates]
        else:
            last_output, intermediates = backbone.forward_intermediates(images, indices=len(layer_indices))
            sequences = [feature_map.flatten(2).transpose(1, 2) for feature_map in intermediates]
            class_tokens = []
        return [backbone.forward_head(last_output), *class_tokens, *_compute_moments(sequences)]

    @override
    def extract_patch_tokens(self, backbone: Any, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """Take three blocks of a transformer with a class token, and two stages of any other architecture."""
        if not hasattr(backbone, "forward_intermediates"):
            return super().extract_patch_tokens(backbone, images)
        layer_count = len(backbone.feature_info)
        summarized_indices = _select_summarized_layers(backbone)
        patch_indices = sorted({max(0, round(depth * layer_count) - 1) for depth in PATCH_LAYER_DEPTHS})
        if _has_prefix_tokens(backbone):
            indices = sorted({*summarized_indices, *patch_indices})
            last_output, intermediates = backbone.forward_intermediates(
                images, indices=indices, return_prefix_tokens=True, norm=True
            )
            layers = dict(zip(indices, intermediates, strict=True))  # Each is a feature map and the prefix tokens.
            summarized_maps = [layers[index][0] for index in summarized_indices]
            class_tokens = [layers[index][1][:, 0] for index in summarized_indices]
            tokens = torch.stack([layers[index][0] for index in patch_indices], dim=1)
        else:
            last_output, feature_maps = backbone.forward_intermediates(images, indices=layer_count)
            summarized_maps = feature_maps[-len(summarized_indices) :]
            class_tokens = []
            if feature_maps[0].shape == feature_maps[-1].shape:
                tokens = torch.stack([feature_maps[index] for index in patch_indices], dim=1)
            else:
                tokens = merge_feature_maps(feature_maps, images.shape[-1])
        sequences = [feature_map.flatten(2).transpose(1, 2) for feature_map in summarized_maps]
        return [backbone.forward_head(last_output), *class_tokens, *_compute_moments(sequences)], tokens

    @override
    def extract_feature_maps(self, backbone: Any, images: Tensor) -> list[Tensor]:
        if not hasattr(backbone, "forward_intermediates"):
            return super().extract_feature_maps(backbone, images)
        return list(backbone.forward_intermediates(images, indices=len(backbone.feature_info), intermediates_only=True))

    @override
    def compute_strides(self, backbone: Any, image_size: int, feature_maps: list[Tensor]) -> list[int]:
        if not hasattr(backbone, "forward_intermediates"):
            return super().compute_strides(backbone, image_size, feature_maps)
        return [backbone.feature_info[index]["reduction"] for index in range(len(feature_maps))]

    @override
    def transfer_weights(
        self, source: nn.Module, source_config: BackboneConfig, target: nn.Module, target_config: BackboneConfig
    ) -> None:
        if source_config.backbone_arguments != target_config.backbone_arguments:
            # timm resamples position embeddings when it loads pretrained weights, so the source is passed as such.
            overlay = {
                "state_dict": source.state_dict(),
                "num_classes": 0,
                "custom_load": False,
                "input_size": (source_config.bands, source_config.image_size, source_config.image_size),
            }
            resized_config = replace(target_config, bands=source_config.bands)
            with warnings.catch_warnings(action="ignore"):
                source = self.build(resized_config, pretrained=True, pretrained_cfg_overlay=overlay)
        super().transfer_weights(source, source_config, target, target_config)


class TimmResNetBuilder(TimmBuilder):
    """Builds the timm models that match `RESNET_NAME_PATTERN`, which support `small_stem` and `zero_init`."""

    has_classic_stem = True
    has_batch_norm = True

    @override
    def create_arguments(self, architecture: ArchitectureConfig, image_size: int) -> BackboneArguments:
        return {} if architecture.zero_init else {"zero_init_last": False}

    @override
    def build(self, config: BackboneConfig, **timm_options: Any) -> nn.Module:
        backbone = super().build(config, **timm_options)
        if config.architecture.small_stem:
            backbone.conv1 = nn.Conv2d(config.bands, RESNET_STEM_CHANNELS, kernel_size=3, padding=1, bias=False)
            backbone.maxpool = nn.Identity()
        return backbone


@contextmanager
def wrap_timm_errors(action: str) -> Iterator[None]:
    """Convert any exception to a `TwinviewError`, because timm and the Hub client raise many unrelated types.

    Args:
        action: Completes the message "timm cannot ...".

    Raises:
        TwinviewError: If the block raises. The message includes the first line of the cause.
    """
    try:
        yield
    except TwinviewError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise TwinviewError(f"timm cannot {action}: {cause}") from error


def _select_summarized_layers(backbone: Any) -> list[int]:
    layer_count = len(backbone.feature_info)
    return sorted({(layer_count - 1) // 2, (3 * layer_count - 1) // 4, layer_count - 1})


def _compute_moments(sequences: list[Tensor]) -> list[Tensor]:
    """Return the mean over positions of each sequence (B, positions, D), then the standard deviation of each."""
    means = [sequence.float().mean(1) for sequence in sequences]
    stds = [
        (sequence - mean[:, None]).square().mean(1).add(VARIANCE_EPSILON).sqrt()
        for sequence, mean in zip(sequences, means, strict=True)
    ]
    return [*means, *stds]


def _has_prefix_tokens(backbone: Any) -> bool:
    parameters = inspect.signature(backbone.forward_intermediates).parameters
    return "return_prefix_tokens" in parameters and bool(backbone.num_prefix_tokens)

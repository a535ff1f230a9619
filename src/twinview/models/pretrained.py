"""Loading of pretrained timm models. Each function imports timm itself, because that import is slow."""

import copy
from typing import Any, NamedTuple
from urllib.parse import urlparse

import torch
from torch import nn

from twinview.config.schema import ArchitectureConfig
from twinview.errors import TwinviewError, format_parameter, format_suggestions
from twinview.models.backbones.config import BackboneArguments
from twinview.models.backbones.timm_backbone import WEIGHTS_SOURCE_PATTERN, TimmBuilder, wrap_timm_errors
from twinview.models.config import ModelConfig
from twinview.models.weights_cache import (
    are_weights_on_disk,
    create_source_overlay,
    find_cached_hub_weights,
    pin_revision,
)
from twinview.utils.logging import logger

# The default backbone of `adapt` and baseline of `evaluate`: the most accurate for its speed, and under Apache-2.0.
DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"
# The backbone of `adapt` when the time budget allows a larger one.
DINOV2_BASE = "vit_base_patch14_dinov2.lvd142m"
# The default student of `distill`, chosen for its inference speed.
MOBILENETV4_SMALL = "mobilenetv4_conv_small.e2400_r224_in1k"
# Caps the default input size, because a native size such as DINOv2's 518 px costs several times as much to run.
MAX_DEFAULT_IMAGE_SIZE = 224
BYTES_PER_PARAMETER = 4  # Weights are published in float32.


class _PretrainedWeights(NamedTuple):
    """A set of pretrained weights, which may not have been downloaded yet.

    Attributes:
        name: The name as the caller spelled it.
        architecture: The timm model name.
        timm_config: timm's `PretrainedCfg`: the weights' location and preprocessing.
        saved_arguments: The model arguments that the weights were saved with.
    """

    name: str
    architecture: str
    timm_config: Any
    saved_arguments: BackboneArguments


def load_pretrained_backbone(name: str, image_size: int | None) -> tuple[nn.Module, ModelConfig]:
    """Load a pretrained model without its classifier. A download is announced with its size and license.

    Args:
        name: A timm model name, `hf-hub:REPOSITORY` or `local-dir:DIRECTORY`.
        image_size: The input size. By default it is the native size, capped at `MAX_DEFAULT_IMAGE_SIZE` if the model
            runs at that size.

    Returns:
        The backbone, and a config with the preprocessing that its weights expect.

    Raises:
        TwinviewError: If the weights do not exist, are unavailable, or do not fit `image_size`.
    """
    weights = _resolve_weights(name)
    weights.saved_arguments.pop("num_classes", None)
    _announce_download(weights)
    architecture = ArchitectureConfig(encoder=weights.architecture, head_layers=0)
    backbone, arguments, image_size = _load_with_size_fallback(weights, architecture, image_size)
    timm_config = weights.timm_config
    num_channels = timm_config.input_size[0]
    config = ModelConfig(
        architecture=architecture,
        backbone_arguments=arguments,
        bands=num_channels,
        image_size=image_size,
        center_crop=min(1.0, timm_config.crop_pct),
        interpolation="bilinear" if timm_config.interpolation == "bilinear" else "bicubic",
        mean=(list(timm_config.mean) * num_channels)[:num_channels],
        std=(list(timm_config.std) * num_channels)[:num_channels],
        fit="whole",
        uses_squash_crop=timm_config.crop_mode == "squash",
    )
    return backbone, config


def has_pretrained_weights(name: str) -> bool:
    """Check whether an architecture can start from pretrained weights.

    Args:
        name: Any backbone name, including those that timm does not know.

    Returns:
        Whether timm has weights for it, and they are available.
    """
    import timm

    return bool(
        timm.is_model(name) and timm.is_model_pretrained(name.partition(".")[0]) and are_weights_available(name)
    )


def are_weights_available(name: str) -> bool:
    """Check whether pretrained weights are on disk or may be downloaded.

    Args:
        name: The name of the weights.

    Returns:
        False only if they are not cached and HF_HUB_OFFLINE is set.

    Raises:
        TwinviewError: If timm has no such weights.
    """
    import huggingface_hub

    return are_weights_on_disk(_resolve_weights(name).timm_config) or not huggingface_hub.is_offline_mode()


def _resolve_weights(name: str) -> _PretrainedWeights:
    import timm

    if source := WEIGHTS_SOURCE_PATTERN.match(name):
        with wrap_timm_errors(f"read {name}"):
            raw_config, architecture, arguments = _read_saved_config(name[source.end() :], bool(source["local"]))
            saved_config = timm.models.resolve_pretrained_cfg(architecture, raw_config)
        return _PretrainedWeights(name, architecture, saved_config, arguments)
    try:
        timm_config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # The architecture is known, but the tag is not.
        timm_config = None
    if timm_config is None:
        suggestions = format_suggestions(name, timm.list_pretrained())
        raise TwinviewError(f"{name!r} is neither a run directory nor a timm model.{suggestions}")
    if not timm_config.has_weights:
        raise TwinviewError(f"timm has no pretrained weights for {name}.")
    return _PretrainedWeights(name, name, pin_revision(timm_config), {})


def _read_saved_config(location: str, is_local: bool) -> Any:
    """Read the config.json of a directory or a Hub repository, and send no request if it is cached."""
    import timm
    from timm.models._hub import load_model_config_from_path  # timm exports only its counterpart for the Hub.

    if is_local:
        return load_model_config_from_path(location)
    weights_path = find_cached_hub_weights(location)
    if weights_path and weights_path.with_name("config.json").is_file():
        return load_model_config_from_path(weights_path.parent)
    return timm.models.load_model_config_from_hf(location)


def _announce_download(weights: _PretrainedWeights) -> None:
    """Log the host, size and license of weights that are about to be downloaded."""
    import huggingface_hub
    import timm

    timm_config = weights.timm_config
    if are_weights_on_disk(timm_config) or huggingface_hub.is_offline_mode():
        return
    parameters = timm.create_model(weights.architecture, device="meta").parameters()
    size_bytes = BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in parameters)
    host = "huggingface.co" if timm_config.hf_hub_id else urlparse(timm_config.url).hostname
    logger.warning(
        f"Downloading {weights.name} from {host}, once: {size_bytes / 1e6:.0f} MB, license {timm_config.license}."
    )


def _load_with_size_fallback(
    weights: _PretrainedWeights, architecture: ArchitectureConfig, requested_size: int | None
) -> tuple[nn.Module, BackboneArguments, int]:
    """Return the backbone with its arguments and input size. A default size that fails falls back to the native one."""
    num_channels, *_, native_size = weights.timm_config.input_size
    image_size = requested_size or min(native_size, MAX_DEFAULT_IMAGE_SIZE)
    builder = TimmBuilder(weights.architecture)
    try:
        arguments = weights.saved_arguments | builder.create_arguments(architecture, image_size)
        backbone = _create_pretrained_model(weights, arguments)
        if requested_size is None and image_size != native_size and "dynamic_img_size" not in arguments:
            # timm does not mark every model that needs its native size: HaloNet loads, and then fails on the input.
            with wrap_timm_errors(f"run {weights.name}"), torch.no_grad():
                backbone.eval()(torch.zeros(1, num_channels, image_size, image_size))
    except TwinviewError as error:
        if image_size == native_size or not are_weights_on_disk(weights.timm_config):
            raise
        arguments = weights.saved_arguments | builder.select_size_arguments(native_size)
        backbone = _create_pretrained_model(weights, arguments)  # If this fails too, the size was not the cause.
        if requested_size is not None:
            raise TwinviewError(
                f"The weights of {weights.name} do not fit {format_parameter('image_size', requested_size)}. "
                f"Set {format_parameter('image_size', native_size)}."
            ) from error
        image_size = native_size
    return backbone, arguments, image_size


def _create_pretrained_model(weights: _PretrainedWeights, arguments: BackboneArguments) -> nn.Module:
    """Create a timm model with its weights, and send no request if they are cached or HF_HUB_OFFLINE is set."""
    import huggingface_hub
    import timm

    timm_config = weights.timm_config
    is_unavailable = huggingface_hub.is_offline_mode() and not are_weights_on_disk(timm_config)
    offline_error = TwinviewError(
        f"The weights of {weights.name} are not cached, and HF_HUB_OFFLINE is set. "
        "Unset it for one run to download them."
    )
    if is_unavailable and not timm_config.hf_hub_id:  # Only the Hub client obeys HF_HUB_OFFLINE by itself.
        raise offline_error
    source = f"local-dir:{timm_config.file}" if timm_config.source == "local-dir" else weights.name
    overlay = {} if WEIGHTS_SOURCE_PATTERN.match(weights.name) else create_source_overlay(timm_config)
    with wrap_timm_errors(f"load the weights of {weights.name}"):
        try:
            model: nn.Module = timm.create_model(
                source, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=0, **copy.deepcopy(arguments)
            )
        except huggingface_hub.errors.LocalEntryNotFoundError as error:
            if is_unavailable:
                raise offline_error from error
            raise
    return model

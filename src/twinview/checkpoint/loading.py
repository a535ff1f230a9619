"""Loading of everything that a `model` argument accepts."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from twinview.checkpoint.run_directory import RunDirectory
from twinview.checkpoint.serialization import check_weights_finite, copy_tensors_to_cpu, read_checkpoint_file
from twinview.checkpoint.simclr_converter import load_simclr_checkpoint
from twinview.config.types import ResizeMode, SideLength
from twinview.distributed.process_group import DistributedContext
from twinview.errors import TwinviewError, format_parameter
from twinview.models import pretrained
from twinview.models.config import ModelConfig
from twinview.models.encoder import Encoder
from twinview.models.provenance import TrainingDataHashes
from twinview.models.state_dict import StateDict
from twinview.utils import hardware
from twinview.utils.local_paths import parse_local_path
from twinview.utils.typing import PathLike
from twinview.utils.validation import validate_argument

EncoderLike = Encoder | PathLike


def load(
    model: PathLike,
    device: hardware.Device = "cpu",
    image_size: int | None = None,
    *,
    fit: ResizeMode | None = None,
    encoder: nn.Module | None = None,
) -> Encoder:
    """Load an encoder or a classifier. No code from the file is executed.

    Args:
        model: A run directory, a .safetensors file that twinview saved, a name that `timm.create_model` accepts, or a
            PyTorch conversion of a released SimCLR ResNet-50.
        device: The device to load it on. None selects the fastest one.
        image_size: The input size in pixels. The default is the model's.
        fit: Whether the model sees the "whole" image or a center "crop". The default is the model's.
        encoder: For a run that trained a custom backbone, a module of the same architecture. It receives the weights.

    Returns:
        The model, in eval mode.

    Raises:
        TwinviewError: If `model` is none of these or is corrupt, or an argument is invalid.
    """
    image_size = validate_argument("image_size", image_size, SideLength | None)
    path = parse_local_path("model", model)
    if run := _find_run(path):
        loaded = run.load_encoder(encoder)
    elif not path.is_file():
        loaded = _load_pretrained_model(str(model), image_size)
    elif path.suffix == ".safetensors":
        loaded = read_checkpoint_file(path).build_encoder(encoder)
    else:
        loaded = load_simclr_checkpoint(path)
    loaded.provenance = replace(loaded.provenance, name=str(model))
    return resolve_encoder(loaded, device or hardware.select_device(), image_size, fit)


def resolve_encoder(
    model: EncoderLike, device: hardware.Device = None, image_size: int | None = None, fit: ResizeMode | None = None
) -> Encoder:
    """Convert a command's `model` argument to an encoder.

    Args:
        model: An encoder, or anything that `load` accepts.
        device: The device to move it to. If None, an encoder stays on its device, and a file goes to the fastest one.
        image_size: The input size in pixels. The default is the model's.
        fit: The resize mode. The default is the model's.

    Returns:
        The encoder. One that was passed in is returned itself, unless `image_size` or `fit` requires a copy.

    Raises:
        TwinviewError: If the model cannot be loaded, or an argument is invalid.
    """
    if not isinstance(model, Encoder):
        return load(model, device, image_size, fit=fit)
    config = model.spec.with_image_size(validate_argument("image_size", image_size, SideLength | None))
    if fit and fit != config.fit:
        # The out-of-distribution detector was fitted to the features of the other resize mode.
        config = replace(config, fit=validate_argument("fit", fit, ResizeMode), ood_subspace_dim=0)
    # An anomaly model's `spec.image_size` describes one tile, so an equal `image_size` may differ from its input.
    changes_shape = image_size is not None and (image_size, image_size) != model.spec.input_shape
    if model.spec.anomaly is not None and (changes_shape or config != model.spec):
        height, width = model.spec.input_shape
        is_size_error = changes_shape or config.anomaly is None
        parameter = format_parameter("image_size", image_size) if is_size_error else format_parameter("fit", fit)
        raise TwinviewError(
            f"{parameter} does not apply to {model.name}, whose anomaly model was fitted to whole images of {width} x "
            f"{height} px. Omit it, or run `adapt` again with {format_parameter('patches', False)}."
        )
    resolved = model if config == model.spec else model.clone_with_config(config)
    return resolved.to(resolve_device(model, device))


def resolve_device(model: EncoderLike, device: hardware.Device) -> torch.device:
    """Return the device that `resolve_encoder` would use, without loading the model.

    Args:
        model: An encoder, or anything that `load` accepts.
        device: The requested device, if any.

    Returns:
        The requested device, or else that of the encoder, or else the fastest one.
    """
    if not device and isinstance(model, Encoder):
        device = model.device
    return hardware.select_device(device or None)


def load_on_all_ranks(
    model: EncoderLike, device: torch.device, distributed: DistributedContext, image_size: int | None = None
) -> Encoder:
    """Load a model on rank 0 and broadcast it, because only that rank's node holds the runs that it wrote.

    Args:
        model: An encoder, or anything that `load` accepts.
        device: This rank's device.
        distributed: The process group. Every rank must call this function.
        image_size: The input size in pixels. The default is the model's.

    Returns:
        The encoder, with the same weights on every rank.

    Raises:
        TwinviewError: On every rank, if rank 0 cannot load it.
    """
    if isinstance(model, Encoder) or distributed.world_size == 1:
        return resolve_encoder(model, device, image_size)
    loaded = None

    def load_state() -> tuple[ModelConfig, StateDict, TrainingDataHashes]:
        nonlocal loaded
        loaded = resolve_encoder(model, device, image_size)
        return loaded.spec, copy_tensors_to_cpu(loaded.state_dict()), loaded.provenance.training_data

    config, weights, training_data = distributed.run_on_main_process(load_state)
    if loaded is None:
        loaded = Encoder(config)
        loaded.load_state_dict(weights)
        loaded.provenance = replace(loaded.provenance, name=str(model), training_data=training_data)
    return loaded.to(device)


def load_initial_model(model: Encoder) -> Encoder:
    """Load the weights with which a model's run started.

    Args:
        model: A model that was trained in, or loaded from, a run directory.

    Returns:
        The initial model, on the device of `model`.

    Raises:
        TwinviewError: If the run's start.safetensors is missing or corrupt.
    """
    run_directory = model.provenance.run_directory
    assert run_directory is not None
    backbone = None if model.builder.is_rebuildable else model.clone_with_random_weights().backbone
    return RunDirectory(run_directory).read_initial_model().build_encoder(backbone).to(model.device)


def list_model_files(model: EncoderLike) -> list[Path]:
    """List the paths that a model is read from, so that no output replaces them.

    Args:
        model: An encoder, or anything that `load` accepts.

    Returns:
        The model's path and, for a directory, its weights and JSON files. The paths need not exist.
    """
    if isinstance(model, Encoder):
        path = model.provenance.run_directory
    else:
        path = Path(str(model).removeprefix("local-dir:")).expanduser()
    if path is None:
        return []
    return [path, *path.glob("*.safetensors"), *path.glob("*.json*")]


def _find_run(path: Path) -> RunDirectory | None:
    """Return the run that `path` denotes, as a directory or as its final model file."""
    if path.is_dir():
        return RunDirectory(path)
    run = RunDirectory(path.parent)
    return run if path == run.model_path and path.exists() and run.metadata_path.exists() else None


def _load_pretrained_model(name: str, image_size: int | None) -> Encoder:
    backbone, config = pretrained.load_pretrained_backbone(name, image_size)
    check_weights_finite(backbone.state_dict(), name)
    return Encoder(config, backbone)

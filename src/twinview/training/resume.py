"""Checks that an existing run directory holds the requested run. Models and images are compared by content."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from twinview.checkpoint.metadata import RunMetadata
from twinview.checkpoint.run_directory import RunDirectory
from twinview.config.recipe import RECIPE_FIELDS
from twinview.data.decoded_dataset import DecodedDataset
from twinview.errors import TwinviewError, format_parameter
from twinview.models.backbones.registry import get_backbone_builder
from twinview.models.encoder import Encoder
from twinview.training.builder import RunPlan, adjust_config_for_device
from twinview.training.custom_components import list_component_changes
from twinview.training.method import TrainingMethod
from twinview.utils.hardware import ComputeResources

# `chunk_size` and `speedups` affect only how a step is computed, which must be adaptable to any hardware. `model` is a
# name, and the weights behind it are compared instead.
FIELDS_IGNORED_ON_RESUME = frozenset({"chunk_size", "speedups", "model"})


def restore_run(
    run: RunDirectory, metadata: RunMetadata, method: TrainingMethod, resources: ComputeResources, is_finished: bool
) -> RunPlan:
    """Load an existing run, after checking that `method` repeats the request that started it.

    The saved recipe is reused, because an automatic config would differ on other hardware.

    Args:
        run: A run with a checkpoint or a finished model.
        metadata: Its metadata.
        method: The training method of this call.
        resources: The device and the number of processes of this call.
        is_finished: Whether no step remains to be trained.

    Returns:
        The metadata, adjusted to `resources`, and the most recently saved model.

    Raises:
        TwinviewError: If a setting, the source model or a custom component has changed.
    """
    source = method.load_source_for_resume()
    _raise_if_changed(run, list_request_changes(method, metadata))
    if source is not None and not has_same_source(run, metadata, method, source):
        _raise_if_changed(run, [f"its initial weights differ from the current weights of {source.name}"])

    model = _load_latest_model(run, method, source).to(resources.device)
    fingerprints = method.components.compute_fingerprints(model, metadata.recipe)
    is_same_device_type = torch.device(metadata.device).type == resources.device.type
    _raise_if_changed(run, list_component_changes(metadata.component_fingerprints, fingerprints, is_same_device_type))

    overrides = method.user_config.overrides
    recipe = replace(
        metadata.recipe,
        chunk_size=overrides.get("chunk_size", metadata.recipe.chunk_size),
        speedups=overrides.get("speedups", True),
    )
    if not is_finished and method.runs_backbone(recipe):
        recipe = adjust_config_for_device(recipe, model, resources)
    metadata = replace(metadata, recipe=recipe, device=str(resources.device), process_count=resources.process_count)
    return RunPlan(metadata, model)


def list_request_changes(
    method: TrainingMethod, metadata: RunMetadata, ignored_fields: Iterable[str] = ()
) -> list[str]:
    """List the differences between the request of this call and the one that started a run.

    Args:
        method: The training method of this call.
        metadata: The metadata of the existing run.
        ignored_fields: Fields that may differ, in addition to `FIELDS_IGNORED_ON_RESUME`.

    Returns:
        A phrase with the old and the new value for each field that differs.
    """
    saved_request = {"command": metadata.method, **metadata.overrides}
    current_request = {"command": method.name, **method.serialize_request()}
    names = (saved_request.keys() | current_request.keys()) - FIELDS_IGNORED_ON_RESUME.union(ignored_fields)
    changes = []
    for name in sorted(names):
        if saved_request.get(name) != current_request.get(name):
            label = format_parameter(name) if name in RECIPE_FIELDS else name
            changes.append(
                f"{label} was {saved_request.get(name, 'unset')}, is now {current_request.get(name, 'unset')}"
            )
    return changes


def has_same_source(run: RunDirectory, metadata: RunMetadata, method: TrainingMethod, source: Encoder) -> bool:
    """Check whether an existing run started from a model.

    Args:
        run: The existing run.
        metadata: Its metadata.
        method: The training method, which decides which weights matter.
        source: The model that this call would start from.

    Returns:
        True if the backbone architecture and the initial weights are those of `source`.
    """
    saved_architecture = metadata.model_config.architecture
    return (
        get_backbone_builder(saved_architecture.encoder).architecture == source.builder.architecture
        and saved_architecture.width == source.spec.architecture.width
        and saved_architecture.depth == source.spec.architecture.depth
        and method.has_same_initial_weights(run, metadata, source)
    )


def check_same_data(run: RunDirectory, metadata: RunMetadata, decoded: DecodedDataset, fingerprint: str) -> None:
    """Check that an existing run was trained on a dataset.

    Args:
        run: The existing run.
        metadata: Its metadata.
        decoded: The training images of this call.
        fingerprint: The fingerprint of `decoded`, including its labels or groups.

    Raises:
        TwinviewError: If the fingerprint differs from the saved one.
    """
    if fingerprint == metadata.data_fingerprint:
        return
    message = (
        f"Run directory {run.path} holds a run on different images, labels or groups ({metadata.image_count:,} "
        f"images, which its images.json lists; this dataset has {len(decoded):,}). Restore them, or set "
        f"{format_parameter('out')} to a new directory."
    )
    if decoded.images.is_in_memory:
        message += " A dataset must return the same image on every access, so move random transforms to `augment`."
    raise TwinviewError(message)


def _load_latest_model(run: RunDirectory, method: TrainingMethod, source: Encoder | None) -> Encoder:
    """Load the finished model, or else the last checkpoint, or else the initial weights."""
    backbone = method.components.encoder
    if backbone is None and source is not None and not source.builder.is_rebuildable:
        # A custom backbone cannot be built from the saved config, so a copy of the source's receives the weights.
        backbone = source.clone_with_random_weights().backbone
    if run.model_path.exists():
        return run.load_encoder(backbone)
    checkpoint = run.read_checkpoint() or run.read_initial_model()
    return checkpoint.build_encoder(backbone)


def _raise_if_changed(run: RunDirectory, changes: list[str]) -> None:
    if changes:
        raise TwinviewError(
            f"Run directory {run.path} holds a different run ({'; '.join(changes)}). Repeat its settings, or set "
            f"{format_parameter('out')} to a new directory."
        )

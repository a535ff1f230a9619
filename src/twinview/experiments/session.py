"""Start or resume a study in its directory, and select the recipe and the length that its arms share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import torch

from twinview.checkpoint.run_directory import RunDirectory
from twinview.config.layers import ConfigLayer, parse_layer
from twinview.config.recipe import LENGTH_FIELDS
from twinview.config.types import DEFAULT_METHOD
from twinview.config.user_config import UserConfig
from twinview.data.image_dataset import ImageDataset
from twinview.data.statistics import compute_dataset_statistics
from twinview.errors import TwinviewError, format_parameter
from twinview.experiments.definitions import EXPERIMENTS, Experiment
from twinview.experiments.grid import Grid
from twinview.experiments.metadata import METADATA_FILENAME, SWEEP_KIND, StudyMetadata, StudyRequest, get_budget_seconds
from twinview.experiments.runner import ExperimentRunner
from twinview.experiments.sweep import SweepRunner
from twinview.methods.pretraining.factory import create_pretraining_method
from twinview.training.builder import plan_run
from twinview.utils.atomic_io import read_json, write_json
from twinview.utils.hardware import ComputeResources


@contextmanager
def open_study(
    directory: Path,
    kind: str,
    user_config: UserConfig,
    dataset: ImageDataset,
    seed_count: int,
    arm_names: list[str],
    device: torch.device,
) -> Iterator[tuple[ExperimentRunner, StudyMetadata]]:
    """Lock a study's directory, and read its metadata or create it.

    Args:
        directory: The output directory.
        kind: The name of the experiment.
        user_config: The user's settings.
        dataset: The training images.
        seed_count: Number of runs per arm.
        arm_names: The arms and series to run. Empty for all.
        device: The device to train on.

    Yields:
        The runner and the metadata.

    Raises:
        TwinviewError: If the directory holds another study, a run or other files, or the time budget is too short.
    """
    if user_config.overrides.get("method", DEFAULT_METHOD) != DEFAULT_METHOD:
        raise TwinviewError(
            f"The {kind} study tests claims about SimCLR. Remove {format_parameter('method')}, or run a sweep."
        )
    experiment = EXPERIMENTS[kind].select_arms(arm_names)
    request = StudyRequest(
        kind=kind,
        seed_count=seed_count,
        user_config=user_config.serialize(),
        image_count=len(dataset),
        arm_names=arm_names,
    )
    metadata = _read_matching_metadata(directory, request)
    with RunDirectory(directory).acquire_lock():
        if metadata:
            runner = ExperimentRunner(experiment, dataset, metadata.base_config, device)
        else:
            base_config = _select_base_config(experiment, user_config, dataset, seed_count, device)
            runner = ExperimentRunner(experiment, dataset, base_config, device)
            step_count = _select_step_count(runner, user_config.overrides, seed_count)
            metadata = StudyMetadata(request=request, base_config=base_config, step_count=step_count)
            write_json(directory / METADATA_FILENAME, metadata.model_dump())
        yield runner, metadata


@contextmanager
def open_sweep(
    directory: Path, grid: Grid, user_config: UserConfig, dataset: ImageDataset, seed_count: int, device: torch.device
) -> Iterator[tuple[SweepRunner, StudyMetadata]]:
    """Validate a sweep, lock its directory, and write its metadata.

    Args:
        directory: The output directory.
        grid: The values by setting.
        user_config: The user's other settings.
        dataset: The training images.
        seed_count: Number of runs per arm.
        device: The device to train on.

    Yields:
        The runner and the metadata.

    Raises:
        TwinviewError: If an arm is invalid, or the directory holds another study, a run or other files.
    """
    request = StudyRequest(
        kind=SWEEP_KIND, seed_count=seed_count, user_config=user_config.serialize(), image_count=len(dataset), grid=grid
    )
    if existing_metadata := _read_matching_metadata(directory, request):
        request = existing_metadata.request  # Its order of the settings numbers the run directories.
    runner = SweepRunner(request.grid, user_config, dataset, seed_count, device)
    with RunDirectory(directory).acquire_lock():
        metadata = StudyMetadata(request=request, base_config={}, step_count=0)
        write_json(directory / METADATA_FILENAME, metadata.model_dump())
        yield runner, metadata


def _read_matching_metadata(directory: Path, request: StudyRequest) -> StudyMetadata | None:
    """Return the metadata of the study to resume, or None if the directory is new or empty."""
    run = RunDirectory(directory)
    metadata = None
    if (directory / METADATA_FILENAME).exists():
        metadata = read_json(directory / METADATA_FILENAME, StudyMetadata)
    else:
        run.read_existing_metadata()  # Raises if the directory holds unrelated files.
    if (metadata and metadata.request != request) or run.metadata_path.exists():
        raise TwinviewError(
            f"{format_parameter('out', directory)} holds another study or run. "
            "Repeat its settings and images to resume it, or choose another directory."
        )
    return metadata


def _select_base_config(
    experiment: Experiment, user_config: UserConfig, dataset: ImageDataset, seed_count: int, device: torch.device
) -> ConfigLayer:
    """Select the recipe that `pretrain` would use for the time of one arm, without its length."""
    overrides = user_config.overrides
    if budget_seconds := get_budget_seconds(overrides):
        overrides = overrides | ConfigLayer(time=budget_seconds / (seed_count * len(experiment.arms)))
    method = create_pretraining_method(replace(user_config, overrides=overrides))
    recipe = plan_run(method, compute_dataset_statistics(dataset), ComputeResources(device)).metadata.recipe
    if recipe.lr_scaling == "none" and any("batch_size" in arm.overrides for arm in experiment.arms):
        # One learning rate would handicap most batch sizes. SimCLR's Table B.1 favors square-root scaling.
        recipe = replace(recipe, lr=recipe.lr / recipe.batch_size**0.5, lr_scaling="sqrt")
    # Growing views save time per step, which gains nothing when the arms' length is in steps.
    recipe = replace(recipe, growing_views=overrides.get("growing_views", False))
    return parse_layer({name: value for name, value in asdict(recipe).items() if name not in LENGTH_FIELDS})


def _select_step_count(runner: ExperimentRunner, overrides: ConfigLayer, seed_count: int) -> int:
    if budget_seconds := get_budget_seconds(overrides):
        return runner.estimate_step_count(budget_seconds, seed_count)
    if epoch_count := overrides.get("epochs"):
        steps_per_epoch = max(1, len(runner.dataset) // runner.base_config["batch_size"])
        return max(1, round(epoch_count * steps_per_epoch))
    return overrides["steps"] or 1

"""One start of a run: lock its directory, plan or restore it, decode the images, train, and save the model."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from twinview.checkpoint.metadata import RunMetadata
from twinview.checkpoint.run_directory import RunDirectory
from twinview.checkpoint.serialization import copy_tensors_to_cpu, save_encoder
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.image_dataset import ImageDataset
from twinview.data.statistics import compute_dataset_statistics
from twinview.distributed.process_group import DistributedContext, init_distributed
from twinview.errors import TwinviewError, format_parameter
from twinview.models.encoder import Encoder
from twinview.training.builder import MIN_BATCH_SIZE, plan_run
from twinview.training.checkpointer import Checkpointer
from twinview.training.distributed_decoding import decode_across_processes
from twinview.training.extension import archive_finished_model, plan_extension
from twinview.training.method import Monitor, TrainingMethod, TrainingSession
from twinview.training.metrics_logger import MetricsCallback, MetricsLogger
from twinview.training.model_setup import init_weights_from_data
from twinview.training.resume import check_same_data, restore_run
from twinview.training.trainer import Trainer
from twinview.utils import hardware
from twinview.utils.hardware import ComputeResources, Device
from twinview.utils.local_paths import parse_local_path
from twinview.utils.logging import logger
from twinview.utils.sampling import sample_indices
from twinview.utils.text import format_count
from twinview.utils.typing import PathLike


class TrainingResult(NamedTuple):
    """The outcome of `run_training` in one process.

    Attributes:
        model: The finished model.
        is_main_process: Whether this process writes the run directory.
    """

    model: Encoder
    is_main_process: bool


class _RunStatus(NamedTuple):
    """What the main process finds in the run directory, and broadcasts to the others."""

    metadata: RunMetadata
    is_new: bool
    is_finished: bool
    is_extended: bool = False
    legacy_image_paths: list[str] | None = None


def run_training(
    method: TrainingMethod,
    dataset: ImageDataset,
    output_directory: PathLike,
    device: Device,
    *,
    all_images: ImageDataset | None = None,
    log_callbacks: Sequence[MetricsCallback] = (),
    checkpoint_interval_seconds: float | None = None,
    extend: bool = False,
) -> TrainingResult:
    """Start a run, resume it, or load it if it is finished. In a distributed run, every process calls this.

    Args:
        method: The training method, with the user's choices.
        dataset: The training images.
        output_directory: The run directory: new, empty, or that of the run to resume.
        device: The training device, or None for the best available one.
        all_images: The dataset that `dataset` was selected from. A run that an older release started may have
            selected other images from it, and continues with those.
        log_callbacks: Functions that receive each record of metrics.jsonl, on the main process.
        checkpoint_interval_seconds: The time between checkpoints, or None for an interval that grows with the run.
        extend: Give an existing run the length that `method` requests, and continue it.

    Returns:
        The finished model, and whether this is the main process.

    Raises:
        TwinviewError: If the config is invalid, the directory is locked or holds a different run, memory runs out,
            or training diverges.
    """
    start_time = time.perf_counter()
    run = RunDirectory(parse_local_path("out", output_directory))
    device = hardware.select_device(device)
    with (
        init_distributed(device) as distributed,
        hardware.preserve_random_state(device),
        ExitStack() as lock_scope,
        _explain_memory_errors(),
    ):
        status, model = _open_run(method, dataset, run, device, distributed, lock_scope, extend)
        decoded = _decode_training_images(dataset, all_images, status, distributed)
        fingerprint = _compute_data_fingerprint(decoded, method, distributed)
        if not status.is_new:
            check_same_data(run, status.metadata, decoded, fingerprint)
        _check_image_count(decoded, distributed)
        if status.is_finished:
            logger.info(f"Run {run.path} is already finished.")
        else:
            metadata = replace(
                status.metadata,
                image_count=len(decoded),
                data_fingerprint=fingerprint,
                preparation_seconds=time.perf_counter() - start_time,
            )
            session = TrainingSession(run, metadata, model, decoded, distributed, status.is_new)
            _log_preparation(method, session)
            _train_model(method, session, log_callbacks, checkpoint_interval_seconds, status.is_extended)
    model.provenance = replace(model.provenance, name=str(run.path), run_directory=run.path.resolve())
    return TrainingResult(model, distributed.is_main_process)


def _open_run(
    method: TrainingMethod,
    dataset: ImageDataset,
    run: RunDirectory,
    device: torch.device,
    distributed: DistributedContext,
    lock_scope: ExitStack,
    extend: bool,
) -> tuple[_RunStatus, Encoder]:
    """Lock `run` until `lock_scope` exits, plan or restore it, and give every process the same model."""
    resources = ComputeResources(device, distributed.world_size)
    model: Encoder | None = None

    def open_on_main_process() -> _RunStatus:
        nonlocal model
        run.read_existing_metadata()  # This rejects a directory of unrelated files before a lock file is put there.
        lock_scope.enter_context(run.acquire_lock())
        existing_metadata = run.read_existing_metadata()
        extended_metadata = plan_extension(run, existing_metadata, method) if extend else None
        if existing_metadata is None:
            metadata, model = plan_run(method, compute_dataset_statistics(dataset), resources)
            return _RunStatus(metadata, is_new=True, is_finished=False)
        is_extended = extended_metadata is not None
        is_finished = run.model_path.exists() and not is_extended
        metadata, model = restore_run(run, extended_metadata or existing_metadata, method, resources, is_finished)
        image_paths = run.read_legacy_image_paths(existing_metadata, dataset)
        return _RunStatus(
            metadata, is_new=False, is_finished=is_finished, is_extended=is_extended, legacy_image_paths=image_paths
        )

    status = distributed.run_on_main_process(open_on_main_process)
    if model is None:
        model = Encoder(status.metadata.model_config, method.components.encoder).to(device)
    if distributed.world_size > 1:
        model.load_state_dict(distributed.run_on_main_process(lambda: copy_tensors_to_cpu(model.state_dict())))
    return status, model


def _decode_training_images(
    dataset: ImageDataset, all_images: ImageDataset | None, status: _RunStatus, distributed: DistributedContext
) -> DecodedDataset:
    """Decode `dataset`, or the subset that the run's `sample` field or its saved paths select."""
    recipe = status.metadata.recipe
    if recipe.sample is not None and recipe.sample < len(dataset):
        dataset = dataset.select_subset(sample_indices(len(dataset), recipe.sample, seed=recipe.seed, sort=True))
    if status.legacy_image_paths is not None:
        dataset = (all_images or dataset).select_paths(status.legacy_image_paths)
    return decode_across_processes(dataset, status.metadata.preprocessing, distributed)


def _compute_data_fingerprint(decoded: DecodedDataset, method: TrainingMethod, distributed: DistributedContext) -> str:
    """Hash the images with the labels or groups that the method uses, and check that all processes agree."""
    dataset = decoded.images
    fingerprint = decoded.compute_fingerprint(dataset.labels if method.uses_labels else dataset.groups)
    if distributed.all_reduce_any(fingerprint != distributed.broadcast_object(fingerprint)):
        raise TwinviewError(
            f"The processes do not all see the same images in {dataset.name}. Copy the dataset to each node again."
        )
    return fingerprint


def _check_image_count(decoded: DecodedDataset, distributed: DistributedContext) -> None:
    min_image_count = max(MIN_BATCH_SIZE, distributed.world_size)
    if len(decoded) < min_image_count:
        raise TwinviewError(
            f"Training needs at least {min_image_count} images, and {decoded.images.name} has {len(decoded)}."
        )


def _log_preparation(method: TrainingMethod, session: TrainingSession) -> None:
    precision = session.recipe.precision if method.runs_backbone(session.recipe) else session.model.default_precision
    location = hardware.describe_device(session.model.device)
    if session.distributed.world_size > 1:
        location += f", in each of {session.distributed.world_size} processes"
    logger.info(
        f"Prepared {format_count(len(session.decoded), 'image')} in {session.metadata.preparation_seconds:.1f} s. "
        f"Using {precision} on {location}."
    )


def _train_model(
    method: TrainingMethod,
    session: TrainingSession,
    log_callbacks: Sequence[MetricsCallback],
    checkpoint_interval_seconds: float | None,
    is_extended: bool,
) -> None:
    """Train for the steps that the run still lacks, and save the finished model."""
    run = session.run
    model = session.model
    recipe = session.recipe
    distributed = session.distributed

    if session.is_new and distributed.is_main_process:  # `on_train_start` may take minutes, so the reasons precede it.
        for reason in session.metadata.config_reasons:
            logger.info(reason)
    if session.is_new and method.starts_from_random_weights(recipe):
        init_weights_from_data(model, session.decoded, recipe)
    torch.default_generator.manual_seed(recipe.seed)
    method.on_train_start(session)
    monitors: list[Monitor | None] = []  # It stays in the main process, and the others learn only of an error.
    distributed.run_on_main_process(lambda: monitors.append(method.build_monitor(session)))
    trainer = Trainer(model, method.build_objective(session), method.build_loader(session), recipe, distributed)
    if not session.is_new and (checkpoint := distributed.run_on_main_process(run.read_checkpoint)):
        trainer.load_checkpoint(checkpoint)
    if is_extended:
        trainer.extend_schedule()
        distributed.run_on_main_process(lambda: _begin_extension(session, trainer))
    distributed.run_on_main_process(lambda: _write_initial_files(method, session, trainer))

    if distributed.is_main_process:
        metrics_logger = MetricsLogger(run, session.metadata, log_callbacks)
        # `on_train_start` may have completed the model's config, which a checkpoint needs to predict and to resume.
        metadata = replace(session.metadata, model_config=model.spec)
        trainer.fit(metrics_logger, Checkpointer(run, metadata, checkpoint_interval_seconds), *monitors)
    else:
        trainer.fit()

    training_data = distributed.run_on_main_process(run.read_provenance)
    model.provenance = replace(model.provenance, run_directory=run.path.resolve(), training_data=training_data)
    method.on_train_end(session)
    distributed.run_on_main_process(lambda: _write_final_files(session, trainer))


def _begin_extension(session: TrainingSession, trainer: Trainer) -> None:
    """Save the longer schedule. The model is renamed first, so that no crash leaves it as that of the new length."""
    archive_finished_model(session.run, trainer.step)
    trainer.save_checkpoint(Checkpointer(session.run, session.metadata, None))


def _write_initial_files(method: TrainingMethod, session: TrainingSession, trainer: Trainer) -> None:
    run = session.run
    run.write_metadata(replace(session.metadata, total_steps=trainer.schedule.steps))
    run.truncate_metrics(trainer.step)  # Steps after the last checkpoint are trained, and logged, again.
    if session.is_new:
        run.write_manifest(session.decoded, include_labels=method.uses_labels)
        save_encoder(session.model, run.initial_model_path)


def _write_final_files(session: TrainingSession, trainer: Trainer) -> None:
    run = session.run
    training_seconds = trainer.get_elapsed_seconds()
    run.write_metadata(replace(session.metadata, total_steps=trainer.step, training_seconds=training_seconds))
    save_encoder(session.model, run.model_path)
    _, previous_checkpoint_path = run.checkpoint_paths
    previous_checkpoint_path.unlink(missing_ok=True)
    if trainer.step:
        logger.info(
            f"Trained for {format_count(trainer.step, 'step')} in {training_seconds:.1f} s. Saved to {run.path}."
        )


@contextmanager
def _explain_memory_errors() -> Iterator[None]:
    """Replace an out-of-memory error by one that names the remedy."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not hardware.is_out_of_memory(error):
            raise
        raise TwinviewError(
            f"Out of memory. Repeat the command with a small chunk size, such as {format_parameter('chunk_size', 64)}. "
            "The batch size stays the same, and training resumes from the last checkpoint."
        ) from error

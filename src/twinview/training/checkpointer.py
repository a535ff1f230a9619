"""Periodic checkpoints of a training run."""

import time
from dataclasses import replace

import torch

from twinview.checkpoint.metadata import RunMetadata, TrainerState
from twinview.checkpoint.run_directory import RunDirectory
from twinview.checkpoint.serialization import has_no_nan_or_posinf
from twinview.models.state_dict import StateDict
from twinview.optim.lr_scheduler import TrainingSchedule
from twinview.training.diagnostics import create_divergence_error

# The default interval equals the time trained so far, within these limits, so short runs are saved early and long
# ones rarely.
MIN_INTERVAL_SECONDS = 5.0
MAX_INTERVAL_SECONDS = 120.0
MAX_SAVE_TIME_FRACTION = 0.02  # With a large model or a slow disk, the default interval grows to meet this overhead.


class Checkpointer:
    """Decides when a checkpoint is due, and writes it. Only the main process has one.

    Args:
        run: The directory to write to.
        metadata: The run's metadata, which is saved again with each checkpoint's total step count.
        interval_seconds: Time between checkpoints, or None for an interval that grows during the run.
    """

    def __init__(self, run: RunDirectory, metadata: RunMetadata, interval_seconds: float | None) -> None:
        self._run = run
        self._metadata = metadata
        self._interval_seconds = interval_seconds
        self._start_time = time.perf_counter()
        self._last_save_time = self._start_time
        self._last_save_seconds = 0.0

    def is_due(self) -> bool:
        """Return whether the interval has passed since the last checkpoint, or since the start."""
        interval_seconds = self._interval_seconds or self._compute_default_interval()
        return time.perf_counter() - self._last_save_time >= interval_seconds

    def save_checkpoint(self, tensors: StateDict, trainer_state: TrainerState[TrainingSchedule]) -> None:
        """Write a checkpoint.

        Args:
            tensors: The state of the model, the objective and the optimizers.
            trainer_state: The step, schedule and loss scale from which training would resume.

        Raises:
            DivergenceError: If a tensor is not finite. Nothing is written, so the previous checkpoint remains usable.
        """
        save_start_time = time.perf_counter()
        if not torch.stack([has_no_nan_or_posinf(tensor) for tensor in tensors.values()]).all():
            raise create_divergence_error("A weight or optimizer state", trainer_state.step, self._metadata.recipe)
        self._run.save_checkpoint(tensors, self._metadata.model_config, trainer_state)
        self._run.write_metadata(replace(self._metadata, total_steps=trainer_state.schedule.steps))
        self._last_save_time = time.perf_counter()
        self._last_save_seconds = self._last_save_time - save_start_time

    def _compute_default_interval(self) -> float:
        trained_seconds = self._last_save_time - self._start_time
        interval_seconds = min(max(MIN_INTERVAL_SECONDS, trained_seconds), MAX_INTERVAL_SECONDS)
        return max(interval_seconds, self._last_save_seconds / MAX_SAVE_TIME_FRACTION)

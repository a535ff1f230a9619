"""The training loop, which every training method uses."""

import math
import time
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from twinview.checkpoint.metadata import MetricsRecord, TrainerState
from twinview.checkpoint.serialization import Checkpoint, copy_tensors_to_cpu
from twinview.config.recipe import Recipe
from twinview.distributed.process_group import SINGLE_PROCESS, DistributedContext
from twinview.errors import TwinviewError, format_parameter
from twinview.models.encoder import Encoder
from twinview.models.state_dict import StateDict
from twinview.optim.lr_scheduler import ACCELERATOR_LOG_INTERVAL_SECONDS, CPU_LOG_INTERVAL_SECONDS, TrainingSchedule
from twinview.training import profiling
from twinview.training.batch_loader import BatchLoader
from twinview.training.checkpointer import Checkpointer
from twinview.training.diagnostics import create_divergence_error
from twinview.training.method import Monitor
from twinview.training.metrics_logger import MetricsLogger
from twinview.training.objectives.base import Objective
from twinview.training.throughput import INITIAL_TIMED_STEP_COUNT, ThroughputMeter
from twinview.training.train_step import MIN_VIEWS_PER_CHUNK, TrainStep
from twinview.training.training_module import TrainingModule, preserve_buffers
from twinview.training.verification import StepResult
from twinview.utils import hardware
from twinview.utils.logging import logger
from twinview.utils.progress import track_progress
from twinview.utils.signals import defer_termination_signals

MIN_SECONDS_FOR_COMPILATION = 200  # Compilation takes up to a minute, which a shorter run would not recover.
CACHED_FEATURE_STEP_SECONDS = 0.01  # Estimated duration of a step that runs only the adapter's head.
MAX_MONITOR_IMAGE_COUNT = 256  # Limits the cost of the monitor metrics to about that of a step.
MONITOR_VIEW_COUNT = 2  # The monitor metrics compare each view with one positive.
# Recalibration runs no backward pass, so this many batches cost about one training step.
RECALIBRATION_BATCH_COUNT = 3


class Trainer:
    """Minimizes an objective on the batches of a loader. The time budget starts when the trainer is created.

    Args:
        encoder: The model to train in place, on its training device.
        objective: The loss. It is moved to the encoder's device.
        loader: The source of batches.
        recipe: Gives the length of training, the optimizer and the precision.
        distributed: The processes among which each batch is divided.

    Attributes:
        step: Number of completed steps, including those from before a resume.
        schedule: The current schedule. With a time budget, it is revised from the measured speed.
        start_time: The `time.perf_counter` value from which the training time is counted.
    """

    def __init__(
        self,
        encoder: Encoder,
        objective: Objective,
        loader: BatchLoader,
        recipe: Recipe,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self.start_time = time.perf_counter()
        self.encoder = encoder
        self.objective = objective
        self.loader = loader
        self.recipe = recipe
        self.distributed = distributed
        self.step = 0
        self.module = TrainingModule(encoder, recipe.freeze, loader.yields_features)

        # The estimate depends on the hardware, which may differ between nodes, so the main process's plan is used.
        step_seconds = self._estimate_step_seconds()
        self.schedule = distributed.broadcast_object(self._create_schedule(step_seconds))
        self._planned_schedule = self.schedule
        expected_seconds = recipe.time or self.schedule.steps * step_seconds
        self._is_long_run = distributed.broadcast_object(expected_seconds >= MIN_SECONDS_FOR_COMPILATION)

        objective.to(encoder.device)
        self.train_step = TrainStep(self.module, objective, loader, recipe, distributed, self._is_long_run)
        self._monitor_views: Tensor | None = None

    def get_elapsed_seconds(self) -> float:
        """Return the training time so far, including the time before a resume."""
        return time.perf_counter() - self.start_time

    def fit(
        self,
        metrics_logger: MetricsLogger | None = None,
        checkpointer: Checkpointer | None = None,
        monitor: Monitor | None = None,
    ) -> Encoder:
        """Train to the end of the schedule.

        Args:
            metrics_logger: Receives the metrics. Pass it in the main process only.
            checkpointer: Saves periodically, after the last step, and on SIGINT or SIGTERM. Pass it in the main
                process only.
            monitor: Adds metrics to each record that `metrics_logger` receives.

        Returns:
            The trained encoder, in evaluation mode.

        Raises:
            DivergenceError: If the loss or the weights become NaN or infinite.
            KeyboardInterrupt: After SIGINT, once the current step is complete and saved.
            SystemExit: Likewise after SIGTERM, or if another process has received either signal.
        """
        first_step = self.step
        if first_step == 0:
            self._broadcast_tensors(self.train_step.get_state())
        meter = ThroughputMeter(self.get_elapsed_seconds, first_step)
        batches = self.loader.iterate_batches(first_step, self.train_step.local_slice, self.encoder.device)
        self.module.train()
        with (
            hardware.enable_fast_cuda_kernels(self.encoder.device, autotune=self._is_long_run),
            defer_termination_signals() as stop_exceptions,
            track_progress("Training") as report_progress,
            closing(batches),
            closing(self.train_step),
        ):
            while self.step < self.schedule.steps:
                with meter.measure_data_wait():
                    batch = next(batches)
                self._update_view_size(meter)
                learning_rate = self.schedule.get_learning_rate(self.recipe, self.step)
                is_warming_up = self.train_step.is_warming_up
                result = self.train_step(self.step, batch, learning_rate, self.schedule.get_progress(self.step))
                self.step += 1

                is_initial_step = self.step - first_step <= INITIAL_TIMED_STEP_COUNT
                if is_warming_up or is_initial_step or self.schedule.is_log_step(self.step):
                    self._check_loss(result.loss)  # This waits for the device, so the timing below is accurate.
                    self._update_schedule(meter, is_warming_up)
                if metrics_logger and self.schedule.is_log_step(self.step):
                    metrics = self._compute_metrics(result, learning_rate, meter)
                    if monitor:
                        metrics |= monitor(self.module, metrics, self.step == self.schedule.steps)
                    metrics_logger.log_metrics(metrics, self.schedule)

                should_stop = self.distributed.all_reduce_any(bool(stop_exceptions))
                if metrics_logger:
                    report_progress(self.schedule.get_progress(self.step), metrics_logger.status_line)
                if checkpointer and (should_stop or self.step == self.schedule.steps or checkpointer.is_due()):
                    self.save_checkpoint(checkpointer)
                if should_stop:
                    # torchrun kills the main process when another one exits, so all wait for its checkpoint.
                    self.distributed.barrier()
                    logger.warning(f"Stopped at step {self.step:,} and saved. Run the same command again to resume.")
                    raise stop_exceptions[0] if stop_exceptions else SystemExit(1)
        if self.recipe.refit_bn:
            self._recalibrate_batch_norm()
        self.encoder.zero_grad()
        return self.encoder.eval()

    @torch.no_grad()
    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Restore the weights, optimizer state, step, schedule and training time.

        Args:
            checkpoint: A training checkpoint of the same run.

        Raises:
            TwinviewError: If a tensor is missing from the checkpoint or has a different shape.
        """
        for name, tensor in self.train_step.get_state().items():
            if name not in checkpoint.tensors or checkpoint.tensors[name].shape != tensor.shape:
                raise TwinviewError(
                    f"Checkpoint {checkpoint.path} does not match this run: it has no tensor {name} of shape "
                    f"{tuple(tensor.shape)}. Set {format_parameter('out')} to another directory."
                )
            tensor.copy_(checkpoint.tensors[name])
        state = checkpoint.read_trainer_state(self.schedule)
        self.step = state.step
        self.start_time -= state.elapsed_seconds
        self.schedule = state.schedule
        if state.scaler_state:
            self.train_step.scaler.load_state_dict(state.scaler_state)
        logger.info(f"Resuming at step {self.step:,}.")

    def save_checkpoint(self, checkpointer: Checkpointer) -> None:
        """Save the state from which training would resume.

        Args:
            checkpointer: Writes the file.
        """
        state = TrainerState(self.step, self.get_elapsed_seconds(), self.schedule, self.train_step.scaler.state_dict())
        checkpointer.save_checkpoint(self.train_step.get_state(), state)

    def extend_schedule(self) -> None:
        """Replace a checkpoint's schedule by that of a run of the recipe's length, from the current step on.

        Raises:
            TwinviewError: If the run has already reached that length.
        """
        elapsed_seconds = self.distributed.broadcast_object(self.get_elapsed_seconds())
        schedule = self._planned_schedule.continue_from(self.step, elapsed_seconds, self.recipe.time)
        if schedule.steps <= self.step:
            raise TwinviewError(
                f"{format_parameter('extend', True)} takes the run's new total length, which must exceed its current "
                f"{self.step:,} steps, {self.step / self.loader.steps_per_epoch:.3g} epochs or {elapsed_seconds:.0f} s."
            )
        self.schedule = schedule

    def _estimate_step_seconds(self) -> float:
        if self.loader.yields_features:
            return CACHED_FEATURE_STEP_SECONDS
        local_view_count = (
            int(self.recipe.equivalent_view_count * self.loader.batch_size) // self.distributed.world_size
        )
        return profiling.estimate_step_seconds(self.encoder, self.recipe, local_view_count)

    def _create_schedule(self, step_seconds: float) -> TrainingSchedule:
        is_cpu = self.encoder.device.type == "cpu"
        log_interval_seconds = CPU_LOG_INTERVAL_SECONDS if is_cpu else ACCELERATOR_LOG_INTERVAL_SECONDS
        return TrainingSchedule.from_recipe(
            self.recipe, self.loader.batch_size, self.loader.steps_per_epoch, step_seconds, log_interval_seconds
        )

    def _update_view_size(self, meter: ThroughputMeter) -> None:
        view_size = self.recipe.get_view_size(self.schedule.get_progress(self.step))
        if view_size != self.loader.view_size:
            self.loader.view_size = view_size
            meter.reset_window(self.step)

    def _check_loss(self, loss: Tensor) -> None:
        if not math.isfinite(float(loss)):
            raise create_divergence_error("The loss", self.step, self.recipe)

    def _update_schedule(self, meter: ThroughputMeter, was_warming_up: bool) -> None:
        """Time the step that has just completed, and fit the schedule to the time budget, if there is one."""
        meter.record_step(self.step)
        if was_warming_up:
            # A schedule revised from the duration of compilation would skip the learning rate warmup.
            meter.reset_window(self.step)
        elif self.recipe.time:
            schedule = self.schedule.fit_time_budget(
                self.recipe.time, self.step, self.get_elapsed_seconds(), meter.estimate_step_seconds()
            )
            self.schedule = self.distributed.broadcast_object(schedule)

    @torch.no_grad()
    def _compute_metrics(self, result: StepResult, learning_rate: float, meter: ThroughputMeter) -> MetricsRecord:
        return {
            "step": self.step,
            "epoch": self.step / self.loader.steps_per_epoch,
            "lr": learning_rate,
            "loss": float(result.loss),
            **meter.finish_interval(self.step, self.recipe.total_view_count * self.loader.batch_size),
            "weight_norm": self.module.compute_weight_norm(),
            **self.objective.compute_step_metrics(result.batch),
            **self._compute_monitor_metrics(),
        }

    @torch.no_grad()
    def _compute_monitor_metrics(self) -> MetricsRecord:
        can_monitor = self.objective.has_monitor_metrics and not self.loader.yields_features
        if not (can_monitor and self.schedule.is_monitor_step(self.step)):
            return {}
        if self._monitor_views is None:
            image_count = min(MAX_MONITOR_IMAGE_COUNT, self.train_step.views_per_chunk // MONITOR_VIEW_COUNT)
            indices = self.loader.get_sample_indices(max(2, image_count))  # An image needs at least one negative.
            self._monitor_views = self.loader.create_sample_views(indices, MONITOR_VIEW_COUNT, self.encoder.device)
        # Batch norm uses the sample's statistics, as in training, because the running statistics lag the weights.
        with preserve_buffers(self.encoder), hardware.autocast(self.encoder.device, self.train_step.precision):
            return self.objective.compute_monitor_metrics(self.encoder, self._monitor_views)

    def _recalibrate_batch_norm(self) -> None:
        if self.distributed.is_main_process:
            device = self.encoder.device
            image_size = self.recipe.image_size
            # A batch with as many pixels as a training chunk is known to fit in memory.
            pixels_per_chunk = self.train_step.views_per_chunk * self.recipe.training_size**2
            batch_size = max(MIN_VIEWS_PER_CHUNK, pixels_per_chunk // image_size**2)
            indices = self.loader.get_sample_indices(RECALIBRATION_BATCH_COUNT * batch_size)
            batches = (
                self.loader.create_evaluation_views(batch_indices, image_size).to(device)
                for batch_indices in np.array_split(indices, max(1, len(indices) // batch_size))
            )
            with hardware.autocast(device, self.train_step.precision):
                self.module.recalibrate_batch_norm(batches)
        self._broadcast_tensors(self.encoder.state_dict())

    @torch.no_grad()
    def _broadcast_tensors(self, tensors: StateDict) -> None:
        """Overwrite `tensors` in every process with the values of the main process."""
        if self.distributed.world_size == 1:
            return
        for name, value in self.distributed.run_on_main_process(lambda: copy_tensors_to_cpu(tensors)).items():
            tensors[name].copy_(value)

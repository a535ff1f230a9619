"""The number of training steps, and the learning rate at each one."""

import math
from dataclasses import dataclass, replace

from twinview.config.recipe import Recipe
from twinview.config.schema import OptimizerConfig

LINEAR_SCALING_BATCH_SIZE = 256  # The SimCLR paper's linear scaling rule is lr * batch_size / 256.
# The trapezoid schedule holds the peak learning rate, then decays linearly over this final fraction of training.
TRAPEZOID_DECAY_FRACTION = 0.6
PROGRESS_TOLERANCE = 1e-12  # Keeps rounding error from delaying a drop of the step schedule by one step.

# Warmup takes at most one part in this many of the steps. With a time budget the step count is only an estimate,
# so the limit is stricter.
WARMUP_LIMIT_DIVISOR = 2
TIMED_WARMUP_LIMIT_DIVISOR = 5

# Batch norm recalibration and saving take about this many steps' time. It is reserved out of a time budget, up to
# one part in FINALIZATION_LIMIT_DIVISOR.
FINALIZATION_STEP_COUNT = 4
FINALIZATION_LIMIT_DIVISOR = 20
# A schedule whose predicted end is within this fraction of the time budget is not revised, so that timing noise does
# not change it at every log step.
MAX_TIME_ERROR_FRACTION = 0.015

# Logging empties an accelerator's queue and costs several of its steps, so it is less frequent there.
CPU_LOG_INTERVAL_SECONDS = 0.3
ACCELERATOR_LOG_INTERVAL_SECONDS = 1.0
MIN_LOG_INTERVAL_STEPS = 10  # Bounds the overhead of logging, unless that would leave fewer than MIN_LOG_COUNT records.
MIN_LOG_COUNT = 20  # Short runs still get enough records for a loss curve.
MAX_LOG_COUNT = 2000  # Bounds the size of the metrics file of a long run.
# Monitor metrics take about as long as a step, so this interval keeps them near 2% of the training time.
MIN_MONITOR_INTERVAL_STEPS = 60
MIN_MONITOR_INTERVAL_LOGS = 3


@dataclass(frozen=True)
class TrainingSchedule:
    """The learning rate and the logging steps as functions of the step number, so that resuming is exact.

    Attributes:
        steps: Total number of optimizer steps.
        warmup_steps: Steps over which the learning rate rises linearly from 0.
        steps_per_epoch: Batches in one pass over the dataset.
        log_interval_steps: Steps between two metrics records.
        peak_lr: The learning rate at the end of warmup.
        revision_step: The step at which `fit_time_budget` last changed `steps`.
        revision_progress: The progress at `revision_step`. From there it rises linearly to 1 at the last step.
    """

    steps: int
    warmup_steps: int
    steps_per_epoch: int
    log_interval_steps: int
    peak_lr: float
    revision_step: int = 0
    revision_progress: float = 0.0

    @classmethod
    def from_recipe(
        cls,
        recipe: Recipe,
        batch_size: int,
        steps_per_epoch: int,
        step_seconds: float,
        log_interval_seconds: float = CPU_LOG_INTERVAL_SECONDS,
    ) -> TrainingSchedule:
        """Create the initial schedule.

        Args:
            recipe: Gives the length in steps, epochs or seconds, the warmup and the base learning rate.
            batch_size: Images per step over all processes, for learning rate scaling.
            steps_per_epoch: Batches in one pass over the dataset.
            step_seconds: Estimated duration of a step, which converts times to step counts.
            log_interval_seconds: Target time between two metrics records.

        Returns:
            A schedule that has not been revised.
        """
        steps = _compute_step_count(recipe, steps_per_epoch, step_seconds)
        log_interval = max(MIN_LOG_INTERVAL_STEPS, round(log_interval_seconds / step_seconds), steps // MAX_LOG_COUNT)
        return cls(
            steps=steps,
            warmup_steps=_compute_warmup_steps(recipe, steps, steps_per_epoch),
            steps_per_epoch=steps_per_epoch,
            log_interval_steps=max(1, min(log_interval, steps // MIN_LOG_COUNT)),
            peak_lr=_scale_learning_rate(recipe, batch_size),
        )

    def is_log_step(self, step: int) -> bool:
        """Check whether a metrics record is due.

        Args:
            step: Number of completed steps.

        Returns:
            True after the first step, the last step, and every `log_interval_steps` steps.
        """
        return step in (1, self.steps) or step % self.log_interval_steps == 0

    def is_monitor_step(self, step: int) -> bool:
        """Check whether a metrics record should include the more expensive monitor metrics.

        Args:
            step: Number of completed steps.

        Returns:
            True for a subset of the log steps that includes the first and the last.
        """
        interval_logs = math.ceil(max(MIN_MONITOR_INTERVAL_STEPS / self.log_interval_steps, MIN_MONITOR_INTERVAL_LOGS))
        return step in (1, self.steps) or step % (interval_logs * self.log_interval_steps) == 0

    def get_progress(self, step: int) -> float:
        """Compute how much of training is complete.

        Args:
            step: Number of completed steps.

        Returns:
            A fraction from 0 to 1. After a revision for a time budget, it follows the time used.
        """
        fraction_since_revision = (step - self.revision_step) / max(1, self.steps - self.revision_step)
        return self.revision_progress + (1 - self.revision_progress) * fraction_since_revision

    def get_learning_rate(self, config: OptimizerConfig, step: int) -> float:
        """Compute the learning rate of one step.

        Args:
            config: Gives the shape of the decay after warmup.
            step: Zero-based step number.

        Returns:
            A value between 0 and `peak_lr`.
        """
        warmup_steps = min(self.warmup_steps, self.steps // WARMUP_LIMIT_DIVISOR)
        if step < warmup_steps:
            return self.peak_lr * step / warmup_steps
        if config.lr_per_epoch:
            step -= step % self.steps_per_epoch
        return self.peak_lr * _compute_decay_factor(config, self.get_progress(step), warmup_steps / self.steps)

    def continue_from(self, step: int, elapsed_seconds: float, budget_seconds: float | None) -> TrainingSchedule:
        """Enter this schedule part way, as an extended run does. Warmup is not repeated.

        Args:
            step: Number of completed steps.
            elapsed_seconds: Time that those steps took.
            budget_seconds: The new total time, or None if the length is in steps or epochs.

        Returns:
            A schedule with the learning rate that an uninterrupted run of this length has at that point.
        """
        schedule = replace(self, warmup_steps=min(self.warmup_steps, step))
        if budget_seconds is None:
            return schedule
        progress = elapsed_seconds / budget_seconds
        return replace(schedule, steps=int(step / progress), revision_step=step, revision_progress=progress)

    def fit_time_budget(
        self, budget_seconds: float, step: int, elapsed_seconds: float, step_seconds: float
    ) -> TrainingSchedule:
        """Revise the step count so that training ends within a time budget.

        Args:
            budget_seconds: Total time allowed for training.
            step: Number of completed steps.
            elapsed_seconds: Time that those steps took.
            step_seconds: Measured duration of a step.

        Returns:
            This schedule if it ends on time at the measured speed, or else a revised copy that does.
        """
        reserved_seconds = min(FINALIZATION_STEP_COUNT * step_seconds, budget_seconds / FINALIZATION_LIMIT_DIVISOR)
        usable_seconds = budget_seconds - reserved_seconds
        predicted_seconds = elapsed_seconds + (self.steps - step) * step_seconds
        if abs(predicted_seconds - usable_seconds) <= MAX_TIME_ERROR_FRACTION * budget_seconds:
            return self
        steps = step + max(0, round((usable_seconds - elapsed_seconds) / step_seconds))
        # Warmup keeps its fraction of the steps, but a warmup that has ended does not start again.
        warmup_steps = round(self.warmup_steps * steps / self.steps)
        is_in_warmup = step < self.warmup_steps
        return replace(
            self,
            steps=steps,
            warmup_steps=max(warmup_steps, step) if is_in_warmup else min(warmup_steps, step),
            revision_step=step,
            revision_progress=min(1, elapsed_seconds / usable_seconds),
        )


def _compute_step_count(recipe: Recipe, steps_per_epoch: int, step_seconds: float) -> int:
    if recipe.steps is not None:
        return recipe.steps
    if recipe.time:
        return max(1, round(recipe.time / step_seconds))
    return max(1, round((recipe.epochs or 1) * steps_per_epoch))


def _compute_warmup_steps(recipe: Recipe, steps: int, steps_per_epoch: int) -> int:
    if recipe.warmup_epochs is None:
        requested_steps = recipe.warmup_share * steps
    else:
        requested_steps = recipe.warmup_epochs * steps_per_epoch
    limit_divisor = TIMED_WARMUP_LIMIT_DIVISOR if recipe.time else WARMUP_LIMIT_DIVISOR
    return min(round(requested_steps), steps // limit_divisor)


def _scale_learning_rate(config: OptimizerConfig, batch_size: int) -> float:
    factors = {"none": 1, "linear": batch_size / LINEAR_SCALING_BATCH_SIZE, "sqrt": math.sqrt(batch_size)}
    return config.lr * factors[config.lr_scaling]


def _compute_decay_factor(config: OptimizerConfig, progress: float, warmup_fraction: float) -> float:
    """Compute the ratio of the learning rate to its peak, at a `progress` that is past warmup."""
    if config.schedule == "step":
        drop_count = sum(progress >= drop_progress - PROGRESS_TOLERANCE for drop_progress in config.lr_drops)
        return config.lr_drop_factor**drop_count
    if config.schedule == "cosine":
        factor = (1 + math.cos(math.pi * max(0, progress - warmup_fraction) / (1 - warmup_fraction))) / 2
    else:
        factor = min(1, (1 - progress) / TRAPEZOID_DECAY_FRACTION)
    return config.lr_floor + (1 - config.lr_floor) * factor

"""The division of `distill`'s time budget among the teacher's pass, the training steps and the student's passes."""

import time
from dataclasses import dataclass, field
from typing import Self

from twinview.config.layers import ConfigLayer, has_length
from twinview.data.statistics import DatasetStatistics
from twinview.feature_cache import compute_cached_fraction
from twinview.methods.distillation.student import PROJECTION_SAMPLE_SIZE
from twinview.models.embedding import decode_dataset
from twinview.models.encoder import Encoder
from twinview.training import profiling

DEFAULT_SECONDS = 300  # The budget if no length is given, which suits an interactive first run.
MAX_TEACHER_FRACTION = 0.5  # The teacher's pass must leave time to train on its result.
MIN_TRAINING_FRACTION = 0.1  # Training gets this much of the budget even if the other parts have overrun it.
OVERHEAD_SECONDS = 8  # Building the student, timing both models and saving.
# The student embeds the projection's sample before and after training, and about as many images again for calibration
# and comparison.
STUDENT_PASS_COUNT = 3
# The teacher embeds this many images even if that exceeds the budget, since a student learns little from fewer.
MIN_SAMPLE_SIZE = 200
MIN_LARGE_INPUT_SAMPLE_SIZE = 32  # The minimum for large inputs is lower, down to this count.
# Unless `sample` is set, this limit bounds the time of the pass and the memory of the targets.
MAX_SAMPLE_SIZE = 100_000


@dataclass(frozen=True)
class TimeBudget:
    """The wall-clock time for a whole `distill` call.

    Attributes:
        total_seconds: The length of the budget.
        start_time: The value of `time.perf_counter` when the call started.
    """

    total_seconds: float
    start_time: float = field(default_factory=time.perf_counter)

    @classmethod
    def from_overrides(cls, overrides: ConfigLayer) -> Self | None:
        """Start the clock.

        Args:
            overrides: The user's fields.

        Returns:
            None if the length is given in steps or epochs. No choice may then depend on a measured speed.
        """
        total_seconds = overrides.get("time") if has_length(overrides) else DEFAULT_SECONDS
        return None if total_seconds is None else cls(total_seconds)

    def count_affordable_images(self, teacher: Encoder, statistics: DatasetStatistics) -> int:
        """Estimate how many images the teacher can embed in its part of the budget.

        Args:
            teacher: The model to time. Images whose features are cached cost only their decoding.
            statistics: Statistics of the whole dataset.

        Returns:
            At least `MIN_SAMPLE_SIZE`, which is scaled down for a teacher with an anomaly detector and large inputs.
        """
        inference_seconds = profiling.measure_seconds_per_image(
            teacher, teacher.spec.image_size, teacher.default_precision
        )
        min_count = teacher.spec.scale_image_count(MIN_SAMPLE_SIZE, MIN_LARGE_INPUT_SAMPLE_SIZE)
        sample = decode_dataset(teacher, statistics.images.sample_subset(min_count))
        uncached_fraction = 1 - compute_cached_fraction(teacher, sample)
        seconds_per_image = inference_seconds * uncached_fraction + profiling.estimate_decoding_seconds(statistics)
        return max(min_count, int(MAX_TEACHER_FRACTION * self.total_seconds / seconds_per_image))

    def compute_training_seconds(self, student_seconds_per_image: float, image_count: int) -> float:
        """Compute the time that remains for the training steps.

        Args:
            student_seconds_per_image: The student's inference time, or 0 if it is negligible.
            image_count: The number of training images.

        Returns:
            The budget, less the time spent so far and the estimated time of the student's passes.
        """
        student_seconds = STUDENT_PASS_COUNT * min(image_count, PROJECTION_SAMPLE_SIZE) * student_seconds_per_image
        elapsed_seconds = time.perf_counter() - self.start_time
        remaining_seconds = self.total_seconds - elapsed_seconds - OVERHEAD_SECONDS - student_seconds
        return max(MIN_TRAINING_FRACTION * self.total_seconds, remaining_seconds)


def select_sample_size(
    teacher: Encoder, statistics: DatasetStatistics, overrides: ConfigLayer, budget: TimeBudget | None
) -> int:
    """Choose how many images the teacher embeds in a new run.

    Args:
        teacher: The model to distill.
        statistics: Statistics of the whole dataset.
        overrides: The user's fields. `sample` takes precedence over the budget.
        budget: The time budget, or None if there is none.

    Returns:
        A valid value for `Recipe.sample`.
    """
    requested_size = overrides.get("sample")
    sample_size = min(len(statistics.images), requested_size or MAX_SAMPLE_SIZE)
    if budget is not None and requested_size is None:
        sample_size = min(sample_size, budget.count_affordable_images(teacher, statistics))
    return max(2, sample_size)

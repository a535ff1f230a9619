"""Measurement of training speed."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

# The first steps are timed individually, since they may be far slower than the schedule's estimate.
INITIAL_TIMED_STEP_COUNT = 8
WINDOW_LENGTH = 20  # Timestamps in the moving average: enough to smooth noise, and few enough to follow the load.
# The first step includes one-time costs. Its duration is divided by this, so that it cannot end a run that has time
# for more steps.
FIRST_STEP_DURATION_DIVISOR = 10


class _Timestamp(NamedTuple):
    step: int
    seconds: float


class ThroughputMeter:
    """Measures the step duration over a moving window, and the throughput between two metrics records.

    Args:
        get_elapsed_seconds: Returns the training time so far.
        first_step: Number of steps that were complete when this process started training.
    """

    def __init__(self, get_elapsed_seconds: Callable[[], float], first_step: int) -> None:
        self._get_elapsed_seconds = get_elapsed_seconds
        self._first_step = first_step
        self._interval_start = _Timestamp(first_step, get_elapsed_seconds())
        self._data_wait_seconds = 0.0
        self._window = deque([self._interval_start], maxlen=WINDOW_LENGTH)

    @contextmanager
    def measure_data_wait(self) -> Iterator[None]:
        """Count the block's duration as time spent waiting for data."""
        start_time = time.perf_counter()
        yield
        self._data_wait_seconds += time.perf_counter() - start_time

    def record_step(self, step: int) -> None:
        """Add the current time to the window.

        Args:
            step: Number of steps that the device has completed.
        """
        # The first steps include kernel selection, compilation and capture, so they do not stay in the window.
        if step - self._first_step < INITIAL_TIMED_STEP_COUNT - 1:
            self._window = deque([self._window[-1]], maxlen=WINDOW_LENGTH)
        self._window.append(_Timestamp(step, self._get_elapsed_seconds()))

    def reset_window(self, step: int) -> None:
        """Discard earlier timings, because they do not predict the duration of later steps.

        Args:
            step: Number of completed steps.
        """
        self._window = deque([_Timestamp(step, self._get_elapsed_seconds())], maxlen=WINDOW_LENGTH)

    def estimate_step_seconds(self) -> float:
        """Return the mean step duration over the window. At least one step must have been recorded in it."""
        oldest = self._window[0]
        newest = self._window[-1]
        step_seconds = (newest.seconds - oldest.seconds) / (newest.step - oldest.step)
        if oldest.step == self._first_step:
            return step_seconds / FIRST_STEP_DURATION_DIVISOR
        return step_seconds

    def finish_interval(self, step: int, views_per_step: int) -> dict[str, float]:
        """Compute the throughput since the previous call, and start the next interval.

        Args:
            step: Number of completed steps.
            views_per_step: Views in a batch, over all processes.

        Returns:
            The metrics "seconds" (training time so far), "views_per_second" and "data_wait" (a fraction of the time).
        """
        interval_end = _Timestamp(step, self._get_elapsed_seconds())
        duration_seconds = interval_end.seconds - self._interval_start.seconds
        metrics = {
            "seconds": interval_end.seconds,
            "views_per_second": (step - self._interval_start.step) * views_per_step / duration_seconds,
            "data_wait": self._data_wait_seconds / duration_seconds,
        }
        self._interval_start = interval_end
        self._data_wait_seconds = 0.0
        return metrics

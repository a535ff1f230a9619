"""The CPU cores and memory available to this process, and their management during a library call."""

import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from twinview.utils import allocator, openmp

CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
# The files with a container's memory limit, usage and statistics, for cgroup versions 2 and 1.
CGROUP_MEMORY_FILES = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)
# The kernel counts CPU time in units of 10 ms, so a much shorter interval would measure mostly rounding error.
LOAD_SAMPLE_INTERVAL_SECONDS = 0.25
# Reserving and releasing the heap takes milliseconds, which a call such as embedding one image would not recover.
HEAP_RESERVATION_DELAY_SECONDS = 0.1
# The time to reserve heap grows with its size. Buffers beyond this limit are mapped and unmapped as usual.
MAX_HEAP_RESERVATION_BYTES = 16 << 30
# Of the available memory. The kernel refuses to fork a process whose heap is larger than physical memory.
MAX_HEAP_RESERVATION_FRACTION = 0.5


@functools.cache
def get_core_count() -> int:
    """Return the number of usable cores, given the process's affinity and its container's CPU quota."""
    import joblib

    return int(joblib.cpu_count())


def get_available_memory_bytes() -> int:
    """Return the memory that can be allocated without swapping or exceeding the container's limit."""
    available_bytes = psutil.virtual_memory().available
    for filenames in CGROUP_MEMORY_FILES:
        # The files of the other cgroup version are missing, and an unlimited container's limit reads "max".
        with suppress(OSError, ValueError):
            limit, usage, statistics = ((CGROUP_DIRECTORY / filename).read_text() for filename in filenames)
            reclaimable_bytes = max(int(line.split()[1]) for line in statistics.splitlines() if "inactive_file" in line)
            available_bytes = min(available_bytes, int(limit) - int(usage) + reclaimable_bytes)
    return available_bytes


class _CpuUsageSample(NamedTuple):
    timestamp: float
    external_cpu_seconds: float  # Cumulative time that other processes have run on the cores of this one.
    core_count: int


def _sample_cpu_usage() -> _CpuUsageSample:
    core_times = psutil.cpu_times(percpu=True)
    core_indices = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(core_times))
    busy_seconds = sum(
        times.user + times.system + getattr(times, "nice", 0)
        for index, times in enumerate(core_times)
        if index in core_indices
    )
    return _CpuUsageSample(time.perf_counter(), busy_seconds - time.process_time(), len(core_indices))


class _LoadMonitor:
    """Measures how many cores other processes leave free. It outlives a call, so that short calls have an estimate."""

    def __init__(self) -> None:
        self._sample = _sample_cpu_usage()
        self._free_core_count = self._sample.core_count

    def get_free_core_count(self) -> int:
        """Return the latest estimate, after taking a new sample if one is due."""
        previous = self._sample
        if time.perf_counter() - previous.timestamp >= LOAD_SAMPLE_INTERVAL_SECONDS:
            current = _sample_cpu_usage()
            external_seconds = current.external_cpu_seconds - previous.external_cpu_seconds
            busy_core_count = round(external_seconds / (current.timestamp - previous.timestamp))
            self._free_core_count = current.core_count - busy_core_count
            self._sample = current
        return self._free_core_count


class _CallResources:
    """The spin limit and the heap reservation of one library call. Neither affects its results."""

    def __init__(self) -> None:
        self._start_time = time.perf_counter()
        self._spin_limit: ExitStack | None = None
        self._heap_reservation: ExitStack | None = None
        allocator.raise_mmap_threshold()

    def update(self) -> None:
        """Limit spin-waiting while cores are contended, and reserve heap once the call has lasted long enough."""
        thread_count = torch.get_num_threads()
        is_contended = thread_count > 1 and _load_monitor.get_free_core_count() < thread_count
        if is_contended and self._spin_limit is None:
            self._spin_limit = ExitStack()
            self._spin_limit.enter_context(openmp.limit_spin_waiting())
        elif not is_contended and self._spin_limit is not None:
            self._spin_limit.close()
            self._spin_limit = None

        if self._heap_reservation is None and time.perf_counter() - self._start_time >= HEAP_RESERVATION_DELAY_SECONDS:
            size_bytes = min(
                int(MAX_HEAP_RESERVATION_FRACTION * get_available_memory_bytes()), MAX_HEAP_RESERVATION_BYTES
            )
            self._heap_reservation = ExitStack()
            self._heap_reservation.enter_context(allocator.reserve_heap(size_bytes))

    def close(self) -> None:
        """Release both resources."""
        for resource in (self._spin_limit, self._heap_reservation):
            if resource is not None:
                resource.close()


class _ThreadState(threading.local):
    resources: _CallResources | None = None  # Set while the thread is inside a library call.


_load_monitor = _LoadMonitor()
_thread_state = _ThreadState()


def manage_cpu_resources[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a library entry point, so that it uses the CPU efficiently and then restores the process's state.

    The thread count determines the rounding of parallel reductions, so it stays fixed for the whole call. When other
    processes compete for the cores, only the way in which threads wait changes.

    Args:
        function: The entry point. Its loops should call `update_cpu_resources`.

    Returns:
        The wrapped function. A nested call shares the resources of the outermost one.
    """

    @functools.wraps(function)
    def call_with_resources(*args: P.args, **kwargs: P.kwargs) -> T:
        if _thread_state.resources is not None:
            return function(*args, **kwargs)
        with _limit_thread_count(), closing(_CallResources()) as resources:
            _thread_state.resources = resources
            try:
                resources.update()
                return function(*args, **kwargs)
            finally:
                _thread_state.resources = None

    return call_with_resources


def update_cpu_resources() -> None:
    """Adapt the current library call to the CPU load. It is cheap enough to call between any two batches."""
    # The losses call this too. torch.compile cannot trace the system calls, and would recompile as the load changes.
    if not torch.compiler.is_compiling() and _thread_state.resources is not None:
        _thread_state.resources.update()


@contextmanager
def _limit_thread_count() -> Iterator[None]:
    """Apply the container's CPU quota, which torch ignores, unless OMP_NUM_THREADS sets the thread count."""
    previous_count = torch.get_num_threads()
    if "OMP_NUM_THREADS" in os.environ or previous_count <= get_core_count():
        yield
        return
    torch.set_num_threads(get_core_count())
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)

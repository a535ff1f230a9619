"""The time and memory of the current process. It imports no package, so that a baseline's environment can use it."""

import os
import time
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def measure_seconds():
    """Yield a dict that holds the block's `wall` time and the process's `cpu` time once the block exits."""
    seconds = {}
    wall_start_time = time.perf_counter()
    cpu_start_time = time.process_time()
    yield seconds
    seconds["wall"] = time.perf_counter() - wall_start_time
    seconds["cpu"] = time.process_time() - cpu_start_time


def get_peak_memory_bytes():
    """Return the peak resident set size, on Linux. `ru_maxrss` would include the peak of the parent process."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(fields["VmHWM"].removesuffix("kB"))


def set_single_core_affinity():
    """Restrict the calling thread, and the threads and processes that it starts, to one core, on Linux."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

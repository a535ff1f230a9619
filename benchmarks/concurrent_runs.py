"""Time two `pretrain` commands that share the same cores: python benchmarks/concurrent_runs.py

Each process keeps its thread count, and only stops spin-waiting when the cores are contended. A slowdown of 2 means
that sharing costs nothing. The reference divides the cores by hand, with OMP_NUM_THREADS.
"""

import os
import subprocess
import sys
import time

from harness import ResultFile, create_temporary_directory, unpack_dataset

from twinview.utils.cpu import get_core_count

STEP_COUNT = 200
# The slowdown is relative to the fastest of this many single runs, since other load can only add time.
SINGLE_RUN_REPEAT_COUNT = 2


def time_concurrent_runs(process_count, step_count, thread_count=None):
    """Return the seconds until `process_count` simultaneous runs of the default recipe on EuroSAT have finished."""
    environment = os.environ.copy()
    if thread_count:
        environment["OMP_NUM_THREADS"] = str(thread_count)
    command = [sys.executable, "-m", "twinview", "pretrain", unpack_dataset("eurosat"), f"--steps={step_count}"]
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": environment}
    start_time = time.perf_counter()
    processes = [
        subprocess.Popen([*command, "--out", create_temporary_directory()], **options) for _ in range(process_count)
    ]
    exit_codes = [process.wait() for process in processes]
    if any(exit_codes):
        sys.exit(f"`twinview pretrain` failed with exit codes {exit_codes}.")
    return time.perf_counter() - start_time


def main():
    time_concurrent_runs(1, step_count=1)  # Fills the image cache.
    single_seconds = min(time_concurrent_runs(1, STEP_COUNT) for _ in range(SINGLE_RUN_REPEAT_COUNT))
    concurrent_seconds = time_concurrent_runs(2, STEP_COUNT)
    divided_cores_seconds = time_concurrent_runs(2, STEP_COUNT, thread_count=max(1, get_core_count() // 2))
    ResultFile("concurrent_runs").add_row(
        single_seconds=single_seconds,
        concurrent_seconds=concurrent_seconds,
        divided_cores_seconds=divided_cores_seconds,
        slowdown=concurrent_seconds / single_seconds,
    )


if __name__ == "__main__":
    main()

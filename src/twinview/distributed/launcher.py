"""The launcher that runs one command line in several processes on this machine.

torchrun also works, but it turns a worker's one-line error into pages of traceback.
"""

import math
import os
import platform
import subprocess
import sys
import time
from collections.abc import Sequence
from types import FrameType

import torch
from torch.distributed import TCPStore

from twinview.distributed.collectives import RESUME_ADVICE
from twinview.distributed.process_group import ERROR_REPORTED_KEY
from twinview.errors import TwinviewError, format_parameter
from twinview.utils import cpu, hardware
from twinview.utils.signals import handle_termination_signals

LOOPBACK_ADDRESS = "127.0.0.1"
# After one worker fails, the others notice at their next collective operation. Those that are busy, or blocked inside
# NCCL, are killed after this time.
SHUTDOWN_TIMEOUT_SECONDS = 5
POLL_INTERVAL_SECONDS = 0.1


def launch_workers(process_count: int, arguments: Sequence[str], device: str | None) -> int:
    """Run `python -m twinview` in several connected processes, and wait for them.

    Args:
        process_count: Number of workers.
        arguments: The command line of every worker.
        device: The command's `device` argument. Each worker needs its own accelerator, unless this is the CPU.

    Returns:
        The exit status of the lowest rank that failed (1 if a signal killed it), or 0 if all succeeded.

    Raises:
        TwinviewError: On Windows, if there are too few accelerators, or if a worker failed without a message.
    """
    _validate_process_count(process_count, device)
    store = TCPStore(LOOPBACK_ADDRESS, 0, is_master=True, wait_for_workers=False)
    command = [sys.executable, "-m", "twinview", *arguments]
    workers = [
        subprocess.Popen(command, env=_build_environment(rank, process_count, store.port))
        for rank in range(process_count)
    ]

    def forward_signal(signal_number: int, frame: FrameType | None) -> None:
        for worker in workers:
            worker.send_signal(signal_number)

    with handle_termination_signals(forward_signal):
        _wait_for_workers(workers, store)
    for worker in workers:
        if worker.returncode:
            return max(worker.returncode, 1)
    return 0


def _validate_process_count(process_count: int, device: str | None) -> None:
    argument = format_parameter("devices", process_count)
    if platform.system() == "Windows":
        raise TwinviewError(f"{argument} requires NCCL and POSIX signals, which Windows lacks. Use WSL 2, or omit it.")
    if hardware.select_device(device).type != "cpu" and process_count > torch.accelerator.device_count():
        raise TwinviewError(
            f"{argument} exceeds the number of accelerators in this machine, {torch.accelerator.device_count()}."
        )


def _build_environment(rank: int, process_count: int, store_port: int) -> dict[str, str]:
    """Return the environment that torchrun would give a worker. The user's OMP_NUM_THREADS takes precedence."""
    return {
        "OMP_NUM_THREADS": str(max(1, cpu.get_core_count() // process_count)),
        **os.environ,
        "MASTER_ADDR": LOOPBACK_ADDRESS,
        "MASTER_PORT": str(store_port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(process_count),
        "LOCAL_WORLD_SIZE": str(process_count),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
    }


def _wait_for_workers(workers: Sequence[subprocess.Popen[bytes]], store: TCPStore) -> None:
    deadline = math.inf
    while True:
        exit_statuses = [worker.poll() for worker in workers]
        if None not in exit_statuses:
            return
        if any(exit_statuses):
            deadline = min(deadline, time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS)
        if time.monotonic() > deadline:
            for worker in workers:
                worker.kill()
                worker.wait()
            if store.check([ERROR_REPORTED_KEY]):
                return
            raise TwinviewError(
                f"A process failed, and the others were killed after {SHUTDOWN_TIMEOUT_SECONDS} s. {RESUME_ADVICE}"
            )
        time.sleep(POLL_INTERVAL_SECONDS)

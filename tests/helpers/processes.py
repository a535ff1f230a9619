"""Helpers that run twinview in separate processes."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from helpers.forked_process import ForkedProcess
from helpers.synthetic_data import QUICK_SETTINGS

from twinview.checkpoint.run_directory import RunDirectory

TESTS_DIRECTORY = Path(__file__).parents[1]
TIMEOUT_SECONDS = 400
POLL_INTERVAL_SECONDS = 0.01
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
TORCHRUN = (
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
)


def create_environment(*import_directories):
    """Return an environment with one thread, in which `helpers` and `import_directories` are importable."""
    paths = [*import_directories, os.environ.get("PYTHONPATH"), TESTS_DIRECTORY]
    return os.environ | ONE_THREAD | {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}


def run_helper_module(name, *arguments, environment=None):
    """Run `helpers.NAME` in a new interpreter, assert that it succeeds, and return its `stdout` and `stderr`."""
    result = subprocess.run(
        [sys.executable, "-m", f"helpers.{name}", *map(str, arguments)],
        env=environment or create_environment(),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert result.returncode == 0, result.stderr
    return result


def run_ranks(program, *arguments, process_count=2):
    """Run a module or a script in each rank of a job, with torchrun's variables, and return rank 0's output."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, free_port = server.getsockname()
    job_variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port)}
    job_variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(process_count))
    processes = [
        ForkedProcess(program, arguments, create_environment() | job_variables | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in map(str, range(process_count))
    ]
    main_output, *_ = [wait_for_exit(process) for process in processes]
    return main_output


def build_pretrain_arguments(data, output_directory, **settings):
    """Return the command line of a small pretraining run on the CPU."""
    settings = {name: value for name, value in (QUICK_SETTINGS | settings).items() if name != "report"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    return ["pretrain", str(data), "--out", str(output_directory), "--no-report", "--device=cpu", *flags]


def start_cli(arguments, setup_code="", launcher=None, environment=None):
    """Start the command line in a new process. `setup_code` is Python source that runs first, to inject a fault."""
    environment = environment or create_environment()
    if launcher is None:
        return ForkedProcess("twinview", arguments, environment, setup_code)
    command = [*launcher, "-m", "twinview", *arguments]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_for_exit(process, expected_status=0):
    """Assert that `process` exits with `expected_status`, and return its stdout and stderr."""
    stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == expected_status, stderr
    return stdout, stderr


def wait_for_step(process, run_directory, step):
    """Block until the training `process` has logged `step` or a later one."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not any(record["step"] >= step for record in RunDirectory(run_directory).read_metrics()):
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, f"step {step} was not reached in {TIMEOUT_SECONDS} s"
        time.sleep(POLL_INTERVAL_SECONDS)

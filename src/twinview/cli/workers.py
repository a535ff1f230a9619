"""The `--devices` flag of the commands that divide their work among processes."""

import os
import sys

from twinview.config.types import PositiveInt
from twinview.utils.validation import validate_argument


def launch_workers_if_requested(process_count: int, device: str | None) -> None:
    """For more than one process, run this command line in each of them, and exit with their status.

    Args:
        process_count: The value of `--devices`.
        device: The value of `--device`.
    """
    is_worker = "RANK" in os.environ
    if validate_argument("devices", process_count, PositiveInt) > 1 and not is_worker:
        from twinview.distributed.launcher import launch_workers

        sys.exit(launch_workers(process_count, sys.argv[1:], device))

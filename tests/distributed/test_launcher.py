import platform
import subprocess
import sys

import pytest
import torch

from twinview import TwinviewError
from twinview.distributed import launcher
from twinview.distributed.launcher import launch_workers
from twinview.distributed.process_group import ERROR_REPORTED_KEY
from twinview.utils import hardware


def test_launch_workers_rejects_windows(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    with pytest.raises(TwinviewError, match="WSL"):
        launch_workers(2, [], "cpu")


def test_launch_workers_rejects_more_processes_than_gpus(monkeypatch):
    monkeypatch.setattr(hardware, "select_device", lambda name: torch.device("cuda", 0))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    with pytest.raises(TwinviewError, match=r"devices=3 exceeds .* 2"):
        launch_workers(3, [], None)


@pytest.mark.parametrize("is_reported", [True, False])
def test_wait_for_workers_kills_busy_worker_and_reports_only_a_silent_failure(monkeypatch, is_reported):
    monkeypatch.setattr(launcher, "SHUTDOWN_TIMEOUT_SECONDS", 0)
    workers = [subprocess.Popen([sys.executable, "-Sc", code]) for code in ("import time; time.sleep(60)", "1 / 0")]
    store = torch.distributed.HashStore()
    if is_reported:
        store.set(ERROR_REPORTED_KEY, "")
        launcher._wait_for_workers(workers, store)
    else:
        with pytest.raises(TwinviewError, match="the others were killed"):
            launcher._wait_for_workers(workers, store)
    assert workers[0].returncode < 0

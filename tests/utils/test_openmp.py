import json
import threading

import pytest
from helpers.processes import run_helper_module

from twinview.utils import openmp
from twinview.utils.cpu import get_core_count

pytestmark = pytest.mark.skipif(get_core_count() < 2, reason="OpenMP threads spin only if each has a core")
MIN_SPINNING_RATIO = 2


@pytest.fixture(scope="module")
def idle_cpu_seconds():
    """Measured in a fresh process, in which no other thread has started an OpenMP team."""
    return json.loads(run_helper_module("spin_probe").stdout)


def test_limit_spin_waiting_reduces_idle_cpu_time(idle_cpu_seconds):
    assert idle_cpu_seconds["before"] > MIN_SPINNING_RATIO * idle_cpu_seconds["during"]


def test_limit_spin_waiting_restores_spinning_on_exit(idle_cpu_seconds):
    assert idle_cpu_seconds["after"] > MIN_SPINNING_RATIO * idle_cpu_seconds["during"]


def test_limit_spin_waiting_starts_no_thread_under_address_space_limit(monkeypatch):
    monkeypatch.setattr(openmp, "is_address_space_limited", lambda: True)
    initial_thread_count = threading.active_count()
    with openmp.limit_spin_waiting():
        assert threading.active_count() == initial_thread_count

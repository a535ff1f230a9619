from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from twinview.utils import allocator, cpu, openmp

TORCH_THREAD_COUNT = 8
CORE_QUOTA = 6


@pytest.fixture
def machine(monkeypatch):
    """A simulated machine with 8 cores, of which the container may use 6. Tests set its `busy_core_count`."""
    state = SimpleNamespace(thread_count=TORCH_THREAD_COUNT, busy_core_count=0, active_resources=set())
    usage = SimpleNamespace(seconds=0, external_seconds=0)

    def sample_cpu_usage():
        usage.seconds += 1
        usage.external_seconds += state.busy_core_count
        return cpu._CpuUsageSample(usage.seconds, usage.external_seconds, TORCH_THREAD_COUNT)

    @contextmanager
    def acquire_resource(name):
        state.active_resources.add(name)
        yield
        state.active_resources.remove(name)

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: state.thread_count)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: setattr(state, "thread_count", count))
    monkeypatch.setattr(openmp, "limit_spin_waiting", lambda: acquire_resource("spin limit"))
    monkeypatch.setattr(allocator, "reserve_heap", lambda size_bytes: acquire_resource("heap"))
    monkeypatch.setattr(cpu, "get_core_count", lambda: CORE_QUOTA)
    monkeypatch.setattr(cpu, "LOAD_SAMPLE_INTERVAL_SECONDS", -float("inf"))
    monkeypatch.setattr(cpu, "_sample_cpu_usage", sample_cpu_usage)
    monkeypatch.setattr(cpu, "_load_monitor", cpu._LoadMonitor())
    return state


@cpu.manage_cpu_resources
def record_under_load(machine, busy_core_counts, get_value):
    """Within one library call, return `get_value()` under each load."""
    values = []
    for count in busy_core_counts:
        machine.busy_core_count = count
        cpu.update_cpu_resources()
        values.append(get_value())
    return values


def write_cgroup_files(directory, filenames, limit):
    (directory / "memory").mkdir()
    for filename, text in zip(filenames, (f"{limit}\n", "700\n", "anon 500\ninactive_file 150\n"), strict=True):
        (directory / filename).write_text(text)


@pytest.mark.parametrize("filenames", cpu.CGROUP_MEMORY_FILES, ids=["cgroup v2", "cgroup v1"])
def test_get_available_memory_bytes_respects_container_limit(tmp_path, monkeypatch, filenames):
    monkeypatch.setattr(cpu, "CGROUP_DIRECTORY", tmp_path)
    write_cgroup_files(tmp_path, filenames, limit=1000)
    assert cpu.get_available_memory_bytes() == 450


def test_get_available_memory_bytes_ignores_unlimited_container(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "CGROUP_DIRECTORY", tmp_path)
    write_cgroup_files(tmp_path, cpu.CGROUP_MEMORY_FILES[0], limit="max")
    assert cpu.get_available_memory_bytes() > 1e6


def test_manage_cpu_resources_fixes_thread_count_to_quota(machine):
    assert record_under_load(machine, [0, 4, 9], torch.get_num_threads) == [CORE_QUOTA] * 3


def test_manage_cpu_resources_respects_omp_num_threads(machine, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", str(TORCH_THREAD_COUNT))
    assert record_under_load(machine, [0], torch.get_num_threads) == [TORCH_THREAD_COUNT]


def test_manage_cpu_resources_limits_spinning_only_under_contention(machine):
    is_limited = record_under_load(machine, [0.2, 2, 4.1, 9, 0], lambda: "spin limit" in machine.active_resources)
    assert is_limited == [False, False, True, True, False]


@pytest.mark.parametrize(("delay_seconds", "expected"), [(0, True), (1000, False)], ids=["long call", "short call"])
def test_manage_cpu_resources_reserves_heap_after_delay(machine, monkeypatch, delay_seconds, expected):
    monkeypatch.setattr(cpu, "HEAP_RESERVATION_DELAY_SECONDS", delay_seconds)
    assert record_under_load(machine, [0], lambda: "heap" in machine.active_resources) == [expected]


def test_manage_cpu_resources_restores_state_after_error(machine, monkeypatch):
    def raise_error():
        raise LookupError

    monkeypatch.setattr(cpu, "HEAP_RESERVATION_DELAY_SECONDS", 0)
    with pytest.raises(LookupError):
        record_under_load(machine, [9], raise_error)
    assert machine.thread_count == TORCH_THREAD_COUNT
    assert machine.active_resources == set()


def test_update_cpu_resources_does_nothing_outside_library_call(machine):
    machine.busy_core_count = 9
    cpu.update_cpu_resources()
    assert machine.active_resources == set()

import json

import pytest
from helpers.heap_probe import BUFFER_BYTES, IS_GLIBC
from helpers.processes import run_helper_module

pytestmark = pytest.mark.skipif(not IS_GLIBC, reason="needs glibc")


@pytest.fixture(scope="module")
def observations():
    """Measured in a fresh process, because `configure_runtime` cannot be undone."""
    return json.loads(run_helper_module("heap_probe").stdout)


def test_reserve_heap_avoids_page_faults(observations):
    page_faults = observations["page_faults"]
    assert page_faults["during_reservation"] < page_faults["default"] / 10


def test_reserve_heap_returns_memory_on_exit(observations):
    assert observations["retained_bytes"] < BUFFER_BYTES / 10


def test_reserve_heap_restores_default_behavior_on_exit(observations):
    page_faults = observations["page_faults"]
    assert page_faults["after_reservation"] > page_faults["default"] / 2


def test_configure_runtime_avoids_page_faults(observations):
    page_faults = observations["page_faults"]
    assert page_faults["configured"] < page_faults["default"] / 10


def test_configure_runtime_disables_mmap(observations):
    assert not observations["is_mmap_enabled_when_configured"]


def test_configure_runtime_does_not_import_torch(observations):
    assert not observations["has_imported_torch"]

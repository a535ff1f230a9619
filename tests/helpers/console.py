"""Fixtures for tests that run the command line in the test process."""

import pytest

import twinview
from twinview.utils import progress


@pytest.fixture(autouse=True)
def isolate_cli_process_settings(monkeypatch):
    """Restore the progress display that `main` sets, and keep its permanent allocator settings out of the process."""
    monkeypatch.setattr(progress, "_display", progress._display)
    monkeypatch.setattr(twinview, "configure_runtime", lambda: None)

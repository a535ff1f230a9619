"""Fixtures for the tests that download files."""

import pytest

from twinview.data.storage import requests


@pytest.fixture(autouse=True)
def use_empty_cache_and_no_delays(tmp_path, monkeypatch):
    monkeypatch.setenv("TWINVIEW_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(requests, "RETRY_DELAYS_SECONDS", (0, 0))

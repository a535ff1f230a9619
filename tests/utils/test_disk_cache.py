"""Cache entries: keys, listing, eviction and locking."""

import os

import pytest

from twinview import TwinviewError
from twinview.utils import disk_cache
from twinview.utils.disk_cache import clear_cache_entries, list_cache_entries, open_cache_entry, try_free_space


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TWINVIEW_CACHE", str(tmp_path / "cache"))


def create_entry(kind, source, last_use_time=0):
    """Create an entry of a little over 1,000 bytes, whose key is its source."""
    with open_cache_entry(kind, source, source) as directory:
        (directory / "data").write_bytes(bytes(1000))
    os.utime(directory / disk_cache.SOURCE_FILENAME, (last_use_time, last_use_time))
    return directory


def list_sources():
    return [entry["source"] for entry in list_cache_entries()]


def test_open_cache_entry_returns_same_directory_for_same_key():
    assert create_entry("images", "photos") == create_entry("images", "photos")


def test_open_cache_entry_ignores_entry_of_other_version(monkeypatch):
    old_directory = create_entry("images", "photos")
    monkeypatch.setattr(disk_cache, "CACHE_VERSION", disk_cache.CACHE_VERSION + 1)
    assert create_entry("images", "photos") != old_directory


def test_open_cache_entry_names_variable_if_cache_is_not_writable(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(TwinviewError, match="Set TWINVIEW_CACHE"):
        create_entry("images", "photos")


def test_list_cache_entries_describes_entry():
    create_entry("images", "photos")
    assert list_cache_entries() == [{"kind": "images", "source": "photos", "bytes": 1000 + len("photos")}]


def test_clear_cache_entries_keeps_locked_entry():
    create_entry("images", "idle")
    with open_cache_entry("images", "locked", "locked"):
        assert [entry["source"] for entry in clear_cache_entries()] == ["idle"]
    assert list_sources() == ["locked"]


def test_try_free_space_evicts_least_recently_used_entry_of_same_kind(monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES_PER_KIND", 1500)
    create_entry("images", "other kind", last_use_time=1)
    create_entry("embeddings", "recent", last_use_time=3)
    create_entry("embeddings", "old", last_use_time=2)
    assert try_free_space(create_entry("embeddings", "growing", last_use_time=4), required_bytes=1)
    assert list_sources() == ["other kind", "recent", "growing"]


def test_try_free_space_refuses_more_than_disk_holds():
    assert not try_free_space(create_entry("images", "photos"), required_bytes=1 << 62)

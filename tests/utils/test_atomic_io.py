"""Atomic writes and validated JSON reads."""

import errno
from pathlib import Path

import pytest

from twinview import TwinviewError
from twinview.utils.atomic_io import (
    STAGING_PREFIX,
    create_staging_directory,
    link_or_copy,
    read_json,
    write_atomically,
    write_bytes,
    write_json,
)


def write_until_disk_is_full(path):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("partial")
        raise OSError(errno.ENOSPC, "No space left on device")


def test_write_atomically_reports_os_error_with_directory(tmp_path):
    with pytest.raises(TwinviewError, match=f"Cannot write in {tmp_path}: No space left"):
        write_until_disk_is_full(tmp_path / "file.txt")


def test_write_atomically_leaves_only_previous_file_after_error(tmp_path):
    write_bytes(tmp_path / "file.txt", b"previous")
    with pytest.raises(TwinviewError):
        write_until_disk_is_full(tmp_path / "file.txt")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]


def test_create_staging_directory_keeps_directory_of_running_process(tmp_path):
    with create_staging_directory(tmp_path) as first_directory, create_staging_directory(tmp_path):
        assert first_directory.is_dir()


def test_create_staging_directory_keeps_directory_of_another_host(tmp_path):
    other_directory = tmp_path / f"{STAGING_PREFIX}0-999999999-abc"
    other_directory.mkdir()
    with create_staging_directory(tmp_path):
        assert other_directory.is_dir()


def test_link_or_copy_copies_without_hard_link_support(tmp_path, monkeypatch):
    def reject_hard_link(path, target):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(Path, "hardlink_to", reject_hard_link)
    write_bytes(tmp_path / "source", b"content")
    link_or_copy(tmp_path / "source", tmp_path / "destination")
    assert (tmp_path / "destination").read_bytes() == b"content"


def test_read_json_returns_written_value(tmp_path):
    write_json(tmp_path / "new" / "scores.json", {"accuracy": 0.5})
    assert read_json(tmp_path / "new" / "scores.json", dict[str, float]) == {"accuracy": 0.5}


@pytest.mark.parametrize("content", ['{"accuracy": ', '{"accuracy": "high"}'], ids=["truncated", "wrong_type"])
def test_read_json_names_corrupt_file(tmp_path, content):
    (tmp_path / "scores.json").write_text(content)
    with pytest.raises(TwinviewError, match=r"scores\.json is corrupt"):
        read_json(tmp_path / "scores.json", dict[str, float])


def test_read_json_names_missing_file(tmp_path):
    with pytest.raises(TwinviewError, match=r"Cannot read .*scores\.json"):
        read_json(tmp_path / "scores.json", dict)

"""Atomic file writes, so that a crash or a full disk never leaves a partial file, and validated JSON reads."""

import json
import os
import shutil
import socket
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from twinview.errors import TwinviewError
from twinview.utils.validation import get_type_adapter

# A staging directory is named STAGING_PREFIX + "HOST_HASH-PID-RANDOM". The leading dot hides it from the readers.
STAGING_PREFIX = ".partial-"
# A pydantic error lists every invalid field over many lines. Its first words identify the first one.
MAX_ERROR_WORDS = 16


@contextmanager
def create_staging_directory(parent_directory: Path) -> Iterator[Path]:
    """Create a hidden temporary directory that is deleted when the block exits.

    Staging directories that killed processes left in `parent_directory` are deleted first.

    Args:
        parent_directory: Where to create the directory. It is created if it does not exist.

    Yields:
        The staging directory. Its files can be renamed into `parent_directory` atomically.

    Raises:
        TwinviewError: If creating the directory, or the block itself, raises OSError.
    """
    host_prefix = f"{STAGING_PREFIX}{zlib.crc32(socket.gethostname().encode()):x}-"
    _remove_orphaned_directories(parent_directory, host_prefix)
    try:
        parent_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent_directory, prefix=f"{host_prefix}{os.getpid()}-") as directory:
            yield Path(directory)
    except OSError as error:
        raise TwinviewError(
            f"Cannot write in {parent_directory}: {error.strerror or error}. Its existing files are unchanged."
        ) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Provide a temporary file that replaces `path` if the block completes.

    Args:
        path: The destination. Missing parent directories are created.

    Yields:
        The path for the block to write. It has the same file name as `path`.

    Raises:
        TwinviewError: If the file cannot be written. `path` is then unchanged.
    """
    with create_staging_directory(path.parent) as staging_directory:
        temporary_path = staging_directory / path.name
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)


def link_or_copy(source: Path, destination: Path) -> None:
    """Duplicate a file atomically, as a hard link if the file system supports one.

    Args:
        source: An existing file.
        destination: The file to create or replace.
    """
    with write_atomically(destination) as temporary_path:
        try:
            temporary_path.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, temporary_path)


def write_bytes(path: Path, content: bytes) -> None:
    """Write a binary file atomically.

    Args:
        path: The file to create or replace.
        content: Its complete content.
    """
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    """Write a JSON file atomically.

    Args:
        path: The file to create or replace.
        value: An object that `json.dumps` can serialize.
        indent: Spaces per nesting level, or None for a single line.
    """
    write_bytes(path, json.dumps(value, indent=indent).encode())


def read_json[T](path: Path, expected_type: type[T]) -> T:
    """Read a JSON file and validate its content.

    Args:
        path: The file to read.
        expected_type: A type that pydantic can validate, such as a dataclass or `dict[str, float]`.

    Returns:
        The content, converted to `expected_type`.

    Raises:
        TwinviewError: If the file cannot be read, is not JSON, or does not match `expected_type`.
    """
    try:
        value: T = get_type_adapter(cast(Any, expected_type)).validate_python(json.loads(path.read_bytes()))
    except OSError as error:
        raise TwinviewError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        summary = " ".join(str(error).split()[:MAX_ERROR_WORDS])
        raise TwinviewError(f"{path} is corrupt: {summary}") from error
    return value


def _remove_orphaned_directories(parent_directory: Path, host_prefix: str) -> None:
    """Delete the staging directories of this host's dead processes. Another host's processes cannot be checked."""
    import psutil  # Imported here to keep it out of the start-up time of the command-line help.

    for directory in parent_directory.glob(f"{host_prefix}[0-9]*-*"):
        pid = int(directory.name.removeprefix(host_prefix).partition("-")[0])
        if not psutil.pid_exists(pid):
            shutil.rmtree(directory, ignore_errors=True)

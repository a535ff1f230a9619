"""The cache directory, which holds decoded images and features between commands. All of it can be recomputed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypedDict

import platformdirs
import xxhash
from filelock import FileLock, Timeout

from twinview.errors import TwinviewError

# Part of every key. Increment it when decoding or the `repr` of a key changes, which invalidates all entries.
CACHE_VERSION = 4
# New data may take at most this fraction of the free disk space, so that the cache never fills the disk.
MAX_FREE_SPACE_FRACTION = 0.8
# Every model adds an entry of features. Above this total for one kind, the least recently used entries are evicted.
MAX_BYTES_PER_KIND = 20e9
ENTRIES_DIRECTORY_NAME = "derived"
# This file describes an entry to users. Its modification time is the entry's last use.
SOURCE_FILENAME = "source"


class CacheEntry(TypedDict):
    """The description of a cache entry.

    Attributes:
        kind: The type of its content, such as "images" or "embeddings".
        source: The dataset or model that it was computed from.
        bytes: Its size on disk.
    """

    kind: str
    source: str
    bytes: int


def get_cache_directory() -> Path:
    """Return the directory that TWINVIEW_CACHE names or, by default, the platform's user cache directory."""
    return Path(os.environ.get("TWINVIEW_CACHE") or platformdirs.user_cache_dir("twinview")).expanduser()


@contextmanager
def open_cache_entry(kind: str, source: str, *key: object) -> Iterator[Path]:
    """Open or create a cache entry, and lock it against other processes until the block ends.

    Args:
        kind: The type of its content. It must not contain a hyphen.
        source: The dataset or model that it is computed from. It is shown to users, and is not part of the key.
        *key: Values whose `repr` identifies the entry.

    Yields:
        The entry's directory.

    Raises:
        TwinviewError: If the cache directory is not writable.
    """
    digest = xxhash.xxh3_128_hexdigest(ascii((CACHE_VERSION, key)).encode())
    directory = get_cache_directory() / ENTRIES_DIRECTORY_NAME / f"{kind}-{digest}"
    with ExitStack() as stack:
        try:
            directory.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(_get_lock_path(directory)))
            directory.mkdir(mode=0o700, exist_ok=True)  # It holds copies of the user's images.
            (directory / SOURCE_FILENAME).write_bytes(os.fsencode(source))
        except OSError as error:
            raise TwinviewError(
                f"Cannot write to the cache directory {get_cache_directory()}: {error.strerror}. "
                "Set TWINVIEW_CACHE to another directory."
            ) from error
        yield directory


def try_free_space(entry_directory: Path, required_bytes: int) -> bool:
    """Evict other entries of the same kind down to `MAX_BYTES_PER_KIND`, and check the free disk space.

    Args:
        entry_directory: The entry that is about to grow.
        required_bytes: The size of the data to be added.

    Returns:
        Whether the data fits.
    """
    other_directories = [
        directory for directory in _list_entry_directories(_get_kind(entry_directory)) if directory != entry_directory
    ]
    total_bytes = sum(map(_compute_size_bytes, other_directories))
    for directory in other_directories:
        if total_bytes <= MAX_BYTES_PER_KIND:
            break
        total_bytes -= _compute_size_bytes(directory)
        _try_remove_entry(directory)
    return required_bytes < MAX_FREE_SPACE_FRACTION * shutil.disk_usage(entry_directory).free


def list_cache_entries() -> list[CacheEntry]:
    """Describe all entries, least recently used first."""
    return [_describe_entry(directory) for directory in _list_entry_directories()]


def clear_cache_entries() -> list[CacheEntry]:
    """Remove all entries that no process has locked.

    Returns:
        The removed entries.
    """
    removed_entries = []
    for directory in _list_entry_directories():
        entry = _describe_entry(directory)
        if _try_remove_entry(directory):
            removed_entries.append(entry)
    return removed_entries


def _list_entry_directories(kind: str = "*") -> list[Path]:
    """List the entries of one kind, or of all, least recently used first."""
    source_paths = get_cache_directory().glob(f"{ENTRIES_DIRECTORY_NAME}/{kind}-*/{SOURCE_FILENAME}")
    return [path.parent for path in sorted(source_paths, key=os.path.getmtime)]


def _describe_entry(directory: Path) -> CacheEntry:
    source = os.fsdecode((directory / SOURCE_FILENAME).read_bytes())
    return CacheEntry(kind=_get_kind(directory), source=source, bytes=_compute_size_bytes(directory))


def _get_kind(directory: Path) -> str:
    return directory.name.partition("-")[0]


def _get_lock_path(directory: Path) -> Path:
    return directory.with_suffix(".lock")


def _compute_size_bytes(directory: Path) -> int:
    with suppress(FileNotFoundError):  # Another process is modifying the entry.
        return sum(path.stat().st_size for path in directory.rglob("*"))
    return 0


def _try_remove_entry(directory: Path) -> bool:
    """Remove an entry unless it is locked, and return whether it was removed."""
    with suppress(Timeout), FileLock(_get_lock_path(directory), timeout=0):
        shutil.rmtree(directory, ignore_errors=True)
        return True
    return False

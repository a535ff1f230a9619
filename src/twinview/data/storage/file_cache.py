"""A bounded cache on the local disk, for downloaded blocks and decompressed tar files. All processes share it."""

import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import xxhash
from filelock import FileLock

from twinview.data.storage.files import StorageError
from twinview.errors import TwinviewError
from twinview.utils.disk_cache import open_cache_entry

LIMIT_VARIABLE = "TWINVIEW_FILE_CACHE_GB"
# The default limit, as a fraction of the space that the cache could take. The rest is left for decoded images.
DEFAULT_SPACE_FRACTION = 0.5
# Listing a large cache is slow, so a process evicts only after it has added this fraction of the limit.
EVICTION_INTERVAL_FRACTION = 0.05
MAX_UNUSED_SECONDS = 7 * 24 * 3600
FILE_SUFFIX = ".data"
# Keys share a lock file if this many leading hexadecimal digits agree, which bounds the number of lock files.
LOCK_NAME_LENGTH = 3

_eviction_lock = threading.Lock()
_bytes_until_eviction: dict[Path, float] = {}


@dataclass(frozen=True)
class FileCache:
    """Immutable files by key. The least recently used ones are evicted, and are created again when needed.

    Attributes:
        directory: The cache entry that holds the files.
        configured_limit: The user's limit on their total size in bytes, if any.
    """

    directory: Path
    configured_limit: float | None

    @classmethod
    def from_environment(cls) -> FileCache:
        """Open the cache in the current cache directory.

        Raises:
            StorageError: If the directory is not writable, or the limit is not a number.
        """
        limit_text = os.environ.get(LIMIT_VARIABLE)
        try:
            with open_cache_entry("files", "downloads and decompressed archives") as directory:
                return cls(directory, float(limit_text) * 1e9 if limit_text else None)
        except TwinviewError as error:
            raise StorageError(str(error)) from error
        except ValueError as error:
            raise StorageError(f"{LIMIT_VARIABLE} must be a number of gigabytes, got {limit_text!r}.") from error

    def __contains__(self, key: str) -> bool:
        return self._get_path(key).exists()

    def open(self, key: str, write_content: Callable[[BinaryIO], object]) -> BinaryIO:
        """Open a cached file. If it is absent, one process creates it while the others wait.

        Args:
            key: Identifies the content.
            write_content: Writes the content. If it raises, nothing is cached.

        Returns:
            The file, which stays readable if it is evicted.

        Raises:
            StorageError: If the file cannot be written.
        """
        path = self._get_path(key)
        with suppress(FileNotFoundError):
            return _open_and_touch(path)
        with _report_write_errors(self.directory):
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # `twinview cache` may have removed it.
        with FileLock(self.directory / f"{path.name[:LOCK_NAME_LENGTH]}.lock"):
            with suppress(FileNotFoundError):
                return _open_and_touch(path)
            return self._create_file(path, write_content)

    def store(self, key: str, content: bytes) -> None:
        """Add a file without waiting for a lock.

        Args:
            key: Identifies the content.
            content: The whole content.
        """
        self._create_file(self._get_path(key), lambda stream: stream.write(content)).close()

    def compute_limit(self) -> float:
        """Compute the maximum total size of the files, in bytes."""
        return self._compute_limit(sum(status.st_size for status, _ in self._list_files()))

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{xxhash.xxh3_128_hexdigest(ascii(key).encode())}{FILE_SUFFIX}"

    def _create_file(self, path: Path, write_content: Callable[[BinaryIO], object]) -> BinaryIO:
        # The suffix makes the leftovers of a killed process subject to eviction.
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex}{FILE_SUFFIX}")
        try:
            with _report_write_errors(self.directory):
                with temporary_path.open("wb") as stream:
                    write_content(stream)
                    size = stream.tell()
                with _eviction_lock:
                    temporary_path.replace(path)
                    cached_file = path.open("rb")
        finally:
            temporary_path.unlink(missing_ok=True)
        self._evict_files(size, path)
        return cached_file

    def _compute_limit(self, used_bytes: int) -> float:
        if self.configured_limit is not None:
            return self.configured_limit
        return DEFAULT_SPACE_FRACTION * (used_bytes + shutil.disk_usage(self.directory).free)

    def _list_files(self) -> list[tuple[os.stat_result, Path]]:
        files = []
        for path in self.directory.glob(f"*{FILE_SUFFIX}"):
            with suppress(FileNotFoundError):  # Another process has evicted it.
                files.append((path.stat(), path))
        return files

    def _evict_files(self, added_bytes: int, added_path: Path) -> None:
        with _eviction_lock:
            _bytes_until_eviction[self.directory] = _bytes_until_eviction.get(self.directory, 0) - added_bytes
            if _bytes_until_eviction[self.directory] > 0:
                return
            files = sorted(self._list_files(), key=lambda file: file[0].st_mtime_ns)
            used_bytes = sum(status.st_size for status, _ in files)
            limit = self._compute_limit(used_bytes)
            _bytes_until_eviction[self.directory] = EVICTION_INTERVAL_FRACTION * limit
            for status, path in files:
                is_expired = status.st_mtime < time.time() - MAX_UNUSED_SECONDS
                is_being_written = path == added_path or len(path.suffixes) > 1
                if is_expired or (used_bytes > limit and not is_being_written):
                    with suppress(OSError):  # Windows cannot delete an open file.
                        path.unlink()
                        used_bytes -= status.st_size


def _open_and_touch(path: Path) -> BinaryIO:
    os.utime(path)  # The modification time records the last use.
    return path.open("rb")


@contextmanager
def _report_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:  # It is about the content, and does not come from the operating system.
            raise
        raise StorageError(
            f"Cannot write to the cache directory {directory}: {error.strerror}. "
            "Set TWINVIEW_CACHE to another directory."
        ) from error

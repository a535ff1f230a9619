"""The interface to a file's bytes, and its implementation for local files."""

import io
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, BinaryIO, override

import xxhash

from twinview.errors import TwinviewError

# A file up to this size is read whole. A larger one is streamed, so that it is never in memory at once.
MAX_READ_BYTES = 32 * 2**20


class StorageError(TwinviewError):
    """A failure of the network or of the cache. It says nothing about the file, so it must never skip an image."""


@dataclass(frozen=True)
class StoredFile(ABC):
    """A handle with all that is needed to read a file. It holds nothing open, and can be sent to another process.

    Attributes:
        name: The file's path or URL, without credentials.
    """

    name: str

    @abstractmethod
    def open(self) -> BinaryIO:
        """Open the file as a seekable binary stream."""

    @abstractmethod
    def get_version(self) -> str:
        """Get a text that changes with the file's content, and is the same on every machine that reads the file."""

    def compute_signature(self) -> int:
        """Hash the name and the version, without reading the file. Return 0 if it is inaccessible."""
        return compute_text_hash(f"{self.name}\0{self.get_version()}")

    def read_bytes(self) -> bytes:
        """Read the whole file."""
        with self.open() as stream:
            return stream.read()

    def read_if_small(self) -> bytes | None:
        """Read the whole file, or return None if it is larger than `MAX_READ_BYTES`."""
        with self.open() as stream:
            if stream.seek(0, os.SEEK_END) > MAX_READ_BYTES:
                return None
            stream.seek(0)
            return stream.read()


@dataclass(frozen=True)
class LocalFile(StoredFile):
    """A file of the local file system. It uses `os`, because creating a `Path` for each image is slow."""

    @override
    def open(self) -> BinaryIO:
        return open(self.name, "rb")  # noqa: PTH123

    @override
    def get_version(self) -> str:
        status = os.stat(self.name)  # noqa: PTH116
        return f"{status.st_size}-{status.st_mtime_ns}"

    @override
    def compute_signature(self) -> int:
        try:
            status = os.stat(self.name)  # noqa: PTH116
        except OSError, ValueError:
            return 0
        # The inode and the change time reveal a replacement that preserves the modification time.
        fields = (self.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return compute_text_hash(ascii(fields))

    @override
    def read_if_small(self) -> bytes | None:
        with open(self.name, "rb", buffering=0) as stream:  # noqa: PTH123
            return stream.read() if os.fstat(stream.fileno()).st_size <= MAX_READ_BYTES else None


@dataclass(frozen=True)
class UnreadableFile(StoredFile):
    """A file that is known to be missing or unusable. The error is deferred until it is read.

    Attributes:
        reason: Why it cannot be read.
    """

    reason: str

    @override
    def open(self) -> BinaryIO:
        raise OSError(None, self.reason)

    @override
    def get_version(self) -> str:
        return ""

    @override
    def compute_signature(self) -> int:
        return 0


class RangeStream(io.RawIOBase):
    """A seekable stream over a source of known size, which a subclass reads by byte range.

    Args:
        size: The number of bytes in the source.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._position = 0

    @abstractmethod
    def _read_range(self, offset: int, size: int) -> bytes:
        """Read up to `size` bytes from `offset`. The range is within the source."""

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    @override
    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(None, "the position is before the start of the file")
        self._position = position
        return position

    @override
    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._size - self._position)
        if size <= 0:
            return 0
        content = self._read_range(self._position, size)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def compute_text_hash(text: str) -> int:
    """Hash a text, which may contain the surrogates of a file name that is not UTF-8.

    Args:
        text: Any text.

    Returns:
        A 64-bit hash.
    """
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def describe_error(error: Exception) -> str:
    """Describe why a file is skipped.

    Args:
        error: Any exception, since the decoding libraries raise many types for corrupt files.

    Returns:
        The operating system's description without the path, or else the exception's message.
    """
    return str(getattr(error, "strerror", None) or error) or type(error).__name__

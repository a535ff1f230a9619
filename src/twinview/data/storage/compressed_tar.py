"""Compressed tar files. They have no random access, so each is decompressed once, into the file cache."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO, override

from twinview.data.storage.file_cache import LIMIT_VARIABLE, FileCache
from twinview.data.storage.files import StorageError, StoredFile
from twinview.data.storage.tar_listing import list_tar_members

# The decompressor for each signature. A file's content decides, since downloads are often misnamed.
DECOMPRESSORS: dict[re.Pattern[bytes], Callable[[BinaryIO], io.BufferedIOBase]] = {
    re.compile(rb"\x1f\x8b\x08"): lambda stream: gzip.GzipFile(fileobj=stream),
    re.compile(rb"BZh[1-9]1AY&SY"): bz2.BZ2File,
    re.compile(rb"\xfd7zXZ\0"): lzma.LZMAFile,
}
MAX_SIGNATURE_BYTES = 10
COPY_BYTES = 2**20


@dataclass(frozen=True)
class DecompressedTar(StoredFile):
    """The uncompressed form of a compressed tar file.

    Attributes:
        source: The compressed file.
        source_signature: Its signature, which is the key in the cache.
        cache: Holds the result.
    """

    source: StoredFile
    source_signature: int
    cache: FileCache

    @override
    def open(self) -> BinaryIO:
        return self.cache.open(f"tar\0{self.source_signature}", self._decompress)

    @override
    def get_version(self) -> str:
        return self.source.get_version()

    def _decompress(self, destination: BinaryIO) -> None:
        """Copy the decompressed data while parsing its headers, which refuses a huge member before it is expanded."""
        max_bytes = self.cache.compute_limit()
        with self.source.open() as stream:
            decompressor = _find_decompressor(stream)
            assert decompressor is not None
            decompressed_stream = decompressor(stream)

            def copy_bytes(size: int) -> bytes:
                # `read` would discard the data before the end of a truncated file.
                content = decompressed_stream.read1(min(size, COPY_BYTES))
                destination.write(content)
                return content

            def read_range(offset: int, size: int) -> bytes:
                if offset > max_bytes:
                    raise StorageError(
                        f"{self.name} expands past the {max_bytes / 1e9:.3g} GB that the file cache may take. "
                        f"Decompress it to a .tar file, which is read in place, or raise {LIMIT_VARIABLE}."
                    )
                while destination.tell() < offset and copy_bytes(offset - destination.tell()):
                    pass
                content = b""
                while len(content) < size and (part := copy_bytes(size - len(content))):
                    content += part
                return content

            try:
                with suppress(EOFError):  # The listing of the result reports the truncation.
                    list_tar_members(read_range, is_compressed=True)
            except (zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
                raise OSError(None, f"its compressed data is corrupt ({error})") from error


def decompress_if_needed(file: StoredFile, signature: int) -> StoredFile:
    """Get the uncompressed form of a tar file.

    Args:
        file: A tar file, which may be compressed with gzip, bzip2 or xz.
        signature: Its signature.

    Returns:
        `file` if it is not compressed, or else a file that is decompressed when it is first opened.
    """
    with file.open() as stream:
        if _find_decompressor(stream) is None:
            return file
    return DecompressedTar(file.name, file, signature, FileCache.from_environment())


def _find_decompressor(stream: BinaryIO) -> Callable[[BinaryIO], io.BufferedIOBase] | None:
    prefix = stream.read(MAX_SIGNATURE_BYTES)
    stream.seek(0)
    return next((decompressor for signature, decompressor in DECOMPRESSORS.items() if signature.match(prefix)), None)

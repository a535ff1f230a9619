"""Members of zip and tar files, which are read at their offsets without extraction."""

import bz2
import io
import lzma
import struct
import zipfile
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple, override

import imagecodecs

from twinview.data.storage import files
from twinview.data.storage.files import RangeStream, StoredFile, compute_text_hash

# A compressed member is refused if it expands past this size, so that a small archive cannot exhaust the memory.
MAX_EXPANDED_BYTES = 256 * 2**20
# The `method` of a tar member, whose data has no header, compression or checksum.
TAR_METHOD = -1
UNCOMPRESSED_METHODS = (TAR_METHOD, zipfile.ZIP_STORED)
COMPRESSED_METHODS = (zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
# The signature of a zip member's local header, and the lengths of the name and the extra field that follow it.
ZIP_HEADER = struct.Struct("<4s22xHH")
ZIP_HEADER_SIGNATURE = b"PK\x03\x04"
# In a zip file, LZMA data starts with a version and a length of 2 bytes each, and then 5 bytes of properties.
LZMA_PROPERTIES = slice(4, 9)
LZMA_UNKNOWN_SIZE = b"\xff" * 8


class MemberRecord(NamedTuple):
    """Where a member's data is, and how it is stored.

    Attributes:
        offset: The position in the archive of a tar member's data, or of a zip member's local header.
        stored_size: The number of bytes of the data in the archive.
        size: The number of bytes after decompression.
        method: The zip compression method, or `TAR_METHOD`.
        checksum: A zip member's CRC-32.
    """

    offset: int
    stored_size: int
    size: int
    method: int = TAR_METHOD
    checksum: int = 0


@dataclass
class ArchiveListing:
    """The entries of an archive, by their names as they are stored.

    Attributes:
        entries: Each file's name with its record, or with the reason why it cannot be read, in archive order.
        links: Each link's name with that of its target.
        damage: What is wrong with the archive outside its members, in which case some may be missing.
    """

    entries: list[tuple[str, tuple[int, ...] | str]] = field(default_factory=list)
    links: list[tuple[str, str]] = field(default_factory=list)
    damage: str | None = None


@dataclass(frozen=True)
class ArchiveMember(StoredFile):
    """A file in an archive.

    Attributes:
        archive: The zip file or the uncompressed tar file.
        archive_signature: The signature of `archive` when it was indexed.
        record: The fields of a `MemberRecord`. A plain tuple is faster to create and to pickle.
    """

    archive: StoredFile
    archive_signature: int
    record: tuple[int, ...]

    @property
    def is_streamed(self) -> bool:
        """Whether the member is too large to be read whole, and can be read in parts."""
        _, _, size, method, _ = self.record
        return size > files.MAX_READ_BYTES and method in UNCOMPRESSED_METHODS

    @override
    def open(self) -> BinaryIO:
        if self.is_streamed:
            return io.BufferedReader(_MemberStream(self.archive.open(), MemberRecord(*self.record)))
        with self.archive.open() as stream:
            return io.BytesIO(read_member(stream, self.record))

    @override
    def get_version(self) -> str:
        return self.archive.get_version()

    @override
    def compute_signature(self) -> int:
        return compute_text_hash(f"{self.archive_signature}\0{self.name}")


class _MemberStream(RangeStream):
    def __init__(self, archive_stream: BinaryIO, record: MemberRecord) -> None:
        super().__init__(record.size)
        self._archive_stream = archive_stream
        self._start = find_data_offset(archive_stream, record.offset, record.method)

    @override
    def _read_range(self, offset: int, size: int) -> bytes:
        self._archive_stream.seek(self._start + offset)
        return self._archive_stream.read(size)

    @override
    def close(self) -> None:
        super().close()
        self._archive_stream.close()


def read_member(stream: BinaryIO, record: tuple[int, ...]) -> bytes:
    """Read, decompress and verify one member.

    Args:
        stream: The archive, which stays open for the next member.
        record: The fields of the member's `MemberRecord`.

    Returns:
        The member's content.

    Raises:
        OSError: If the data is corrupt or truncated.
    """
    offset, stored_size, size, method, checksum = record
    find_data_offset(stream, offset, method)
    content = stream.read(stored_size)
    if method in COMPRESSED_METHODS:
        content = _decompress(content, method, size)
    if len(content) != size:
        raise OSError(None, f"the archive member is corrupt: it does not have its declared size of {size:,} bytes")
    if method != TAR_METHOD and imagecodecs.deflate_crc32(content) != checksum:
        raise OSError(None, "the archive member is corrupt: its CRC-32 does not match")
    return content


def describe_expansion(size: int) -> str:
    """Give the reason for refusing a compressed member.

    Args:
        size: Its size after decompression, above `MAX_EXPANDED_BYTES`.

    Returns:
        Text that states the limit.
    """
    return (
        f"expands to {size / 2**20:,.0f} MiB, and the limit for a compressed member is {MAX_EXPANDED_BYTES >> 20} MiB"
    )


def find_data_offset(stream: BinaryIO, offset: int, method: int) -> int:
    """Move an archive's stream to the data of a member.

    Args:
        stream: The archive.
        offset: The member's `MemberRecord.offset`.
        method: Its `MemberRecord.method`.

    Returns:
        The new position.

    Raises:
        OSError: If a zip member's header is corrupt.
    """
    stream.seek(offset)
    if method == TAR_METHOD:
        return offset
    header = stream.read(ZIP_HEADER.size)
    if len(header) < ZIP_HEADER.size or not header.startswith(ZIP_HEADER_SIGNATURE):
        raise OSError(None, "the archive member is corrupt: its header is missing")
    _, name_length, extra_length = ZIP_HEADER.unpack(header)
    return stream.seek(offset + ZIP_HEADER.size + name_length + extra_length)


def _decompress(data: bytes, method: int, size: int) -> bytes:
    """Decompress at most one byte more than `size`, since the declared size may be false."""
    try:
        if method == zipfile.ZIP_DEFLATED:
            return bytes(imagecodecs.deflate_decode(data, raw=True, out=size + 1))  # libdeflate is faster than zlib.
        if method == zipfile.ZIP_BZIP2:
            return bz2.BZ2Decompressor().decompress(data, size + 1)
        standalone_data = data[LZMA_PROPERTIES] + LZMA_UNKNOWN_SIZE + data[LZMA_PROPERTIES.stop :]
        # The data may have no end marker, in which case the decoder cannot tell where to stop.
        return lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(standalone_data, size)
    except imagecodecs.DeflateError as error:  # Its message is the name of a C constant.
        reason = f"the archive member is corrupt: it does not inflate to its declared size of {size:,} bytes"
        raise OSError(None, reason) from error
    except (lzma.LZMAError, OSError) as error:
        raise OSError(None, f"the archive member is corrupt: {error}") from error

"""Listing of a tar file's members. `tarfile` takes longer to parse a header than a small JPEG takes to decode."""

import posixpath
import re
import tarfile
import zlib
from collections.abc import Callable

from twinview.data.storage import archive_member
from twinview.data.storage.archive_member import TAR_METHOD, ArchiveListing, describe_expansion

BLOCK_BYTES = tarfile.BLOCKSIZE
EMPTY_BLOCK = bytes(BLOCK_BYTES)
# The fields of a header, from the POSIX ustar format.
NAME_FIELD = slice(0, 100)
SIZE_FIELD = slice(124, 136)
CHECKSUM_FIELD = slice(148, 156)
TYPE_FIELD = slice(156, 157)
LINK_FIELD = slice(157, 257)
MAGIC_FIELD = slice(257, 265)
PREFIX_FIELD = slice(345, 500)
# The checksum is the sum of the header's bytes, with spaces in the checksum field.
BLANK_CHECKSUM_SUM = 8 * ord(" ")
# The lower half of Adler-32 is 1 plus the sum of the bytes, modulo this prime. It is much faster than `sum`.
ADLER_MODULUS = 65521
# GNU tar stores a size of 8 GiB or more in binary, after this byte.
BINARY_SIZE_MARKER = 0x80
FILE_TYPES = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)
# Headers whose data describes the next member.
EXTENSION_TYPES = (tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
# These have no data, whatever their size field says.
EMPTY_TYPES = (tarfile.LNKTYPE, tarfile.SYMTYPE, tarfile.DIRTYPE)
MAX_EXTENSION_BYTES = 2**20
PAX_RECORD_PATTERN = re.compile(rb"(\d{1,9}) ([^=]+)=")
# Most pax headers hold only timestamps, and are not parsed.
PAX_KEY_PATTERN = re.compile(rb"path=|size=|GNU\.sparse")


def list_tar_members(read_range: Callable[[int, int], bytes], is_compressed: bool = False) -> ArchiveListing:
    """List the files and links of a tar file in the ustar, GNU or pax format, or of several concatenated ones.

    After a corrupt header, the listing resumes at the next valid one.

    Args:
        read_range: Reads the uncompressed bytes at an offset, given their number. Offsets only increase.
        is_compressed: Whether `read_range` decompresses, in which case each member's size is limited.

    Returns:
        The entries, without directories.

    Raises:
        OSError: If `is_compressed` is set and a member exceeds the limit.
    """
    listing = ArchiveListing()
    extensions: dict[bytes, bytes] = {}
    offset = 0
    member_end = 0
    while len(header := read_range(offset, BLOCK_BYTES)) == BLOCK_BYTES:
        offset += BLOCK_BYTES
        size = _parse_size(header)
        if size is None:
            if header != EMPTY_BLOCK and not listing.damage:
                listing.damage = f"the header at byte {offset - BLOCK_BYTES:,} is corrupt"
            if offset - member_end > archive_member.MAX_EXPANDED_BYTES:
                break
            extensions = {}
            continue
        member_type = header[TYPE_FIELD]
        if member_type in EXTENSION_TYPES and size <= MAX_EXTENSION_BYTES:
            extensions.update(_parse_extension(member_type, read_range(offset, size)))
        else:
            name = _parse_name(header, extensions)
            if extensions.get(b"size", b"").isdigit():
                size = int(extensions[b"size"])
            if member_type in EMPTY_TYPES:
                size = 0
            if is_compressed and size > archive_member.MAX_EXPANDED_BYTES:
                raise OSError(None, f"{name} {describe_expansion(size)}; decompress the archive to a .tar file")
            if member_type in FILE_TYPES and not extensions:
                listing.entries.append((name, (offset, size, size, TAR_METHOD, 0)))
            else:
                _add_entry(listing, name, header, extensions, (offset, size, size, TAR_METHOD, 0))
            extensions = {}
        offset += size + -size % BLOCK_BYTES
        member_end = offset
    if offset == member_end and not listing.damage:  # A complete tar file ends with empty blocks.
        listing.damage = "it is truncated"
    return listing


def _parse_size(header: bytes) -> int | None:
    """Return the size of the data that follows a header, or None if the block is not a valid header."""
    checksum_field = header[CHECKSUM_FIELD]
    size_field = header[SIZE_FIELD]
    byte_sum = (zlib.adler32(header) & 0xFFFF) - 1 - sum(checksum_field) + BLANK_CHECKSUM_SUM
    try:
        if (byte_sum - int(checksum_field.strip(b"\0 "), 8)) % ADLER_MODULUS:
            return None
        if size_field[0] == BINARY_SIZE_MARKER:
            return int.from_bytes(size_field[-7:])  # Larger sizes would overflow the index.
        return abs(int(size_field.strip(b"\0 ") or b"0", 8))
    except ValueError:
        return None


def _parse_extension(member_type: bytes, data: bytes) -> dict[bytes, bytes]:
    if member_type != tarfile.XHDTYPE:
        return {b"path" if member_type == tarfile.GNUTYPE_LONGNAME else b"linkpath": data.partition(b"\0")[0]}
    if not PAX_KEY_PATTERN.search(data):
        return {}
    values = {}
    offset = 0
    while (match := PAX_RECORD_PATTERN.match(data, offset)) and int(match[1]) > len(match[0]):
        offset += int(match[1])  # The length includes itself and the final newline.
        values[match[2]] = data[match.end() : offset - 1]
    return values


def _parse_name(header: bytes, extensions: dict[bytes, bytes]) -> str:
    name = header[NAME_FIELD].partition(b"\0")[0]
    if header[PREFIX_FIELD.start] and header[MAGIC_FIELD] == tarfile.POSIX_MAGIC:
        name = header[PREFIX_FIELD].partition(b"\0")[0] + b"/" + name
    if extensions:
        name = extensions.get(b"GNU.sparse.name") or extensions.get(b"path", name)
    return name.decode(errors="surrogateescape")


def _add_entry(
    listing: ArchiveListing, name: str, header: bytes, extensions: dict[bytes, bytes], record: tuple[int, ...]
) -> None:
    """Add a member to the listing, unless it is a directory or a device."""
    member_type = header[TYPE_FIELD]
    if member_type == tarfile.GNUTYPE_SPARSE or any(key.startswith(b"GNU.sparse") for key in extensions):
        listing.entries.append((name, "the archive member is a sparse file; extract the archive"))
    elif member_type in FILE_TYPES:
        listing.entries.append((name, record))
    elif member_type in (tarfile.LNKTYPE, tarfile.SYMTYPE):
        target = extensions.get(b"linkpath", header[LINK_FIELD].partition(b"\0")[0]).decode(errors="surrogateescape")
        # A hard link's target starts from the archive's root.
        directory = posixpath.dirname(name) if member_type == tarfile.SYMTYPE else ""
        listing.links.append((name, posixpath.join(directory, target)))

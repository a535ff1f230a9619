"""Listing of a zip file's members from its central directory."""

import posixpath
import stat
import zipfile
from contextlib import suppress
from typing import BinaryIO

from twinview.data.storage import archive_member
from twinview.data.storage.archive_member import COMPRESSED_METHODS, ArchiveListing, describe_expansion, read_member

ENCRYPTED_FLAG = 0x1
UTF8_FLAG = 0x800
# The upper half of a member's external attributes is its Unix mode.
UNIX_MODE_SHIFT = 16
MAX_LINK_BYTES = 4096


def list_zip_members(stream: BinaryIO) -> ArchiveListing:
    """List the files and links of a zip file.

    Args:
        stream: The zip file.

    Returns:
        Its entries, without directories.

    Raises:
        OSError: If the central directory is missing or corrupt.
    """
    try:
        with zipfile.ZipFile(stream) as archive:
            infos = archive.infolist()
    except (zipfile.BadZipFile, UnicodeDecodeError, NotImplementedError) as error:
        raise OSError(None, f"it is truncated, corrupt or not a zip file ({error})") from error
    listing = ArchiveListing()
    for info in infos:
        name = _decode_name(info)
        if name.endswith(("/", "\\")):
            continue
        record = (info.header_offset, info.compress_size, info.file_size, info.compress_type, info.CRC)
        problem = _find_problem(info)
        if stat.S_ISLNK(info.external_attr >> UNIX_MODE_SHIFT) and info.file_size <= MAX_LINK_BYTES and not problem:
            with suppress(OSError):  # A corrupt link is reported as a corrupt file.
                target = read_member(stream, record).decode(errors="replace")
                listing.links.append((name, posixpath.join(posixpath.dirname(name), target)))
                continue
        listing.entries.append((name, problem or record))
    return listing


def _decode_name(info: zipfile.ZipInfo) -> str:
    """Read a name as UTF-8 if it is valid, since macOS and Linux tools omit the flag that declares it."""
    if not (info.flag_bits & UTF8_FLAG or info.filename.isascii()):
        with suppress(UnicodeError):
            return info.filename.encode("cp437").decode()
    return info.filename


def _find_problem(info: zipfile.ZipInfo) -> str | None:
    if info.flag_bits & ENCRYPTED_FLAG:
        return "the archive member is encrypted; extract the archive with its password"
    if info.compress_type == zipfile.ZIP_STORED:
        is_consistent = info.compress_size == info.file_size
        return None if is_consistent else "the archive member is corrupt: its two sizes differ"
    if info.compress_type not in COMPRESSED_METHODS:
        method_name = zipfile.compressor_names.get(info.compress_type, info.compress_type)  # type: ignore[attr-defined]
        return f"the compression method {method_name} is not supported; extract the archive"
    size = max(info.file_size, info.compress_size)
    if size > archive_member.MAX_EXPANDED_BYTES:
        return f"the archive member {describe_expansion(size)}; extract the archive"
    return None

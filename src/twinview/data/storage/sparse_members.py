"""Random access to remote archives that do not fit in the file cache, at one exact request for each member."""

import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import BinaryIO, override

from twinview.data.storage.archive_member import TAR_METHOD, ArchiveMember, MemberRecord, find_data_offset
from twinview.data.storage.files import StoredFile
from twinview.data.storage.remote import RemoteFile, map_requests

# The length of a zip member's header is only known once it is read. After a longer one, whole blocks are downloaded.
ZIP_HEADER_ALLOWANCE_BYTES = 512


@dataclass(frozen=True)
class _Excerpt(StoredFile):
    """The bytes of an archive from the start of one member."""

    content: bytes = field(repr=False)

    @override
    def open(self) -> BinaryIO:
        return io.BytesIO(self.content)

    @override
    def get_version(self) -> str:
        return ""


def fetch_sparse_members[T](samples: Sequence[T]) -> list[T | ArchiveMember]:
    """Download the members of remote archives whose blocks are not cached, concurrently and into memory.

    Args:
        samples: Samples of any kind.

    Returns:
        The same samples, in which those members carry their own bytes.

    Raises:
        StorageError: If a request fails.
    """
    members = {
        index: sample
        for index, sample in enumerate(samples)
        if isinstance(sample, ArchiveMember) and isinstance(sample.archive, RemoteFile) and not sample.is_streamed
    }
    fetched_members = dict(zip(members, map_requests(_fetch_member, list(members.values())), strict=True))
    return [fetched_members.get(index, sample) for index, sample in enumerate(samples)]


def _fetch_member(member: ArchiveMember) -> ArchiveMember:
    assert isinstance(member.archive, RemoteFile)
    record = MemberRecord(*member.record)
    size = record.stored_size + (0 if record.method == TAR_METHOD else ZIP_HEADER_ALLOWANCE_BYTES)
    if all(block.is_cached for block in member.archive.list_blocks(record.offset, size)):
        return member
    with suppress(OSError):  # A corrupt or deleted member is reported when it is read.
        excerpt = _Excerpt(member.name, member.archive.download_range(record.offset, size))
        if find_data_offset(excerpt.open(), 0, record.method) + record.stored_size <= len(excerpt.content):
            return replace(member, archive=excerpt, record=tuple(record._replace(offset=0)))
    return member

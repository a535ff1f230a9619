"""Resolution of paths and URLs to files. An archive counts as a directory, as in `images.zip/cat/1.jpg`."""

import io
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import BinaryIO

from twinview.data.storage import files as stored_files
from twinview.data.storage.archive_index import ARCHIVE_SUFFIX, load_archive_index
from twinview.data.storage.archive_member import ArchiveMember, MemberRecord, read_member
from twinview.data.storage.files import LocalFile, StoredFile, UnreadableFile, describe_error
from twinview.data.storage.remote import RemoteFile, download_blocks, resolve_urls
from twinview.data.storage.urls import is_url

ARCHIVE_COMPONENT_PATTERN = re.compile(f"{ARCHIVE_SUFFIX}(?=[/{re.escape(os.sep)}])", re.IGNORECASE)


class ArchiveFinder:
    """Finds the archive that contains a location. It asks the file system once about each candidate."""

    def __init__(self) -> None:
        self._archives: dict[str, StoredFile | None] = {}

    def split_location(self, location: str) -> tuple[StoredFile | None, str]:
        """Split a location after its archive.

        Args:
            location: A path, or a URL without credentials.

        Returns:
            The archive and the path within it, or None and `location` if it is not in an archive.
        """
        position = 0
        while match := ARCHIVE_COMPONENT_PATTERN.search(location, position):
            position = match.end()
            candidate = location[:position]
            if candidate not in self._archives:  # It may be a directory with the name of an archive.
                file = _resolve_outside_archives([candidate])[0]
                self._archives[candidate] = file if is_existing_file(file) else None
            if archive := self._archives[candidate]:
                return archive, location[position + 1 :].replace(os.sep, "/")
        return None, location


def resolve_files(locations: Sequence[str]) -> list[StoredFile]:
    """Get the handles of files. It costs no system call for a local file, and one lookup for each archive.

    Args:
        locations: Paths, or URLs without credentials. They may lead into archives.

    Returns:
        The file at each location. One that does not exist raises OSError when it is read.

    Raises:
        StorageError: If the network or the cache fails.
    """
    if not ARCHIVE_COMPONENT_PATTERN.search("\0".join(locations)):
        return _resolve_outside_archives(locations)
    finder = ArchiveFinder()
    archives: dict[str, StoredFile] = {}
    names_by_archive = defaultdict[str, dict[int, str]](dict)  # The key "" holds the files that are in no archive.
    for index, location in enumerate(locations):
        archive, name = finder.split_location(location)
        if archive:
            archives[archive.name] = archive
        names_by_archive[archive.name if archive else ""][index] = name
    files: dict[int, StoredFile] = {}
    for archive_name, names_by_index in names_by_archive.items():
        names = list(names_by_index.values())
        group_files = _find_members(archives[archive_name], names) if archive_name else _resolve_outside_archives(names)
        files.update(zip(names_by_index, group_files, strict=True))
    return [files[index] for index in range(len(locations))]


def resolve_file(location: str) -> StoredFile:
    """Run `resolve_files` for one location.

    Args:
        location: A path, or a URL without credentials.

    Returns:
        The file at the location.
    """
    return resolve_files([location])[0]


def is_existing_file(file: StoredFile) -> bool:
    """Check that a handle refers to a file, and not to a directory or to nothing.

    Args:
        file: A result of `resolve_files`.

    Returns:
        Whether it can be opened, as far as is known without trying.
    """
    if isinstance(file, LocalFile):
        return os.path.isfile(file.name)  # noqa: PTH113 - this runs for each image
    return not isinstance(file, UnreadableFile)


def read_files(files: Iterable[StoredFile]) -> Iterator[bytes | OSError]:
    """Read whole files. Consecutive members of an archive share one open stream.

    Args:
        files: Results of `resolve_files`.

    Yields:
        The content of each file, or why it is unreadable.

    Raises:
        StorageError: If the network or the cache fails.
    """
    with ExitStack() as stack:
        archive = None
        stream: BinaryIO = io.BytesIO()
        for file in files:
            try:
                if not isinstance(file, ArchiveMember):
                    yield file.read_bytes()
                    continue
                if file.archive is not archive:
                    stack.close()
                    archive = None
                    stream = stack.enter_context(file.archive.open())
                    archive = file.archive
                yield read_member(stream, file.record)
            except OSError as error:
                yield error


def download_files(files: Iterable[StoredFile]) -> None:
    """Download the remote ones among files that are about to be read, concurrently. Large files are left to stream.

    Args:
        files: Results of `resolve_files`.

    Raises:
        StorageError: If the network or the cache fails.
    """
    blocks = []
    for file in files:
        if isinstance(file, RemoteFile) and file.size <= stored_files.MAX_READ_BYTES:
            blocks += file.list_blocks(0, file.size)
        elif isinstance(file, ArchiveMember) and isinstance(file.archive, RemoteFile) and not file.is_streamed:
            record = MemberRecord(*file.record)
            blocks += file.archive.list_blocks(record.offset, record.stored_size)
    download_blocks(blocks)


def _resolve_outside_archives(locations: Sequence[str]) -> list[StoredFile]:
    remote_files = resolve_urls(filter(is_url, locations))
    return [remote_files.get(location) or LocalFile(location) for location in locations]


def _find_members(archive: StoredFile, names: Sequence[str]) -> list[StoredFile]:
    try:
        return load_archive_index(archive).find_members(names)
    except OSError as error:
        reason = f"cannot read the archive: {describe_error(error)}"
        return [UnreadableFile(f"{archive.name}/{name}", reason) for name in names]

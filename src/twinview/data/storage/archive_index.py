"""The index of an archive, which presents its members as extracting it would."""

import itertools
import posixpath
import re
import threading
from collections.abc import Sequence

import numpy as np

from twinview.data.storage.archive_member import ArchiveListing, ArchiveMember, MemberRecord
from twinview.data.storage.compressed_tar import decompress_if_needed
from twinview.data.storage.files import StoredFile, UnreadableFile, compute_text_hash
from twinview.data.storage.requests import MISSING_FILE_REASON
from twinview.data.storage.tar_listing import list_tar_members
from twinview.data.storage.zip_listing import list_zip_members
from twinview.utils.typing import HashArray

# The name of an archive. In a URL, a query may follow it.
ARCHIVE_SUFFIX = r"\.(zip|tar|tgz|tbz2|txz|tar\.(?:gz|bz2|xz))(?:\?[^/]*)?"
ARCHIVE_NAME_PATTERN = re.compile(f"{ARCHIVE_SUFFIX}$", re.IGNORECASE)
# A name that `_normalize_name` could change, in a list of names that is joined and enclosed by slashes.
IRREGULAR_NAME_MARKERS = ("\\", "//", "/./", "/../")
# The longest chain of links that is followed.
MAX_LINK_DEPTH = 8
# Indexes stay in memory up to this total number of members, at 48 bytes and the name for each.
MAX_CACHED_MEMBER_COUNT = 4_000_000

_cache_lock = threading.Lock()
# In order of last use. The key includes the file, since an index holds its credentials, which can be renewed.
_cached_indexes: dict[tuple[int, StoredFile], ArchiveIndex] = {}


class ArchiveIndex:
    """The members of an archive by name. It holds arrays instead of objects, so that millions of members fit.

    Args:
        archive: The file that the offsets refer to.
        signature: Its signature.
        listing: Its entries. Of several with one name, the last applies.

    Attributes:
        archive: The file that the offsets refer to.
        damage: What is wrong with the archive outside its members, in which case some may be missing.
        outside_names: The names that lead out of the archive's root with `..`. They are not members.
    """

    def __init__(self, archive: StoredFile, signature: int, listing: ArchiveListing) -> None:
        self.archive = archive
        self.damage = listing.damage
        self._signature = signature
        entries = _collect_entries(listing)
        self.outside_names = [name for name in entries if name.startswith("../")]
        for name in self.outside_names:
            del entries[name]
        self._joined_names = "\0".join(["", *entries])
        self._problems = {name: entry for name, entry in entries.items() if isinstance(entry, str)}
        records = {name: entry for name, entry in entries.items() if not isinstance(entry, str)}
        keys = _compute_keys(list(records))
        sort_order = keys.argsort()
        values = np.fromiter(itertools.chain.from_iterable(records.values()), np.int64)
        self._sorted_keys = keys[sort_order]
        self._records = values.reshape(-1, len(MemberRecord._fields))[sort_order]

    def __len__(self) -> int:
        return len(self._records)

    def list_names(self, directory: str = "") -> list[str]:
        """List the members in a directory and below it, in archive order.

        Args:
            directory: A directory in the archive, or "" for its root.

        Returns:
            Their paths relative to `directory`.
        """
        names = self._joined_names.split("\0")[1:]
        if not directory:
            return names
        return [name[len(directory) + 1 :] for name in names if name.startswith(f"{directory}/")]

    def has_directory(self, directory: str) -> bool:
        """Check for a directory.

        Args:
            directory: A path relative to the archive's root.

        Returns:
            Whether any member is in it or below it.
        """
        return f"\0{directory}/" in self._joined_names

    def find_members(self, names: Sequence[str]) -> list[StoredFile]:
        """Look up members.

        Args:
            names: Paths relative to the archive's root, with forward slashes.

        Returns:
            The file for each name. It is an `UnreadableFile` if the member is absent or unusable.
        """
        return [
            ArchiveMember(f"{self.archive.name}/{name}", self.archive, self._signature, record)
            if record
            else UnreadableFile(f"{self.archive.name}/{name}", self._problems.get(name, MISSING_FILE_REASON))
            for name, record in zip(names, self.find_records(names), strict=True)
        ]

    def find_records(self, names: Sequence[str]) -> list[tuple[int, ...] | None]:
        """Look up where members are stored.

        Args:
            names: Paths relative to the archive's root, with forward slashes.

        Returns:
            The fields of each member's `MemberRecord`, or None if it is absent or unusable.
        """
        if not len(self):
            return [None] * len(names)
        keys = _compute_keys(names)
        positions = self._sorted_keys.searchsorted(keys).clip(max=len(self) - 1)
        matches = (self._sorted_keys[positions] == keys).tolist()
        records = zip(*self._records[positions].T.tolist(), strict=True)
        return [record if is_match else None for record, is_match in zip(records, matches, strict=True)]


def has_archive_suffix(name: str) -> bool:
    """Check whether a file is named like an archive.

    Args:
        name: A file name, path or URL.

    Returns:
        Whether its suffix is that of a zip file, or of a tar file that may be compressed.
    """
    return ARCHIVE_NAME_PATTERN.search(name) is not None


def load_archive_index(file: StoredFile) -> ArchiveIndex:
    """Index an archive, unless this process has recently indexed the same version.

    Args:
        file: A file whose name satisfies `has_archive_suffix`.

    Returns:
        Its index.

    Raises:
        OSError: If the archive cannot be read at all.
        StorageError: If the network or the cache fails.
    """
    signature = file.compute_signature()
    with _cache_lock:
        index = _cached_indexes.pop((signature, file), None)
        if index is None:
            index = _build_index(file, signature)
            excess_count = len(index) + sum(map(len, _cached_indexes.values())) - MAX_CACHED_MEMBER_COUNT
            while excess_count > 0 and _cached_indexes:
                excess_count -= len(_cached_indexes.pop(next(iter(_cached_indexes))))
        _cached_indexes[signature, file] = index
        return index


def _build_index(file: StoredFile, signature: int) -> ArchiveIndex:
    match = ARCHIVE_NAME_PATTERN.search(file.name)
    if match and match[1].lower() == "zip":
        with file.open() as stream:
            return ArchiveIndex(file, signature, list_zip_members(stream))
    file = decompress_if_needed(file, signature)
    with file.open() as stream:

        def read_range(offset: int, size: int) -> bytes:
            stream.seek(offset)
            return stream.read(size)

        listing = list_tar_members(read_range)
    if listing.damage and not listing.entries:
        raise OSError(None, "it is truncated, corrupt or not a tar file")
    return ArchiveIndex(file, signature, listing)


def _collect_entries(listing: ArchiveListing) -> dict[str, tuple[int, ...] | str]:
    """Normalize the names, and replace each link by its target's entry."""
    entries = dict(listing.entries)
    joined_names = "/".join(["", *entries, ""])
    if any(marker in joined_names for marker in IRREGULAR_NAME_MARKERS):
        entries = {_normalize_name(name): entry for name, entry in listing.entries if not name.endswith("/")}
    targets = {_normalize_name(name): target for name, target in listing.links}
    for name, target in targets.items():
        for _ in range(MAX_LINK_DEPTH):
            target = targets.get(posixpath.normpath(target), target)
        # An absolute target matches no entry, so a link never reads a file outside the archive.
        entry = entries.get(posixpath.normpath(target), "the link's target is not a file in the archive")
        entries.setdefault(name, entry)
    return entries


def _normalize_name(name: str) -> str:
    """Convert Windows separators, and make the name relative, as extraction tools do."""
    return posixpath.normpath(name.replace("\\", "/").lstrip("/"))


def _compute_keys(names: Sequence[str]) -> HashArray:
    return np.fromiter(map(compute_text_hash, names), np.uint64, len(names))

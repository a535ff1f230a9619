"""Recursive listing of the files in a directory, in an archive or at a URL."""

import os
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from twinview.data.codecs.registry import MAX_SIGNATURE_BYTES, SUFFIXLESS_SIGNATURES, get_suffix, has_image_suffix
from twinview.data.storage.archive_index import ArchiveIndex, load_archive_index
from twinview.data.storage.files import StoredFile, describe_error
from twinview.data.storage.locations import Location, join_all_paths, join_paths
from twinview.data.storage.remote import map_requests, scan_remote_directory
from twinview.data.storage.resolver import ArchiveFinder, download_files, resolve_files
from twinview.data.storage.urls import is_url
from twinview.errors import TwinviewError
from twinview.utils.logging import logger

# Metadata directories of macOS archives, Synology servers and Windows. Hidden entries are ignored too.
IGNORED_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}
IGNORED_PATH_PATTERN = re.compile(rf"/(\.|({'|'.join(map(re.escape, IGNORED_NAMES))})/)")
RUN_FILENAMES = {"run.json", "images.json"}
# Marks a directory that `predict` has filled with links or copies.
SORTED_REGISTRY_NAME = ".twinview-sorted"
# Longer text after the last dot is part of the name and not an extension. The length includes the dot.
MAX_SUFFIX_LENGTH = 6
# A server can show a link to a parent directory as an endless tree.
MAX_REMOTE_DEPTH = 32


class UnreadableArchiveError(TwinviewError):
    """An archive has no readable member.

    Attributes:
        reason: The cause, without the archive's name.
    """

    reason = ""


def list_files(root: Location) -> tuple[list[str], list[str]]:
    """List the files in a directory tree, and tell the images from the others.

    Args:
        root: A directory or an archive.

    Returns:
        The paths of the images and of the other files. Both are sorted, and relative to `root` with forward slashes.
    """
    return partition_files(root, iterate_files(root))


def iterate_files(root: Location) -> Iterator[str]:
    """Walk a directory tree, skipping hidden entries and twinview's run directories.

    Symbolic links are followed, except to an ancestor of `root`. Each directory is read once, under its real name if
    that is within `root`.

    Args:
        root: A directory or an archive.

    Returns:
        An iterator over the paths relative to `root`, with forward slashes.

    Raises:
        TwinviewError: If an archive cannot be read at all.
    """
    index, directory = find_archive_index(root)
    if index is not None:
        return iter(_remove_ignored_paths(index.list_names(directory)))
    return _walk_remote_directory(str(root)) if is_url(str(root)) else _walk_local_directory(Path(str(root)))


def partition_files(root: Location, paths: Iterable[str]) -> tuple[list[str], list[str]]:
    """Tell images from other files by their extension or, if they have none, by their content.

    Args:
        root: The directory or archive that `paths` are relative to.
        paths: Files.

    Returns:
        The sorted paths of the images and of the other files.
    """
    image_paths = []
    other_paths = []
    unknown_paths = []
    for path in paths:
        if has_image_suffix(path):
            image_paths.append(path)
        elif _has_extension(path.rpartition("/")[2]):
            other_paths.append(path)
        else:
            unknown_paths.append(path)
    files = resolve_files(join_all_paths(root, unknown_paths))
    download_files(files)
    for path, file in zip(unknown_paths, files, strict=True):
        (image_paths if has_image_signature(file) else other_paths).append(path)
    return sorted(image_paths), sorted(other_paths)


def scan_directory(directory: Location) -> tuple[list[str], list[str]]:
    """List one local or remote directory, without its hidden entries.

    Args:
        directory: A directory that is not in an archive. It need not exist.

    Returns:
        The names of its files and of its subdirectories.
    """
    if is_url(str(directory)):
        filenames, directory_names = scan_remote_directory(str(directory))
    else:
        _, directory_names, filenames = next(os.walk(str(directory)), ("", [], []))
    return list(filter(_is_visible, filenames)), list(filter(_is_visible, directory_names))


def find_archive_index(root: Location) -> tuple[ArchiveIndex | None, str]:
    """Index the archive that a location is, or is in.

    Args:
        root: A directory or an archive.

    Returns:
        The index and the directory within the archive, or None and "" if there is no archive.

    Raises:
        TwinviewError: If the archive cannot be read at all.
    """
    archive, directory = ArchiveFinder().split_location(join_paths(str(root), ""))
    if archive is None:
        return None, ""
    try:
        return load_archive_index(archive), directory.rstrip("/")
    except OSError as error:
        archive_error = UnreadableArchiveError(f"Cannot read the archive {archive.name}: {describe_error(error)}.")
        archive_error.reason = describe_error(error)
        raise archive_error from error


def has_image_signature(file: StoredFile) -> bool:
    """Check the content of a file whose name does not identify it as an image.

    Args:
        file: The file.

    Returns:
        Whether it is readable, and in an image format that is commonly saved without a suffix.
    """
    with suppress(OSError), file.open() as stream:
        return bool(SUFFIXLESS_SIGNATURES.match(stream.read(MAX_SIGNATURE_BYTES)))
    return False


def _walk_local_directory(root: Path) -> Iterator[str]:
    visited_directories = set(root.resolve().parents)
    queue = deque([(root, "")])
    while queue:
        directory, prefix = queue.popleft()
        real_directory = directory.resolve()
        if real_directory in visited_directories:
            continue
        visited_directories.add(real_directory)
        for entry in _scan_local_directory(directory, is_root=not prefix):
            path = prefix + entry.name
            if entry.is_symlink():
                # Unlike the DirEntry methods, these functions return False for a link loop instead of raising.
                if os.path.isdir(entry):  # noqa: PTH112
                    queue.append((Path(entry), f"{path}/"))  # Links go last, so that real names take precedence.
                # A broken link to an image is listed, so that decoding reports it.
                elif has_image_suffix(entry.name) or os.path.isfile(entry):  # noqa: PTH113
                    yield path
            elif entry.is_dir():
                queue.appendleft((Path(entry), f"{path}/"))
            elif entry.is_file():  # Reading a named pipe would block forever.
                yield path


def _scan_local_directory(directory: Path, is_root: bool) -> list[os.DirEntry[str]]:
    """List the entries that can be data, sorted by name. An output directory or an unreadable directory has none."""
    try:
        with os.scandir(directory) as iterator:
            entries = {entry.name: entry for entry in iterator}
    except OSError as error:
        logger.warning(f"Skipped the directory {directory}: {error.strerror}.")
        return []
    if _is_output_directory(entries.keys(), is_root):
        return []
    return [entries[name] for name in sorted(filter(_is_visible, entries))]


def _walk_remote_directory(root: str) -> Iterator[str]:
    """List a tree level by level, with concurrent requests."""
    prefixes = [""]
    for _ in range(MAX_REMOTE_DEPTH):
        listings = map_requests(scan_remote_directory, [f"{root}/{prefix}".removesuffix("/") for prefix in prefixes])
        next_prefixes = []
        for prefix, (filenames, directory_names) in zip(prefixes, listings, strict=True):
            if not _is_output_directory(set(filenames), is_root=not prefix):
                yield from (prefix + name for name in filter(_is_visible, filenames))
                next_prefixes += [f"{prefix}{name}/" for name in filter(_is_visible, directory_names)]
        prefixes = next_prefixes
    if prefixes:
        raise TwinviewError(f"{root} has directories more than {MAX_REMOTE_DEPTH} levels deep, such as {prefixes[0]}.")


def _remove_ignored_paths(paths: list[str]) -> list[str]:
    """Apply the rules of a walk to an archive's flat list of paths."""
    output_prefixes = _find_output_prefixes(paths)
    if not output_prefixes and not IGNORED_PATH_PATTERN.search("/".join(["", *paths])):
        return paths
    return [path for path in paths if not (path.startswith(output_prefixes) or IGNORED_PATH_PATTERN.search(f"/{path}"))]


def _find_output_prefixes(paths: list[str]) -> tuple[str, ...]:
    marker_names = (*RUN_FILENAMES, SORTED_REGISTRY_NAME)
    names_by_prefix: dict[str, set[str]] = {}
    for path in paths:
        if path.endswith(marker_names):
            directory, separator, name = path.rpartition("/")
            names_by_prefix.setdefault(directory + separator, set()).add(name)
    return tuple(prefix for prefix, names in names_by_prefix.items() if _is_output_directory(names, not prefix))


def _is_output_directory(names: Collection[str], is_root: bool) -> bool:
    """Check for a run directory, or for sorted copies of images that the user did not pass themselves."""
    return all(name in names for name in RUN_FILENAMES) or (SORTED_REGISTRY_NAME in names and not is_root)


def _is_visible(name: str) -> bool:
    return name[0] != "." and name not in IGNORED_NAMES


def _has_extension(filename: str) -> bool:
    """Check for an alphabetic extension. Medical scanners write files without one, or with a number in its place."""
    suffix = get_suffix(filename)
    return suffix[1:2].isalpha() and len(suffix) <= MAX_SUFFIX_LENGTH

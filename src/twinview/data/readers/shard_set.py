"""Sets of archives or Parquet files that are read as one dataset. Finding them opens none."""

import fnmatch
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand

from twinview.data.codecs.registry import get_suffix, has_image_suffix
from twinview.data.codecs.video import has_video_suffix
from twinview.data.readers.file_listing import iterate_files, partition_files, scan_directory
from twinview.data.storage.archive_index import has_archive_suffix
from twinview.data.storage.locations import Location, format_location, join_all_paths, parse_location, split_filename
from twinview.data.storage.resolver import is_existing_file, resolve_files
from twinview.data.storage.urls import copy_signature, is_http_url, is_url
from twinview.errors import TwinviewError
from twinview.utils.text import format_count
from twinview.utils.typing import PathLike

PARQUET_SUFFIX = ".parquet"
GLOB_PATTERN = re.compile(r"[*?]|\[[^/]+?\]")
WILDCARD_PATTERN = re.compile(rf"{GLOB_PATTERN.pattern}|\{{")
# A brace pattern is refused above this number of names, before it is expanded further.
MAX_SHARD_COUNT = 200_000


@dataclass(frozen=True)
class ShardSet:
    """Files that each hold many images.

    Attributes:
        name: How messages refer to the set.
        root: The directory that `paths` are relative to.
        paths: The files, sorted. All are archives, or all are Parquet files.
        source_path: The pattern, directory or file that the user passed, or None for a list of files.
    """

    name: str
    root: Location
    paths: list[str]
    source_path: Location | None

    @classmethod
    def from_file(cls, file: Location) -> ShardSet:
        """Create the set of one file.

        Args:
            file: An archive or a Parquet file.

        Returns:
            A set whose root is the file's directory.
        """
        root, path = split_filename(file)
        return cls(str(file), root, [path], root / path)

    @classmethod
    def from_list(cls, files: Iterable[PathLike]) -> ShardSet:
        """Create the set of the files that the user has listed.

        Args:
            files: The paths or URLs of archives or of Parquet files.

        Returns:
            A set whose root is the working directory.
        """
        paths = {format_location(parse_location(file), Path.cwd()) for file in files}
        return cls("the given shards", Path.cwd(), _select_one_format(paths), None)

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def is_parquet(self) -> bool:
        """Whether the shards are Parquet files instead of archives."""
        return not has_archive_suffix(self.paths[0])

    def select_subset(self, indices: Iterable[int]) -> ShardSet:
        """Select shards. Their images keep the identifiers that they have in the whole set.

        Args:
            indices: The indices of the shards.

        Returns:
            The set of those shards.
        """
        return replace(self, paths=[self.paths[index] for index in indices])

    def get_versions(self) -> list[str]:
        """Get a text for each shard that changes with its content, and is the same on every machine."""
        return [file.get_version() for file in resolve_files(join_all_paths(self.root, self.paths))]


def has_shard_suffix(name: str) -> bool:
    """Check whether a file is named like an archive or a Parquet file.

    Args:
        name: A file name, path or URL.

    Returns:
        Whether it can be a shard.
    """
    return has_archive_suffix(name) or PARQUET_SUFFIX in (get_suffix(name), get_suffix(name.partition("?")[0]))


def find_directory_shards(directory: Location) -> ShardSet | None:
    """Find the shards in a directory tree that has no loose image. The search ends at the first image.

    Args:
        directory: The directory.

    Returns:
        Its archives or, if it has none, its Parquet files. None if it has neither, or has an image or a video.
    """
    if isinstance(directory, Path):  # A walk would first sort the whole directory, which may have a million images.
        with suppress(OSError), os.scandir(directory) as entries:
            if any(has_image_suffix(entry.name) for entry in entries):
                return None
    paths = []
    for path in iterate_files(directory):
        if has_image_suffix(path) or has_video_suffix(path):
            return None
        paths.append(path)
    # Parquet writers mark their own files with an underscore.
    shard_paths = [path for path in paths if has_shard_suffix(path) and not path.rpartition("/")[2].startswith("_")]
    if not shard_paths:
        return None
    suffixless_image_paths, _ = partition_files(directory, paths)
    if suffixless_image_paths:
        return None
    return ShardSet(str(directory), directory.resolve(), _select_one_format(shard_paths), directory.resolve())


def expand_shard_pattern(pattern: Location) -> ShardSet | None:
    """Find the shards that a glob or brace pattern names, such as `train-{000..146}.tar` or `data/**/*.parquet`.

    Args:
        pattern: A path or URL that is not that of an existing file.

    Returns:
        The shards, or None if `pattern` has no wildcard.

    Raises:
        TwinviewError: If the pattern is malformed or matches no shard, or a name in braces does not exist.
    """
    text = str(pattern).replace(os.sep, "/")
    path_pattern = text.partition("?")[0] if is_http_url(text) else text
    query = text.removeprefix(path_pattern)
    wildcards = WILDCARD_PATTERN.finditer(path_pattern)
    # A bracket in the name of an existing directory is not a wildcard.
    wildcard = next((match for match in wildcards if not _is_in_directory_name(text, match.start())), None)
    if wildcard is None:
        return None
    root_length = text.rfind("/", 0, wildcard.start()) + 1
    root = parse_location(text[:root_length] or ".").resolve()
    paths = set()
    for name in _expand_braces(path_pattern[root_length:]):
        paths.update(_match_glob(root, name.split("/")) if GLOB_PATTERN.search(name) else [name])
    shard_paths = [path + query for path in _select_one_format(filter(has_shard_suffix, paths))]
    if not shard_paths:
        raise TwinviewError(
            f"The pattern {text!r} matches no .tar, .zip or .parquet file. To read loose images, pass their directory."
        )
    locations = join_all_paths(root, shard_paths)
    copy_signature(text, locations)
    files = resolve_files(locations)
    if missing_names := [file.name for file in files if not is_existing_file(file)]:
        raise TwinviewError(
            f"The pattern {text!r} names {format_count(len(missing_names), 'missing shard')}, such as "
            f"{missing_names[0]}. Correct the range, or use * to read the shards that exist."
        )
    return ShardSet(text, root, shard_paths, root / text[root_length:])


def _is_in_directory_name(path: str, index: int) -> bool:
    end = path.find("/", index)
    return end > 0 and not is_url(path) and Path(path[:end]).is_dir()


def _select_one_format(paths: Iterable[str]) -> list[str]:
    """Prefer archives, since download tools write a Parquet file of metadata next to each."""
    sorted_paths = sorted(paths)
    return list(filter(has_archive_suffix, sorted_paths)) or sorted_paths


def _expand_braces(pattern: str) -> list[str]:
    # braceexpand holds each range in memory, so a long one is refused before the call.
    range_lengths = [abs(int(end) - int(start)) for start, end in re.findall(r"\{(-?\d+)\.\.(-?\d+)", pattern)]
    if max(range_lengths, default=0) < MAX_SHARD_COUNT:
        try:
            names = list(islice(braceexpand(pattern), MAX_SHARD_COUNT + 1))
        except ValueError as error:
            raise TwinviewError(f"The pattern {pattern!r} has unbalanced braces.") from error
        if len(names) <= MAX_SHARD_COUNT:
            return names
    raise TwinviewError(f"The pattern {pattern!r} names more than the limit of {MAX_SHARD_COUNT:,} shards.")


def _match_glob(directory: Location, parts: list[str]) -> list[str]:
    """List the files whose path components match `parts`. `**` matches any number of directories."""
    filenames, directory_names = scan_directory(directory)
    if len(parts) == 1 and parts[0] != "**":
        return fnmatch.filter(filenames, parts[0])
    is_recursive = parts[0] == "**"
    paths = _match_glob(directory, parts[1:] or ["*"]) if is_recursive else []
    for name in fnmatch.filter(directory_names, parts[0]):
        paths += [f"{name}/{path}" for path in _match_glob(directory / name, parts if is_recursive else parts[1:])]
    return paths

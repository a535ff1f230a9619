"""Resolution of a manifest's path cells to files. A cell may omit the extension or the leading directories."""

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from twinview.data.codecs.registry import has_image_suffix
from twinview.data.readers.directory_layout import SPLIT_NAMES
from twinview.data.readers.file_listing import UnreadableArchiveError, list_files
from twinview.data.samples import split_fragment
from twinview.data.storage.archive_index import has_archive_suffix
from twinview.data.storage.locations import Location, join_all_paths, join_location, join_paths, parse_location
from twinview.data.storage.resolver import is_existing_file, resolve_files
from twinview.data.storage.urls import is_url, register_url
from twinview.errors import TwinviewError

# About this many evenly spaced paths are checked for existence, which avoids a system call for each row.
EXISTENCE_SAMPLE_SIZE = 20
# A byte that `escape_non_utf8` has escaped.
ESCAPED_BYTE_PATTERN = re.compile(rb"\\x([89a-f][0-9a-f])")


class _Candidate(NamedTuple):
    """An image file whose path ends in a manifest's cell."""

    prefix: str  # The leading directories that the cell omits.
    path: str


def resolve_manifest_paths(
    manifest_path: Location,
    base_directory: Location,
    path_cells: Sequence[str],
    directory_cells: Sequence[str],
    splits: Sequence[str | None],
) -> tuple[Location, list[str]]:
    """Find the file that each row of a manifest refers to.

    Args:
        manifest_path: The manifest. Its name may indicate the split, as in train.csv.
        base_directory: The directory that relative cells start from.
        path_cells: The path column. A cell may be a URL, lead into an archive, or end in a fragment.
        directory_cells: The `data_folder` column, or empty cells if there is none.
        splits: Each row's split.

    Returns:
        The dataset's root, and each row's path relative to it. A cell that matches no file is kept, so that decoding
        reports it.

    Raises:
        TwinviewError: If a cell matches several files equally well.
    """
    root = base_directory
    if len(set(directory_cells)) == 1:
        root = join_location(base_directory, _normalize_path(directory_cells[0], base_directory)).resolve()
    else:
        path_cells = join_path_cells(directory_cells, path_cells)
    file_cells = [split_fragment(cell)[0] if "#" in cell else cell for cell in path_cells]
    paths = _complete_paths(manifest_path, root, [_normalize_path(cell, root) for cell in file_cells], splits)
    rows = zip(paths, path_cells, file_cells, strict=True)
    return root, [path + cell.removeprefix(file_cell) for path, cell, file_cell in rows]


def join_path_cells(directory_cells: Sequence[str], path_cells: Sequence[str]) -> list[str]:
    """Join each row's directory and path, and remove the credentials from URLs.

    Args:
        directory_cells: The `data_folder` column, or empty cells if there is none.
        path_cells: The path column.

    Returns:
        The location of each row.
    """
    return list(map(join_paths, map(register_url, directory_cells), map(register_url, path_cells), strict=True))


def _complete_paths(
    manifest_path: Location, root: Location, paths: list[str], splits: Sequence[str | None]
) -> list[str]:
    incomplete_paths = _find_incomplete_paths(root, [path for path in paths if not is_url(path)])
    if not incomplete_paths:
        return paths
    candidates_by_path = _find_candidates(root, incomplete_paths)
    prefix_counts = Counter(
        prefix for candidates in candidates_by_path.values() for prefix in {prefix for prefix, _ in candidates}
    )
    for index, path in enumerate(paths):
        if candidates := candidates_by_path.get(path):
            paths[index] = _select_best_candidate(manifest_path, path, splits[index], candidates, prefix_counts)
    return paths


def _normalize_path(cell: str, root: Location) -> str:
    """Remove padding and Windows separators, unless a file has exactly that name, and match the file's encoding."""
    if is_url(cell.strip()):
        return register_url(cell.strip())
    path = cell.strip().replace("\\", "/")
    if "./" in path or "//" in path[1:]:
        path = posixpath.normpath(path)
    if (path.isascii() and path == cell) or is_url(str(root)):  # Each spelling of a URL would cost a request.
        return path
    composed_path = unicodedata.normalize("NFC", path)
    spellings = [cell.removeprefix("./"), composed_path, unicodedata.normalize("NFD", path)]
    unescaped_bytes = ESCAPED_BYTE_PATTERN.sub(lambda match: bytes.fromhex(match[1].decode()), cell.encode())
    # A file name that is not UTF-8 is listed either with escaped bytes, or as the text that it is in Latin-1.
    with suppress(UnicodeError):
        spellings.append(os.fsdecode(unescaped_bytes))
        spellings.append(os.fsdecode(composed_path.encode("latin-1")))
    return next((spelling for spelling in spellings if _has_path(root, spelling)), path)


def _has_path(root: Location, path: str) -> bool:
    location = join_paths(str(root), path)
    return os.path.lexists(location) or parse_location(location).exists()


def _find_incomplete_paths(root: Location, paths: list[str]) -> set[str]:
    """Find the paths that lack an extension or, if the whole manifest omits the images' directory, all paths."""
    sampled_paths = paths[:: max(1, len(paths) // EXISTENCE_SAMPLE_SIZE)]
    if not any(_has_path(root, path) for path in sampled_paths):
        return set(paths)
    other_paths = list({path for path in paths if not has_image_suffix(path)})
    files = resolve_files(join_all_paths(root, other_paths))
    return {path for path, file in zip(other_paths, files, strict=True) if not is_existing_file(file)}


def _find_candidates(root: Location, incomplete_paths: set[str]) -> dict[str, list[_Candidate]]:
    """For each incomplete path, find the images below `root` whose paths end in it, with or without the extension."""
    candidates_by_path = defaultdict(list)
    for image_path in _list_images(root):
        for offset in (0, *(separator.end() for separator in re.finditer("/", image_path))):
            subpath = image_path[offset:]
            for path in incomplete_paths.intersection((subpath, subpath.rpartition(".")[0])):
                candidates_by_path[path].append(_Candidate(image_path[:offset], image_path))
    return candidates_by_path


def _list_images(root: Location) -> list[str]:
    """List the loose images below `root` or, if there are none, those in its archives."""
    image_paths, other_paths = list_files(root)
    if image_paths:
        return image_paths
    for archive_path in filter(has_archive_suffix, other_paths):
        with suppress(UnreadableArchiveError):  # The rows that it would resolve are reported as missing.
            image_paths += [f"{archive_path}/{path}" for path in list_files(root / archive_path)[0]]
    return image_paths


def _select_best_candidate(
    manifest_path: Location, path: str, split: str | None, candidates: list[_Candidate], prefix_counts: Counter[str]
) -> str:
    """Prefer no prefix, then a directory named for the split, then the directory that resolves the most rows."""
    expected_split = split or next(iter(_find_split_names(manifest_path.stem)), None)

    def rank_prefix(prefix: str) -> tuple[bool, bool, int]:
        return not prefix, expected_split in _find_split_names(prefix), prefix_counts[prefix]

    best_rank = max(rank_prefix(candidate.prefix) for candidate in candidates)
    best_paths = [candidate.path for candidate in candidates if rank_prefix(candidate.prefix) == best_rank]
    if len(best_paths) > 1:
        raise TwinviewError(
            f"{manifest_path}: the path {path!r} could be {best_paths[0]} or {best_paths[1]}. "
            "Include its directory and its extension."
        )
    return best_paths[0]


def _find_split_names(text: str) -> list[str]:
    """List the canonical splits that the words of `text` name."""
    return [SPLIT_NAMES[word] for word in re.findall("[a-z]+", text.lower()) if word in SPLIT_NAMES]

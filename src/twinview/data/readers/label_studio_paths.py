"""Resolution of the URLs under which Label Studio serves images, which its JSON and CSV exports both contain."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from urllib.parse import parse_qs, unquote

import platformdirs

from twinview.data.readers.file_listing import list_files
from twinview.data.readers.manifest_paths import EXISTENCE_SAMPLE_SIZE
from twinview.data.storage.locations import Location
from twinview.errors import TwinviewError

LOCAL_FILES_URL = "/data/local-files/?d="
DOCUMENT_ROOT_VARIABLE = "LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT"
# Group 1 of each pattern follows the route. A server that is configured with its host name puts that in front.
LOCAL_FILE_PATTERN = re.compile(r"(?:https?://[^?]*)?/data/local-files/?\?(.+)", re.DOTALL)
UPLOAD_PATTERN = re.compile(r"(?:https?://[^?]*)?/data/(upload/\d+/[^/]+)")
# Label Studio prepends 8 random hexadecimal digits to the name of an uploaded file.
UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}-")


def resolve_label_studio_urls(cells: Sequence[str], base_directory: Location, document_root: str | None) -> list[str]:
    """Replace each local-files or upload URL with the path of its file.

    Args:
        cells: A manifest's path column.
        base_directory: The manifest's directory.
        document_root: The document root that twinview recorded when it wrote the tasks, if it did.

    Returns:
        The cells, with a path that is absolute or relative to `base_directory` in place of each such URL.

    Raises:
        TwinviewError: If several files have the name of an uploaded one.
    """
    urls = [cell for cell in cells if "/data/" in cell]
    local_paths = {
        url: parse_qs(match[1]).get("d", [url])[-1].replace("\\", "/").lstrip("/")
        for url in urls
        if (match := LOCAL_FILE_PATTERN.fullmatch(url))
    }
    # A plain path may begin with /data/upload too.
    uploads = {
        url: unquote(match[1]) for url in urls if (match := UPLOAD_PATTERN.fullmatch(url)) and not Path(url).is_file()
    }
    path_by_url = _locate_uploads(uploads, base_directory)
    if local_paths:
        root, prefix = _find_document_root(list(local_paths.values()), base_directory, document_root)
        path_by_url |= {url: posixpath.join(root, path.removeprefix(prefix)) for url, path in local_paths.items()}
    return [path_by_url.get(cell, cell) for cell in cells]


def _find_document_root(paths: list[str], base_directory: Location, recorded_root: str | None) -> tuple[str, str]:
    """Find the directory that holds the most of `paths`, and the leading directories that they must lose there."""
    roots = [root for root in (recorded_root, os.environ.get(DOCUMENT_ROOT_VARIABLE)) if root]
    candidates = [(Path(root).absolute().as_posix(), "") for root in roots] + [("", "")]
    if isinstance(base_directory, Path):
        candidates += [(parent.as_posix(), "") for parent in base_directory.parents]
    # If the images were copied beside the export, the directories that they all shared may be gone.
    common_parts = posixpath.commonpath(map(posixpath.dirname, paths)).split("/")
    candidates += [("", "/".join(common_parts[: count + 1]) + "/") for count in range(len(common_parts))]
    sampled_paths = paths[:: max(1, len(paths) // EXISTENCE_SAMPLE_SIZE)]

    def count_files(root: str, prefix: str) -> int:
        directory = Path(root) if root else base_directory
        return sum((directory / path.removeprefix(prefix)).is_file() for path in sampled_paths)

    best_candidate = max(candidates, key=lambda candidate: count_files(*candidate))
    return best_candidate if count_files(*best_candidate) else ("", "")


def _locate_uploads(uploads: dict[str, str], base_directory: Location) -> dict[str, str]:
    """Find each upload in Label Studio's media directory, or else below the manifest, where it may have no prefix."""
    data_directory = os.environ.get("LABEL_STUDIO_BASE_DATA_DIR") or platformdirs.user_data_dir("label-studio")
    media_paths = {url: Path(data_directory, "media", path) for url, path in uploads.items()}
    path_by_url = {url: path.as_posix() for url, path in media_paths.items() if path.is_file()}
    if len(path_by_url) == len(uploads):
        return path_by_url
    paths_by_name = defaultdict(list)
    for path in list_files(base_directory)[0]:
        paths_by_name[_sanitize_name(posixpath.basename(path))].append(path)
    for url in uploads.keys() - path_by_url.keys():
        name = posixpath.basename(uploads[url])
        original_name = UPLOAD_PREFIX_PATTERN.sub("", name)
        path_by_url[url] = _select_only_path(url, paths_by_name[name] or paths_by_name[original_name]) or url
    return path_by_url


def _sanitize_name(name: str) -> str:
    """Spell a file name as the server does when it stores an upload."""
    return re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))


def _select_only_path(url: str, paths: Collection[str]) -> str | None:
    if len(paths) > 1:
        raise TwinviewError(
            f"The upload {url} could be {' or '.join(sorted(paths)[:2])}. Copy Label Studio's media/upload directory "
            "beside the export."
        )
    return next(iter(paths), None)

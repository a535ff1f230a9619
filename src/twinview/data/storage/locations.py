"""Locations of files and directories: local paths, URLs, and paths that lead into an archive."""

import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath
from typing import BinaryIO, Literal

from twinview.data.storage.archive_index import load_archive_index
from twinview.data.storage.remote import scan_remote_directory
from twinview.data.storage.resolver import ArchiveFinder, is_existing_file, resolve_file
from twinview.data.storage.urls import is_url, register_url, split_origin
from twinview.utils.typing import PathLike


@dataclass(frozen=True)
class VirtualPath:
    """A URL, or a path that may lead into an archive, with the methods of `Path` that readers use.

    It is not an `os.PathLike`, so that it cannot reach a function that only reads local files.

    Attributes:
        text: The path, or the URL without credentials.
    """

    text: str

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return repr(self.text)

    def __truediv__(self, path: str | PurePath) -> VirtualPath:
        return VirtualPath(_normalize_location(join_paths(self.text, str(path))))

    @property
    def name(self) -> str:
        """The last component, without a URL's query."""
        name = self.text.replace(os.sep, "/").rpartition("/")[2]
        return name.partition("?")[0] if is_url(self.text) else name

    @property
    def stem(self) -> str:
        """The name without its suffix."""
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        """The extension of the name, with the dot."""
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> VirtualPath:
        """The directory or archive that contains this location."""
        return self / ".."

    def resolve(self) -> VirtualPath:
        """Make a local path absolute, and follow the symbolic links that lead to its archive."""
        return self if is_url(self.text) else VirtualPath(os.path.realpath(self.text))

    def is_file(self) -> bool:
        """Check for a readable file. An archive is a file."""
        return is_existing_file(resolve_file(self.text))

    def is_dir(self) -> bool:
        """Check for a directory. In an archive or an object store, a directory exists if it has a file."""
        archive, name = ArchiveFinder().split_location(self.text)
        if archive:
            with suppress(OSError):
                return load_archive_index(archive).has_directory(name)
            return False
        if is_url(self.text):
            return not self.is_file() and any(scan_remote_directory(self.text))
        return Path(self.text).is_dir()

    def exists(self) -> bool:
        """Check for a file or a directory."""
        return self.is_file() or self.is_dir()

    def open(self, mode: Literal["rb"] = "rb") -> BinaryIO:
        """Open the file.

        Args:
            mode: The only supported mode.

        Returns:
            A seekable binary stream.
        """
        return resolve_file(self.text).open()

    def read_bytes(self) -> bytes:
        """Read the whole file."""
        return resolve_file(self.text).read_bytes()

    def read_text(self, encoding: str) -> str:
        """Read the whole file as text.

        Args:
            encoding: The name of its encoding.

        Returns:
            The text.
        """
        return self.read_bytes().decode(encoding)


type Location = Path | VirtualPath


def parse_location(location: PathLike | VirtualPath) -> Location:
    """Interpret a path or a URL. A URL's credentials are removed, and are remembered for this process.

    Args:
        location: A path, which may start with `~` or lead into an archive, or a URL.

    Returns:
        A `Path` if the operating system can open the location, or else a `VirtualPath`.

    Raises:
        TwinviewError: If the URL is of an unsupported kind.
    """
    if isinstance(location, VirtualPath):
        return location
    text = register_url(os.fspath(location))
    if is_url(text):
        origin, path = split_origin(text)
        return VirtualPath(_normalize_location(origin + path.rstrip("/")))
    local_path = Path(text).expanduser()
    archive, _ = ArchiveFinder().split_location(str(local_path))
    return VirtualPath(os.path.normpath(local_path)) if archive else local_path


def join_location(base: Location, path: str) -> Location:
    """Interpret a path that was read from a file.

    Args:
        base: The directory that a relative path starts from.
        path: A relative or absolute path, or a URL.

    Returns:
        The result of `parse_location` for the joined path.
    """
    return parse_location(join_paths(str(base), path))


def join_paths(base: str, path: str) -> str:
    """Join two locations as text, which is fast enough for each image.

    Args:
        base: A directory, an archive, a URL, or "" for the working directory.
        path: A relative or absolute path, or a URL.

    Returns:
        `path` if it is absolute or a URL, or else its location in `base`.
    """
    if is_url(path):
        return path
    if not is_url(base) or os.path.isabs(path):  # noqa: PTH117
        return os.path.join(base, path)  # noqa: PTH118
    return _normalize_location(f"{base.rstrip('/')}/{path}")


def join_all_paths(base: Location | None, paths: list[str]) -> list[str]:
    """Run `join_paths` for many paths, with a fast path for those that are plain and relative.

    Args:
        base: A directory, an archive, a URL, or None for the working directory.
        paths: Relative or absolute paths, or URLs.

    Returns:
        The location of each path.
    """
    if base is None:
        return paths
    prefix = join_paths(str(base), "")
    return [
        str(VirtualPath(prefix) / path) if ":" in path or "./" in path or path.startswith("/") else prefix + path
        for path in paths
    ]


def split_filename(file: Location) -> tuple[Location, str]:
    """Split a file's location into a dataset's root and a path.

    Args:
        file: A file.

    Returns:
        Its resolved directory, and its name. Unlike `file.name`, this keeps a URL's query.
    """
    return file.parent.resolve(), str(file).replace(os.sep, "/").rpartition("/")[2]


def make_absolute(location: str) -> str:
    """Convert a location to a form that can be compared. Symbolic links are not followed.

    Args:
        location: A path, or a URL without credentials.

    Returns:
        The normalized absolute path, or the URL.
    """
    return location if is_url(location) else os.path.abspath(location)  # noqa: PTH100


def format_location(location: str | Location, base_directory: Path | None) -> str:
    """Format a location for an output file.

    Args:
        location: A path, or a URL without credentials.
        base_directory: The directory that a local path is made relative to, if possible. None makes it absolute.

    Returns:
        The URL, or the path with forward slashes.
    """
    text = str(location)
    if is_url(text):
        return text
    if base_directory:
        with suppress(ValueError):  # On Windows, no relative path leads to another drive.
            return os.path.relpath(text, base_directory).replace(os.sep, "/")
    return str(Path(text).absolute()).replace(os.sep, "/")


def _normalize_location(location: str) -> str:
    """Remove the components `.` and `..`. Other URLs stay as they are, since a key may contain repeated slashes."""
    if not is_url(location):
        return os.path.normpath(location)
    if "/." not in location:
        return location
    origin, path = split_origin(location)
    if {".", ".."}.isdisjoint(path.split("/")):
        return location
    return origin + posixpath.normpath(path).rstrip("/")

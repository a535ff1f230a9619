"""Overwrite protection for the files that commands write for the user.

An output replaces only a file that twinview wrote at the same path and that has not been edited since, and never an
input. To recognize such files, a registry stores the digest of each file written. It is in the user's state directory
and not in the cache, because it cannot be recomputed. An `OutputDirectory`, which may receive a file for every image,
stores all its digests in one file of its own instead.
"""

import hashlib
import itertools
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
import xxhash

from twinview.errors import TwinviewError, format_parameter
from twinview.utils import atomic_io
from twinview.utils.local_paths import parse_local_path
from twinview.utils.logging import logger
from twinview.utils.typing import PathLike

LOCAL_REGISTRY_NAME = ".written"
# The registry of an `OutputDirectory`. Each line has the hash of a relative path and the digest of its content.
DIRECTORY_REGISTRY_NAME = ".twinview-outputs"
EDITED_REASON = "has been edited since twinview wrote it"
UNREGISTERED_REASON = "exists and was not written there by twinview"


class OutputFile:
    """A destination that is written atomically and never replaces the user's data.

    It is validated on creation, so that a command fails before it does any work, and again when it is written.

    Args:
        path: The destination.
        overwrite: Whether to replace a file that twinview did not write, or that was edited.
        *inputs: Iterables of the command's input files, which are never replaced.
        use_local_registry: Whether to also store the digest beside the file, so that it stays valid when a run or
            study directory is moved. An existing file without any digest is then backed up and replaced: it may
            be an edited output of a version that stored no digests.

    Attributes:
        suffix: The extension of `path`, in lower case.

    Raises:
        TwinviewError: If `path` exists and must not be replaced.
    """

    def __init__(
        self, path: Path, overwrite: bool = False, *inputs: Iterable[PathLike], use_local_registry: bool = False
    ) -> None:
        self.path = path
        self.suffix = path.suffix.lower()
        self.overwrite = overwrite
        self.use_local_registry = use_local_registry
        if path.exists() and _find_same_file([path], itertools.chain(*inputs)):
            raise _create_input_file_error(path, "out")
        self._validate_existing_file()

    @classmethod
    def from_argument(
        cls, out: PathLike, suffixes: Collection[str], overwrite: bool, *inputs: Iterable[PathLike]
    ) -> OutputFile:
        """Create the destination for a command's `out` argument.

        Args:
            out: The path as the user passed it. A leading `~` is expanded.
            suffixes: The extensions of the formats that the command writes, in lower case with the dot.
            overwrite: Whether to replace a file that twinview did not write, or that was edited.
            *inputs: Iterables of the command's input files, which are never replaced.

        Returns:
            The validated destination.

        Raises:
            TwinviewError: If `out` has another extension, or exists and must not be replaced.
        """
        path = parse_local_path("out", out)
        if path.suffix.lower() not in suffixes:
            raise TwinviewError(
                f"The output must be a file name that ends in {' or '.join(suffixes)}; "
                f"got {format_parameter('out', out)}."
            )
        return cls(path, overwrite, *inputs)

    @contextmanager
    def write_atomically(self) -> Iterator[Path]:
        """Provide a temporary file that replaces the destination if the block completes.

        Yields:
            The path for the block to write.

        Raises:
            TwinviewError: If a file that must not be replaced has appeared at the destination, or writing fails.
        """
        real_path = self.path.resolve()  # A symbolic link is kept, and its target is replaced.
        with atomic_io.write_atomically(real_path) as temporary_path:
            yield temporary_path
            new_digest = _compute_digest(temporary_path)
            old_digest = self._validate_existing_file()
            # Both versions are registered before the rename, so that whichever a crash leaves is recognized.
            digests = [new_digest]
            if old_digest is not None:
                digests.append(old_digest)
            elif self.use_local_registry and real_path.exists() and not self.overwrite:
                _back_up_if_different(real_path, new_digest)
            self._register_digests(real_path, digests)
        self._register_digests(real_path, [new_digest])

    def write_bytes(self, content: bytes) -> None:
        """Write the destination atomically.

        Args:
            content: The file's complete content.
        """
        with self.write_atomically() as temporary_path:
            temporary_path.write_bytes(content)

    def _list_entry_paths(self, real_path: Path) -> list[Path]:
        """List the registry entries that hold the destination's digests."""
        entry_paths = [_get_entry_path(real_path)]
        if self.use_local_registry:
            entry_paths.append(self.path.parent / LOCAL_REGISTRY_NAME / f"{self.path.name}.digest")
        return entry_paths

    def _register_digests(self, real_path: Path, digests: list[str]) -> None:
        for entry_path in self._list_entry_paths(real_path):
            # The home directory may be read-only. An unregistered file counts as the user's, which is the safe default.
            with suppress(TwinviewError):
                atomic_io.write_bytes(entry_path, " ".join(digests).encode())

    def _validate_existing_file(self) -> str | None:
        """Raise if the destination must not be replaced, and return its digest if it is an unedited output."""
        if not self.path.exists():
            return None
        if not self.path.is_file():
            raise TwinviewError(f"{self.path} is not a file. Set {format_parameter('out')} to a file path.")
        entry_paths = self._list_entry_paths(self.path.resolve())
        registered_digests = [digest for entry_path in entry_paths for digest in _read_digests(entry_path)]
        if registered_digests:
            digest = _compute_digest(self.path)
            if digest in registered_digests:
                return digest
            reason = EDITED_REASON
        elif self.use_local_registry:
            return None
        else:
            reason = UNREGISTERED_REASON
        if self.overwrite:
            return None
        raise _create_existing_file_error(self.path, reason, "out")


class OutputDirectory:
    """A destination for many files, with the protection of `OutputFile` at a constant cost per file.

    It is validated on creation, so that a command fails before it does any work, and again for each file.

    Args:
        path: The directory, which may exist and hold other files. A leading `~` is expanded.
        parameter_name: The command's parameter that `path` came from, for error messages.
        names: The files that may be written, as relative paths with forward slashes and without "..".
        overwrite: Whether to replace files that twinview did not write, or that were edited.
        *inputs: Iterables of the command's input files, which are never replaced.

    Raises:
        TwinviewError: If `path` is not a directory, or one of `names` exists and must not be replaced.
    """

    def __init__(
        self, path: PathLike, parameter_name: str, names: Iterable[str], overwrite: bool, *inputs: Iterable[PathLike]
    ) -> None:
        self.path = parse_local_path(parameter_name, path)
        self.parameter_name = parameter_name
        self.overwrite = overwrite
        if not os.fspath(path) or (self.path.exists() and not self.path.is_dir()):
            raise TwinviewError(f"{format_parameter(parameter_name, path)} is not a directory. Set it to another path.")
        self._digests = _read_directory_registry(self.path)
        existing_names = [name for name in dict.fromkeys(names) if os.path.lexists(self.path / name)]
        if input_path := _find_same_file([self.path / name for name in existing_names], itertools.chain(*inputs)):
            raise _create_input_file_error(input_path, parameter_name)
        for name in existing_names:
            self._validate_existing_file(name)

    def write_files(self, files: Iterable[tuple[str, bytes]]) -> None:
        """Write files, each of which replaces its destination only when it is complete.

        Args:
            files: Pairs of one of `names` and its content. They are consumed lazily.

        Raises:
            TwinviewError: If a file that must not be replaced has appeared at a destination, or writing fails.
        """
        with (
            atomic_io.create_staging_directory(self.path) as staging_directory,
            (self.path / DIRECTORY_REGISTRY_NAME).open("a", buffering=1) as registry,
        ):
            temporary_path = staging_directory / "file"
            for name, content in files:
                self._validate_existing_file(name)
                temporary_path.write_bytes(content)
                # The digest is registered before the rename, so that the version that a crash leaves is recognized.
                entry_name = _compute_entry_name(name)
                digest = xxhash.xxh3_128_hexdigest(content)
                if digest not in self._digests.setdefault(entry_name, set()):
                    self._digests[entry_name].add(digest)
                    registry.write(f"{entry_name} {digest}\n")
                destination = self.path / name
                destination.parent.mkdir(parents=True, exist_ok=True)
                temporary_path.replace(destination)

    def _validate_existing_file(self, name: str) -> None:
        path = self.path / name
        if not os.path.lexists(path):
            return
        if not path.is_file():
            raise TwinviewError(f"{path} is not a file. Set {format_parameter(self.parameter_name)} to another path.")
        digests = self._digests.get(_compute_entry_name(name))
        if not self.overwrite and not (digests and _compute_digest(path) in digests):
            reason = EDITED_REASON if digests else UNREGISTERED_REASON
            raise _create_existing_file_error(path, reason, self.parameter_name)


def find_registered_outputs(root: Path, paths: Collection[str]) -> set[str]:
    """Find the files that twinview wrote and that have not been edited since.

    Args:
        root: A directory, with symbolic links resolved.
        paths: The files to check, relative to `root` and with forward slashes.

    Returns:
        The subset of `paths` that are unedited outputs.
    """
    output_paths = set(_find_directory_outputs(root, paths))
    entry_names = {entry_path.name for entry_path in _get_registry_directory().glob("*")}
    if not entry_names:
        return output_paths
    registered_paths = (path for path in paths if _compute_entry_name(f"{root}/{path}") in entry_names)
    return output_paths | {
        path for path in registered_paths if _compute_digest(root / path) in _read_digests(_get_entry_path(root / path))
    }


def _find_directory_outputs(root: Path, paths: Collection[str]) -> Iterator[str]:
    """Yield the unedited files of each `OutputDirectory` that is `root` or lies below it."""
    prefixes = {""}
    for directory in {path.rpartition("/")[0] for path in paths}:
        prefixes.update(itertools.accumulate(f"{component}/" for component in directory.split("/") if component))
    for prefix in prefixes:
        digests_by_entry = _read_directory_registry(root / prefix)
        if not digests_by_entry:
            continue
        for path in paths:
            digests = path.startswith(prefix) and digests_by_entry.get(_compute_entry_name(path.removeprefix(prefix)))
            with suppress(OSError):  # An unreadable file is reported when it is decoded.
                if digests and _compute_digest(root / path) in digests:
                    yield path


def _read_directory_registry(directory: Path) -> dict[str, set[str]]:
    """Read the digests of every version of each file of an `OutputDirectory`, by the hash of its relative path."""
    digests_by_entry: dict[str, set[str]] = {}
    with suppress(OSError):  # Without a registry, every file counts as the user's.
        for line in (directory / DIRECTORY_REGISTRY_NAME).read_text(errors="replace").splitlines():
            entry_name, _, digest = line.partition(" ")
            digests_by_entry.setdefault(entry_name, set()).add(digest)
    return digests_by_entry


def _find_same_file(paths: Iterable[Path], other_paths: Iterable[PathLike]) -> Path | None:
    """Find one of `paths` among `other_paths`. Inodes are compared, so that a link or another spelling also matches."""
    paths_by_inode = {inode: path for path in paths if (inode := _get_inode(path))}
    if not paths_by_inode:
        return None
    other_inodes = filter(None, map(_get_inode, other_paths))
    return next((paths_by_inode[inode] for inode in other_inodes if inode in paths_by_inode), None)


def _get_inode(path: PathLike) -> tuple[int, int] | None:
    """Return the device and inode numbers of a file, or None if it is inaccessible."""
    try:
        status = os.stat(path)  # noqa: PTH116 - pathlib would triple the time
    except OSError, ValueError:
        return None
    return status.st_dev, status.st_ino


def _create_input_file_error(path: Path, parameter_name: str) -> TwinviewError:
    return TwinviewError(
        f"{path} is an input of this command, so it cannot be replaced. "
        f"Set {format_parameter(parameter_name)} to another path."
    )


def _create_existing_file_error(path: Path, reason: str, parameter_name: str) -> TwinviewError:
    return TwinviewError(
        f"{path} {reason}, so it is not replaced. Set {format_parameter(parameter_name)} to another path, "
        f"or pass {format_parameter('overwrite', True)}."
    )


def _get_registry_directory() -> Path:
    return platformdirs.user_state_path("twinview") / "written"


def _compute_entry_name(real_path: str) -> str:
    return xxhash.xxh3_128_hexdigest(os.fsencode(real_path.replace(os.sep, "/")))


def _get_entry_path(real_path: Path) -> Path:
    return _get_registry_directory() / _compute_entry_name(str(real_path))


def _read_digests(entry_path: Path) -> list[str]:
    return entry_path.read_text(errors="replace").split() if entry_path.exists() else []


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _back_up_if_different(path: Path, new_digest: str) -> None:
    """Copy `path` to the first free name STEM-backup-N, unless its replacement has the same content."""
    if _compute_digest(path) == new_digest:
        return
    candidates = (path.with_stem(f"{path.stem}-backup-{number}") for number in itertools.count(1))
    backup_path = next(candidate for candidate in candidates if not candidate.exists())
    atomic_io.link_or_copy(path, backup_path)
    logger.warning(f"Cannot tell whether {path} was edited, so its previous content is saved as {backup_path.name}.")

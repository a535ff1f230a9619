"""A directory of Parquet parts, which together are one table.

Polars refuses a directory that holds any other file with content, even a hidden one. Each part therefore describes
itself: its footer says what it was computed from, and its name has the digest of its content, which reveals an edit.
"""

import io
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, override

import xxhash
from filelock import FileLock, Timeout

from twinview.data.parquet_images import import_pyarrow
from twinview.errors import TwinviewError, format_parameter
from twinview.inference.result_files import PARQUET_FEATURE, ArrowConverter, create_parquet_writer
from twinview.inference.result_table import Columns, PartSummary, PartTable
from twinview.utils import atomic_io
from twinview.utils.logging import logger
from twinview.utils.output_file import EDITED_REASON
from twinview.utils.text import format_count

# The shard's index, the part's index within it, and the digest. The names sort in the order of the rows.
PART_NAME_FORMAT = "part-{:07}-{:05}-{}.parquet"
PART_NAME_PATTERN = re.compile(r"part-\d{7}-\d{5}-[0-9a-f]{16}\.parquet")
METADATA_KEY = b"twinview"
LOCK_FILENAME = ".lock"
# An empty file that exists only while the table is complete. Spark and Hadoop use this name.
SUCCESS_FILENAME = "_SUCCESS"


class ShardVersion(NamedTuple):
    """Identifies the images of a shard.

    Attributes:
        name: The shard's file or, for a range of a dataset, the dataset's directory.
        signature: It changes when an image does.
    """

    name: str
    signature: str


@dataclass(frozen=True)
class _StoredPart:
    path: Path
    fingerprint: str
    shard_version: ShardVersion
    summary: PartSummary


class EncodedPart(NamedTuple):
    """A part on its way to the main process.

    Attributes:
        filename: Its name in the directory.
        content: The Parquet file, or None if the process that computed it has already written it.
    """

    filename: str
    content: bytes | None


@dataclass(frozen=True)
class PartEncoder:
    """Converts rows to Parquet in the process that computed them, so that the main process is not a bottleneck.

    Attributes:
        converter: Defines the columns that identify an image.
        fingerprint: Identifies the model and the settings.
        shard_versions: The current version of each shard.
        probe_name: A unique entry in the main process's directory. A process that finds it shares that disk.
    """

    converter: ArrowConverter
    fingerprint: str
    shard_versions: Sequence[ShardVersion]
    probe_name: str

    def encode_part(self, summary: PartSummary, columns: Columns, directory: Path) -> EncodedPart:
        """Encode a part, and write it if this process has access to the main process's directory.

        Args:
            summary: Its description.
            columns: Its rows.
            directory: The value of `out` in this process. It need not exist.

        Returns:
            What `PartDirectory.add_part` takes.

        Raises:
            TwinviewError: If the part cannot be written.
        """
        metadata = {
            "fingerprint": self.fingerprint,
            "shard_version": self.shard_versions[summary.shard_index],
            "summary": asdict(summary),
        }
        table = self.converter.convert_to_arrow(columns)
        stream = io.BytesIO()
        with create_parquet_writer(stream, table.schema) as writer:
            writer.write_table(table)
            # Unlike the schema's metadata, this is not copied into the tables that users read and save.
            writer.add_key_value_metadata({METADATA_KEY: json.dumps(metadata)})
        content = stream.getvalue()
        filename = PART_NAME_FORMAT.format(*summary.key, xxhash.xxh3_64_hexdigest(content))
        if not os.path.lexists(directory / self.probe_name):
            return EncodedPart(filename, content)
        atomic_io.write_bytes(directory / filename, content)
        return EncodedPart(filename, None)


class PartDirectory(PartTable[EncodedPart]):
    """The table in a directory. It starts with the parts of an earlier run that are still valid.

    Args:
        directory: A directory that `lock_part_directory` has locked.
        encoder: Describes the parts of this run.
        overwrite: Whether to delete edited parts, and those of another model, other settings or another dataset.

    Raises:
        TwinviewError: If the directory holds a Parquet file that cannot be kept and must not be deleted.
    """

    def __init__(self, directory: Path, encoder: PartEncoder, overwrite: bool) -> None:
        super().__init__()
        self._directory = directory
        self._encoder = encoder
        self._shard_names = {version.name for version in encoder.shard_versions}
        self._paths: dict[tuple[int, int], Path] = {}

        # Nothing is deleted until every file has been checked.
        stale_paths = [path for path in _list_part_paths(directory) if not self._try_keep_part(path, overwrite)]
        (directory / SUCCESS_FILENAME).unlink(missing_ok=True)
        for path in stale_paths:
            path.unlink()
        if stale_paths:
            logger.info(f"Deleted {format_count(len(stale_paths), 'outdated part')} from {directory}.")
        if self._paths:
            logger.info(f"Keeping {format_count(len(self._paths), 'finished part')} in {directory}.")

    def mark_complete(self) -> None:
        """Record that the directory holds every part."""
        (self._directory / SUCCESS_FILENAME).touch()

    def _try_keep_part(self, path: Path, overwrite: bool) -> bool:
        """Add a valid part to the table and return True. Return False for a part to delete, or raise."""
        part = _read_stored_part(path)
        if part is None:
            reason = EDITED_REASON
        elif part.shard_version.name not in self._shard_names:
            reason = f"holds results for {part.shard_version.name}, which is not in {format_parameter('data')}"
        elif part.fingerprint != self._encoder.fingerprint:
            reason = "was computed with another model, anomaly model, device type or setting"
        else:
            key = part.summary.key
            current_version = self._encoder.shard_versions[key[0] : key[0] + 1]  # Empty if the shard is gone.
            is_current = part.shard_version in current_version and key not in self._paths
            if is_current:
                self._paths[key] = path
                self.summaries[key] = part.summary
            return is_current
        if overwrite:
            return False
        raise TwinviewError(
            f"{path} {reason}. Set {format_parameter('out')} to another directory, or pass "
            f"{format_parameter('overwrite', True)} to delete such parts."
        )

    @override
    def _write_part(self, summary: PartSummary, part: EncodedPart) -> None:
        path = self._directory / part.filename
        if part.content is not None:
            atomic_io.write_bytes(path, part.content)
        self._paths[summary.key] = path

    @override
    def _read_part(self, key: tuple[int, int], names: Sequence[str]) -> Columns:
        return self._encoder.converter.read_parquet(self._paths[key], names)


@contextmanager
def lock_part_directory(directory: Path) -> Iterator[None]:
    """Create a directory for parts, and lock it against other commands until the block ends.

    Args:
        directory: The value of `out`.

    Raises:
        TwinviewError: If pyarrow is missing, or the directory cannot be written or is locked.
    """
    import_pyarrow(PARQUET_FEATURE)
    argument = format_parameter("out", f"{directory}/")
    lock = FileLock(directory / LOCK_FILENAME, timeout=0)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise TwinviewError(f"Another command is writing {argument}. Wait for it, or use another directory.") from error
    except OSError as error:
        raise TwinviewError(f"Cannot write to {argument}: {error.strerror}. Use another directory.") from error
    try:
        for staging_directory in directory.glob(f"{atomic_io.STAGING_PREFIX}*"):  # A killed run may have left one.
            shutil.rmtree(staging_directory, ignore_errors=True)
        yield
    finally:
        lock.release()


def _list_part_paths(directory: Path) -> Iterable[Path]:
    """List the files that are named like parts. Other files are never deleted, but they affect readers of the table."""
    paths = sorted(path for path in directory.iterdir() if path.name[0] != "." and path.name != SUCCESS_FILENAME)
    other_paths = [path for path in paths if not PART_NAME_PATTERN.fullmatch(path.name)]
    for path in other_paths:
        if path.suffix.lower() == ".parquet":
            raise TwinviewError(
                f"{path} is not a part that twinview wrote, and readers of the directory would add its rows to the "
                f"results. Set {format_parameter('out')} to a new or empty directory."
            )
    if other_paths:
        logger.warning(f"{directory} also holds {other_paths[0].name}. Read the parts as {directory}/*.parquet.")
    return [path for path in paths if PART_NAME_PATTERN.fullmatch(path.name)]


def _read_stored_part(path: Path) -> _StoredPart | None:
    """Read the description of a part, or return None if its content does not match its name."""
    content = path.read_bytes()
    if not path.stem.endswith(xxhash.xxh3_64_hexdigest(content)):
        return None
    pyarrow = import_pyarrow(PARQUET_FEATURE)
    metadata = json.loads(pyarrow.parquet.read_metadata(pyarrow.BufferReader(content)).metadata[METADATA_KEY])
    return _StoredPart(
        path, metadata["fingerprint"], ShardVersion(*metadata["shard_version"]), PartSummary(**metadata["summary"])
    )

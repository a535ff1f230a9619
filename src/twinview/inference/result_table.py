"""Per-image results that are read in chunks, so that they need not fit in memory."""

import io
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any, override

import numpy as np

from twinview.data.image_dataset import ImageDataset
from twinview.feature_cache import CachedFeatures
from twinview.utils.csv_io import escape_non_utf8
from twinview.utils.typing import FloatArray, IntArray

# Columns of equal length, by name. Each is a list of text, or an array of shape (N,) or (N, D), which may be masked.
type Columns = dict[str, Any]
# Maps backbone features (N, backbone_dim) to the columns after `path`. A row must not depend on the others.
type ColumnFunction = Callable[[FloatArray], Columns]


@dataclass(frozen=True)
class PartSummary:
    """What is known about one part without reading its rows. A part is the result of consecutive images of a shard.

    Attributes:
        shard_index: The index of its shard.
        part_index: Its index within that shard.
        part_count: The number of parts of that shard.
        row_count: The number of readable images.
        failures: The reason for each unreadable image, by path.
        excluded_files: The reason for each file of the shard that the reader skipped. Only its first part has them.
    """

    shard_index: int
    part_index: int
    part_count: int
    row_count: int
    failures: dict[str, str]
    excluded_files: dict[str, str]

    @property
    def key(self) -> tuple[int, int]:
        """The sort key that puts parts in the order of the dataset."""
        return self.shard_index, self.part_index


class ResultTable(ABC):
    """One row for each readable image, in the order of the dataset. The first column, `path`, identifies the image.

    Attributes:
        row_count: The number of rows.
        skipped: The reason for skipping each file, by path.
    """

    row_count: int
    skipped: dict[str, str]

    @abstractmethod
    def iterate_chunks(self, names: Sequence[str]) -> Iterator[Columns]:
        """Read the rows in bounded memory.

        Args:
            names: The columns to read.

        Yields:
            Those columns of consecutive rows.
        """

    def read_columns(self, names: Sequence[str]) -> Columns:
        """Read all rows into memory.

        Args:
            names: The columns to read.

        Returns:
            Those columns.
        """
        chunks = list(self.iterate_chunks(names))
        return {name: _concatenate([chunk[name] for chunk in chunks]) for name in names}

    def iterate_rows(self, names: Sequence[str]) -> Iterator[tuple[Any, ...]]:
        """Read the rows one at a time.

        Args:
            names: The columns to read.

        Yields:
            The values of those columns in each row.
        """
        for chunk in self.iterate_chunks(names):
            yield from zip(*chunk.values(), strict=True)

    def find_source_indices(self, dataset: ImageDataset) -> IntArray:
        """Find the image of each row.

        Args:
            dataset: All images of the command, including the unreadable ones.

        Returns:
            Indices into `dataset`, of shape (row_count,).
        """
        remaining_paths = enumerate(map(escape_non_utf8, dataset.paths))  # Parquet holds only the escaped spelling.
        row_paths = (escape_non_utf8(path) for (path,) in self.iterate_rows(["path"]))
        return np.array([next(index for index, path in remaining_paths if path == row_path) for row_path in row_paths])


class InMemoryTable(ResultTable):
    """A table that is already computed.

    Args:
        columns: All rows.
        skipped: The reason for skipping each file, by path.
    """

    def __init__(self, columns: Columns, skipped: dict[str, str]) -> None:
        self._columns = columns
        self.row_count = len(columns["path"])
        self.skipped = skipped

    @override
    def iterate_chunks(self, names: Sequence[str]) -> Iterator[Columns]:
        yield {name: self._columns[name] for name in names}


class CachedTable(ResultTable):
    """A table that is computed from the feature cache each time it is read.

    Args:
        features: The features of the readable images.
        compute_columns: Converts them to the columns after `path`.
    """

    def __init__(self, features: CachedFeatures, compute_columns: ColumnFunction) -> None:
        self._features = features
        self._compute_columns = compute_columns
        self.row_count = len(features)
        self.skipped = features.decoded.skipped

    @override
    def iterate_chunks(self, names: Sequence[str]) -> Iterator[Columns]:
        paths = self._features.images.paths
        if list(names) == ["path"]:
            yield {"path": paths}
            return
        for block, features in self._features.iterate_backbone_batches():
            columns = {"path": paths[block], **self._compute_columns(features)}
            yield {name: columns[name] for name in names}


class PartTable[Part](ResultTable):
    """A table that receives its parts in any order, each as a `Part`.

    Attributes:
        summaries: The parts that it holds, by their `key`.
    """

    def __init__(self) -> None:
        self.summaries: dict[tuple[int, int], PartSummary] = {}
        self.row_count = 0
        self.skipped = {}

    def add_part(self, summary: PartSummary, part: Part) -> None:
        """Store a part.

        Args:
            summary: Its description.
            part: Its rows.
        """
        self._write_part(summary, part)
        self.summaries[summary.key] = summary

    def collect_summaries(self, excluded_files: dict[str, str]) -> dict[str, str]:
        """Set `row_count` and `skipped`, once all parts have been added.

        Args:
            excluded_files: The files that the reader skipped and that belong to no shard.

        Returns:
            The reason for each unreadable image, by path.
        """
        summaries = [summary for _, summary in sorted(self.summaries.items())]
        failures = {path: reason for summary in summaries for path, reason in summary.failures.items()}
        shard_files = {path: reason for summary in summaries for path, reason in summary.excluded_files.items()}
        self.row_count = sum(summary.row_count for summary in summaries)
        self.skipped = excluded_files | shard_files | failures
        return failures

    @override
    def iterate_chunks(self, names: Sequence[str]) -> Iterator[Columns]:
        return (self._read_part(key, names) for key, summary in sorted(self.summaries.items()) if summary.row_count)

    @abstractmethod
    def _write_part(self, summary: PartSummary, part: Part) -> None: ...

    @abstractmethod
    def _read_part(self, key: tuple[int, int], names: Sequence[str]) -> Columns: ...


class SpooledTable(PartTable[Columns]):
    """A table whose parts wait in a private buffer, until they can be written to one file in order.

    Args:
        buffer: An empty temporary file or `BytesIO`. No other process may have access to it, since it holds pickles.
    """

    def __init__(self, buffer: IO[bytes]) -> None:
        super().__init__()
        self._buffer = buffer
        self._offsets: dict[tuple[int, int], int] = {}

    @override
    def _write_part(self, summary: PartSummary, part: Columns) -> None:
        self._offsets[summary.key] = self._buffer.seek(0, io.SEEK_END)
        pickle.dump(part, self._buffer)

    @override
    def _read_part(self, key: tuple[int, int], names: Sequence[str]) -> Columns:
        self._buffer.seek(self._offsets[key])
        columns = pickle.load(self._buffer)
        return {name: columns[name] for name in names}


def _concatenate(chunks: Sequence[Any]) -> Any:
    if isinstance(chunks[0], list):
        return list(chain.from_iterable(chunks))
    return np.ma.concatenate(chunks) if np.ma.isMaskedArray(chunks[0]) else np.concatenate(chunks)

"""An append-only, memory-mapped store of arrays of one shape, each under a 64-bit key."""

import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from twinview.utils.atomic_io import create_staging_directory
from twinview.utils.typing import Array, HashArray, IntArray

# The metadata of a store that records nothing but each row's key.
KEY_ONLY_DTYPE = np.dtype([("key", "u8")])
# Each file holds a file handle and slows reading. Above this count, the smaller half of the files is merged.
MAX_FILE_COUNT = 24
# Large reads are split into blocks of this size, which bounds the memory of temporary copies.
BLOCK_BYTES = 1 << 24
FILE_SUFFIX = ".rows"


@dataclass(frozen=True)
class ConcatenatedArrayView:
    """Selected rows of several arrays, which are indexed like one array. Only indexing copies data.

    Attributes:
        arrays: At least one array. All have the same dtype and row shape.
        indices: The index of each row in the concatenation of `arrays`, of shape (N,).
    """

    arrays: Sequence[Array]
    indices: IntArray

    @classmethod
    def from_array(cls, array: Array) -> Self:
        """Create a view of an in-memory array.

        Args:
            array: Rows of shape (N, ...).

        Returns:
            A view of all rows, in order.
        """
        return cls([array], np.arange(len(array)))

    def select_subset(self, indices: IntArray) -> ConcatenatedArrayView:
        """Select rows without reading them.

        Args:
            indices: Indices into this view.

        Returns:
            A view of those rows.
        """
        return ConcatenatedArrayView(self.arrays, self.indices[indices])

    def __getitem__(self, selection: IntArray | slice) -> Array:
        indices = self.indices[selection]
        first_array = self.arrays[0]
        if len(self.arrays) == 1:
            return first_array.take(indices, axis=0)
        rows = np.empty((len(indices), *first_array.shape[1:]), first_array.dtype)
        row_bytes = first_array[:1].nbytes
        offset = 0
        for array in self.arrays:
            positions = np.flatnonzero((indices >= offset) & (indices < offset + len(array)))
            for block in np.array_split(positions, 1 + len(positions) * row_bytes // BLOCK_BYTES):
                rows[block] = array[indices[block] - offset]
            offset += len(array)
        return rows


class ArrayStore:
    """Rows in a directory of immutable files, so that appending writes only the new rows.

    Each file holds its rows, followed by one metadata record for each. Its name begins with its size and modification
    time. A file that no longer matches its name is corrupt, and is deleted when the store is opened. The caller must
    lock the directory against other processes.

    Args:
        directory: An existing directory.
        row_shape: The shape of each row.
        dtype: The dtype of the rows.
        metadata_dtype: A structured dtype with the uint64 field "key".

    Attributes:
        directory: The directory.
        row_bytes: The size of one row.
        metadata: One record for each stored row, of shape (N,).
    """

    def __init__(
        self,
        directory: Path,
        row_shape: tuple[int, ...],
        dtype: DTypeLike,
        metadata_dtype: np.dtype[Any] = KEY_ONLY_DTYPE,
    ) -> None:
        self.directory = directory
        self._row_shape = row_shape
        self._dtype = np.dtype(dtype)
        self._metadata_dtype = metadata_dtype
        self.row_bytes = int(np.prod(row_shape)) * self._dtype.itemsize
        self._load_files()

    def find_indices(self, keys: HashArray) -> IntArray:
        """Look up keys.

        Args:
            keys: Keys of shape (N,).

        Returns:
            The index of each key for `metadata` and `get_rows`, or -1 if it is absent. `append` invalidates them.
        """
        if not len(self.metadata):
            return np.full(len(keys), -1)
        positions = self._sorted_keys.searchsorted(keys).clip(max=len(self._sorted_keys) - 1)
        indices: IntArray = np.where(self._sorted_keys[positions] == keys, self._sort_order[positions], -1)
        return indices

    def get_rows(self, indices: IntArray) -> ConcatenatedArrayView:
        """Select rows without reading them.

        Args:
            indices: Results of `find_indices`.

        Returns:
            A view of the memory-mapped files.
        """
        arrays = self._arrays or [np.empty((0, *self._row_shape), self._dtype)]
        return ConcatenatedArrayView(arrays, indices)

    def append(self, batches: Iterable[tuple[Array, Array]]) -> None:
        """Write rows to a new file. If `batches` raises, the store is unchanged.

        Args:
            batches: Pairs of metadata of shape (B,) and rows of shape (B, *row_shape).
        """
        self._write_file(batches)
        self._load_files()
        if len(self._paths) > MAX_FILE_COUNT:
            self._merge_files(self._paths[MAX_FILE_COUNT // 2 :])
            self._load_files()

    def _load_files(self) -> None:
        """Map the intact files, largest first, and index their keys."""
        self._paths = []
        for path in self.directory.glob(f"*{FILE_SUFFIX}"):
            if path.name.startswith(_format_stat_signature(path)):
                self._paths.append(path)
            else:
                path.unlink()
        self._paths.sort(key=lambda path: -path.stat().st_size)
        contents = [self._map_file(path) for path in self._paths]
        self._arrays = [rows for _, rows in contents]
        self.metadata = np.concatenate([np.empty(0, self._metadata_dtype), *(metadata for metadata, _ in contents)])
        self._sort_order = self.metadata["key"].argsort()
        self._sorted_keys = self.metadata["key"][self._sort_order]

    def _map_file(self, path: Path) -> tuple[Array, Array]:
        """Return the metadata and the rows of a file."""
        content = np.asarray(np.memmap(path, mode="r"))
        row_count = len(content) // (self.row_bytes + self._metadata_dtype.itemsize)
        rows, metadata = np.split(content, [row_count * self.row_bytes])
        return metadata.view(self._metadata_dtype), rows.view(self._dtype).reshape(row_count, *self._row_shape)

    def _write_file(self, batches: Iterable[tuple[Array, Array]]) -> None:
        metadata_batches = [np.empty(0, self._metadata_dtype)]
        with create_staging_directory(self.directory) as staging_directory:
            temporary_path = staging_directory / "rows"
            with temporary_path.open("wb") as file:
                for metadata, rows in batches:
                    metadata_batches.append(metadata)
                    file.write(np.ascontiguousarray(rows, self._dtype).ravel().data)
                file.write(np.concatenate(metadata_batches).tobytes())
            if temporary_path.stat().st_size:
                filename = f"{_format_stat_signature(temporary_path)}{uuid.uuid4().hex[:8]}{FILE_SUFFIX}"
                temporary_path.rename(self.directory / filename)

    def _merge_files(self, paths: list[Path]) -> None:
        self._write_file(map(self._map_file, paths))
        for path in paths:
            with suppress(PermissionError):  # Windows cannot delete a memory-mapped file.
                path.unlink()


def _format_stat_signature(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}-"

"""Images that are stored in the rows of a Parquet file, as bytes or as Hugging Face's `{bytes, path}` structs."""

import bisect
import itertools
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

from twinview.data.storage.files import StorageError, StoredFile
from twinview.errors import TwinviewError, require_extra

ROW_FRAGMENT_PATTERN = re.compile(r"row=(\d+)&column=([\w%.~-]+)")
# A row group may be larger than memory, so it is streamed in batches of this many rows through a buffer of this size.
BATCH_ROW_COUNT = 32
BUFFER_BYTES = 2**20


class _RowGroupCursor:
    """A forward-only reader of one column of one row group. Parquet has no cheaper way to reach a row."""

    def __init__(self, file: StoredFile, column: str, group_index: int) -> None:
        self.key = (file.compute_signature(), column, group_index)
        self.position = 0
        self._values = self._iterate_values(file, column, group_index)

    def read_value(self, offset: int) -> Any:
        """Read the value at `offset` in the row group, which must not be less than `position`."""
        value = next(itertools.islice(self._values, offset - self.position, None))
        self.position = offset + 1
        return value.as_py()

    @staticmethod
    def _iterate_values(file: StoredFile, column: str, group_index: int) -> Iterator[Any]:
        with file.open() as stream:
            for batch in open_parquet(stream).iter_batches(BATCH_ROW_COUNT, [group_index], [column], use_threads=False):
                yield from batch.column(0)


# Each thread keeps its cursor between calls. A large row group would otherwise be read from its start in every call.
_thread_state = threading.local()


def import_pyarrow(feature: str) -> Any:
    """Import pyarrow with its Parquet module.

    Args:
        feature: What needs it, as the subject of a sentence.

    Returns:
        The package.

    Raises:
        TwinviewError: If it is not installed.
    """
    with require_extra("parquet", feature):
        import pyarrow.parquet
    return pyarrow


def open_parquet(stream: BinaryIO) -> Any:
    """Read the footer of a Parquet file.

    Args:
        stream: The open file.

    Returns:
        A `ParquetFile` that streams its columns.
    """
    return import_pyarrow("Reading Parquet").parquet.ParquetFile(stream, buffer_size=BUFFER_BYTES, pre_buffer=False)


def format_row_path(file_path: str, row_index: int, column: str) -> str:
    """Build the identifier of an image in a Parquet file.

    Args:
        file_path: The file.
        row_index: The image's row, counted from 0.
        column: The name of its column.

    Returns:
        Text such as `train.parquet#row=12&column=image`.
    """
    return f"{file_path}#row={row_index}&column={quote(column, safe='')}"


def read_parquet_rows(file: StoredFile, fragments: Sequence[str]) -> Iterator[bytes | Exception]:
    """Read images from a Parquet file.

    Args:
        file: The file.
        fragments: The part after `#` of each image's identifier, in any order.

    Yields:
        For each fragment, in order, the encoded image or the reason why it is unreadable.
    """
    with file.open() as stream:
        metadata = open_parquet(stream).metadata
    group_sizes = (metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))
    group_starts = list(itertools.accumulate(group_sizes, initial=0))
    cells = list(map(_parse_fragment, fragments))
    # Rows are read in ascending order. In the usual case that is the requested order, and nothing is held back.
    results: dict[tuple[str, int], bytes | Exception] = {}
    unread_cells = iter(sorted(set(cells)))
    last_indices = {cell: index for index, cell in enumerate(cells)}
    for index, cell in enumerate(cells):
        while cell not in results:
            next_cell = next(unread_cells)
            results[next_cell] = _read_cell(file, *next_cell, group_starts)
        yield results.pop(cell) if index == last_indices[cell] else results[cell]


def _parse_fragment(fragment: str) -> tuple[str, int]:
    match = ROW_FRAGMENT_PATTERN.fullmatch(fragment)
    assert match is not None
    return unquote(match[2]), int(match[1])


def _read_cell(file: StoredFile, column: str, row_index: int, group_starts: list[int]) -> bytes | Exception:
    if row_index >= group_starts[-1]:
        return TwinviewError(f"the file has only {group_starts[-1]:,} rows")
    group_index = bisect.bisect_right(group_starts, row_index) - 1
    offset = row_index - group_starts[group_index]
    # The cursor is put back only after a successful read that leaves rows in its group. Dropping it closes the file.
    cursor = vars(_thread_state).pop("cursor", None)
    if cursor is None or cursor.key != (file.compute_signature(), column, group_index) or cursor.position > offset:
        cursor = _RowGroupCursor(file, column, group_index)
    try:
        value = cursor.read_value(offset)
    except StorageError:
        raise
    except Exception as error:  # pyarrow raises several unrelated types for a corrupt page.
        return TwinviewError(f"its Parquet row group is corrupt: {error}")
    if row_index + 1 < group_starts[group_index + 1]:
        _thread_state.cursor = cursor
    content = value.get("bytes") if isinstance(value, dict) else value
    return content if isinstance(content, bytes) else TwinviewError(f"the column {column!r} has no image in this row")

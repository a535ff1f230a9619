"""Reader for the rows of Parquet files. It reads no image: `parquet_images` does that when they are decoded."""

from collections.abc import Sequence
from typing import Any

from twinview.data.parquet_images import BATCH_ROW_COUNT, format_row_path, import_pyarrow, open_parquet
from twinview.data.readers.arrow_schema import find_class_names, find_image_column, list_value_columns
from twinview.data.readers.columns import ColumnSelection
from twinview.data.readers.typed_table import TablePart
from twinview.data.storage.locations import Location, join_location
from twinview.errors import TwinviewError


def read_parquet_parts(
    root: Location, paths: Sequence[str], columns: ColumnSelection, *, allow_no_files: bool = False
) -> tuple[list[TablePart], dict[str, str]]:
    """Read all columns of Parquet files except their images.

    Args:
        root: The directory that `paths` are relative to.
        paths: The files.
        columns: The columns that the user named.
        allow_no_files: Whether all files may be unreadable.

    Returns:
        A part for each readable file, and the reason for skipping each other file, by path.

    Raises:
        TwinviewError: If pyarrow is not installed, no file is readable, or the image column is ambiguous.
    """
    pyarrow = import_pyarrow("Reading Parquet")
    parts = []
    skipped_files = {}
    for path in paths:
        try:
            with join_location(root, path).open("rb") as stream:
                parts.append(_read_part(open_parquet(stream), path, columns))
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            skipped_files[path] = f"not a readable Parquet file: {error}"
    if not parts and not allow_no_files:
        raise TwinviewError(f"{join_location(root, paths[0])} is {skipped_files[paths[0]]}")
    return parts, skipped_files


def _read_part(file: Any, path: str, columns: ColumnSelection) -> TablePart:
    schema = file.schema_arrow
    image_column = find_image_column(schema, columns, path)
    values = file.read(list_value_columns(schema), use_threads=False).to_pydict()
    identifiers = None
    if image_column is not None:
        identifiers = [format_row_path(path, index, image_column) for index in range(file.metadata.num_rows)]
        for index, image_path in _find_external_images(file, image_column).items():
            identifiers[index] = image_path
    return TablePart(path, values, identifiers, find_class_names(schema))


def _find_external_images(file: Any, column: str) -> dict[int, str]:
    """Find the rows whose struct has a path in place of the bytes, and return each path by row index."""
    leaf_paths = [file.schema.column(index).path for index in range(file.metadata.num_columns)]
    if f"{column}.path" not in leaf_paths:
        return {}
    image_paths = {}
    start = 0
    for group_index in range(file.metadata.num_row_groups):
        group = file.metadata.row_group(group_index)
        statistics = group.column(leaf_paths.index(f"{column}.bytes")).statistics
        # The footer usually shows that every row has bytes, which spares reading them.
        if not (statistics and statistics.has_null_count and statistics.null_count == 0):
            batches = file.iter_batches(BATCH_ROW_COUNT, [group_index], [column], use_threads=False)
            images = (image for batch in batches for image in batch.column(0).to_pylist())
            for index, image in enumerate(images, start):
                if image and image["bytes"] is None and image["path"]:
                    image_paths[index] = image["path"]
        start += group.num_rows
    return image_paths

"""Writers of a `ResultTable` to one CSV, NumPy or Parquet file, and its conversion to and from Arrow."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from twinview.data.boxes import BOX_COLUMNS, Box, format_box_path, has_boxes, split_identifiers
from twinview.data.image_dataset import ImageDataset
from twinview.data.parquet_images import import_pyarrow
from twinview.data.writers import format_data_directory, write_result_manifest
from twinview.inference.result_table import Columns, ResultTable
from twinview.utils.csv_io import escape_non_utf8
from twinview.utils.output_file import OutputFile

PARQUET_FEATURE = "Writing Parquet"  # What a message about the missing extra calls it.
EMBEDDING_COLUMN = "embedding"
CSV_BOOLEANS = {True: "true", False: "false", None: ""}


class ArrowConverter:
    """Converts chunks of a table to Arrow tables that all have one schema, and back.

    Args:
        dataset: Images of the table. They decide whether it has box columns, and where its paths start.
        directory: The directory of the Parquet files.

    Attributes:
        has_boxes: Whether `path` is followed by the coordinates of a box.
        data_directory: The value of the last column, `data_folder`, or "." if there is no such column.
    """

    def __init__(self, dataset: ImageDataset, directory: Path) -> None:
        self.has_boxes = has_boxes(dataset.paths)
        self.data_directory = format_data_directory(dataset, directory.resolve())

    def convert_to_arrow(self, columns: Columns) -> Any:
        """Convert a chunk to Arrow.

        Args:
            columns: Rows, starting with the column `path`.

        Returns:
            A `pyarrow.Table`.
        """
        pyarrow = import_pyarrow(PARQUET_FEATURE)
        identifiers = split_identifiers(columns["path"], self.has_boxes)
        arrays = {"path": _convert_column(identifiers.pop("path"))}
        arrays |= {name: pyarrow.array(coordinates, pyarrow.int64()) for name, coordinates in identifiers.items()}
        arrays |= {name: _convert_column(column) for name, column in columns.items() if name != "path"}
        if self.data_directory != ".":
            arrays["data_folder"] = pyarrow.repeat(escape_non_utf8(self.data_directory), len(columns["path"]))
        return pyarrow.table(arrays)

    def read_parquet(self, path: Path, names: Sequence[str]) -> Columns:
        """Read a chunk back.

        Args:
            path: A file that holds the result of `convert_to_arrow`.
            names: The columns to read.

        Returns:
            Those columns, as they were passed to `convert_to_arrow`.
        """
        box_names = BOX_COLUMNS if self.has_boxes and "path" in names else ()
        with import_pyarrow(PARQUET_FEATURE).parquet.ParquetFile(path) as file:
            table = file.read([*names, *box_names], use_threads=False)
        columns = {name: _restore_column(table[name].combine_chunks()) for name in names}
        if box_names:
            rows = zip(columns["path"], *(table[name].to_pylist() for name in box_names), strict=True)
            columns["path"] = [image if None in box else format_box_path(image, Box(*box)) for image, *box in rows]
        return columns


def write_result_file(output: OutputFile, table: ResultTable, names: Sequence[str], dataset: ImageDataset) -> None:
    """Write a table in bounded memory, apart from the paths of an .npz file.

    Args:
        output: A destination that ends in .csv or .parquet or, for embeddings, in .npz.
        table: The results.
        names: The columns to write, starting with `path`.
        dataset: Images of the table. They decide whether it has box columns, and where its paths start.

    Raises:
        TwinviewError: If `output` cannot be written.
    """
    if output.suffix == ".npz":
        _write_npz(output, table)
    elif output.suffix == ".parquet":
        _write_parquet(output, table, names, ArrowConverter(dataset, output.path.resolve().parent))
    else:
        _write_csv(output, table, names, dataset)


def create_parquet_writer(destination: Any, schema: Any) -> Any:
    """Open a writer that uses dictionaries only for repeated text, since they slow down columns of floats.

    Args:
        destination: A path or an Arrow stream.
        schema: The schema of every table to write.

    Returns:
        A `pyarrow.parquet.ParquetWriter`.
    """
    text_names = [field.name for field in schema if field.type == "string" and field.name != "path"]
    return import_pyarrow(PARQUET_FEATURE).parquet.ParquetWriter(destination, schema, use_dictionary=text_names)


def _write_npz(output: OutputFile, table: ResultTable) -> None:
    """Write the archive member by member, because `np.savez` needs the whole array in memory."""
    shape = (table.row_count, _get_embedding_dim(table))
    with output.write_atomically() as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        with archive.open("paths.npy", "w", force_zip64=True) as file:
            np.save(file, np.array(table.read_columns(["path"])["path"]))
        with archive.open("embeddings.npy", "w", force_zip64=True) as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
            for chunk in table.iterate_chunks([EMBEDDING_COLUMN]):
                file.write(chunk[EMBEDDING_COLUMN].ravel().view(np.uint8).data)


def _write_csv(output: OutputFile, table: ResultTable, names: Sequence[str], dataset: ImageDataset) -> None:
    header = list(names)
    if EMBEDDING_COLUMN in names:
        header[-1:] = [f"e{index}" for index in range(_get_embedding_dim(table))]
    rows = (
        row for chunk in table.iterate_chunks(names) for row in zip(*map(_format_booleans, chunk.values()), strict=True)
    )
    write_result_manifest(output, dataset, header, rows)


def _write_parquet(output: OutputFile, table: ResultTable, names: Sequence[str], converter: ArrowConverter) -> None:
    chunks = map(converter.convert_to_arrow, table.iterate_chunks(names))
    first_chunk = next(chunks)
    with output.write_atomically() as path, create_parquet_writer(path, first_chunk.schema) as writer:
        writer.write_table(first_chunk)
        for chunk in chunks:
            writer.write_table(chunk)


def _get_embedding_dim(table: ResultTable) -> int:
    return len(next(table.iterate_rows([EMBEDDING_COLUMN]))[0])


def _format_booleans(column: Any) -> Any:
    is_boolean = isinstance(column, np.ndarray) and column.dtype == bool
    return map(CSV_BOOLEANS.get, column.tolist()) if is_boolean else column


def _convert_column(column: Any) -> Any:
    pyarrow = import_pyarrow(PARQUET_FEATURE)
    if isinstance(column, list):
        return pyarrow.array(list(map(escape_non_utf8, column)), pyarrow.string())
    if column.ndim == 2:
        return pyarrow.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1])
    return pyarrow.array(column)


def _restore_column(array: Any) -> Any:
    if array.type == "string":
        return array.to_pylist()
    if import_pyarrow(PARQUET_FEATURE).types.is_fixed_size_list(array.type):
        return array.flatten().to_numpy().reshape(len(array), -1)
    if array.null_count:  # Only a boolean column has missing values.
        return np.ma.array(array.fill_null(False).to_pylist(), mask=array.is_null().to_pylist())
    return array.to_numpy(zero_copy_only=False)

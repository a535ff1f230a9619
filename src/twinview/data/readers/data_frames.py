"""Reader for in-memory tables: pandas and Polars DataFrames, Arrow tables, and Hugging Face datasets."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from twinview.data.image_dataset import ImageDataset, LazySubset
from twinview.data.readers.arrow_schema import find_class_names, find_image_column, list_value_columns
from twinview.data.readers.columns import IMAGE_KEYS, ColumnSelection
from twinview.data.readers.manifest_paths import join_path_cells
from twinview.data.readers.table import annotate_images, list_images
from twinview.data.readers.typed_table import (
    TablePart,
    build_typed_table,
    infer_part_splits,
    select_image_column,
    select_label_key,
)

DATA_FRAME_NAME = "the given DataFrame"
DATASET_NAME = "the given dataset"


def is_instance_of(value: Any, module_name: str, class_name: str) -> bool:
    """Check for an optional library's type without importing the library.

    Args:
        value: Any object.
        module_name: The library. If it has not been imported, no object has its types.
        class_name: The type's name in that module.

    Returns:
        Whether `value` has that type.
    """
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def unwrap_image(value: Any) -> Any:
    """Get the image from Hugging Face's `{bytes, path}` dict.

    Args:
        value: A cell or an item.

    Returns:
        The bytes or else the path of such a dict. Any other value is returned unchanged.
    """
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:
        return value["bytes"] or value["path"]
    return value


def is_image_object(value: Any) -> bool:
    """Check whether a value can be an image in memory.

    Args:
        value: A cell or an item.

    Returns:
        Whether it is a PIL image, bytes, or an array with at least 2 dimensions.
    """
    return isinstance(value, Image.Image | bytes) or getattr(value, "ndim", 0) > 1


def list_series_values(series: Any) -> list[Any]:
    """List the values of a Series.

    Args:
        series: A pandas or Polars Series.

    Returns:
        The values in row order, with None for each missing one.
    """
    if is_instance_of(series, "polars", "Series"):
        # Polars would convert an image that is stored as an array to nested lists.
        return list(series.to_numpy()) if len(getattr(series.dtype, "shape", ())) > 1 else series.to_list()
    # Integer labels stay integers next to a missing value.
    return [
        None if is_missing else value for value, is_missing in zip(series.convert_dtypes(), series.isna(), strict=True)
    ]


def read_data_frame(frame: Any, columns: ColumnSelection) -> ImageDataset:
    """Read a pandas or Polars DataFrame, or an Arrow table, in row order, regardless of its index.

    Args:
        frame: A table with a column of paths, which start from the working directory, or of images.
        columns: The columns that the user named.

    Returns:
        One image for each row that is not excluded.

    Raises:
        TwinviewError: If the table is empty, lacks a required column, or contradicts itself.
    """
    values = {name: list(map(unwrap_image, column)) for name, column in _list_columns(frame).items()}
    candidates = [name for name, column in values.items() if any(map(is_image_object, column))]
    image_column = select_image_column(candidates, list(values), columns, DATA_FRAME_NAME)
    images = None if image_column is None else values[image_column]
    identifiers = None if images is None else list(map(str, range(len(images))))
    class_names = find_class_names(frame.schema) if is_instance_of(frame, "pyarrow", "Table") else {}
    other_values = {name: column for name, column in values.items() if name not in candidates}
    part = TablePart("", other_values, identifiers, class_names)
    return _create_dataset(DATA_FRAME_NAME, [part], images, columns)


def read_hugging_face_dataset(data: Any, columns: ColumnSelection) -> ImageDataset | None:
    """Read a `Dataset` or `DatasetDict` without decoding it, so that an image has the content hash of its file.

    Args:
        data: The dataset. The keys of a `DatasetDict` are splits.
        columns: The columns that the user named.

    Returns:
        One image for each row that is not excluded. None for a `Dataset` that must be read item by item, because it
        has a transform or holds arrays.

    Raises:
        TwinviewError: If the table is empty, lacks a required column, or contradicts itself.
    """
    datasets = dict(data) if isinstance(data, dict) else {"": data}
    parts = []
    image_sequences = []
    for name, dataset in datasets.items():
        schema = dataset.features.arrow_schema
        image_column = find_image_column(schema, columns, DATASET_NAME)
        value_columns = list_value_columns(schema)
        has_arrays = any(key in schema.names and key not in value_columns for key in (columns.path, *IMAGE_KEYS))
        is_tabular = image_column is not None or (columns.has_path_column(value_columns) and not has_arrays)
        if not name and (dataset.format["type"] == "custom" or not is_tabular):
            return None
        table = dataset.with_format("arrow")
        values = table.select_columns(value_columns)[:].to_pydict() if value_columns else {}
        identifiers = None
        if image_column is not None:
            images = _EncodedImages(table.select_columns([image_column]))
            image_sequences.append(images)
            identifiers = images.list_paths() or [f"{name}/{index}".lstrip("/") for index in range(len(dataset))]
        parts.append(TablePart(name, values, identifiers, find_class_names(schema)))

    all_images = None
    if not all(images.has_only_paths for images in image_sequences):
        cells = [(images, index) for images in image_sequences for index in range(len(images))]
        all_images = LazySubset(lambda index: cells[index][0].get_image(cells[index][1]), range(len(cells)))
    columns = select_label_key([key for part in parts for key in part.values], columns)
    return _create_dataset(DATASET_NAME, parts, all_images, columns)


class _EncodedImages:
    """The image column of a Hugging Face dataset in the Arrow format, which stays memory-mapped."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        # `data` also has the rows that a filter removed, so this errs toward reading the images from memory.
        chunks = dataset.data.column(0).chunks
        self.has_only_paths = all(
            hasattr(chunk, "field") and chunk.field("bytes").null_count == len(chunk) and not chunk.null_count
            for chunk in chunks
        )

    def __len__(self) -> int:
        return len(self._dataset)

    def get_image(self, index: int) -> Any:
        return unwrap_image(self._dataset[index].column(0)[0].as_py())

    def list_paths(self) -> list[str]:
        """List the files, or nothing if any image is embedded."""
        return list(map(unwrap_image, self._dataset[:].column(0).to_pylist())) if self.has_only_paths else []


def _list_columns(frame: Any) -> dict[str, list[Any]]:
    if is_instance_of(frame, "pyarrow", "Table"):
        return dict(frame.to_pydict())
    all_series = frame.get_columns() if is_instance_of(frame, "polars", "DataFrame") else dict(frame.items()).values()
    return {str(series.name): list_series_values(series) for series in all_series}


def _create_dataset(
    name: str, parts: Sequence[TablePart], images: Sequence[Any] | None, columns: ColumnSelection
) -> ImageDataset:
    table = build_typed_table(name, parts, columns, infer_part_splits(name, [part.name for part in parts]))
    dataset = list_images(table)
    if images is None:
        return annotate_images(
            replace(dataset, paths=join_path_cells(table.get_cells("data_folder"), dataset.paths)), table
        )
    return annotate_images(replace(dataset, in_memory_images=images), table)

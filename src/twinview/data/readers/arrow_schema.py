"""What an Arrow schema says about a table's columns, including the features that Hugging Face stores in it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from twinview.data.parquet_images import import_pyarrow
from twinview.data.readers.columns import ColumnSelection
from twinview.data.readers.table import RESULT_COLUMN_PATTERN
from twinview.data.readers.typed_table import select_image_column


def find_image_column(schema: Any, columns: ColumnSelection, source_name: str) -> str | None:
    """Find the column of encoded images.

    Args:
        schema: The table's Arrow schema.
        columns: The columns that the user named.
        source_name: How messages refer to the table.

    Returns:
        The column's name, or None if the table lists its images by path.

    Raises:
        TwinviewError: If the named column is missing, or several columns could hold the images.
    """
    types = import_pyarrow("Reading Parquet").types
    # A struct is declared to be a file, whereas plain bytes may be anything, such as a checksum.
    struct_names = [field.name for field in schema if types.is_struct(field.type) and "bytes" in field.type.names]
    binary_names = [field.name for field in schema if _is_binary(field.type)]
    candidates = struct_names + binary_names if columns.path else struct_names or binary_names
    header = [name for name in schema.names if name != "path" or columns.path or not struct_names]
    return select_image_column(candidates, header, columns, source_name)


def list_value_columns(schema: Any) -> list[str]:
    """List the columns that can be converted to text.

    Args:
        schema: The table's Arrow schema.

    Returns:
        The columns of scalars or of lists of them. Images, boxes and embeddings are omitted, so they are not read.
    """
    types = import_pyarrow("Reading Parquet").types
    names = []
    for field in schema:
        is_list = types.is_nested(field.type) and hasattr(field.type, "value_type")
        item_type = field.type.value_type if is_list else field.type
        is_vector = is_list and RESULT_COLUMN_PATTERN.fullmatch(field.name)
        is_pandas_index = field.name.startswith("__index_level_")
        if not (types.is_nested(item_type) or _is_binary(item_type) or is_vector or is_pandas_index):
            names.append(field.name)
    return names


def find_class_names(schema: Any) -> dict[str, list[str]]:
    """Find the class names that Hugging Face declares.

    Args:
        schema: The table's Arrow schema.

    Returns:
        The names in index order, for each column that is a `ClassLabel` or a list of them.
    """
    features: Mapping[str, Any] = {}
    with suppress(KeyError, TypeError, ValueError):  # Other writers store no features.
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    class_names = {}
    for column, feature in features.items():
        # A list is spelled as [FEATURE], or as {"feature": FEATURE}.
        item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(item, dict) and item.get("_type") == "ClassLabel" and item.get("names"):
            class_names[column] = item["names"]
    return class_names


def _is_binary(data_type: Any) -> bool:
    types = import_pyarrow("Reading Parquet").types
    return any(check(data_type) for check in (types.is_binary, types.is_large_binary, types.is_binary_view))

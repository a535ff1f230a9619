"""The tables in the results of commands."""

from collections.abc import Mapping
from typing import Any

from twinview.data.boxes import split_identifiers
from twinview.errors import TwinviewError, format_parameter

Record = Mapping[str, Any]
# The cells of each column: a list or an array, of the same length for all.
Table = dict[str, Any]

# The entries that hold one value for each of `paths`, with the name of their column in the command's CSV file.
PER_IMAGE_COLUMNS = {
    "labels": "label",
    "values": "value",
    "lower": "lower",
    "upper": "upper",
    "unfamiliar": "unfamiliar",
    "clusters": "cluster",
    "anomaly_scores": "anomaly_score",
    "is_anomalous": "is_anomalous",
}
# The lists of records that are a command's main table. The first that a result has applies.
RECORD_KEYS = {
    "anomalies": ("highest",),
    "audit": ("findings",),
    "cache": ("entries",),
    "demo": ("models",),
    "evaluate": ("data_sets", "models", "mistakes"),
    "report": ("findings", "runs"),
    "study": ("rows",),
}
# The columns of the tables that are often empty, so that code which selects a column works on those too.
EMPTY_TABLE_COLUMNS = {
    ("audit", "findings"): ("path", "finding", "score", "detail", "suggested_label"),
    ("evaluate", "mistakes"): ("path", "label", "predicted"),
}


def build_table(command: str, result: Record, key: str | None = None) -> Table:
    """Arrange a result as a table. `path` holds identifiers, and `embedding` an array of shape (N, D).

    Args:
        command: The name of the command.
        result: Its result.
        key: The entry to arrange. By default it is the command's main table or, if the result has none, one row.

    Returns:
        The table.

    Raises:
        TwinviewError: If the entry `key` is not a list of dicts.
    """
    if key is None:
        return find_main_table(command, result) or _convert_records([result])
    table_keys = [
        name
        for name, value in result.items()
        if isinstance(value, list) and all(isinstance(item, Mapping) for item in value)
    ]
    if key not in table_keys:
        raise TwinviewError(
            f"{format_parameter('key', key)} is not a table of this result. Its tables are {table_keys}."
        )
    return _convert_records(result[key]) or {name: [] for name in EMPTY_TABLE_COLUMNS.get((command, key), ())}


def find_main_table(command: str, result: Record) -> Table | None:
    """Arrange the rows of a result.

    Args:
        command: The name of the command.
        result: Its result.

    Returns:
        The table, or None if the result has no rows, as when they were written to a file.
    """
    if "paths" in result:
        return _build_per_image_table(result)
    if command == "duplicates":
        groups = result["groups"]
        return {
            "path": [path for paths in groups for path in paths],
            "group": [number for number, paths in enumerate(groups, start=1) for _ in paths],
        }
    if command == "search":
        return _convert_records(
            [
                {"query": entry["query"], "rank": rank, **match}
                for entry in result["results"]
                for rank, match in enumerate(entry["matches"], start=1)
            ]
        )
    key = next((key for key in RECORD_KEYS.get(command, ()) if key in result), None)
    return None if key is None else build_table(command, result, key)


def expand_table(table: Table) -> Table:
    """Give a table the columns of an output file.

    Args:
        table: A result of `build_table`.

    Returns:
        The table with the coordinates of its boxes, and with e0, e1 and so on in place of `embedding`.
    """
    expanded: Table = {}
    for name, cells in table.items():
        if name == "path":
            expanded |= split_identifiers(cells)
        elif name == "embedding":
            expanded |= {f"e{index}": column for index, column in enumerate(cells.T)}
        else:
            expanded[name] = cells
    return expanded


def _build_per_image_table(result: Record) -> Table:
    table: Table = {"path": result["paths"]}
    table |= {column: result[key] for key, column in PER_IMAGE_COLUMNS.items() if key in result}
    if result.get("task") == "single-label":
        index_by_class = {name: index for index, name in enumerate(result["classes"])}
        class_indices = [index_by_class[label] for label in result["labels"]]
        table["confidence"] = result["probabilities"][range(len(class_indices)), class_indices]
    if "probabilities" in result:
        table |= {f"p({name})": result["probabilities"][:, index] for index, name in enumerate(result["classes"])}
    if "embeddings" in result:
        table["embedding"] = result["embeddings"]
    return table


def _convert_records(records: list[Record]) -> Table:
    rows = list(map(_flatten_record, records))
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _flatten_record(record: Record) -> dict[str, Any]:
    """Turn {"knn": {"top1": 90}} into {"knn.top1": 90}. `skipped` stays whole, since its keys are the user's paths."""
    row: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, Mapping) and key != "skipped":
            row |= {f"{key}.{name}": cell for name, cell in _flatten_record(value).items()}
        else:
            row[key] = value
    return row

"""Tables of typed values, such as Parquet files and DataFrames, whose images and class names may be in the table."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from twinview.data.readers.columns import (
    IMAGE_KEYS,
    LABEL_KEYS,
    ColumnSelection,
    create_image_key_error,
    is_label_header,
)
from twinview.data.readers.directory_layout import SPLIT_KEYWORD_PATTERN, SPLIT_NAMES
from twinview.data.readers.label_parsing import format_cell
from twinview.data.readers.table import Table, build_table
from twinview.utils.logging import logger

# Takes the place of the image column. No header can be mistaken for it, since it is not a recognized name.
IDENTIFIER_HEADER = "(image)"


@dataclass(frozen=True)
class TablePart:
    """Consecutive rows of a table: one file, or one split.

    Attributes:
        name: The file's path or the split's name.
        values: The values of each column, by header, without the images.
        identifiers: Each row's identifier or file, if the table has a column of images.
        class_names: For each column of class indices, the names that they stand for.
    """

    name: str
    values: Mapping[str, Sequence[Any]]
    identifiers: Sequence[str] | None = None
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.identifiers if self.identifiers is not None else next(iter(self.values.values()), ()))

    def format_cells(self, header: str) -> list[str]:
        """Format a column as text.

        Args:
            header: The column's name.

        Returns:
            The cells, with class names for class indices. They are empty if the part lacks the column.
        """
        values = self.identifiers if header == IDENTIFIER_HEADER else self.values.get(header)
        if values is None:
            return [""] * len(self)
        if names := self.class_names.get(header):
            values = [_get_class_name(value, names) for value in values]
        return list(map(format_cell, values))


def build_typed_table(
    name: str, parts: Sequence[TablePart], columns: ColumnSelection, splits: Sequence[str | None] | None = None
) -> Table:
    """Concatenate the parts of a table.

    Args:
        name: How messages refer to the table.
        parts: The parts. Their columns may differ.
        columns: The columns that the user named.
        splits: The split that each part's name implies. It takes precedence over a split column, except for `train`.

    Returns:
        The table. If the parts have identifiers, those are its paths.

    Raises:
        TwinviewError: If the table has no rows, or lacks a required column.
    """
    header = list(dict.fromkeys(key for part in parts for key in part.values))
    if any(part.identifiers is not None for part in parts):
        columns = select_label_key(header, columns)
        header = [IDENTIFIER_HEADER, *header]
        columns = replace(columns, path=IDENTIFIER_HEADER)

    def iterate_rows() -> Iterator[tuple[int | str, Sequence[str]]]:
        for part in parts:
            for index, row in enumerate(zip(*map(part.format_cells, header), strict=True)):
                yield index if len(parts) == 1 else f"{index} of {part.name}", row

    class_headers = {key for part in parts for key in part.class_names}
    table = build_table(name, "row", header, iterate_rows(), columns, class_headers)
    if not splits or not any(splits):
        return table
    return _apply_splits(
        table, [split or "" for part, split in zip(parts, splits, strict=True) for _ in range(len(part))]
    )


def select_label_key(header: Sequence[str], columns: ColumnSelection) -> ColumnSelection:
    """Recognize the label keys of a dataset of dicts, such as `target`, which a manifest's headers do not include.

    Args:
        header: The column names.
        columns: The columns that the user named.

    Returns:
        `columns`, with the first of `LABEL_KEYS` as the label if no label column is named or recognized.
    """
    if columns.labels or any(map(is_label_header, header)):
        return columns
    return replace(columns, labels=tuple(key for key in LABEL_KEYS if key in header)[:1])


def select_image_column(
    candidates: Collection[str], header: Sequence[str], columns: ColumnSelection, source_name: str
) -> str | None:
    """Select the column that holds the images themselves.

    Args:
        candidates: The columns whose type could be an image, such as bytes.
        header: All column names.
        columns: The columns that the user named.
        source_name: How messages refer to the table.

    Returns:
        The column's name, or None if the table lists its images by path.

    Raises:
        TwinviewError: If the named column is missing, or several columns could hold the images.
    """
    if columns.path:
        named_column = columns.find_path_header(source_name, header)
        return named_column if named_column in candidates else None
    if key := next((key for key in IMAGE_KEYS if key in candidates), None):
        return key
    if "path" in header:  # The candidates are then something else, such as masks or checksums.
        return None
    if len(candidates) > 1:
        raise create_image_key_error(list(candidates))
    return next(iter(candidates), None)


def infer_part_splits(source_name: str, part_names: Sequence[str]) -> list[str | None]:
    """Infer each part's split from a name such as `validation` or `data/test-00000-of-00002.parquet`.

    Args:
        source_name: How the warning refers to the table.
        part_names: The name or path of each part.

    Returns:
        The splits, which are all None unless they differ. A part whose name implies none is then `unlabeled`, since
        it may be another test set.
    """
    splits = list(map(_find_split, part_names))
    if len(set(splits)) < 2:
        return [None] * len(splits)
    if other_names := [name for name, split in zip(part_names, splits, strict=True) if split is None]:
        logger.warning(
            f"Treating {other_names[0]!r} in {source_name} as unlabeled, since its name is not train, val or test. "
            "To use its labels, rename it."
        )
    return [split or "unlabeled" for split in splits]


def _apply_splits(table: Table, splits: Sequence[str]) -> Table:
    """Give each row the split of its part, and remove the labels of an unlabeled part."""
    split_cells = [
        cell if cell.strip() and split == "train" else split
        for cell, split in zip(table.get_cells("split"), splits, strict=True)
    ]
    label_cells = {
        header: ["" if split == "unlabeled" else cell for cell, split in zip(cells, splits, strict=True)]
        for header, cells in table.label_columns.cells_by_header.items()
    }
    return replace(
        table,
        cells_by_role={**table.cells_by_role, "split": split_cells},
        label_columns=replace(table.label_columns, cells_by_header=label_cells),
    )


def _find_split(part_name: str) -> str | None:
    """Find the split in the file's name or else in that of its nearest directory."""
    for component in reversed(part_name.lower().split("/")):
        if match := SPLIT_KEYWORD_PATTERN.search(component):
            return SPLIT_NAMES[match[1]]
    return None


def _get_class_name(value: Any, names: Sequence[str]) -> Any:
    """Look up a class index or a list of them. Hugging Face stores -1 for a missing label."""
    if isinstance(value, list):
        return [name for index in value if (name := _get_class_name(index, names)) is not None]
    return names[value] if isinstance(value, int) and 0 <= value < len(names) else None

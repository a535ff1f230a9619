"""Labels that are stored as one column of 0 and 1 for each class or tag."""

import json
from collections.abc import Mapping, Sequence

from twinview.data.class_names import NUMBER_PATTERN

INDICATOR_VALUES = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "": False}
# Columns with these values are often not labels, so they are accepted only in a column that the user named.
NAMED_INDICATOR_VALUES = INDICATOR_VALUES | {
    "1,0": True,
    "yes": True,
    "y": True,
    "x": True,
    "0,0": False,
    "no": False,
    "n": False,
}
# A column is still an indicator if at most this fraction of its filled cells is text, such as a typo. Ignoring it
# would drop one class or tag from the labels.
MAX_TEXT_FRACTION = 0.25


def find_indicator_columns(columns: Mapping[str, Sequence[str]]) -> list[str]:
    """Find the columns that encode the labels of a table without a label column.

    Args:
        columns: The cells of each column, by header.

    Returns:
        The headers of the columns of `INDICATOR_VALUES`, if there are at least 2. They may have a few invalid cells.
    """
    names = [name for name, cells in columns.items() if _is_indicator_column(cells)]
    return names if len(names) > 1 else []


def find_invalid_cell(cells: Sequence[str]) -> int | None:
    """Find the first cell that is not an indicator.

    Args:
        cells: The cells of one column.

    Returns:
        The cell's index, or None if all are valid.
    """
    return next((index for index, cell in enumerate(cells) if cell.strip().lower() not in NAMED_INDICATOR_VALUES), None)


def parse_indicator(cell: str) -> bool:
    """Convert a cell of an indicator column.

    Args:
        cell: One of `NAMED_INDICATOR_VALUES`, in any letter case.

    Returns:
        Whether it marks its class or tag.
    """
    return NAMED_INDICATOR_VALUES[cell.strip().lower()]


def join_indicator_columns(columns: Mapping[str, Sequence[str]]) -> list[str | None]:
    """Convert indicator columns to one column of lists.

    Args:
        columns: The cells of each column, by class or tag.

    Returns:
        For each row, the marked headers as a JSON list, or None if all of its cells are empty.
    """
    return [
        json.dumps([name for name, cell in zip(columns, row, strict=True) if parse_indicator(cell)], ensure_ascii=False)
        if any(map(str.strip, row))
        else None
        for row in zip(*columns.values(), strict=True)
    ]


def _is_indicator_column(cells: Sequence[str]) -> bool:
    """Check for 0 and 1. A column with any other number, such as a count or a grade, is not one."""
    filled_cells = [cell.strip().lower() for cell in cells if cell.strip()]
    other_cells = [cell for cell in filled_cells if cell not in INDICATOR_VALUES]
    has_few_others = len(other_cells) <= MAX_TEXT_FRACTION * len(filled_cells)
    return bool(filled_cells) and has_few_others and not any(map(NUMBER_PATTERN.fullmatch, other_cells))

"""Conversion of label cells to numbers, as spreadsheets of different locales save them."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from twinview.data.class_names import MISSING_VALUE_PATTERN, QUANTITY_PATTERN, UNLABELED_MARKER_PATTERN
from twinview.data.label_format import LabelCell, format_value
from twinview.data.readers.columns import TASK_COLUMN
from twinview.data.readers.label_parsing import parse_collection
from twinview.errors import TwinviewError
from twinview.utils.logging import logger

# These may be classes, but not numbers.
MISSING_NUMBER_PATTERN = re.compile(r"na|none|nat|\.", re.IGNORECASE)
# The spelling of a number with each decimal separator. Its integer part may be in groups of three digits.
LOCALE_PATTERNS = {
    ".": re.compile(r"[+-]?([1-9]\d{0,2}([, '’]\d{3})+|\d*)(\.\d*)?([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}([. '’]\d{3})+|\d*)(,\d*)?([eE][+-]?\d+)?"),
}
OTHER_SEPARATOR = {".": ",", ",": "."}
# Conventional fill values. One stands for a missing label if it is the only negative number.
FILL_VALUES = (-1, -99, -999, -9999)


def parse_numbers(cells: Sequence[LabelCell], *, has_fill_values: bool) -> dict[str, str | None]:
    """Convert cells that are known to hold numbers.

    Args:
        cells: Numbers with a decimal point or comma, all with the same unit or none.
        has_fill_values: Whether one of `FILL_VALUES` can stand for a missing label.

    Returns:
        For each distinct text, a result of `format_value`, or None if it stands for a missing label.

    Raises:
        TwinviewError: If a cell is not one finite number, the units differ, or a separator is ambiguous.
    """
    first_cells: dict[str, LabelCell] = {}
    for cell in cells:
        first_cells.setdefault(cell.text, cell)
    quantities = [(cell, quantity) for cell in first_cells.values() if (quantity := _match_quantity(cell))]
    _validate_units(quantities)

    readings = [(cell, _parse_per_locale(cell, quantity["number"])) for cell, quantity in quantities]
    # A cell such as 2,5 or 1.234,5 shows what the separator in an ambiguous one such as 1,250 is.
    clear_cells = [(cell.text, min(values)) for cell, values in readings if len(values) == 1]
    separators = {separator for _, separator in clear_cells}
    has_grouping = any(OTHER_SEPARATOR[separator] in text.rstrip(".") for text, separator in clear_cells)
    value_by_text = {cell.text: _select_value(cell, values, separators, has_grouping) for cell, values in readings}

    negative_values = {value for value in value_by_text.values() if value < 0}
    if has_fill_values and len(negative_values) == 1 and (fill_value := min(negative_values)) in FILL_VALUES:
        first_text = next(text for text, value in value_by_text.items() if value == fill_value)
        logger.warning(
            f"{first_cells[first_text].describe()} is the only negative value, so its rows are treated as unlabeled. "
            f"If it is a measurement, add a column {TASK_COLUMN} with the text regression."
        )
        value_by_text = {text: value for text, value in value_by_text.items() if value != fill_value}
    return {text: format_value(value_by_text[text]) if text in value_by_text else None for text in first_cells}


def _match_quantity(cell: LabelCell) -> re.Match[str] | None:
    """Split a cell into its number and unit, or return None if it stands for a missing label."""
    text = cell.text
    items = parse_collection(text)
    if items is not None and len(items) <= 1:
        text = "".join(items)
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    missing_patterns = (MISSING_VALUE_PATTERN, MISSING_NUMBER_PATTERN, UNLABELED_MARKER_PATTERN)
    if not text or any(pattern.fullmatch(text) for pattern in missing_patterns):
        return None
    quantity = QUANTITY_PATTERN.fullmatch(text)
    if quantity is None:
        raise _create_number_error(cell)
    return quantity


def _validate_units(quantities: list[tuple[LabelCell, re.Match[str]]]) -> None:
    """Require one unit, since 5 mm beside 2 cm, or 50% beside 0.5, would be on different scales."""
    units = [(quantity["currency"] or "") + (quantity["unit"] or "") for _, quantity in quantities]
    if len(set(units)) > 1:
        common_unit = Counter(units).most_common(1)[0][0]
        common_cell, _ = quantities[units.index(common_unit)]
        other_cell = next(cell for (cell, _), unit in zip(quantities, units, strict=True) if unit != common_unit)
        raise TwinviewError(
            f"{other_cell.describe()} does not have the same unit as {common_cell.text!r}. "
            "Convert all values to one unit, and write it in every cell or in none."
        )


def _parse_per_locale(cell: LabelCell, number: str) -> dict[str, float]:
    """Return the value under each decimal separator with which `number` is well-formed."""
    values = {
        separator: float(re.sub(rf"[^\deE+\-{separator}]", "", number).replace(",", "."))
        for separator, pattern in LOCALE_PATTERNS.items()
        if pattern.fullmatch(number)
    }
    if not values or not all(map(math.isfinite, values.values())):
        raise _create_number_error(cell)
    return values


def _select_value(cell: LabelCell, values: dict[str, float], separators: set[str], has_grouping: bool) -> float:
    """Select a cell's reading, given the other cells' decimal separators and whether they group thousands."""
    if len(set(values.values())) == 1:
        return next(iter(values.values()))
    # Without any evidence, 1.250 is read as programs write it.
    separator = min(separators, default=".")
    # Without grouping elsewhere, 1,250 beside 2.5 may be a decimal comma that somebody typed into the file.
    if len(separators) <= 1 and (has_grouping or values[separator] == min(values.values(), key=abs)):
        return values[separator]
    readings = " or ".join(map(format_value, sorted(values.values())))
    raise TwinviewError(
        f"{cell.describe()} could be {readings}. Write all values with a decimal point and no thousands separator."
    )


def _create_number_error(cell: LabelCell) -> TwinviewError:
    return TwinviewError(f"{cell.describe()} is not one finite number. Write a number such as 12.5, or empty the cell.")

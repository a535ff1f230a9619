"""Reader for the rows of an Excel workbook."""

import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from twinview.data.readers.label_parsing import format_cell
from twinview.data.storage.files import StorageError
from twinview.data.storage.locations import Location
from twinview.errors import TwinviewError, require_extra
from twinview.utils.csv_io import MAX_HEADER_LINE
from twinview.utils.logging import logger

# A number format such as 000, with which the number 7 is shown, and saved to CSV, as 007.
ZERO_PADDING_PATTERN = re.compile(r"0{2,}")

Sheet = tuple[list[str], list[tuple[int, list[str]]]]


def read_workbook(path: Location, is_header: Callable[[list[str]], bool]) -> Sheet:
    """Read the first visible sheet that has a header, skipping titles, blank rows and repeated headers.

    Args:
        path: An .xlsx file.
        is_header: Recognizes the header from its cells.

    Returns:
        The header, and the number and cells of each row. A formula gives its last computed value. If no sheet has a
        header, the first row of the first sheet is returned as one, for the caller's error message.

    Raises:
        TwinviewError: If openpyxl is not installed, or the file is not a workbook.
    """
    with require_extra("xlsx", "Reading an .xlsx manifest"):
        import openpyxl
    try:
        # openpyxl warns about the features that it drops, such as drop-down lists, which do not affect the values.
        with path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            worksheets = [worksheet for worksheet in workbook.worksheets if worksheet.sheet_state == "visible"]
            sheets = {
                worksheet.title: sheet for worksheet in worksheets if (sheet := _read_sheet(worksheet, is_header))
            }
            if not sheets:
                return next(_iterate_rows(worksheets[0]), (0, []))[1], []
    except StorageError:
        raise
    except Exception as error:  # openpyxl passes on the errors of zipfile and of its XML parser.
        raise TwinviewError(f"{path} is not a readable .xlsx file ({error}). Save it again, or as CSV.") from error
    title, *other_titles = sheets
    if other_titles:
        logger.warning(
            f"Reading only the sheet {title!r} of {path}, and not {', '.join(map(repr, other_titles))}. "
            "To use their rows, copy them into that sheet."
        )
    return sheets[title]


def _read_sheet(worksheet: Any, is_header: Callable[[list[str]], bool]) -> Sheet | None:
    rows = _iterate_rows(worksheet)
    header = next((cells for _, cells in itertools.islice(rows, MAX_HEADER_LINE) if is_header(cells)), None)
    if header is None:
        return None
    padded_rows = ((number, (cells + [""] * len(header))[: len(header)]) for number, cells in rows)
    return header, [(number, cells) for number, cells in padded_rows if any(map(str.strip, cells)) and cells != header]


def _iterate_rows(worksheet: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and cells of each row that is not blank."""
    worksheet.reset_dimensions()  # Some writers store a wrong size, which would cut off rows.
    for number, row in enumerate(worksheet.iter_rows(), start=1):
        cells = list(map(_format_spreadsheet_cell, row))
        if any(cells):
            yield number, cells


def _format_spreadsheet_cell(cell: Any) -> str:
    text = format_cell(cell.value)
    if text.isdecimal() and ZERO_PADDING_PATTERN.fullmatch(cell.number_format):
        return text.zfill(len(cell.number_format))
    return text

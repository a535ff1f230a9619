"""Tolerant reading of CSV and JSON files, and writing of CSV files that are safe to open in a spreadsheet."""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from twinview.errors import TwinviewError, format_parameter
from twinview.utils.output_file import OutputFile
from twinview.utils.typing import ReadablePath

DELIMITERS = ",;\t|"
# Title rows may precede the header. The search stops after this many lines, so that a file without one fails quickly.
MAX_HEADER_LINE = 20
# A spreadsheet evaluates a cell with such a prefix as a formula, unless an apostrophe is prepended. Existing
# apostrophes are matched too, so that removing one always restores the original text.
FORMULA_PATTERN = re.compile(r"'*\s*[=+\-@]|'*[\t\r\n]")
# The delimiters of other locales are quoted too: there, an unquoted `;=1+1` would start a new cell with a formula.
NEEDS_QUOTES_PATTERN = re.compile(r'[,;\t|"\r\n]|^ ')
# Comments, and the fence of a table that was pasted from Markdown.
COMMENT_PREFIXES = ("#", "```")


@dataclass(frozen=True)
class RowLocations:
    """The positions of a table's rows in their source, for error messages.

    Attributes:
        source_name: How messages refer to the table.
        numbers: Each row's line number in a file, or its index or identifier in another source.
        unit: What `numbers` count, such as "line" or "row".
    """

    source_name: str
    numbers: Sequence[int | str]
    unit: str = "line"

    def describe_row(self, index: int) -> str:
        """Format the position of a row.

        Args:
            index: The row's index among the data rows.

        Returns:
            Text such as "labels.csv, line 12".
        """
        return f"{self.source_name}, {self.unit} {self.numbers[index]}"


def write_csv(output: OutputFile, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a UTF-8 CSV file that `read_csv` reads back unchanged.

    Args:
        output: The destination.
        header: The column names.
        rows: The values of each row, as `format_csv_row` accepts them. They are consumed lazily.
    """
    with output.write_atomically() as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(format_csv_row(row) + "\r\n" for row in itertools.chain([header], rows))


def format_csv_row(row: Sequence[Any]) -> str:
    """Format one row, escaping text that a spreadsheet would evaluate as a formula.

    Args:
        row: The values. None gives an empty cell, and a 1-D array gives one cell for each element.

    Returns:
        The comma-separated cells, without a line terminator.
    """
    return ",".join(map(_format_value, row))


def escape_non_utf8(path: str) -> str:
    r"""Make a file name encodable as UTF-8.

    Args:
        path: A name from the file system, which may contain arbitrary bytes as surrogate escapes.

    Returns:
        The name with each invalid byte spelled as in `\xe9`.
    """
    return path if path.isascii() else os.fsencode(path).decode(errors="backslashreplace")


def read_csv(path: ReadablePath, is_header: Callable[[list[str]], bool]) -> Iterator[tuple[int, list[str]]]:
    """Read a CSV file, detecting its delimiter and skipping titles, comments, blank rows and repeated headers.

    Args:
        path: A UTF-8 file, with or without a byte-order mark.
        is_header: Recognizes the header from its cells.

    Yields:
        The line number and cells of the header, then of each row, padded to the header's length. If there is no
        header, only the first line with the most cells is yielded, for the caller's error message.

    Raises:
        TwinviewError: If the file is not UTF-8, has unbalanced quotes, or has a row that is longer than the header.
    """
    widest_row: list[str] = []
    try:
        with io.TextIOWrapper(path.open("rb"), encoding="utf-8-sig", newline="") as file:
            for line_number, line in enumerate(itertools.islice(file, MAX_HEADER_LINE), start=1):
                delimiter = _detect_delimiter(line)
                cells = _split_line(line, delimiter)
                if is_header(cells):
                    yield line_number, cells
                    yield from _read_data_rows(path, file, delimiter, cells, line_number)
                    return
                widest_row = max(widest_row, cells, key=len)
    except UnicodeDecodeError as error:
        raise TwinviewError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    yield 0, widest_row


def read_json_lines(path: ReadablePath) -> dict[int, dict[str, Any]]:
    """Read a JSON Lines file, skipping blank lines.

    Args:
        path: A file with one JSON object on each line.

    Returns:
        The objects by line number, which starts at 1.

    Raises:
        TwinviewError: If a line is not a JSON object.
    """
    records = {}
    for line_number, line in enumerate(path.read_bytes().splitlines(), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError as error:
            raise TwinviewError(f"{path}, line {line_number} is not valid JSON: {error}.") from error
        if not isinstance(record, dict):
            raise TwinviewError(
                f'{path}, line {line_number}: expected a JSON object such as {{"path": "a.png"}}, '
                f"got {type(record).__name__}."
            )
        records[line_number] = record
    return records


def read_json_array(path: ReadablePath) -> list[dict[str, Any]]:
    """Read a JSON file that holds an array of objects.

    Args:
        path: The file.

    Returns:
        The objects.

    Raises:
        TwinviewError: If the file is not JSON, or holds anything else.
    """
    content = path.read_bytes()
    try:
        records = json.loads(content)
    except ValueError as error:
        raise TwinviewError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise TwinviewError(
            f'{path} is not a list of Label Studio tasks or of rows such as {{"path": "a.png"}}. '
            f"If it is a COCO file, pass it as {format_parameter('annotations')}."
        )
    return records


def _read_data_rows(
    path: ReadablePath, lines: Iterable[str], delimiter: str, header: list[str], header_line_number: int
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            line_number = header_line_number + reader.line_num
            if "".join(row[len(header) :]).strip():
                raise TwinviewError(
                    f"{path}, line {line_number} has {len(row)} cells, but the header has {len(header)}. "
                    f"Put quotes around each cell that contains {delimiter!r}."
                )
            # A file name may also start with "#".
            is_comment = len(row) == 1 and row[0].startswith(COMMENT_PREFIXES) and not _is_sibling(path, row[0])
            if is_comment or row == header or not any(map(str.strip, row)):
                continue
            # This removes the apostrophe that `format_csv_row` prepends to a formula.
            cells = [cell[1:] if cell[:1] == "'" and FORMULA_PATTERN.match(cell) else cell for cell in row]
            yield line_number, cells + [""] * (len(header) - len(cells))
    except csv.Error as error:
        line_number = header_line_number + reader.line_num
        raise TwinviewError(f"{path}, line {line_number}: {error}. Check that its quotes are balanced.") from error


def _is_sibling(path: ReadablePath, name: str) -> bool:
    return isinstance(path, Path) and (path.parent / name).exists()


def _detect_delimiter(line: str) -> str:
    """Select the delimiter that splits `line` into the most cells."""
    return max(DELIMITERS, key=lambda delimiter: len(_split_line(line, delimiter)))


def _split_line(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # A cell exceeds the csv module's size limit.
        return []


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        # One formatting call is several times faster than one per element. 9 digits represent a float32 exactly.
        template = ",%.9g" * len(value)
        return (template % tuple(value.tolist()))[1:]
    if value is None:
        return ""
    if not isinstance(value, str):
        return str(value)
    cell = escape_non_utf8("'" + value if FORMULA_PATTERN.match(value) else value)
    if NEEDS_QUOTES_PATTERN.search(cell):
        return '"' + cell.replace('"', '""') + '"'
    return cell

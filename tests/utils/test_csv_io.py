"""Reading and writing of CSV and JSON Lines files."""

import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinview import TwinviewError
from twinview.utils.csv_io import format_csv_row, read_csv, read_json_lines

SPECIAL_CHARACTERS = "=+-@'\" \t,;\\\na1é#"


def read_csv_bytes(directory, content):
    (directory / "table.csv").write_bytes(content)
    return list(read_csv(directory / "table.csv", is_header=lambda cells: "path" in cells))


@given(text=st.text(SPECIAL_CHARACTERS, min_size=1, max_size=5))
def test_format_csv_row_escapes_formulas(text):
    cells = next(csv.reader([format_csv_row([text, "=1+1"])]))
    assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in cells)


def test_format_csv_row_formats_values_by_type():
    assert format_csv_row(["a;b", None, -1, np.array([0.5, -2], np.float32)]) == '"a;b",,-1,0.5,-2'


def test_format_csv_row_preserves_float32_values():
    values = np.random.default_rng(0).normal(size=100).astype(np.float32)
    np.testing.assert_array_equal(np.array(format_csv_row([values]).split(","), np.float32), values)


def test_read_csv_numbers_data_rows_by_line(tmp_path):
    rows = read_csv_bytes(tmp_path, b"Title\npath;label\n# comment\na.png;cat\n\npath;label\nb.png\n")
    assert rows == [(2, ["path", "label"]), (4, ["a.png", "cat"]), (7, ["b.png", ""])]


def test_read_csv_yields_widest_row_without_header(tmp_path):
    assert read_csv_bytes(tmp_path, b"Title\na.png,cat\nb.png,dog\n") == [(0, ["a.png", "cat"])]


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        pytest.param(b"path,label\na,b.png,cat\n", "line 2 has 3 cells, but the header has 2", id="extra_cell"),
        pytest.param(b'path,label\n"a.png,cat\nb.png,dog\n', "line 3.*quotes", id="unbalanced_quote"),
        pytest.param("path,label\na.png,é\n".encode("cp1252"), "not UTF-8", id="encoding"),
    ],
)
def test_read_csv_rejects_malformed_file(tmp_path, content, pattern):
    with pytest.raises(TwinviewError, match=rf"table\.csv.*{pattern}"):
        read_csv_bytes(tmp_path, content)


def test_read_json_lines_rejects_line_that_is_not_an_object(tmp_path):
    (tmp_path / "table.jsonl").write_text('{"path": "a.png"}\n\n["b.png"]\n')
    with pytest.raises(TwinviewError, match=r"table\.jsonl, line 3: expected a JSON object.*got list"):
        read_json_lines(tmp_path / "table.jsonl")

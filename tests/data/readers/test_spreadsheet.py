"""Reading of Excel manifests."""

import pytest
from helpers.dataset_files import list_annotations

from twinview import TwinviewError
from twinview.data.factory import load_dataset
from twinview.data.targets import parse_targets

openpyxl = pytest.importorskip("openpyxl")


def create_workbook(**rows_by_title):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in rows_by_title.items():
        worksheet = workbook.create_sheet(title)
        for row in rows:
            worksheet.append(row)
    return workbook


def load_workbook(directory, workbook):
    workbook.save(directory / "labels.xlsx")
    return load_dataset(directory / "labels.xlsx")


def test_read_workbook_finds_header_and_shows_cells_as_displayed(tmp_path):
    rows = [["Survey"], [], [None, "File", "Label", "Group"], [None, "a.png", 7, 1], [], [None, "b.png", "#N/A"]]
    workbook = create_workbook(notes=[["Read me"]], old=[["path"], ["x.png"]], images=rows)
    workbook["old"].sheet_state = "hidden"
    workbook["images"]["C4"].number_format = "000"
    images = load_workbook(tmp_path, workbook)
    assert list_annotations(images) == [("a.png", "007", None, "1"), ("b.png", None, None, None)]


def test_read_workbook_names_row_of_invalid_value(tmp_path):
    workbook = create_workbook(images=[["path", "label"], ["a.png", 1.125], [], ["b.png", "about 2"]])
    with pytest.raises(TwinviewError, match=r"labels\.xlsx, row 4: 'about 2'"):
        parse_targets(load_workbook(tmp_path, workbook), "regression")


def test_read_workbook_warns_about_second_manifest(tmp_path, caplog):
    workbook = create_workbook(train=[["path"], ["a.png"]], test=[["path"], ["b.png"]])
    assert load_workbook(tmp_path, workbook).paths == ["a.png"]
    assert "only the sheet 'train'" in caplog.text


def test_read_workbook_without_header_shows_first_row(tmp_path):
    with pytest.raises(TwinviewError, match=r"no column named path; its first row is 'a\.png'"):
        load_workbook(tmp_path, create_workbook(images=[["a.png"]]))


def test_read_workbook_rejects_other_content(tmp_path):
    (tmp_path / "labels.xlsx").write_text("path,label\n")
    with pytest.raises(TwinviewError, match=r"not a readable \.xlsx file"):
        load_dataset(tmp_path / "labels.xlsx")

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.csv_records import read_csv_records
from helpers.review_pages import list_image_names, read_page_data
from helpers.synthetic_data import write_image
from PIL import Image

import twinview
from twinview.reporting.review.audit_page import SECTION_TYPES

MAGENTA_IMAGE = np.full((24, 24, 3), (255, 0, 255), np.uint8)
PLANTED_ISSUES = {
    "leak": "test/across/leak.jpg",
    "label": "train/down/<b>.png",
    "outlier": "train/dots/outlier.png",
    "duplicate": "train/across/duplicate.png",
}


def read_file_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*.*")}


@pytest.fixture(scope="module")
def audit_outputs(pretrained_run_directory, labeled_directory, tmp_path_factory):
    """The CSV and the page of an audit of a dataset that has one planted issue of each kind."""
    output_directory = tmp_path_factory.mktemp("audit")
    data_directory = shutil.copytree(labeled_directory, output_directory / "data")
    (data_directory / "train/dots/03.png").rename(data_directory / PLANTED_ISSUES["label"])
    leaked_image = Image.open(data_directory / "train/across/01.png")
    leaked_image.save(data_directory / PLANTED_ISSUES["leak"], quality=95, subsampling=0)
    shutil.copy(data_directory / "train/across/02.png", data_directory / PLANTED_ISSUES["duplicate"])
    write_image(data_directory / PLANTED_ISSUES["outlier"], MAGENTA_IMAGE)
    original_contents = read_file_contents(data_directory)

    twinview.audit(pretrained_run_directory, data_directory, output_directory / "audit.csv")
    twinview.audit(pretrained_run_directory, data_directory, output_directory / "audit.html")
    return SimpleNamespace(
        records=read_csv_records(output_directory / "audit.csv"),
        html_path=output_directory / "audit.html",
        data_directory=data_directory,
        original_contents=original_contents,
    )


@pytest.mark.parametrize("kind", PLANTED_ISSUES)
def test_audit_ranks_the_planted_issue_first_of_its_kind(audit_outputs, kind):
    paths = [record["path"] for record in audit_outputs.records if record["finding"] == kind]
    assert paths[:1] == [PLANTED_ISSUES[kind]]


def test_audit_sorts_issues_by_descending_score(audit_outputs):
    scores = [float(record["score"]) for record in audit_outputs.records]
    assert scores == sorted(scores, reverse=True)


def test_audit_csv_has_the_documented_columns(audit_outputs):
    assert list(audit_outputs.records[0])[:4] == ["path", "finding", "score", "detail"]


def test_audit_page_shows_every_issue(audit_outputs):
    page_data = read_page_data(audit_outputs.html_path)
    for index, kind in enumerate(SECTION_TYPES):
        paths = [record["path"] for record in audit_outputs.records if record["finding"] == kind]
        assert list_image_names(page_data, index)[:: page_data["sections"][index]["itemsPerGroup"]] == paths


def test_audit_page_escapes_file_names(audit_outputs):
    assert "<b>.png" not in audit_outputs.html_path.read_text("utf-8")


def test_audit_does_not_modify_its_input(audit_outputs):
    assert read_file_contents(audit_outputs.data_directory) == audit_outputs.original_contents


def test_audit_finds_an_outlier_without_labels(pretrained_run_directory, labeled_directory, tmp_path):
    directory = shutil.copytree(labeled_directory / "train" / "dots", tmp_path / "unlabeled")
    write_image(directory / "outlier.png", MAGENTA_IMAGE)
    issues = twinview.audit(pretrained_run_directory, directory)["findings"]
    assert {issue["finding"] for issue in issues} == {"outlier"}
    assert issues[0]["path"] == "outlier.png"

import re
import shutil

import pytest
from helpers.synthetic_data import QUICK_SETTINGS

import twinview


@pytest.fixture(scope="module")
def report_html(labeled_directory, tmp_path_factory):
    """The report that `pretrain` writes for a run whose directory, class and file names contain markup."""
    directory = tmp_path_factory.mktemp("markup")
    data_directory = shutil.copytree(labeled_directory / "train", directory / "data")
    (data_directory / "dots").rename(data_directory / "<img src=x onerror=alert(1)>")
    (data_directory / "<script>{{7*7}}.png").write_text("corrupt")
    twinview.pretrain(data_directory, directory / "<b>run", **QUICK_SETTINGS | {"report": True})
    return (directory / "<b>run" / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("markup", "expected_text"),
    [("<script", "&lt;script&gt;{{7*7}}.png"), ("<img src=x", "&lt;img src=x"), ("<b>run", "&lt;b&gt;run")],
)
def test_training_report_escapes_user_names(report_html, markup, expected_text):
    assert markup not in report_html
    assert expected_text in report_html


def test_training_report_references_no_url(report_html):
    assert not re.search("https?:", report_html)


def test_training_report_embeds_six_charts_and_no_other_image(report_html):
    assert report_html.count('<img src="data:image/svg+xml') == report_html.count("<img") == 6


def test_training_report_states_the_limit_of_label_free_metrics(report_html):
    assert "do not prove" in report_html


def test_training_report_evaluates_a_labeled_dataset(report_html):
    assert re.search(r"Tolerance, .*: -?\d\.\d{3}\.", report_html)

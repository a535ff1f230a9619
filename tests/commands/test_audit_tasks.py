import pytest
from helpers.tag_and_value_data import write_task_manifest
from helpers.task_models import create_task_project

import twinview
from twinview import TwinviewError


@pytest.fixture
def rows(pretrained_run_directory):
    return [row.copy() for row in create_task_project("multi-label", pretrained_run_directory).test_rows]


@pytest.fixture
def find_label_errors(pretrained_run_directory, tmp_path):
    def find_label_errors(rows, key, **arguments):
        manifest = write_task_manifest(tmp_path / "labels.csv", rows, key)
        findings = twinview.audit(pretrained_run_directory, manifest, **arguments)["findings"]
        return {row["path"]: row["suggested_label"] for row in findings if row["finding"] == "label"}

    return find_label_errors


def test_audit_suggests_missing_and_extra_tags(rows, find_label_errors, tmp_path):
    rows[1]["tags"] = "(none)"
    rows[4]["tags"] = "across"
    suggestions = find_label_errors(rows, "tags", out=tmp_path / "audit.html")
    assert (suggestions[rows[1]["path"]], suggestions[rows[4]["path"]]) == ("across", "(none)")
    assert len(suggestions) <= 6


def test_audit_skips_tag_that_features_do_not_show(rows, find_label_errors, caplog):
    for row in rows[1:30:7]:
        row["tags"] = "random" if row["tags"] == "(none)" else row["tags"] + ";random"
    assert len(find_label_errors(rows, "tags")) <= 3
    assert "no better than chance, such as 'random'" in caplog.text


@pytest.mark.parametrize("factor", [0.5, 1000])
def test_audit_suggests_value(rows, find_label_errors, factor):
    row = sorted(rows, key=lambda row: row["brightness"])[-8]
    expected = row["brightness"]
    row["brightness"] *= factor
    suggestions = find_label_errors(rows, "brightness")
    assert float(suggestions[row["path"]]) == pytest.approx(expected, rel=0.15)
    assert len(suggestions) <= 3


def test_audit_rejects_labels_that_do_not_suit_task(rows, find_label_errors):
    with pytest.raises(TwinviewError, match="number"):
        find_label_errors(rows, "tags", task="regression")

import re
import shutil

import pytest
from helpers.synthetic_data import QUICK_SETTINGS

import twinview
from twinview import TwinviewError


@pytest.mark.parametrize(
    ("output_name", "images", "expected_grid_count"),
    [("run/page.html", None, 0), ("run/page.html", True, 4), ("page.html", None, 4)],
)
def test_report_shows_training_images_inside_the_run_only_on_request(
    pretrained_run_directory, labeled_directory, tmp_path, output_name, images, expected_grid_count
):
    run_directory = shutil.copytree(pretrained_run_directory, tmp_path / "run")
    twinview.report(run_directory, tmp_path / output_name, data=labeled_directory / "test/dots", images=images)
    assert len(re.findall("data:image/(?!svg)", (tmp_path / output_name).read_text("utf-8"))) == expected_grid_count


def test_report_reads_the_manifest_of_the_run_with_its_path_column(labeled_directory, tmp_path):
    manifest_path = tmp_path / "images.csv"
    manifest_path.write_text("uri\n" + "".join(f"{path}\n" for path in labeled_directory.glob("test/*/*")))
    twinview.pretrain(manifest_path, tmp_path / "run", path_column="uri", **QUICK_SETTINGS | {"steps": 1})
    assert twinview.report(tmp_path / "run")["figures"]["inspected"] == 30


def test_report_uses_only_logged_metrics_if_the_images_have_moved(labeled_directory, tmp_path, caplog):
    data_directory = shutil.copytree(labeled_directory / "test", tmp_path / "data")
    twinview.pretrain(data_directory, tmp_path / "run", **QUICK_SETTINGS | {"steps": 1})
    data_directory.rename(tmp_path / "moved")
    assert twinview.report(tmp_path / "run")["figures"] == {}
    assert "no longer exists. Give the images' new location with `data`" in caplog.text


def test_report_rejects_a_classifier(pretrained_run_directory, labeled_directory, tmp_path):
    twinview.finetune(pretrained_run_directory, labeled_directory / "test", tmp_path / "classifier")
    with pytest.raises(TwinviewError, match=r"run=.* is a classifier"):
        twinview.report(tmp_path / "classifier")

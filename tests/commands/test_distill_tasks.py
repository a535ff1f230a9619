import json

import pytest
from helpers.tag_and_value_data import write_striped_images
from helpers.task_models import create_task_project, write_zip_archive

import twinview
from twinview.checkpoint.run_directory import RunDirectory
from twinview.cli import main
from twinview.training import profiling

STUDENT_FLAGS = ["--encoder=compact", "--steps=20", "--width=0.25", "--image-size=16", "--batch-size=32"]


@pytest.fixture(scope="module")
def archive_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unlabeled")
    return write_zip_archive(directory / "images.zip", write_striped_images(directory, 160, seed=2))


@pytest.fixture
def distill_task(pretrained_run_directory, archive_path, tmp_path, monkeypatch):
    """A function that distills the model of a task, and returns the test scores and student.json."""
    monkeypatch.setattr(profiling, "measure_seconds_per_image", lambda *arguments: 0.01)

    def distill_task(task):
        project = create_task_project(task, pretrained_run_directory)
        main(["distill", str(project.model_directory), str(archive_path), "--out", str(tmp_path), *STUDENT_FLAGS])
        comparison = json.loads(RunDirectory(tmp_path).student_report_path.read_text())
        return twinview.evaluate(tmp_path, project.test_manifest), comparison

    return distill_task


def test_distill_keeps_calibrated_tags(distill_task, capsys):
    scores, comparison = distill_task("multi-label")
    assert scores["task"] == "multi-label"
    assert scores["mean_average_precision"] > 90
    assert scores["calibration_error"] < 0.15
    assert comparison["agreement"] == comparison["agreement_scores"]["exact_match"]
    assert "Teacher's tag" in capsys.readouterr().out


def test_distill_widens_interval_of_values(distill_task, capsys):
    scores, comparison = distill_task("regression")
    assert scores["above_chance"]
    assert scores["coverage"] >= 80
    teacher_width, student_width = comparison["interval_widths"]
    assert student_width > teacher_width
    assert "the student has mean absolute error" in capsys.readouterr().out

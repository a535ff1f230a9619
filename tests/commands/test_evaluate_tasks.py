import json

import numpy as np
import pytest
from helpers.tag_and_value_data import write_task_manifest
from helpers.task_models import LABEL_KEYS, create_task_project
from sklearn.metrics import average_precision_score

import twinview
from twinview import TwinviewError
from twinview.cli import main
from twinview.cli.formatters.evaluation import format_evaluation_result


@pytest.fixture(params=list(LABEL_KEYS))
def task(request):
    return request.param


@pytest.fixture
def project(task, pretrained_run_directory):
    return create_task_project(task, pretrained_run_directory)


def test_evaluate_scores_tags_of_predict(pretrained_run_directory, tmp_path):
    project = create_task_project("multi-label", pretrained_run_directory)
    rows = [project.test_rows[0] | {"tags": "down;dots"}, *project.test_rows[1:]]
    manifest = write_task_manifest(tmp_path / "test.csv", rows, "tags")
    result = twinview.evaluate(project.model_directory, manifest, out=tmp_path / "mistakes.html")

    predictions = twinview.predict(project.model_directory, [row["path"] for row in rows])
    targets = [[tag in row["tags"] for tag in ("across", "down")] for row in rows]
    expected = 100 * average_precision_score(targets, predictions["probabilities"])
    assert result["mean_average_precision"] == pytest.approx(expected)
    assert result["above_chance"]
    assert result["unknown_tags"] == ["dots"]
    assert rows[0]["path"] in [mistake["path"] for mistake in result["mistakes"]]
    assert (tmp_path / "mistakes.html").exists()


def test_evaluate_scores_values_of_predict_and_detects_shift(pretrained_run_directory, tmp_path):
    project = create_task_project("regression", pretrained_run_directory)
    values = np.array([round(row["brightness"]) + 40 for row in project.test_rows])  # Integers are not read as classes.
    rows = [row | {"brightness": value} for row, value in zip(project.test_rows, values, strict=True)]
    manifest = write_task_manifest(tmp_path / "test.csv", rows, "brightness")
    result = twinview.evaluate(project.model_directory, manifest, out=tmp_path / "mistakes.html")

    predictions = twinview.predict(project.model_directory, [row["path"] for row in rows])
    errors = np.abs(predictions["values"] - values)
    assert result["mean_absolute_error"] == pytest.approx(errors.mean(), rel=1e-4)
    assert result["mistakes"][0]["path"] == rows[errors.argmax()]["path"]
    assert "90% intervals are too narrow" in result["verdict"]


def test_evaluate_reports_leakage_of_training_labels(project):
    assert twinview.evaluate(project.model_directory, project.train_manifest)["outcome"] == "leaked"


def test_evaluate_prints_scores_as_text_and_as_json(project, task, capsys):
    arguments = ["evaluate", str(project.model_directory), str(project.test_manifest)]
    main(arguments)
    expected_text = {"multi-label": "average precision", "regression": "The 90% intervals contain"}[task]
    assert expected_text in capsys.readouterr().out
    main([*arguments, "--json"])
    result = json.loads(capsys.readouterr().out)
    assert (result["task"], result["outcome"], result["test_images"]) == (task, "scored", 60)


def test_evaluate_probes_encoder_beside_baseline(project, task, pretrained_run_directory):
    result = twinview.evaluate(pretrained_run_directory, project.test_manifest, task=task)

    model_scores, baseline_scores = (model["linear"][result["metric"]] for model in result["models"])
    assert result["difference"] == pytest.approx(model_scores - baseline_scores)
    assert result["above_chance"]
    assert (result["train_images"], result["test_images"]) == pytest.approx((48, 12), abs=2)
    assert "20 labels" in "\n".join(format_evaluation_result(json.loads(json.dumps(result))))


def test_evaluate_rejects_constant_labels(project, task, tmp_path):
    key = LABEL_KEYS[task]
    rows = [row | {key: project.test_rows[1][key]} for row in project.test_rows]
    with pytest.raises(TwinviewError, match="cannot be scored on 60 test images"):
        twinview.evaluate(project.model_directory, write_task_manifest(tmp_path / "test.csv", rows, key))


def test_evaluate_rejects_sgd_probe(project, pretrained_run_directory):
    with pytest.raises(TwinviewError, match="probe='sgd' requires one class for each image"):
        twinview.evaluate(pretrained_run_directory, project.test_manifest, probe="sgd")


def test_report_ignores_tags_and_values(project, pretrained_run_directory, tmp_path):
    twinview.report(pretrained_run_directory, tmp_path / "report.html", data=project.test_manifest)
    assert (tmp_path / "report.html").exists()

"""`finetune` on tags and on values."""

import json

import numpy as np
import pytest
import torch
from helpers.console import isolate_cli_process_settings  # noqa: F401
from helpers.interruptions import interrupt_training
from helpers.label_projects import read_estimate
from helpers.tag_and_value_data import TAG_NAMES, write_striped_images, write_task_manifest

import twinview
from twinview import TwinviewError
from twinview.cli import main
from twinview.curation.stored_labels import StoredLabels

TRAIN_COUNT = 24
each_task = pytest.mark.parametrize(("key", "task"), [("tags", "multi-label"), ("brightness", "regression")])


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_striped_images(tmp_path_factory.mktemp("striped"), 40)


@pytest.fixture
def finetune_rows(pretrained_run_directory, tmp_path):
    def finetune_rows(rows, key, out="run", **arguments):
        manifest_path = write_task_manifest(tmp_path / "labels.csv", rows, key)
        return twinview.finetune(pretrained_run_directory, manifest_path, tmp_path / out, **arguments)

    return finetune_rows


def predict_rows(model, rows):
    return model.task.predict(model.apply_head(model.embed([row["path"] for row in rows])))


def test_finetune_infers_and_learns_tags(finetune_rows, rows, tmp_path):
    finetune_rows(rows[:TRAIN_COUNT], "tags")
    model = twinview.load(tmp_path / "run")
    assert (model.spec.task, model.classes) == ("multi-label", list(TAG_NAMES))
    labels = predict_rows(model, rows[TRAIN_COUNT:]).labels
    assert np.mean([label == row["tags"] for label, row in zip(labels, rows[TRAIN_COUNT:], strict=True)]) >= 0.75
    assert StoredLabels(model).labels == [row["tags"] for row in rows[:TRAIN_COUNT]]
    estimate = read_estimate(tmp_path / "run")
    assert estimate["chance"] < estimate["mean_average_precision_interval"][0] < estimate["mean_average_precision"]


def test_finetune_infers_and_learns_values(finetune_rows, rows, tmp_path):
    finetune_rows(rows[:TRAIN_COUNT], "brightness")
    columns = predict_rows(twinview.load(tmp_path / "run"), rows[TRAIN_COUNT:]).columns
    expected = np.array([row["brightness"] for row in rows[TRAIN_COUNT:]])
    estimate = read_estimate(tmp_path / "run")
    assert estimate["above_chance"]
    assert np.abs(columns["value"] - expected).mean() < estimate["chance"] / 2
    assert np.mean((columns["lower"] <= expected) & (expected <= columns["upper"])) >= 0.75


@each_task
def test_finetune_command_prints_estimate_then_test_scores(pretrained_run_directory, rows, tmp_path, capsys, key, task):
    train_rows = [row | {"split": "train"} for row in rows[:TRAIN_COUNT]]
    test_rows = [row | {"split": "test"} for row in rows[TRAIN_COUNT:]]
    for manifest_rows, expected in ((train_rows, "Estimated m"), (train_rows + test_rows, "16 held-out images")):
        manifest_path = write_task_manifest(tmp_path / "labels.csv", manifest_rows, key)
        main(
            [
                "finetune",
                *map(str, (pretrained_run_directory, manifest_path, "--out", tmp_path / "run", "--task", task)),
            ]
        )
        output = capsys.readouterr().out
        assert expected in output
        assert "from 24 labels. Chance is" in output


@pytest.mark.parametrize(("key", "correction"), [("tags", "down;new"), ("brightness", "7")])
def test_finetune_update_merges_and_corrects_labels(finetune_rows, rows, tmp_path, caplog, key, correction):
    finetune_rows(rows[:16], key)
    # By itself, this manifest could hold classes. The task comes from the run.
    model = finetune_rows([rows[0] | {key: correction}, rows[17]], key)
    assert len(StoredLabels(model).labels) == 17
    changes = json.loads((tmp_path / "run" / "label-changes.json").read_text())
    assert [(change["before"], change["after"]) for change in changes] == [
        (str(rows[0][key]), correction),
        (None, str(rows[17][key])),
    ]
    assert ("count as not having the new tags: new" in caplog.text) == (key == "tags")


@each_task
def test_finetune_resumed_weight_training_matches_uninterrupted_run(finetune_rows, rows, tmp_path, key, task):
    arguments = {"task": task, "steps": 3, "checkpoint_every": 1e-9, "device": "cpu"}
    expected = finetune_rows(rows[:8], key, out="reference", **arguments)
    with interrupt_training(2):
        finetune_rows(rows[:8], key, **arguments)
    assert twinview.load(tmp_path / "run").spec.value_mapping == expected.spec.value_mapping
    resumed = finetune_rows(rows[:8], key, **arguments)
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert resumed.spec == expected.spec
    assert read_estimate(tmp_path / "run") == read_estimate(tmp_path / "reference")


@each_task
def test_finetune_label_budget_is_a_total_count(finetune_rows, rows, tmp_path, key, task):
    assert len(StoredLabels(finetune_rows(rows, key, task=task, labels=10)).labels) == 10
    assert json.loads((tmp_path / "run" / "scores.json").read_text())["test_images"] >= 6


@pytest.mark.parametrize("arguments", [{"positive_class": "down"}, {"scratch": True}, {"preset": "simclr-semi"}])
def test_finetune_rejects_single_label_options(finetune_rows, rows, arguments):
    with pytest.raises(TwinviewError, match=f"{next(iter(arguments))}=.* applies only to task='single-label'"):
        finetune_rows(rows, "tags", **arguments)


@pytest.mark.parametrize(("task", "label"), [("multi-label", "(none)"), ("regression", "2.5")])
def test_finetune_rejects_constant_labels(finetune_rows, rows, task, label):
    with pytest.raises(TwinviewError, match="needs at least 2 different labels"):
        finetune_rows([row | {"constant": label} for row in rows], "constant", task=task)


def test_finetune_rejects_another_task_for_an_existing_run(finetune_rows, rows):
    grades = [row | {"grade": index % 3} for index, row in enumerate(rows[:9])]
    assert finetune_rows(grades, "grade", task="regression").spec.task == "regression"
    with pytest.raises(TwinviewError, match="holds a regression model"):
        finetune_rows(grades, "grade", task="single-label")

import json
import shutil
from pathlib import Path

import pytest
from helpers.synthetic_data import QUICK_SETTINGS

import twinview
from twinview import TwinviewError
from twinview.checkpoint.run_directory import RunDirectory
from twinview.experiments import runner

STUDY_SETTINGS = {name: value for name, value in QUICK_SETTINGS.items() if name != "report"} | {"steps": 2}
ARM_AND_HYPOTHESIS_COUNTS = {
    "temperature": (14, 6),
    "augment": (57, 3),
    "head": (7, 4),
    "loss": (14, 3),
    "scale": (11, 4),
}


@pytest.fixture(scope="module")
def head_study(labeled_directory, tmp_path_factory):
    """The result of a finished study. Tests must not modify its directory."""
    return twinview.study("head", labeled_directory, tmp_path_factory.mktemp("study"), **STUDY_SETTINGS)


@pytest.fixture(scope="module")
def study_directory(head_study):
    return Path(head_study["page"]).parent


@pytest.fixture(scope="module")
def partial_scale_study(labeled_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("scale")
    arms = "1x as long 32, encoder width 2"
    return twinview.study("scale", labeled_directory, directory, arms=arms, lr=0.04, **STUDY_SETTINGS)


@pytest.mark.parametrize("kind", ARM_AND_HYPOTHESIS_COUNTS)
def test_study_runs_every_arm_and_tests_every_hypothesis(labeled_directory, tmp_path, kind):
    result = twinview.study(kind, labeled_directory, tmp_path, **STUDY_SETTINGS | {"steps": 1, "image_size": 8})
    assert (len(result["rows"]), len(result["claims"])) == ARM_AND_HYPOTHESIS_COUNTS[kind]


def test_study_trains_each_arm_for_requested_steps(head_study):
    assert {row["steps"] for row in head_study["rows"]} == {2}


def test_study_saves_result_as_json(head_study, study_directory):
    assert json.loads((study_directory / "results.json").read_text()) == head_study


def test_study_writes_one_csv_row_per_run(head_study, study_directory):
    _, *rows = (study_directory / "results.csv").read_text().splitlines()
    assert len(rows) == len(head_study["runs"])


def test_study_writes_one_chart_per_plotted_metric(study_directory):
    assert {path.name for path in study_directory.glob("*.svg")} == {"top1-bars.svg", "top1_z-bars.svg"}


def test_study_resumes_without_training(head_study, study_directory, labeled_directory, monkeypatch):
    monkeypatch.setattr(runner, "run_training", lambda *_: pytest.fail("A finished arm was trained again."))
    assert twinview.study("head", labeled_directory, study_directory, **STUDY_SETTINGS) == head_study


def test_study_rejects_directory_of_different_request(study_directory, labeled_directory):
    with pytest.raises(TwinviewError, match="another study"):
        twinview.study("head", labeled_directory, study_directory, **STUDY_SETTINGS, seeds=2)


def test_study_metadata_keeps_its_saved_keys(study_directory):
    metadata = json.loads((study_directory / "study.json").read_text())
    assert list(metadata) == ["asked", "base", "steps"]
    assert list(metadata["asked"]) == ["kind", "seeds", "request", "images", "arms", "grid"]


@pytest.mark.parametrize("section", [None, "asked", "base"])
def test_study_rejects_unknown_metadata_key(study_directory, labeled_directory, tmp_path, section):
    metadata_path = Path(shutil.copy(study_directory / "study.json", tmp_path))
    metadata = json.loads(metadata_path.read_text())
    metadata.get(section, metadata)["unexpected"] = 1
    metadata_path.write_text(json.dumps(metadata))
    with pytest.raises(TwinviewError, match="unexpected"):
        twinview.study("head", labeled_directory, tmp_path, **STUDY_SETTINGS)


def test_study_without_labels_states_evidence_for_temperature(labeled_directory, tmp_path):
    unlabeled_directory = labeled_directory / "train" / "dots"
    result = twinview.study("temperature", unlabeled_directory, tmp_path, arms="ordinary", **STUDY_SETTINGS)
    assert "no labels" in result["conclusions"][0]
    assert result["conclusions"][0].startswith("Keep" if result["recommended_temperature"] is None else "Try")


def test_study_rejects_short_budget_with_minimum(labeled_directory, tmp_path):
    with pytest.raises(TwinviewError, match=r"time='0.01s' is too short.*at least \d+s"):
        twinview.study("head", labeled_directory, tmp_path / "study", **STUDY_SETTINGS | {"steps": None, "time": 0.01})


def test_study_runs_only_named_arms(partial_scale_study):
    arms = [(row["series"], row["value"]) for row in partial_scale_study["rows"]]
    assert arms == [("1x as long", 32), ("encoder", "width 2")]


def test_study_scales_learning_rate_with_batch_size(partial_scale_study):
    run_directories = sorted(Path(partial_scale_study["page"]).parent.glob("runs/*"))
    recipes = [RunDirectory(directory).read_metadata().recipe for directory in run_directories]
    settings = [(recipe.batch_size, recipe.lr_scaling, recipe.lr) for recipe in recipes]
    assert settings == [(32, "sqrt", 0.01), (16, "sqrt", 0.01)]


def test_study_suggests_correction_for_misspelled_arm(labeled_directory, tmp_path):
    with pytest.raises(TwinviewError, match="Did you mean encoder"):
        twinview.study("scale", labeled_directory, tmp_path, arms="encodr", **STUDY_SETTINGS)

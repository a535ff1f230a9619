"""A repeated command reuses earlier results only while its model and its data have the same content."""

import json
import shutil

import pytest
from helpers.synthetic_data import QUICK_SETTINGS, create_smooth_image, write_class_directories, write_image

import twinview
from twinview import TwinviewError

STUDY_SETTINGS = {name: value for name, value in QUICK_SETTINGS.items() if name != "report"} | {"steps": 1}


def finetune_from(source, data, output_directory):
    twinview.finetune(source, data, output_directory)


def pretrain_from(source, data, output_directory):
    twinview.pretrain(data, output_directory, init=source, steps=1, report=False)


def finetune_and_read_scores(source, data, output_directory):
    twinview.finetune(source, data, output_directory)
    return json.loads((output_directory / "scores.json").read_text())


def run_study(directory):
    return twinview.study("head", directory / "data", directory / "study", **STUDY_SETTINGS)["rows"]


@pytest.fixture
def source_run(pretrained_run_directory, tmp_path):
    return shutil.copytree(pretrained_run_directory, tmp_path / "source")


@pytest.fixture
def mutable_data(labeled_directory, tmp_path):
    return shutil.copytree(labeled_directory, tmp_path / "data")


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    """A directory with data/ and study/, and the study's rows."""
    directory = tmp_path_factory.mktemp("study")
    write_class_directories(directory / "data", 8)
    return directory, run_study(directory)


@pytest.mark.parametrize("train_from", [finetune_from, pretrain_from])
def test_run_is_reused_with_unchanged_source(source_run, labeled_directory, tmp_path, caplog, train_from):
    train_from(source_run, labeled_directory, tmp_path / "run")
    train_from(source_run, labeled_directory, tmp_path / "run")
    assert "already finished" in caplog.text


@pytest.mark.parametrize("train_from", [finetune_from, pretrain_from])
def test_run_rejects_retrained_source(source_run, labeled_directory, tmp_path, train_from):
    train_from(source_run, labeled_directory, tmp_path / "run")
    shutil.rmtree(source_run)
    twinview.pretrain(labeled_directory, source_run, **QUICK_SETTINGS, seed=1)
    with pytest.raises(TwinviewError, match="initial weights differ"):
        train_from(source_run, labeled_directory, tmp_path / "run")


def test_finetune_accepts_same_weights_under_another_name(
    source_run, pretrained_run_directory, labeled_directory, tmp_path, caplog
):
    finetune_from(source_run, labeled_directory, tmp_path / "run")
    finetune_from(pretrained_run_directory, labeled_directory, tmp_path / "run")
    assert "already finished" in caplog.text


def test_pretrain_reopens_run_after_source_is_deleted(source_run, labeled_directory, tmp_path, caplog):
    pretrain_from(source_run, labeled_directory, tmp_path / "run")
    shutil.rmtree(source_run)
    pretrain_from(source_run, labeled_directory, tmp_path / "run")
    assert "already finished" in caplog.text


def test_finetune_rescores_after_test_labels_change(pretrained_run_directory, mutable_data, tmp_path):
    original_scores = finetune_and_read_scores(pretrained_run_directory, mutable_data, tmp_path / "run")
    for path in (mutable_data / "test" / "dots").glob("0[0-5].png"):
        path.rename(mutable_data / "test" / "down" / f"moved-{path.name}")
    updated_scores = finetune_and_read_scores(pretrained_run_directory, mutable_data, tmp_path / "run")
    assert updated_scores != original_scores
    assert updated_scores == finetune_and_read_scores(pretrained_run_directory, mutable_data, tmp_path / "new-run")


def test_finetune_deletes_scores_after_test_split_is_removed(pretrained_run_directory, mutable_data, tmp_path):
    finetune_and_read_scores(pretrained_run_directory, mutable_data, tmp_path / "run")
    shutil.rmtree(mutable_data / "test")
    twinview.finetune(pretrained_run_directory, mutable_data, tmp_path / "run")
    assert not (tmp_path / "run" / "scores.json").exists()


def test_study_measures_again_after_labels_change(finished_study, tmp_path):
    original_directory, original_rows = finished_study
    directory = shutil.copytree(original_directory, tmp_path / "copy")
    # The new paths sort as the old ones did, so that only the labels change.
    for path in (directory / "data" / "across").glob("0[4-7].png"):
        path.rename(directory / "data" / "dots" / f"0-{path.name}")
    assert [row["tolerance"] for row in run_study(directory)] != [row["tolerance"] for row in original_rows]


def test_study_rejects_changed_image(finished_study, tmp_path):
    original_directory, _ = finished_study
    directory = shutil.copytree(original_directory, tmp_path / "copy")
    write_image(directory / "data" / "down" / "00.png", create_smooth_image())
    with pytest.raises(TwinviewError, match="different images"):
        run_study(directory)

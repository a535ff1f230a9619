"""`evaluate` and `finetune` use the same split and the same headline metric."""

import json
import shutil

import pytest
from helpers.synthetic_data import create_smooth_image, write_class_directories, write_image

import twinview
from twinview.cli import main


@pytest.fixture(scope="module")
def imbalanced_directory(tmp_path_factory):
    """Two classes with 5% and 95% of the images. The labels are unrelated to the content."""
    directory = tmp_path_factory.mktemp("imbalanced")
    for seed in range(120):
        split = "test" if seed % 2 else "train"
        class_name = "rare" if seed < 6 else "common"
        write_image(directory / split / class_name / f"{seed}.png", create_smooth_image(seed))
    return directory


@pytest.fixture(scope="module")
def imbalanced_evaluation(pretrained_run_directory, imbalanced_directory):
    return twinview.evaluate(pretrained_run_directory, imbalanced_directory)


def test_evaluate_reports_balanced_accuracy_for_imbalanced_classes(imbalanced_evaluation):
    balanced_accuracy = imbalanced_evaluation["models"][0]["linear"]["mean_per_class"]
    assert f"balanced accuracy {balanced_accuracy:.1f}%" in imbalanced_evaluation["verdict"]


def test_evaluate_balanced_interval_covers_chance_despite_high_top1(imbalanced_evaluation):
    scores = imbalanced_evaluation["models"][0]["linear"]
    lower_bound, upper_bound = scores["mean_per_class_interval"]
    assert scores["top1"] > 85
    assert lower_bound < 50 < upper_bound


def test_finetune_prints_balanced_accuracy_for_imbalanced_classes(
    pretrained_run_directory, imbalanced_directory, tmp_path, capsys
):
    main(["finetune", str(pretrained_run_directory), str(imbalanced_directory), "--out", str(tmp_path)])
    assert capsys.readouterr().out.startswith("Balanced accuracy")


def test_evaluate_and_finetune_both_train_on_validation_split(pretrained_run_directory, labeled_directory, tmp_path):
    data = shutil.copytree(labeled_directory, tmp_path / "data")
    write_class_directories(data / "val", 5, seed=2)
    evaluation = twinview.evaluate(pretrained_run_directory, data)
    twinview.finetune(pretrained_run_directory, data, tmp_path / "run")
    scores = json.loads((tmp_path / "run" / "scores.json").read_text())
    assert (evaluation["train_images"], evaluation["test_images"]) == (75, 30)
    assert (scores["labels"], scores["test_images"]) == (75, 30)

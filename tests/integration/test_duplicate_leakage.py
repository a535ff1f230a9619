"""No accuracy is measured on an image that a model was trained on with a label, nor on a duplicate of one."""

import json
import shutil

import numpy as np
import pytest
from helpers.synthetic_data import CLASS_NAMES, write_class_directories, write_image
from PIL import Image

import twinview
from twinview import TwinviewError
from twinview.curation.deduplication import find_duplicate_ids
from twinview.data.factory import load_dataset
from twinview.evaluation.splits import split_dataset

LEAK_WARNING = "Not scoring 12 of 42 test images"


def write_duplicates(source_directory, target_directory, per_class=None):
    """Save the first `per_class` images of each class again as enlarged JPEG files."""
    for class_name in CLASS_NAMES:
        for path in sorted((source_directory / class_name).glob("*.png"))[:per_class]:
            pixels = np.asarray(Image.open(path).resize((36, 36)))
            write_image(target_directory / class_name / f"duplicate-{path.stem}.jpg", pixels, quality=85)
    return target_directory


def read_test_scores(run_directory):
    return json.loads((run_directory / "scores.json").read_text())


@pytest.fixture(scope="module")
def leaky_directory(labeled_directory, tmp_path_factory):
    """The labeled dataset, with duplicates of 12 training images added to its 30 test images."""
    directory = shutil.copytree(labeled_directory, tmp_path_factory.mktemp("leaky") / "data")
    write_duplicates(directory / "train", directory / "test", per_class=4)
    return directory


@pytest.fixture(scope="module")
def fully_leaked_directory(labeled_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fully-leaked")
    shutil.copytree(labeled_directory / "train", directory / "train")
    write_duplicates(directory / "train", directory / "test", per_class=2)
    return directory


@pytest.fixture(scope="module", params=["identical", "duplicated"])
def leaked_classifier_directory(request, pretrained_run_directory, labeled_directory, tmp_path_factory):
    """A classifier that was trained on the whole test split, or on duplicates of it."""
    directory = tmp_path_factory.mktemp("leaked-classifier")
    training_directory = labeled_directory / "test"
    if request.param == "duplicated":
        training_directory = write_duplicates(training_directory, directory / "data")
    twinview.finetune(pretrained_run_directory, training_directory, directory / "leaked-model")
    return directory / "leaked-model"


@pytest.fixture(scope="module")
def partly_leaked_classifier(pretrained_run_directory, labeled_directory, tmp_path_factory):
    """A classifier that was trained on 6 of the 30 test images."""
    labeled_images = [(path, path.parent.name) for path in sorted(labeled_directory.glob("test/*/0[01].png"))]
    return twinview.finetune(pretrained_run_directory, labeled_images, tmp_path_factory.mktemp("partly") / "run")


def test_evaluate_excludes_duplicates_of_training_images(
    pretrained_run_directory, labeled_directory, leaky_directory, caplog
):
    expected = twinview.evaluate(pretrained_run_directory, labeled_directory)
    result = twinview.evaluate(pretrained_run_directory, leaky_directory)
    assert (result["test_images_copied_in_train"], result["test_images"]) == (12, 30)
    assert result["models"] == expected["models"]
    assert caplog.text.count(LEAK_WARNING) == 1


def test_finetune_excludes_duplicates_of_training_images(pretrained_run_directory, leaky_directory, tmp_path, caplog):
    twinview.finetune(pretrained_run_directory, leaky_directory, tmp_path / "classifier")
    scores = read_test_scores(tmp_path / "classifier")
    assert (scores["test_images_copied_in_train"], scores["test_images"]) == (12, 30)
    assert caplog.text.count(LEAK_WARNING) == 1


def test_evaluate_rejects_a_test_split_of_only_duplicates(pretrained_run_directory, fully_leaked_directory):
    with pytest.raises(TwinviewError, match=r"All 6 test images .* are duplicates"):
        twinview.evaluate(pretrained_run_directory, fully_leaked_directory)


def test_finetune_writes_no_scores_for_a_test_split_of_only_duplicates(
    pretrained_run_directory, fully_leaked_directory, tmp_path
):
    twinview.finetune(pretrained_run_directory, fully_leaked_directory, tmp_path / "classifier")
    assert not (tmp_path / "classifier" / "scores.json").exists()


def test_split_dataset_keeps_duplicates_in_one_split(tmp_path):
    dataset = load_dataset(write_duplicates(write_class_directories(tmp_path, 10), tmp_path))
    split = split_dataset(dataset, seed=0, duplicate_ids=find_duplicate_ids(dataset))
    original_names = np.array([path.replace("duplicate-", "").rpartition(".")[0] for path in dataset.paths])
    assert len(split.test_indices) == 12
    assert set(original_names[split.train_indices]).isdisjoint(original_names[split.test_indices])


def test_evaluate_counts_pretraining_images_from_a_standalone_model_file(
    pretrained_run_directory, labeled_directory, tmp_path
):
    model_path = shutil.copy(pretrained_run_directory / "model.safetensors", tmp_path / "standalone.safetensors")
    assert twinview.evaluate(model_path, labeled_directory / "train")["test_images_seen_in_pretraining"] == 12


def test_evaluate_disqualifies_a_baseline_trained_on_the_test_labels(
    pretrained_run_directory, labeled_directory, leaked_classifier_directory
):
    result = twinview.evaluate(pretrained_run_directory, labeled_directory, baseline=leaked_classifier_directory)
    assert [model["leaked"] for model in result["models"]] == [False, False, True]
    assert "leaked-model is excluded" in result["verdict"]
    assert result["test_images"] == 30


def test_evaluate_reports_a_classifier_trained_on_the_test_labels(labeled_directory, leaked_classifier_directory):
    assert twinview.evaluate(leaked_classifier_directory, labeled_directory)["outcome"] == "leaked"


def test_evaluate_excludes_test_images_that_the_classifier_was_trained_on(partly_leaked_classifier, labeled_directory):
    assert twinview.evaluate(partly_leaked_classifier, labeled_directory)["test_images"] == 24


def test_finetune_excludes_test_images_that_its_source_was_trained_on(
    partly_leaked_classifier, labeled_directory, tmp_path
):
    twinview.finetune(partly_leaked_classifier, labeled_directory, tmp_path / "classifier")
    assert read_test_scores(tmp_path / "classifier")["test_images"] == 24

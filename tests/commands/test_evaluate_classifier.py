"""`evaluate` on classifiers."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers.review_pages import list_image_names, read_page_data
from helpers.synthetic_data import write_class_directories
from PIL import Image
from sklearn.metrics import precision_recall_fscore_support

import twinview
from twinview.cli import main
from twinview.evaluation.classification_report import find_top_confusions


@pytest.fixture(scope="module")
def mislabeled_classifier(pretrained_run_directory, labeled_directory, tmp_path_factory):
    """The run of a classifier that was trained with the labels "dots" and "down" swapped."""
    directory = tmp_path_factory.mktemp("mislabeled")
    for true_class, label in {"across": "across", "dots": "down", "down": "dots"}.items():
        shutil.copytree(labeled_directory / "train" / true_class, directory / "data" / label)
    twinview.finetune(pretrained_run_directory, directory / "data", directory / "run")
    return directory / "run"


@pytest.fixture(scope="module")
def result(mislabeled_classifier, labeled_directory):
    return twinview.evaluate(mislabeled_classifier, labeled_directory)


@pytest.fixture(scope="module")
def true_and_predicted_labels(mislabeled_classifier, labeled_directory):
    predictions = twinview.predict(mislabeled_classifier, labeled_directory / "test")
    return np.array([Path(path).parent.name for path in predictions["paths"]]), np.array(predictions["labels"])


def test_evaluate_scores_the_predictions_of_the_classifier(result, true_and_predicted_labels):
    true_labels, predicted_labels = true_and_predicted_labels
    assert result["top1"] == pytest.approx(100 * np.mean(true_labels == predicted_labels))
    assert result["top1"] < 50  # A new probe would have learned the correct labels.


def test_evaluate_precision_and_recall_match_scikit_learn(result, true_and_predicted_labels):
    precisions, recalls, *_ = precision_recall_fscore_support(*true_and_predicted_labels, average=None)
    np.testing.assert_allclose([entry["precision"] for entry in result["per_class"]], 100 * precisions)
    np.testing.assert_allclose([entry["recall"] for entry in result["per_class"]], 100 * recalls)


def test_evaluate_lists_errors_by_decreasing_confidence(result, true_and_predicted_labels):
    true_labels, predicted_labels = true_and_predicted_labels
    confidences = [entry["confidence"] for entry in result["mistakes"]]
    assert len(confidences) == np.sum(true_labels != predicted_labels)
    assert confidences == sorted(confidences, reverse=True)


def test_top_confusions_are_the_swapped_classes(result):
    assert {confusion[:2] for confusion in find_top_confusions(result, 2)} == {("dots", "down"), ("down", "dots")}


def test_evaluate_cli_shows_every_error(
    mislabeled_classifier, result, pretrained_run_directory, labeled_directory, tmp_path, capsys
):
    page_path = tmp_path / "page.html"
    arguments = [mislabeled_classifier, labeled_directory, "--out", page_path, "--baseline", pretrained_run_directory]
    main(["evaluate", *map(str, arguments)])
    assert any(line.startswith("dots was misclassified as down") for line in capsys.readouterr().out.splitlines())
    assert list_image_names(read_page_data(page_path), 0) == [mistake["path"] for mistake in result["mistakes"]]


def test_evaluate_flags_the_training_images_as_leaked(mislabeled_classifier):
    assert twinview.evaluate(mislabeled_classifier, mislabeled_classifier.parent / "data")["outcome"] == "leaked"


def test_evaluate_excludes_groups_that_the_classifier_was_trained_on(
    pretrained_run_directory, labeled_directory, tmp_path, caplog
):
    for split_name, patient_count in (("train", 4), ("test", 10)):
        paths = sorted((labeled_directory / split_name).glob("*/*"))
        rows = [f"{path},{path.parent.name},p{int(path.stem) % patient_count}" for path in paths]
        (tmp_path / f"{split_name}.csv").write_text("\n".join(["path,label,group", *rows]))
    twinview.finetune(pretrained_run_directory, tmp_path / "train.csv", tmp_path / "run")
    model_path = shutil.copy(tmp_path / "run/model.safetensors", tmp_path)
    assert twinview.evaluate(model_path, tmp_path / "test.csv")["test_images"] == 18
    assert "groups of 12 test images, such as 'p0'" in caplog.text


@pytest.fixture(scope="module")
def model_and_deleted_images(pretrained_run_directory, tmp_path_factory):
    """A model file without its run, and its training images as (image, label) pairs whose files no longer exist."""
    directory = tmp_path_factory.mktemp("deleted")
    data_directory = write_class_directories(directory / "data", 4, seed=24)
    twinview.finetune(pretrained_run_directory, data_directory, directory / "run")
    samples = [(Image.open(path).convert("RGB"), path.parent.name) for path in data_directory.glob("*/*")]
    shutil.rmtree(data_directory)
    return shutil.copy(directory / "run/model.safetensors", directory), samples


def test_evaluate_recognizes_in_memory_training_images_by_signature(model_and_deleted_images):
    assert twinview.evaluate(*model_and_deleted_images)["outcome"] == "leaked"


def test_evaluate_excludes_reencoded_training_images_by_signature(model_and_deleted_images, tmp_path):
    model_path, samples = model_and_deleted_images
    test_directory = write_class_directories(tmp_path / "data", 3, seed=25)
    for index, (image, label) in enumerate(samples):
        image.resize((32, 32)).save(test_directory / label / f"duplicate{index}.jpg", quality=90)
    assert twinview.evaluate(model_path, test_directory)["test_images"] == 9

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.defect_classifiers import create_defect_classifier
from helpers.defects import adapt_with_detector, write_parts

import twinview
from twinview import TwinviewError
from twinview.commands.run_summary import read_run_summary
from twinview.data.factory import load_dataset
from twinview.feature_cache import extract_features
from twinview.methods.distillation import recall
from twinview.methods.distillation.recall import (
    calibrate_threshold,
    compare_recall,
    predict_class_indices,
    select_positive_class,
    select_threshold,
)

STUDENT_SETTINGS = {"encoder": "compact", "steps": 10, "width": 0.25, "image_size": 16, "batch_size": 32}


@pytest.fixture(scope="module")
def parts_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parts")
    write_parts(directory)
    return directory


@pytest.fixture(scope="module")
def encoder(parts_directory, tmp_path_factory):
    return adapt_with_detector(parts_directory, tmp_path_factory.mktemp("adapted"))


@pytest.fixture(scope="module")
def teacher(encoder, parts_directory):
    return create_defect_classifier(encoder, parts_directory)


@pytest.fixture(scope="module")
def unverified_student(teacher, parts_directory, tmp_path_factory):
    """A student whose images include only six defects."""
    return twinview.distill(teacher, parts_directory, tmp_path_factory.mktemp("student"), **STUDENT_SETTINGS)


@pytest.mark.parametrize("positive_count", [19, 59])
def test_select_threshold_gives_expected_recall_on_new_images(positive_count):
    # A uniform probability reaches a threshold t with probability 1 - t.
    samples = torch.rand(300, positive_count + 2000, generator=torch.Generator().manual_seed(0))
    is_positive = torch.arange(samples.shape[1]) < positive_count
    recalls = [1 - select_threshold(probabilities, is_positive) for probabilities in samples]
    assert np.mean(recalls) == pytest.approx(0.95, abs=0.01)


def test_select_threshold_lies_midway_between_separated_classes():
    threshold = select_threshold(torch.tensor([0.1, 0.2, 0.6, 0.9]), torch.tensor([False, False, True, True]))
    assert threshold == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("positive_count", "false_positive_count", "expected_status"),
    [(19, 5, "kept"), (19, 6, "too_many_false_positives"), (18, 0, "too_few_positives"), (0, 0, "too_few_positives")],
)
def test_compare_recall_applies_both_limits(positive_count, false_positive_count, expected_status):
    indices = np.arange(positive_count + 100)
    comparison = compare_recall("defect", indices < positive_count, indices < positive_count + false_positive_count)
    assert comparison["status"] == expected_status


@pytest.mark.parametrize(("defect_count", "expected_class"), [(0, "defect"), (10, "defect"), (40, None)])
def test_select_positive_class_takes_rare_class_without_threshold(teacher, defect_count, expected_class):
    classifier = teacher.clone_with_config(replace(teacher.spec, decision_threshold=None))
    assert select_positive_class(classifier, (np.arange(100) >= defect_count).astype(int)) == expected_class


@pytest.mark.parametrize("has_threshold", [True, False])
def test_calibrate_threshold_limits_probability_with_few_positives(
    teacher, parts_directory, monkeypatch, has_threshold
):
    monkeypatch.setattr(recall, "select_threshold", lambda *_: 0.99)
    monkeypatch.setattr(recall, "predict_class_indices", lambda features: np.arange(len(features)))  # One positive.
    threshold = replace(teacher.spec.decision_threshold, probability=0.4) if has_threshold else None
    classifier = teacher.clone_with_config(replace(teacher.spec, decision_threshold=threshold))
    student = teacher.clone_with_config(teacher.spec)
    calibrate_threshold(student, extract_features(classifier, load_dataset(parts_directory)), "defect")
    assert student.spec.decision_threshold.probability == (0.4 if has_threshold else 0.5)


def test_distill_keeps_recall_on_new_images(teacher, tmp_path):
    write_parts(tmp_path / "train", good_count=150, defect_count=75, seed=1)
    write_parts(tmp_path / "test", good_count=20, defect_count=20, seed=2)
    student = twinview.distill(teacher, tmp_path / "train", tmp_path / "student", **STUDENT_SETTINGS)
    comparison = read_run_summary(student)["student"]
    assert comparison["recall"]["status"] == "kept"
    assert comparison["is_deployable"]
    assert comparison["agreement"] > 90
    assert student.spec.decision_threshold.probability != teacher.spec.decision_threshold.probability
    features = extract_features(twinview.load(tmp_path / "student"), load_dataset(tmp_path / "test"))
    is_predicted = predict_class_indices(features) == 0
    assert is_predicted[:20].mean() >= 0.9
    assert is_predicted[20:].mean() <= 0.1


def test_distill_reports_too_few_positive_images(unverified_student):
    comparison = read_run_summary(unverified_student)["student"]
    assert comparison["recall"]["status"] == "too_few_positives"
    assert comparison["held_back"] == 20
    assert not comparison["is_deployable"]


def test_distill_rejects_resume_with_different_threshold(unverified_student, teacher, parts_directory):
    threshold = replace(teacher.spec.decision_threshold, probability=0.02)
    other_teacher = teacher.clone_with_config(replace(teacher.spec, decision_threshold=threshold))
    with pytest.raises(TwinviewError, match="teacher was"):
        twinview.distill(
            other_teacher, parts_directory, unverified_student.provenance.run_directory, **STUDENT_SETTINGS
        )


def test_distill_reports_that_student_of_encoder_has_no_detector(encoder, parts_directory, tmp_path):
    student = twinview.distill(encoder, parts_directory, tmp_path, **STUDENT_SETTINGS | {"steps": 1})
    comparison = read_run_summary(student)["student"]
    assert student.anomaly_detector is None
    assert comparison["drops_anomaly_detector"]
    assert not comparison["is_deployable"]

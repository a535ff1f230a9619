"""Distill few-label classifiers into small students: python benchmarks/distill.py [DATASET[:TIME] ...]

The teacher is the model of adapt.py, fine-tuned on labels that `pick` chooses. Distillation starts from an empty
cache, so its time includes the teacher's pass over the images.
"""

import json
import sys

import numpy as np
from dinov2_baseline import FewLabelTask
from harness import ResultFile, create_temporary_directory, time_call, use_empty_cache

import twinview
from twinview.checkpoint.run_directory import RunDirectory
from twinview.metrics.classification import compute_calibration_error

DEFAULT_DATASET_NAMES = ("trashnet", "imagenette", "eurosat")
DEFAULT_BUDGET = "5m"
LABELS_PER_CLASS = 4
# The length of the fine-tuning run that a pretrained student gets without a teacher.
SUPERVISED_STEP_COUNT = 40


def score_classifier(task, classifier):
    """Return the balanced accuracy, the calibration error and the percentage flagged as out-of-distribution."""
    prediction = twinview.predict(classifier, task.test_paths)
    is_correct = np.array(prediction["labels"], int) == task.test_targets
    return {
        "accuracy": task.compute_balanced_accuracy(prediction["labels"]),
        "calibration_error": compute_calibration_error(prediction["probabilities"].max(1), is_correct),
        "in_distribution_flagged": 100 * float(np.mean(prediction["unfamiliar"])),
    }


def score_student_without_teacher(task, student_run, manifest_path):
    """Return the accuracy of the student's architecture, at the student's image size, on the labels alone.

    The compact encoder trains from scratch. A pretrained backbone gets the better of a probe and fine-tuning.
    """
    recipe = student_run.read_metadata().recipe
    if recipe.encoder == "compact":
        source = student_run.path
        variants = [{"scratch": True}]
    else:
        source = recipe.encoder
        variants = [{}, {"steps": SUPERVISED_STEP_COUNT}]
    classifiers = (
        twinview.finetune(source, manifest_path, create_temporary_directory(), image_size=recipe.image_size, **settings)
        for settings in variants
    )
    return max(score_classifier(task, classifier)["accuracy"] for classifier in classifiers)


def measure_distillation(dataset_name, budget=DEFAULT_BUDGET):
    results = ResultFile(f"distill-{dataset_name}")
    task = FewLabelTask(dataset_name)
    task.use_cache()
    manifest_path = task.pick_and_label(
        LABELS_PER_CLASS * task.class_count, create_temporary_directory() / "labels.csv"
    )
    teacher = twinview.finetune(
        task.adapted_model, manifest_path, create_temporary_directory(), unlabeled=task.pool_paths
    )
    teacher_scores = score_classifier(task, teacher)

    use_empty_cache()
    student_run = RunDirectory(create_temporary_directory())
    _, seconds = time_call(twinview.distill, teacher, task.pool_paths, student_run.path, time=budget)
    comparison = json.loads(student_run.student_report_path.read_text())
    results.add_row(model="teacher", **teacher_scores, images_per_second=comparison["teacher"]["images_per_second"])
    results.add_row(
        model="student",
        **score_classifier(task, student_run.path),
        **comparison["student"],
        seconds=seconds,
        agreement=comparison["agreement"],
    )
    accuracy = score_student_without_teacher(task, student_run, manifest_path)
    results.add_row(model="student without a teacher", accuracy=accuracy)


if __name__ == "__main__":
    for argument in sys.argv[1:] or DEFAULT_DATASET_NAMES:
        measure_distillation(*argument.split(":"))

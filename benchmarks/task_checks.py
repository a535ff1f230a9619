"""Audit and distill on the tags and severities of coffee leaves: python benchmarks/task_checks.py [PART ...]"""

import numpy as np
from harness import (
    SCRATCH_DIRECTORY,
    SEEDS,
    create_temporary_directory,
    run_parts,
    unpack_dataset,
    use_cache,
    write_manifest,
)

import twinview
from twinview.data.factory import load_dataset
from twinview.data.label_format import format_tags, format_value, split_tags
from twinview.data.targets import parse_targets
from twinview.models.pretrained import DINOV2_SMALL
from twinview.utils.sampling import sample_indices

DIRECTORY = SCRATCH_DIRECTORY / "task-checks"
LABEL_COLUMNS = {"multi-label": ["miner", "rust", "phoma", "cercospora"], "regression": "severity"}
TEST_COUNT = 500
TEACHER_LABEL_COUNT = 200
TEACHER_IMAGE_SIZE = 112
STUDENT_STEPS = 60
LABEL_NOISE_FRACTION = 0.05


def load_coffee(task):
    """Return the paths and labels of the pool, and those of the test images."""
    dataset = load_dataset(unpack_dataset("coffee") / "labels.csv", label_column=LABEL_COLUMNS[task])
    dataset = parse_targets(dataset, task).dataset
    indices = sample_indices(len(dataset))
    return [
        ([dataset.get_location(index) for index in part], [dataset.labels[index] for index in part])
        for part in (indices[TEST_COUNT:], indices[:TEST_COUNT])
    ]


def adapt_to_pool(paths):
    """Return an image-level model. It stays in the scratch directory, so that each part can be run alone."""
    use_cache(DIRECTORY / "cache")
    return twinview.adapt(paths, DIRECTORY / "adapted", init=DINOV2_SMALL, image_size=TEACHER_IMAGE_SIZE, patches=False)


def measure_audit(results):
    """Flip one tag, or draw another severity. The dataset's own errors count as false findings."""
    for task in LABEL_COLUMNS:
        (paths, labels), _ = load_coffee(task)
        model = adapt_to_pool(paths)
        for seed in SEEDS:
            rng = np.random.default_rng(seed)
            is_mislabeled = rng.random(len(paths)) < LABEL_NOISE_FRACTION
            change_label = flip_tag if task == "multi-label" else draw_other_severity
            noisy_labels = [
                change_label(label, rng) if is_changed else label
                for label, is_changed in zip(labels, is_mislabeled, strict=True)
            ]
            manifest = write_manifest(create_temporary_directory() / "labels.csv", paths, noisy_labels)
            findings = [
                row for row in twinview.audit(model, manifest, task=task)["findings"] if row["finding"] == "label"
            ]
            indices = np.array([paths.index(row["path"]) for row in findings])
            is_restored = np.array([row["suggested_label"] for row in findings]) == np.array(labels)[indices]
            results.add_row(
                task=task,
                seed=seed,
                images=len(paths),
                errors=int(is_mislabeled.sum()),
                findings=len(findings),
                precision=100 * is_mislabeled[indices].mean(),
                top_20_precision=100 * is_mislabeled[indices[:20]].mean(),
                recall=100 * is_mislabeled[indices].sum() / is_mislabeled.sum(),
                correct_suggestions=100 * is_restored[is_mislabeled[indices]].mean(),
            )


def flip_tag(label, rng):
    """Add or remove one random tag."""
    return format_tags(set(split_tags(label)) ^ {str(rng.choice(LABEL_COLUMNS["multi-label"]))})


def draw_other_severity(label, rng):
    """Replace a severity by one of the other four."""
    return format_value((float(label) + rng.integers(1, 5)) % 5)


def measure_distillation(results):
    """Score a teacher and its briefly trained student on the test images."""
    for task in LABEL_COLUMNS:
        (paths, labels), test_set = load_coffee(task)
        directory = create_temporary_directory()
        manifest = write_manifest(directory / "train.csv", paths[:TEACHER_LABEL_COUNT], labels[:TEACHER_LABEL_COUNT])
        teacher = twinview.finetune(adapt_to_pool(paths), manifest, directory / "teacher", task=task)
        student = twinview.distill(teacher, paths, directory / "student", steps=STUDENT_STEPS)
        test_manifest = write_manifest(directory / "test.csv", *test_set)
        for role, model in (("teacher", teacher), ("student", student)):
            scores = twinview.evaluate(model, test_manifest)
            names = (scores["metric"], "chance", "calibration_error", "coverage", "interval_width", "test_images")
            results.add_row(task=task, model=role, **{name: scores[name] for name in names if name in scores})


if __name__ == "__main__":
    run_parts("task_checks", {"audit": measure_audit, "distill": measure_distillation})

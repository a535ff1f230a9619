"""Compare `distill` with lightly-train on TrashNet: python benchmarks/distill_comparison.py PYTHON

PYTHON is the interpreter of an environment with lightly-train and timm. Both tools distill DINOv2-S into a pretrained
MobileNetV4-S, at the same image size and precision. twinview's student is also scored without its projection layer.
"""

import os
import sys

import torch
from dinov2_baseline import IMAGE_SIZE, MODEL_NAME, FewLabelTask
from harness import (
    ResultFile,
    call_in_subprocess,
    create_image_directory,
    create_temporary_directory,
    get_cpu_precision,
    time_call,
    use_empty_cache,
)

import twinview

STUDENT_NAME = "mobilenetv4_conv_small.e2400_r224_in1k"
# Each tool takes its length in its own unit, so the results report the measured times.
TWINVIEW_BUDGET_SECONDS = 40
LIGHTLY_TRAIN_EPOCHS = 10


def load_student(state_dict):
    """Return the student's architecture with the backbone weights of `state_dict`. Other tensors are ignored."""
    model = twinview.load(STUDENT_NAME, image_size=IMAGE_SIZE)
    model.backbone.load_state_dict({name: state_dict[name] for name in model.backbone.state_dict()})
    return model


def distill_with_twinview(directory):
    """Return the student's run directory."""
    output_directory = create_temporary_directory()
    teacher = twinview.load(MODEL_NAME, image_size=IMAGE_SIZE)
    twinview.distill(
        teacher, directory, output_directory, encoder=STUDENT_NAME, image_size=IMAGE_SIZE, time=TWINVIEW_BUDGET_SECONDS
    )
    return output_directory


def distill_with_lightly_train(directory, interpreter):
    """Return the student, and the seconds that it took."""
    weights_path = create_temporary_directory() / "student.pt"
    os.environ["LIGHTLY_TRAIN_EVENTS_DISABLED"] = "1"  # Its telemetry.
    seconds = call_in_subprocess(
        "lightly_train_baseline",
        "distill_student",
        interpreter,
        directory=directory,
        teacher_name=MODEL_NAME,
        student_name=STUDENT_NAME,
        image_size=IMAGE_SIZE,
        epochs=LIGHTLY_TRAIN_EPOCHS,
        precision=get_cpu_precision(),
        weights_path=weights_path,
    )
    return load_student(torch.load(weights_path)), seconds


def compare_distillation(interpreter):
    results = ResultFile("distill_comparison")
    task = FewLabelTask("trashnet")
    directory = create_image_directory(task.pool_paths)

    def add_scores(name, model, seconds):
        features = task.embed_images(model)
        accuracies = {f"accuracy_at_{count}_labels": task.score_random_labels(features, count) for count in (4, 40)}
        results.add_row(model=name, seconds=seconds, **accuracies)

    use_empty_cache()
    run_directory, seconds = time_call(distill_with_twinview, directory)
    student = twinview.load(run_directory)
    add_scores("pretrained student", twinview.load(STUDENT_NAME, image_size=IMAGE_SIZE), seconds=0)
    add_scores("distill", student, seconds)
    add_scores("distill, backbone alone", load_student(student.backbone.state_dict()), seconds)
    add_scores("lightly-train", *distill_with_lightly_train(directory, interpreter))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    compare_distillation(sys.argv[1])

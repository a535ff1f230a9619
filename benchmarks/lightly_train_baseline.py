"""The baseline of distill_comparison.py. It runs in an environment with lightly-train and timm, without twinview."""

import time
from pathlib import Path

import lightly_train
import timm
import torch

BATCH_SIZE = 64


def distill_student(directory, teacher_name, student_name, image_size, epochs, precision, weights_path):
    """Distill on the images in `directory`, save the student to `weights_path`, and return the seconds taken."""
    start_time = time.perf_counter()
    teacher = timm.create_model(teacher_name, pretrained=True, img_size=image_size)
    student = timm.create_model(student_name, pretrained=True)
    lightly_train.pretrain(
        out=Path(weights_path).with_name("run"),
        data=directory,
        model=student,
        method_args={"teacher": teacher},
        transform_args={"image_size": (image_size, image_size)},
        epochs=epochs,
        batch_size=BATCH_SIZE,
        num_workers=1,
        accelerator="cpu",
        precision="bf16-mixed" if precision == "bf16" else "32-true",
        loggers={"tensorboard": None},
    )
    seconds = time.perf_counter() - start_time
    torch.save(student.state_dict(), weights_path)
    return seconds

"""A multi-label classifier and a regression model, which tests must not modify."""

import zipfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from helpers.tag_and_value_data import write_striped_images, write_task_manifest

import twinview

LABEL_KEYS = {"multi-label": "tags", "regression": "brightness"}


class TaskProject(NamedTuple):
    """A trained model, with its labels and with labels of other images."""

    model_directory: Path
    train_manifest: Path
    test_manifest: Path
    test_rows: list[dict]


@cache
def create_task_project(task, encoder_directory):
    """Train on 48 striped images, once for all tests, and return the project. It is stored beside the encoder."""
    directory = encoder_directory.with_name(task)
    train_rows = write_striped_images(directory / "train", 48)
    test_rows = write_striped_images(directory / "test", 60, seed=1)
    train_manifest = write_task_manifest(directory / "train.csv", train_rows, LABEL_KEYS[task])
    test_manifest = write_task_manifest(directory / "test.csv", test_rows, LABEL_KEYS[task])
    twinview.finetune(encoder_directory, train_manifest, directory / "model", task=task)
    return TaskProject(directory / "model", train_manifest, test_manifest, test_rows)


def write_zip_archive(archive_path, rows):
    """Store the images of `rows` in a zip file, and return its path."""
    with zipfile.ZipFile(archive_path, "w") as archive:
        for row in rows:
            archive.write(row["path"], Path(row["path"]).name)
    return archive_path

"""Decide whether the labels of a `finetune` call are classes, tags or values, and check what depends on that."""

from collections.abc import Mapping
from typing import NamedTuple

from twinview.checkpoint.run_directory import RunDirectory
from twinview.config.types import TaskName
from twinview.data.image_dataset import ImageDataset
from twinview.errors import TwinviewError, format_parameter


class TaskRequest(NamedTuple):
    """What is known about the labels before they are read.

    Attributes:
        name: The task, or None to infer it from the labels.
        classes: The classes or tags of the run that the call resumes or updates, if there is one.
    """

    name: TaskName | None
    classes: list[str] | None


def resolve_task_request(name: TaskName | None, run: RunDirectory) -> TaskRequest:
    """Complete the `task` argument with the task of the run that the call resumes or updates.

    Args:
        name: The argument.
        run: The output directory, which need not exist.

    Returns:
        The request.

    Raises:
        TwinviewError: If the run has another task.
    """
    metadata = run.read_existing_metadata() if run.metadata_path.exists() else None
    if metadata is None or not metadata.is_supervised:
        return TaskRequest(name, None)
    config = metadata.model_config
    if name not in (None, config.task):
        raise TwinviewError(
            f"{run.path} holds a {config.task} model, which {format_parameter('task', name)} cannot update. "
            f"Set {format_parameter('out')} to a new directory."
        )
    return TaskRequest(config.task, config.classes)


def reject_single_label_options(name: TaskName | None, options: Mapping[str, object]) -> None:
    """Check that a run for tags or values has no option that applies only to classes.

    Args:
        name: The task, or None if it is not known yet.
        options: The value of each such option, which is None if it is unset.

    Raises:
        TwinviewError: If one is set.
    """
    if name in (None, "single-label"):
        return
    for option, value in options.items():
        if value is not None:
            raise TwinviewError(
                f"{format_parameter(option, value)} applies only to {format_parameter('task', 'single-label')}, and "
                f"this run's task is {name}. Remove {format_parameter(option)}."
            )


def check_label_variety(train_images: ImageDataset) -> None:
    """Check that there is something to learn from the tags or values. Classes are checked when they are selected.

    Args:
        train_images: The labeled training images.

    Raises:
        TwinviewError: If all have the same label.
    """
    if train_images.task in (None, "single-label") or len(set(train_images.labels)) > 1:
        return
    raise TwinviewError(
        f"Every training image of {train_images.name} has the label {train_images.labels[0]!r}, so there is nothing "
        f"to learn. {format_parameter('task', train_images.task)} needs at least 2 different labels. Label more images."
    )

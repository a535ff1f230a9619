"""Read a dataset's labels for the task that the user or a model settles."""

from twinview.config.types import TaskName
from twinview.data.image_dataset import ImageDataset
from twinview.data.targets import parse_targets
from twinview.models.encoder import Encoder


def parse_task_labels(dataset: ImageDataset, task: TaskName | None, model: Encoder) -> ImageDataset:
    """Read the labels for `task`, or else for the model's task if it can predict them, or else for the inferred one.

    Args:
        dataset: Any dataset.
        task: The user's choice, or None.
        model: Any model. Its classes or tags settle the spelling of the labels.

    Returns:
        The same images, with `task` set.

    Raises:
        TwinviewError: If the labels leave the task in doubt, or are not valid for it.
    """
    if not model.classes or task not in (None, model.task.name):
        return parse_targets(dataset, task).dataset
    parsed_dataset = parse_targets(dataset, model.task.name, model.classes).dataset
    return parsed_dataset if can_predict_labels(model, parsed_dataset) else parse_targets(dataset, task).dataset


def can_predict_labels(model: Encoder, dataset: ImageDataset) -> bool:
    """Check whether a model's predictions can be compared with a dataset's labels.

    Args:
        model: Any model.
        dataset: A result of `parse_task_labels`.

    Returns:
        Whether both have the same task and, unless that is regression, a class or a tag in common.
    """
    if not model.classes or model.task.name != dataset.task:
        return False
    return not model.task.has_classes or not set(dataset.classes).isdisjoint(model.classes)

"""Conversion of Label Studio's task JSON to the records of a manifest."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, TypeAdapter, ValidationError

from twinview.data.codecs.registry import has_image_suffix
from twinview.data.readers.columns import (
    STATUS_COLUMN,
    TASK_COLUMN,
    ColumnSelection,
    create_image_key_error,
    is_label_header,
)
from twinview.data.review_status import UNSURE
from twinview.errors import TwinviewError
from twinview.utils.logging import logger
from twinview.utils.text import format_count

# The types of result that label a whole image. Each stores its value under its own name.
CHOICES_TYPE = "choices"
NUMBER_TYPES = ("number", "rating")
# A message lists at most this many tasks, to stay readable.
MAX_LISTED_TASK_COUNT = 10

Record = dict[str, Any]


class _Result(BaseModel):
    from_name: str = ""
    type: str = ""
    value: dict[str, Any] = {}

    @property
    def is_image_label(self) -> bool:
        """Whether it applies to the whole image. The choices of a region also have coordinates."""
        return self.type in (CHOICES_TYPE, *NUMBER_TYPES) and list(self.value) == [self.type]


class _Annotation(BaseModel):
    result: list[_Result] | None = None
    was_cancelled: bool | None = False
    ground_truth: bool | None = False


class _Task(BaseModel):
    id: int | str | None = None
    data: dict[str, Any]
    annotations: list[_Annotation] | None = Field(None, validation_alias=AliasChoices("annotations", "completions"))
    predictions: list[Any] | None = None


@dataclass
class _Image:
    """The tasks of one image, of which there are several if it was imported more than once."""

    number: int | str
    data: Record
    annotations: list[_Annotation] = field(default_factory=list)
    has_predictions: bool = False


def is_task_list(items: list[Record]) -> bool:
    """Distinguish Label Studio's tasks from the rows of a table.

    Args:
        items: The objects of a JSON file.

    Returns:
        Whether they are tasks.
    """
    return any(isinstance(item.get("data"), dict) for item in items)


def convert_tasks(
    name: str, items: list[Record], columns: ColumnSelection
) -> tuple[dict[int | str, Record], ColumnSelection]:
    """Convert tasks to one record for each image.

    Cancelled annotations and predictions are ignored. An image whose annotations disagree is marked as unsure, unless
    the ones that are marked as ground truth agree.

    Args:
        name: How messages refer to the file.
        items: The tasks.
        columns: The key of `data` that holds the image, and the control or key that holds the label, if named.

    Returns:
        The records by task id, and the columns to read from them.

    Raises:
        TwinviewError: If a task is malformed, or its image cannot be identified.
    """
    tasks = _validate_tasks(name, items)
    image_key = columns.path or _find_image_key(tasks[0].data)
    images = _group_by_image(tasks, image_key)
    type_by_control = {
        result.from_name: result.type
        for image in images
        for annotation in image.annotations
        for result in annotation.result or ()
        if result.is_image_label
    }
    records = {image.number: _create_record(image, image_key) for image in images}
    if columns.ignores_labels:
        return records, replace(columns, path=image_key)

    _warn_about_missing_labels(name, images, has_labels=bool(type_by_control))
    control = _select_control(type_by_control, columns)
    if control:
        _add_labels(name, images, records, control, type_by_control[control])
        return records, replace(columns, path=image_key, labels=())
    if not columns.labels:  # A label in `data` was imported with the task, so it is no annotation.
        records = {
            number: {key: value for key, value in record.items() if not is_label_header(key)}
            for number, record in records.items()
        }
    # The controls become empty columns, so that a message lists them among the choices of `label_column`.
    records = {number: dict.fromkeys(type_by_control) | record for number, record in records.items()}
    return records, replace(columns, path=image_key)


def _validate_tasks(name: str, items: list[Record]) -> list[_Task]:
    try:
        return TypeAdapter(list[_Task]).validate_python(items)
    except ValidationError as error:
        index, *keys = error.errors()[0]["loc"]
        raise TwinviewError(
            f"{name}: the task at index {index} has an invalid {'.'.join(map(str, keys))}: "
            f"{error.errors()[0]['msg']}. Export the project from Label Studio as JSON."
        ) from error


def _find_image_key(data: Record) -> str:
    if "image" in data:
        return "image"
    keys = [key for key, value in data.items() if isinstance(value, str) and has_image_suffix(value)] or list(data)
    if len(keys) != 1:
        raise create_image_key_error(keys)
    return keys[0]


def _get_reference(data: Record, image_key: str) -> Any:
    """Get a task's image. If twinview embedded a preview, because a browser cannot open the image, `path` names it."""
    reference = data.get(image_key)
    return data.get("path") if isinstance(reference, str) and reference.startswith("data:") else reference


def _group_by_image(tasks: list[_Task], image_key: str) -> list[_Image]:
    # The exports of several projects may have been concatenated, in which case an id does not identify a task.
    has_unique_ids = len({task.id for task in tasks} - {None}) == len(tasks)
    images: dict[str, _Image] = {}
    for position, task in enumerate(tasks, start=1):
        number = task.id if has_unique_ids and task.id is not None else position
        image = images.setdefault(str(_get_reference(task.data, image_key)), _Image(number, task.data))
        image.annotations += [annotation for annotation in task.annotations or () if not annotation.was_cancelled]
        image.has_predictions |= bool(task.predictions)
    return list(images.values())


def _create_record(image: _Image, image_key: str) -> Record:
    record = {key: value for key, value in image.data.items() if key != "path"}
    if image_key in image.data:
        record[image_key] = _get_reference(image.data, image_key)
    return record


def _select_control(type_by_control: Mapping[str, str], columns: ColumnSelection) -> str | None:
    """Select the named control, or else the only one, or else the one named `label`."""
    if columns.labels:
        return columns.labels[0] if len(columns.labels) == 1 and columns.labels[0] in type_by_control else None
    candidates = list(type_by_control) if len(type_by_control) == 1 else list(filter(is_label_header, type_by_control))
    return candidates[0] if len(candidates) == 1 else None


def _add_labels(
    name: str, images: list[_Image], records: dict[int | str, Record], control: str, result_type: str
) -> None:
    """Set the label, task and status of each record."""
    values_by_number = {image.number: _list_values(image, control, result_type) for image in images}
    task = "regression"
    if result_type == CHOICES_TYPE:
        has_several = any(len(value) > 1 for values in values_by_number.values() for value in values)
        # An export does not say whether its control allowed several choices, but twinview's tasks do.
        is_declared = is_label_header(control) and any(image.data.get(TASK_COLUMN) == "multi-label" for image in images)
        task = "multi-label" if has_several or is_declared else "single-label"
    conflicts = []
    for number, values in values_by_number.items():
        if len(values) > 1 and task == "single-label":  # An annotation without a class contradicts no other.
            values = [value for value in values if value]
        record = {key: value for key, value in records[number].items() if not is_label_header(key)}
        records[number] = record | {"label": values[0] if len(values) == 1 else None, TASK_COLUMN: task}
        if len(values) > 1:
            conflicts.append(str(number))
            records[number][STATUS_COLUMN] = UNSURE
    if conflicts:
        logger.warning(
            f"Treating {format_count(len(conflicts), 'image')} of {name} as unlabeled, because their annotations "
            f"disagree, such as in task {', '.join(conflicts[:MAX_LISTED_TASK_COUNT])}. In Label Studio, delete the "
            "wrong annotation or mark the right one as ground truth."
        )


def _list_values(image: _Image, control: str, result_type: str) -> list[Any]:
    """List the distinct values of an image's annotations. One without a result for `control` has no choices."""
    annotations = [annotation for annotation in image.annotations if annotation.ground_truth] or image.annotations
    values = []
    for annotation in annotations:
        results = [result for result in annotation.result or () if result.from_name == control]
        value = next((result.value.get(result_type) for result in results if result.is_image_label), None)
        if result_type == CHOICES_TYPE:
            value = sorted(value or (), key=json.dumps) if not isinstance(value, str) else [value]
        if value is not None and value not in values:
            values.append(value)
    return values


def _warn_about_missing_labels(name: str, images: list[_Image], has_labels: bool) -> None:
    if count := sum(image.has_predictions and not image.annotations for image in images):
        logger.warning(
            f"Treating {format_count(count, 'image')} of {name} as unlabeled: a prediction is not ground truth. "
            "Submit an annotation for each in Label Studio."
        )
    if not has_labels and any(annotation.result for image in images for annotation in image.annotations):
        logger.warning(
            f"Ignoring the annotations in {name}: only choices, numbers and ratings of whole images are read."
        )

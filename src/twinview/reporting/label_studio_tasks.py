"""Task files for Label Studio, each with the labeling config that matches it."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np

from twinview.config.types import TaskName
from twinview.data.codecs.registry import get_suffix
from twinview.data.failures import warn_about_failures
from twinview.data.image_dataset import ImageDataset
from twinview.data.label_format import split_tags
from twinview.data.readers.columns import TASK_COLUMN
from twinview.data.readers.label_studio_paths import DOCUMENT_ROOT_VARIABLE, LOCAL_FILES_URL
from twinview.data.storage.files import describe_error
from twinview.data.storage.locations import format_location
from twinview.data.writers import describe_source
from twinview.errors import TwinviewError, format_parameter
from twinview.reporting.thumbnails import create_thumbnail, encode_data_url
from twinview.utils.logging import logger
from twinview.utils.output_file import OutputFile
from twinview.utils.typing import Array

TASK_FILE_SUFFIX = ".json"
IMAGE_NAME = "image"
CONTROL_NAME = "label"
# Label Studio rejects a control without choices.
PLACEHOLDER_CHOICE = "NAME"
# The formats that every browser shows. Any other image is embedded in its task as a JPEG preview.
BROWSER_SUFFIXES = (".jpg", ".jpeg", ".png", ".gif", ".bmp", ".webp")
MAX_PREVIEW_SIZE = 512  # The longest edge in pixels.
# A preview of more than 8 bits spans these percentiles of its own values.
PREVIEW_PERCENTILES = (0.1, 99.9)

# A label, spelled as in `label_format`, and the model's confidence in it.
type Prediction = tuple[str, float | None]


def write_label_studio_tasks(
    output: OutputFile,
    dataset: ImageDataset,
    task: TaskName,
    names: Sequence[str],
    predictions: Sequence[Prediction] | None = None,
) -> Path:
    """Write one task for each image, and beside them the labeling config. `load_dataset` reads their export back.

    Args:
        output: The task file. The config has the same name with the extension .xml.
        dataset: The images. A label becomes an annotation, or a prediction if it came from a model or a cluster.
        task: Selects the control: single or multiple choices, or a number.
        names: The classes or tags to offer. Those of `dataset` are added.
        predictions: A prediction for each image, which is written in place of its label.

    Returns:
        The path of the config.

    Raises:
        TwinviewError: If the images are in memory, or the config must not be replaced.
    """
    if dataset.is_in_memory:
        raise TwinviewError(
            f"Label Studio's tasks refer to files, but {dataset.name} is in memory. "
            f"Save the images, and pass their directory as {format_parameter('data')}."
        )
    config_output = OutputFile(output.path.with_suffix(".xml"), output.overwrite)
    choices = list(dict.fromkeys([*names, *(dataset.classes if predictions is None else ())]))
    local_paths = _find_local_paths(dataset)
    # The server only accepts a storage directory that is below its document root, and not the root itself.
    storage_directory = Path(os.path.commonpath([path.parent for path in local_paths.values()] or [Path.cwd()]))
    inferred_paths = dataset.inferred_label_paths

    tasks = []
    for index, data in _iterate_task_data(dataset, local_paths, storage_directory.parent):
        item: dict[str, Any] = {"data": data | {TASK_COLUMN: task}}
        label, score = predictions[index] if predictions is not None else (dataset.labels[index], None)
        if label is not None and (predictions is not None or dataset.paths[index] in inferred_paths):
            prediction = {"model_version": "twinview", "result": _format_result(label, task)}
            item["predictions"] = [prediction if score is None else prediction | {"score": float(score)}]
        elif label is not None:
            item["annotations"] = [{"result": _format_result(label, task)}]
        tasks.append(json.dumps(item))
    output.write_bytes(("[\n" + ",\n".join(tasks) + "\n]\n").encode())
    config_output.write_bytes(_format_config(task, choices))

    logger.info(f"In Label Studio, use {config_output.path} as the labeling config, and import {output.path}.")
    if local_paths:
        logger.info(
            f"Start it with LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true and {DOCUMENT_ROOT_VARIABLE}="
            f"{storage_directory.parent}, and add {storage_directory} as a Local files storage, without syncing it."
        )
    if task != "regression" and not choices:
        logger.warning(
            f"No classes are known yet. In {config_output.path}, replace the choice {PLACEHOLDER_CHOICE} with yours."
        )
    return config_output.path


def _find_local_paths(dataset: ImageDataset) -> dict[int, Path]:
    """Find the images that Label Studio can serve as they are, by index."""
    paths = {index: Path(dataset.get_location(index)) for index in range(len(dataset))}
    return {index: path for index, path in paths.items() if _is_browser_format(path.name) and path.is_file()}


def _is_browser_format(name: str) -> bool:
    return get_suffix(name) in BROWSER_SUFFIXES


def _iterate_task_data(
    dataset: ImageDataset, local_paths: dict[int, Path], document_root: Path
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the index and `data` of each readable image. Its keys are columns of a manifest, and survive an export."""
    origin = describe_source(dataset, base_directory=None)
    previews = dataset.read_images(index for index in range(len(dataset)) if index not in local_paths)
    failures = {}
    for index, path in enumerate(dataset.paths):
        if index in local_paths:
            relative_path = local_paths[index].relative_to(document_root).as_posix()
            url = LOCAL_FILES_URL + quote(os.fsencode(relative_path))
            data = {IMAGE_NAME: url, "document_root": document_root.as_posix()}
        elif isinstance(image := next(previews), Exception):
            failures[path] = describe_error(image)
            continue
        else:
            data = {
                IMAGE_NAME: _encode_preview(image.pixels),
                "path": format_location(dataset.get_location(index), None),
            }
        annotations = {"split": dataset.splits[index], "group": dataset.groups[index]}
        yield index, data | {key: value for key, value in annotations.items() if value} | origin
    warn_about_failures(failures)


def _encode_preview(pixels: Array) -> str:
    """Encode pixels of shape (H, W, C) as a data URL."""
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(np.float32))
        low, high = np.percentile(pixels, PREVIEW_PERCENTILES)
        pixels = (pixels - low) / ((high - low) or 1)
    height, width, _ = pixels.shape
    scale = min(1, MAX_PREVIEW_SIZE / max(width, height))
    return encode_data_url(create_thumbnail(pixels, math.ceil(scale * width), math.ceil(scale * height)))


def _format_result(label: str, task: TaskName) -> list[dict[str, Any]]:
    """Format the `result` of an annotation or prediction. It is empty for an image without tags, as in the editor."""
    value: dict[str, Any]
    if task == "regression":
        value = {"number": float(label)}
    else:
        value = {"choices": split_tags(label) if task == "multi-label" else [label]}
    ((result_type, content),) = value.items()
    if content == []:
        return []
    return [{"from_name": CONTROL_NAME, "to_name": IMAGE_NAME, "type": result_type, "value": value}]


def _format_config(task: TaskName, choices: Sequence[str]) -> bytes:
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name=IMAGE_NAME, value=f"${IMAGE_NAME}", zoom="true")
    attributes = {"name": CONTROL_NAME, "toName": IMAGE_NAME}
    if task == "regression":
        ElementTree.SubElement(view, "Number", attributes)
    else:
        mode = "multiple" if task == "multi-label" else "single"
        control = ElementTree.SubElement(view, "Choices", attributes, choice=mode)
        for name in choices or [PLACEHOLDER_CHOICE]:
            # In a value, $NAME would be read from the task's data. An alias is stored in the result as it is.
            alias = {"alias": name} if "$" in name else {}
            ElementTree.SubElement(control, "Choice", alias, value=name.replace("$", "\N{FULLWIDTH DOLLAR SIGN}"))
    ElementTree.indent(view)
    return (ElementTree.tostring(view, encoding="unicode") + "\n").encode(errors="backslashreplace")

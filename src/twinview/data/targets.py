"""The typed targets of a dataset: class indices, tag indicators or numbers, depending on the task."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from twinview.config.types import TaskName
from twinview.data.class_names import are_continuous_values, find_unconfirmable_names
from twinview.data.image_dataset import ImageDataset
from twinview.data.label_format import NO_TAGS, LabelCell, RawLabels, format_tags, split_tags
from twinview.data.readers.indicator_columns import parse_indicator
from twinview.data.readers.label_parsing import Labels, match_class_spellings
from twinview.data.readers.number_parsing import parse_numbers
from twinview.data.readers.tag_parsing import are_tag_sets, parse_tags
from twinview.errors import TwinviewError, format_parameter
from twinview.utils.csv_io import RowLocations
from twinview.utils.logging import logger
from twinview.utils.text import format_count
from twinview.utils.typing import Array


@dataclass(frozen=True)
class Targets:
    """The labels of a dataset, read for one task.

    Attributes:
        task: The given or inferred task.
        dataset: The same images, with `task` set and the labels spelled as in `label_format`.
        names: The classes or tags in index order. Empty for regression.
    """

    task: TaskName
    dataset: ImageDataset
    names: list[str]

    @property
    def is_labeled(self) -> Array:
        """The mask (N,) of the images that have a label. An image with `NO_TAGS` has one."""
        return np.array([label is not None for label in self.dataset.labels], bool)

    @property
    def unknown_names(self) -> list[str]:
        """The classes or tags that occur in the labels but not in `names`."""
        return [name for name in self.dataset.classes if name not in self.names]

    @property
    def values(self) -> Array:
        """Class indices (N,), tag indicators (N, K) or numbers (N,). An unlabeled image has -1, or else NaN."""
        labels = self.dataset.labels
        if self.task == "single-label":
            return self.dataset.encode_labels(self.names)
        if self.task == "regression":
            return np.array([np.nan if label is None else float(label) for label in labels], np.float64)
        rows = {label: np.isin(self.names, split_tags(label)) for label in set(labels) if label is not None}
        indicators = np.full((len(labels), len(self.names)), np.nan, np.float32)
        for index, label in enumerate(labels):
            if label is not None:
                indicators[index] = rows[label]
        return indicators


def parse_targets(dataset: ImageDataset, task: TaskName | None = None, names: Sequence[str] | None = None) -> Targets:
    """Read a dataset's labels as classes, tags or numbers.

    Args:
        dataset: Any dataset. If its `task` is already the requested one, its labels are not parsed again.
        task: The task, or None to infer it. A dataset without labels is then single-label.
        names: The classes or tags of an existing model. Defaults to those that occur in the labels.

    Returns:
        The targets.

    Raises:
        TwinviewError: If `task` is None and the labels leave a doubt, or if they are not valid for the task.
    """
    raw_labels = dataset.raw_labels or RawLabels({})
    if dataset.label_error not in (None, raw_labels.class_error):
        raise TwinviewError(dataset.label_error)
    task = task or infer_task(dataset)
    if task is None and dataset.label_error:
        raise TwinviewError(
            f"{dataset.label_error} To state what the labels are, set {format_parameter('task')} to single-label "
            "(one class for each image), multi-label (any number of tags) or regression (a number)."
        )
    task = task or "single-label"
    if task != dataset.task:
        if task == "single-label":
            labels = _parse_classes(dataset, names)
        elif task == "multi-label":
            labels = _parse_tag_sets(dataset, raw_labels, names or ())
        else:
            labels = _parse_values(dataset, raw_labels)
        dataset = replace(dataset, labels=labels, task=task, label_error=None, raw_labels=None)
    return Targets(task, dataset, dataset.classes if names is None or task == "regression" else list(names))


def infer_task(dataset: ImageDataset) -> TaskName | None:
    """Infer the task from the labels. Labels that are valid classes, such as integer ids, are classes.

    Args:
        dataset: Any dataset.

    Returns:
        The task, or None if there are no labels or they leave a doubt.
    """
    raw_labels = dataset.raw_labels or RawLabels({})
    if declared_task := dataset.task or raw_labels.declared_task:
        return declared_task
    if dataset.label_error is None:
        return "single-label" if any(dataset.labels) else None
    text_counts = Counter(cell.text for cell in raw_labels.cells.values())
    if are_continuous_values(set(filter(None, dataset.labels))):
        return "regression"
    return "multi-label" if are_tag_sets(text_counts) else None


def _parse_classes(dataset: ImageDataset, known_classes: Sequence[str] | None) -> Labels:
    """Confirm labels that might not be classes: by the model's classes if there are any, and else by the task."""
    labels = match_class_spellings(dataset.labels, known_classes or ())
    if dataset.label_error:
        names = set(filter(None, labels))
        is_rejected = names.difference(known_classes) if known_classes else find_unconfirmable_names(names)
        has_empty_row = any(cell and cell.text in ("[]", NO_TAGS) for cell in _list_cells(dataset))
        if is_rejected or has_empty_row:
            raise TwinviewError(dataset.label_error)
    return labels


def _parse_tag_sets(dataset: ImageDataset, raw_labels: RawLabels, known_tags: Sequence[str]) -> Labels:
    cells = _list_cells(dataset)
    if tag := raw_labels.single_tag:
        return [format_tags([tag] if parse_indicator(cell.text) else []) if cell else None for cell in cells]
    splits_words = raw_labels.declared_task is None  # A file that states its task may have tags such as "hot dog".
    label_by_text = parse_tags(dataset.name, list(filter(None, cells)), known_tags, splits_words=splits_words)
    labels = [label_by_text[cell.text] if cell else None for cell in cells]
    empty_count = sum(
        cell is None and path not in dataset.unsure_labels for path, cell in zip(dataset.paths, cells, strict=True)
    )
    if 0 < empty_count < len(cells) and NO_TAGS not in labels and dataset.has_manifest_labels:
        logger.warning(
            f"Treating {format_count(empty_count, 'image')} with an empty label in {dataset.name} as unlabeled. "
            f"For an image that has no tag, write {NO_TAGS}."
        )
    return labels


def _parse_values(dataset: ImageDataset, raw_labels: RawLabels) -> Labels:
    cells = _list_cells(dataset)
    has_fill_values = raw_labels.declared_task != "regression"
    label_by_text = parse_numbers(list(filter(None, cells)), has_fill_values=has_fill_values)
    return [label_by_text[cell.text] if cell else None for cell in cells]


def _list_cells(dataset: ImageDataset) -> list[LabelCell | None]:
    """List each image's cell. A label that comes from no table, such as a directory's name, counts as one."""
    cells = dataset.raw_labels.cells if dataset.raw_labels else {}
    locations = RowLocations(dataset.name, dataset.paths, "image")
    return [
        cells.get(path) or (LabelCell(label, locations, index) if label else None)
        for index, (path, label) in enumerate(zip(dataset.paths, dataset.labels, strict=True))
    ]

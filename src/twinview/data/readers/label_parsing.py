"""Conversion of label cells to class names. `tag_parsing` and `number_parsing` read them for the other tasks."""

import ast
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from twinview.config.types import TaskName
from twinview.data.class_names import (
    INTEGER_PATTERN,
    MISSING_VALUE_PATTERN,
    NUMBER_PATTERN,
    are_measurements,
    find_multi_label_names,
    find_unconfirmable_names,
    find_unlabeled_markers,
    format_classes_hint,
)
from twinview.data.image_dataset import ImageDataset
from twinview.data.label_format import ColumnCells, RawLabels
from twinview.errors import TwinviewError, format_parameter
from twinview.utils.csv_io import RowLocations
from twinview.utils.logging import logger
from twinview.utils.text import format_count

# One label for each image, with None for an unlabeled image.
Labels = list[str | None]

MULTI_LABEL_ADVICE = "An image has one class: select one, empty the cell, or give the combination its own class name."
# The brackets of a list, tuple or set whose items have no quotes, as in [cat, dog].
BRACKETED_NAMES_PATTERN = re.compile(r"\[([^\[\]{}'\"]*)\]|\{([^\[\]{}'\":]*)\}")
# NumPy prints an array without commas, and Python would join its adjacent strings.
ADJACENT_QUOTES_PATTERN = re.compile(r"(?<=[^\s,\[]')\s+(?='[^,\]])")
INDICATOR_VECTOR_PATTERN = re.compile(r"\[([01](\.0*)?|True|False)(,? ([01](\.0*)?|True|False))+\]", re.IGNORECASE)


def assign_labels(dataset: ImageDataset, values: Sequence[Any], locations: RowLocations | None = None) -> ImageDataset:
    """Label the images of a source that is not a table, by the rules for a manifest's label column.

    Args:
        dataset: The images, with their final paths.
        values: Each image's text, number or list of tags, or None.
        locations: The values' positions, for messages. Defaults to the images' paths.

    Returns:
        The same images with their labels. A fault in those raises no error here, but sets `label_error`.
    """
    locations = locations or RowLocations(dataset.name, dataset.paths, "image")
    cells = normalize_cells(list(map(format_cell, values)))
    try:
        return assign_label_cells(dataset, locations, cells)
    except TwinviewError as error:
        return replace(dataset, labels=cells, label_error=str(error))


def assign_label_cells(
    dataset: ImageDataset, locations: RowLocations, cells: Labels, declared_task: TaskName | None = None
) -> ImageDataset:
    """Read the cells of a label column as classes, and keep them for `parse_targets`.

    Args:
        dataset: The images, with their final paths.
        locations: The rows' positions, for messages.
        cells: Each row's text, or None for an empty cell.
        declared_task: The task that the source states, if any.

    Returns:
        The same images with their labels, and a `label_error` if those cannot be used as classes.

    Raises:
        TwinviewError: If two labels differ only in letter case.
    """
    cells = _convert_indicator_vectors(cells)
    normalized_cells = {cell: _normalize_label(cell) for cell in set(cells) if cell}
    labels = [normalized_cells[cell] if cell else None for cell in cells]
    names = set(filter(None, labels))
    markers = _find_missing_values(names) | find_unlabeled_markers(names)
    if declared_task == "regression":
        markers = {name for name in markers if not NUMBER_PATTERN.fullmatch(name)}
    labels = unify_spellings(locations.source_name, remove_markers(locations.source_name, labels, markers), "label")
    class_error = _describe_invalid_classes(locations, labels, declared_task)
    return attach_labels(dataset, labels, locations, cells, class_error, declared_task)


def assign_class_names(dataset: ImageDataset, locations: RowLocations, cells: Labels) -> ImageDataset:
    """Label images with class names that their source declares, so that none is taken for a marker or a number.

    Args:
        dataset: The images, with their final paths.
        locations: The rows' positions, for messages.
        cells: Each row's class name, a JSON list of them, or None.

    Returns:
        The same images with their labels. Lists are tags, unless every list has one item.
    """
    lists = [parse_collection(cell) for cell in set(cells) if cell]
    if not lists or None in lists:
        return attach_labels(dataset, cells, locations, cells, class_error=None)
    has_one_class = all(len(items or ()) == 1 for items in lists)
    return assign_label_cells(dataset, locations, cells, "single-label" if has_one_class else "multi-label")


def attach_labels(
    dataset: ImageDataset,
    labels: Labels,
    locations: RowLocations,
    cells: Labels,
    class_error: str | None,
    declared_task: TaskName | None = None,
) -> ImageDataset:
    """Store parsed labels together with their cells.

    Args:
        dataset: The images, with their final paths.
        labels: Each image's label, read as a class.
        locations: The rows' positions, for messages.
        cells: Each row's text, or None for an empty cell.
        class_error: Why the labels cannot be used as classes, if there is a reason.
        declared_task: The task that the source states, if any.

    Returns:
        The same images with their labels.
    """
    raw_labels = RawLabels(ColumnCells(dataset.paths, cells, locations), declared_task, class_error)
    return replace(dataset, labels=labels, label_error=class_error, raw_labels=raw_labels)


def format_cell(value: Any) -> str:
    """Convert a typed value to the text that a CSV file would hold.

    Args:
        value: A scalar, a collection, or an array or tensor of either.

    Returns:
        The text, which is empty for None and NaN, and JSON for a collection.
    """
    if isinstance(value, str):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple | Mapping):
        return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def normalize_cells(cells: Sequence[str]) -> Labels:
    """Strip whitespace and apply Unicode normalization.

    Args:
        cells: The cells of one column.

    Returns:
        Each cell's text, or None if it is empty.
    """
    return [unicodedata.normalize("NFC", cell.strip()) or None for cell in cells]


def parse_collection(text: str) -> list[str] | None:
    """Parse a list of names, as JSON, Python, NumPy or Label Studio's CSV export spells it.

    Args:
        text: A cell, such as `["cat", "dog"]`, `[cat, dog]` or `{"choices": ["cat"]}`.

    Returns:
        The items as text, or None if `text` is not a flat collection.
    """
    if not text.startswith(("[", "{", "(")):
        return None
    if match := BRACKETED_NAMES_PATTERN.fullmatch(text):
        return [item.strip() for item in (match[1] or match[2] or "").split(",") if item.strip()]
    try:
        value = json.loads(text)
    except ValueError:
        try:
            value = ast.literal_eval(ADJACENT_QUOTES_PATTERN.sub(",", text))
        except ValueError, SyntaxError, TypeError:
            return None
    if isinstance(value, dict) and list(value) == ["choices"]:
        value = [value["choices"]] if isinstance(value["choices"], str) else value["choices"]
    if not isinstance(value, list | tuple | set) or not all(isinstance(item, str | int | float) for item in value):
        return None
    return [unicodedata.normalize("NFC", str(item).strip()) for item in value]


def parse_added_labels(source_name: str, labels: Labels, classes: Collection[str]) -> Labels:
    """Apply the rules that depend on the whole set of class names to labels that are added to a classifier.

    Args:
        source_name: How messages refer to the source of the labels.
        labels: The added labels.
        classes: The classifier's existing classes, which are never rejected.

    Returns:
        The labels, with None in place of each marker for a missing label.

    Raises:
        TwinviewError: If a new label combines several classes, or is a class with a question mark.
    """
    names = {*classes, *filter(None, labels)}
    markers = find_unlabeled_markers(names).difference(classes)
    if multi_label_names := find_multi_label_names(names - markers).difference(classes):
        raise TwinviewError(
            f"{source_name}: given the classifier's classes, {min(multi_label_names)!r} looks like several labels or "
            f"an uncertain one. {MULTI_LABEL_ADVICE}"
        )
    return remove_markers(source_name, labels, markers)


def remove_markers(source_name: str, labels: Labels, markers: set[str]) -> Labels:
    """Remove the labels that stand for a missing label, with a warning.

    Args:
        source_name: How the warning refers to the source of the labels.
        labels: Each image's label.
        markers: The labels to remove.

    Returns:
        The labels, with None in place of each marker.
    """
    if row_count := sum(label in markers for label in labels):
        logger.warning(
            f"Treating {format_count(row_count, 'row')} of {source_name} as unlabeled: {', '.join(sorted(markers))}."
        )
    return [None if label in markers else label for label in labels]


def unify_spellings(source_name: str, values: list[str | None], column: str) -> list[str | None]:
    """Give equal integers one spelling, since spreadsheets and pandas rewrite `1` as `1.0`.

    Args:
        source_name: How messages refer to the source of the values.
        values: Each image's label or group.
        column: What the values are, for messages: "label" or "group".

    Returns:
        The values, with each integer in the shortest spelling that occurs.

    Raises:
        TwinviewError: If two values differ only in letter case.
    """
    names = list(dict.fromkeys(filter(None, values)))
    _reject_case_variants(source_name, names, column)
    integer_by_name = {name: match[1] for name in names if (match := INTEGER_PATTERN.fullmatch(name))}
    # A later entry replaces an earlier one, so the shortest spelling remains.
    spelling_by_integer = {integer_by_name[name]: name for name in sorted(integer_by_name, key=len, reverse=True)}
    return [spelling_by_integer[integer_by_name[value]] if value in integer_by_name else value for value in values]


def match_class_spellings(labels: Labels, classes: Collection[str]) -> Labels:
    """Spell integer labels as a model does, since pandas writes `1` as `1.0` in a column with a missing value.

    Args:
        labels: Each image's label.
        classes: The model's classes.

    Returns:
        The labels, with each integer replaced by the class of the same value, if there is one.
    """
    class_by_integer = {match[1]: name for name in classes if (match := INTEGER_PATTERN.fullmatch(name))}
    replacements: dict[str | None, str] = {
        label: class_by_integer.get(match[1], label)
        for label in set(filter(None, labels)).difference(classes)
        if (match := INTEGER_PATTERN.fullmatch(label))
    }
    return [replacements.get(label, label) for label in labels]


def _reject_case_variants(source_name: str, names: list[str], column: str) -> None:
    first_spellings: dict[str, str] = {}
    for name in names:
        if len(name) == 1:  # In character recognition, `a` and `A` are different classes.
            continue
        first_spelling = first_spellings.setdefault(name.casefold(), name)
        if first_spelling != name:
            raise TwinviewError(
                f"{source_name}: the {column}s {first_spelling!r} and {name!r} differ only in letter case. "
                f"Use one spelling if they are the same {column}, and otherwise rename one."
            )


def _find_missing_values(names: set[str]) -> set[str]:
    missing_values = set(filter(MISSING_VALUE_PATTERN.fullmatch, names))
    # If other punctuation marks are classes, as in character recognition, then so are these two.
    if any(len(name) == 1 and not name.isalnum() for name in names - missing_values):
        missing_values -= {"?", "-"}
    return missing_values


def _convert_indicator_vectors(cells: Labels) -> Labels:
    """If every cell is a vector of 0 and 1 of one length, such as [0, 1, 1], list the indices of its ones instead."""
    texts = set(filter(None, cells))
    if not all(map(INDICATOR_VECTOR_PATTERN.fullmatch, texts)):
        return cells
    vectors = {text: [item[0] in "1Tt" for item in text[1:].split()] for text in texts}
    if len(set(map(len, vectors.values()))) > 1:
        return cells
    lists = {text: str([index for index, is_set in enumerate(vector) if is_set]) for text, vector in vectors.items()}
    return [cell and lists[cell] for cell in cells]


def _describe_invalid_classes(locations: RowLocations, labels: Labels, declared_task: TaskName | None) -> str | None:
    """Return an error message if the labels are measurements, or if a row has several labels."""
    if declared_task not in (None, "single-label"):
        return f"The labels in {locations.source_name} are for a {declared_task} task, so they are not classes."
    label_counts = Counter(filter(None, labels))
    if declared_task is None and are_measurements(label_counts):
        examples = ", ".join(list(label_counts)[:3])
        return (
            f"The {label_counts.total():,} labels in {locations.source_name} have {len(label_counts):,} distinct "
            f"values, such as {examples}, which look like measurements and not classes. "
            f"Bin them, or select another column with {format_parameter('label_column')}. {format_classes_hint()}"
        )
    multi_label_names = (find_unconfirmable_names if declared_task else find_multi_label_names)(label_counts)
    for index, label in enumerate(labels):
        if label in multi_label_names:
            return (
                f"{locations.describe_row(index)}: {label!r} looks like several labels or an uncertain one. "
                f"{MULTI_LABEL_ADVICE} {format_classes_hint()}"
            )
    return None


def _normalize_label(text: str) -> str | None:
    """Remove NUL padding, spell a number in ASCII, and unwrap a single tag."""
    text = text.rstrip("\0")
    ascii_text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    if NUMBER_PATTERN.fullmatch(ascii_text):
        return ascii_text
    items = parse_collection(text)
    if items is not None and len(items) <= 1:
        return "".join(items) or None
    return text or None

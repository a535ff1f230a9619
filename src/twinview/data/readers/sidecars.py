"""WebDataset annotations: the `.cls` and `.json` members that share a name with an image."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

from twinview.data.failures import warn_about_failures
from twinview.data.image_dataset import RESOLVE_BATCH_SIZE, ImageDataset
from twinview.data.readers.columns import ColumnSelection, MissingColumnError, format_columns
from twinview.data.readers.label_parsing import format_cell
from twinview.data.readers.table import annotate_images, build_table, list_images, validate_group_splits
from twinview.data.storage.files import describe_error
from twinview.data.storage.locations import join_all_paths
from twinview.data.storage.resolver import read_files, resolve_files
from twinview.errors import TwinviewError, format_parameter

# The column that holds the text of the `.cls` members.
CLASS_COLUMN = "cls"
PATH_COLUMN = "path"
# A key of a `.json` member is kept if it has one of these roles. Others, such as captions, would fill the memory.
RETAINED_ROLES = {"label", "split", "group"}

# For each sidecar suffix, the sidecar of each image that has one, by the image's index.
type Sidecars = dict[str, dict[int, str]]


def find_sidecars(image_paths: Sequence[str], other_paths: Sequence[str], suffixes: Sequence[str]) -> Sidecars:
    """Match images to the members with the same name up to the last dot or, as WebDataset does, up to the first.

    Args:
        image_paths: The images.
        other_paths: The other members.
        suffixes: The suffixes to look for, of `.json` and `.cls`.

    Returns:
        The sidecars of each suffix that has any.
    """
    sidecars: Sidecars = {}
    for suffix in suffixes:
        candidates = {path for path in other_paths if path.endswith(suffix)}
        matches = {}
        for index, path in enumerate(image_paths if candidates else ()):
            sidecar = path.rpartition(".")[0] + suffix
            if sidecar not in candidates:
                sidecar = path[: path.find(".", path.rfind("/") + 1)] + suffix
            if sidecar in candidates:
                matches[index] = sidecar
        if matches:
            sidecars[suffix] = matches
    return sidecars


def apply_sidecars(dataset: ImageDataset, sidecars: Sidecars, columns: ColumnSelection) -> ImageDataset:
    """Override the annotations that directory names imply with those in sidecars, by the rules for a manifest.

    Args:
        dataset: The images.
        sidecars: The result of `find_sidecars` for them.
        columns: The label columns that the user named, which are keys of the `.json` members.

    Returns:
        The same images. A corrupt sidecar is listed in `excluded_files`, and its image has no label from it.

    Raises:
        TwinviewError: If a label column is named, and no sidecar has it or the annotations are invalid.
    """
    # `.cls` members take precedence over a label key, which may hold the same class under another name.
    selection = replace(columns, labels=(CLASS_COLUMN,)) if ".cls" in sidecars and not columns.labels else columns
    cells_by_key, all_keys, failures = _read_sidecars(dataset, sidecars, selection)
    warn_about_failures(failures, "unreadable annotation")
    dataset = replace(dataset, excluded_files={**dataset.excluded_files, **failures})
    if missing_names := [name for name in columns.labels if name.lower() not in map(str.lower, cells_by_key)]:
        raise MissingColumnError(
            f"{format_parameter('label_column', missing_names[0])} is not a key of the annotations in {dataset.name}, "
            f"whose keys are {format_columns(all_keys)}."
        )
    try:
        dataset = _apply_cells(dataset, cells_by_key, selection)
    except TwinviewError as error:
        if columns.labels:
            raise
        return replace(dataset, label_error=str(error))
    if any(dataset.labels) or dataset.label_error or not all_keys:
        return dataset
    label_error = (
        f"The annotations in {dataset.name} have no key named label. If one of {format_columns(all_keys)} holds the "
        f"labels, select it with {format_parameter('label_column')}."
    )
    return replace(dataset, label_error=label_error)


def _is_retained_key(key: str, columns: ColumnSelection) -> bool:
    if key.lower() in map(str.lower, columns.labels):
        return True
    if key.lower() == PATH_COLUMN:
        return False
    selection = ColumnSelection(PATH_COLUMN, ignores_labels=columns.ignores_labels or bool(columns.labels))
    return not RETAINED_ROLES.isdisjoint(selection.assign_roles("", [PATH_COLUMN, key]))


def _read_sidecars(
    dataset: ImageDataset, sidecars: Sidecars, columns: ColumnSelection
) -> tuple[dict[str, list[str]], list[str], dict[str, str]]:
    """Return the cells (N,) of each retained key, all keys, and the reason for each unreadable sidecar."""
    cells_by_key: dict[str, list[str]] = {}
    all_keys: dict[str, None] = {}
    failures = {}
    for suffix, paths_by_index in sidecars.items():
        for batch in batched(paths_by_index.items(), RESOLVE_BATCH_SIZE, strict=False):
            files = resolve_files(join_all_paths(dataset.root, [path for _, path in batch]))
            for (index, path), content in zip(batch, read_files(files), strict=True):
                try:
                    record = _parse_sidecar(content, suffix)
                except (OSError, ValueError, RecursionError) as error:
                    failures[path] = describe_error(error)
                    continue
                for key, value in record.items():
                    if key not in all_keys:
                        all_keys[key] = None
                        if _is_retained_key(key, columns):
                            cells_by_key[key] = [""] * len(dataset)
                    if key in cells_by_key:
                        cells_by_key[key][index] = format_cell(value)
    return cells_by_key, list(all_keys), failures


def _parse_sidecar(content: bytes | OSError, suffix: str) -> dict[str, Any]:
    if isinstance(content, OSError):
        raise content
    if suffix == ".cls":
        return {CLASS_COLUMN: content.decode("utf-8-sig")}
    value = json.loads(content)
    return value if isinstance(value, dict) else {"label": value}


def _apply_cells(dataset: ImageDataset, cells_by_key: dict[str, list[str]], columns: ColumnSelection) -> ImageDataset:
    if not cells_by_key:
        return dataset
    rows = zip(dataset.paths, zip(dataset.paths, *cells_by_key.values(), strict=True), strict=True)
    table = build_table(dataset.name, "image", [PATH_COLUMN, *cells_by_key], rows, replace(columns, path=PATH_COLUMN))
    listed = list_images(table)
    splits = [split or layout_split for split, layout_split in zip(listed.splits, dataset.splits, strict=True)]
    dataset = replace(dataset, splits=splits, groups=listed.groups)
    if "label" in table.cells_by_role:
        return annotate_images(replace(dataset, label_error=None), table)
    validate_group_splits(dataset)
    return dataset

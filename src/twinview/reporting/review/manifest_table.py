"""A review manifest in each form that it is saved in: a CSV file, Label Studio tasks, and the cells of the page."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from twinview.curation.review_manifest import ReviewManifest
from twinview.data.boxes import split_identifiers
from twinview.data.class_names import sort_classes
from twinview.data.readers.columns import CLASS_ORDER_COLUMN, CLUSTER_COLUMN, STATUS_COLUMN, TASK_COLUMN
from twinview.data.storage.locations import format_location
from twinview.data.writers import describe_source
from twinview.reporting.label_studio_tasks import write_label_studio_tasks
from twinview.utils.csv_io import format_csv_row, write_csv
from twinview.utils.output_file import OutputFile

# The `cluster` cell of an inferred label that is carried over, so that later commands still treat it as inferred.
INFERRED_LABEL_CLUSTER = "named"


def write_manifest_csv(output: OutputFile, manifest: ReviewManifest) -> None:
    """Write a manifest for labeling in a spreadsheet, with relative paths and without unnecessary columns.

    Args:
        output: The CSV file to write.
        manifest: The rows.

    Raises:
        TwinviewError: If `output` cannot be written.
    """
    base_directory = output.path.resolve().parent
    row_count = len(manifest.rows)
    columns = _build_columns(manifest, base_directory)
    columns |= {name: [cell] * row_count for name, cell in describe_source(manifest.source, base_directory).items()}
    if any(clusters := list_cluster_cells(manifest)):
        columns[CLUSTER_COLUMN] = clusters
    if any(statuses := [row.status or "" for row in manifest.rows]):
        columns[STATUS_COLUMN] = statuses
    if (classes := manifest.classes) != sort_classes(classes):
        columns[CLASS_ORDER_COLUMN] = [json.dumps(classes, ensure_ascii=False), *[""] * (row_count - 1)]
    # Stating the default would disable the reader's checks for typed labels that are not classes.
    if manifest.task not in (None, "single-label"):
        columns[TASK_COLUMN] = [manifest.task] * row_count
    write_csv(output, list(columns), zip(*columns.values(), strict=True))


def write_manifest_tasks(output: OutputFile, manifest: ReviewManifest) -> None:
    """Write a manifest as Label Studio tasks. They have no review status, so the marked images are omitted.

    Args:
        output: The JSON file to write.
        manifest: The rows.

    Raises:
        TwinviewError: If `output` cannot be written.
    """
    rows = [row for row in manifest.rows if not row.status]
    dataset = replace(
        manifest.source,
        paths=[row.location for row in rows],
        labels=[row.label for row in rows],
        splits=[row.split for row in rows],
        groups=[row.group for row in rows],
        root=None,
        has_predicted_labels=False,
        cluster_labeled_paths=frozenset(row.location for row in rows if row.is_inferred),
    )
    write_label_studio_tasks(output, dataset, manifest.task or "single-label", list(filter(None, manifest.classes)))


def serialize_fixed_cells(manifest: ReviewManifest) -> dict[str, object]:
    """Format the cells that the page cannot edit, so that manifest.js only has to insert the others.

    The paths are absolute, because the browser decides where a download goes.

    Args:
        manifest: The rows.

    Returns:
        The `csv` entry of the page's data.
    """
    columns = _build_columns(manifest, base_directory=None)
    del columns["label"]
    shared_cells = {**describe_source(manifest.source, base_directory=None), TASK_COLUMN: manifest.task}
    path_name, *other_names = columns
    header = [path_name, "label", *other_names, CLUSTER_COLUMN, STATUS_COLUMN, CLASS_ORDER_COLUMN, *shared_cells]
    return {
        "header": format_csv_row(header),
        "rows": [[format_csv_row([cell]) for cell in row] for row in zip(*columns.values(), strict=True)],
        "sharedCells": format_csv_row(list(shared_cells.values())),
    }


def list_cluster_cells(manifest: ReviewManifest) -> list[str]:
    """List the cells of the column that marks inferred labels.

    Args:
        manifest: The rows.

    Returns:
        Each row's cell, which is empty unless its label is inferred.
    """
    return [INFERRED_LABEL_CLUSTER if row.is_inferred else "" for row in manifest.rows]


def _build_columns(manifest: ReviewManifest, base_directory: Path | None) -> dict[str, list[Any]]:
    """Build the columns that identify the images, followed by their labels, splits and groups."""
    paths = [row.location for row in manifest.rows]
    if not manifest.source.is_in_memory:
        paths = [format_location(location, base_directory) for location in paths]
    columns = {**split_identifiers(paths), "label": [row.label for row in manifest.rows]}
    if any(row.is_held_out for row in manifest.rows):
        columns["split"] = [row.split for row in manifest.rows]
    if any(groups := [row.group for row in manifest.rows]):
        columns["group"] = groups
    return columns

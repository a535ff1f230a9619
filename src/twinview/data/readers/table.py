"""The one path from a table to a dataset, which every tabular source takes once its cells are text."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from twinview.data.boxes import BOX_COLUMNS, join_box_columns
from twinview.data.image_dataset import HELD_OUT_SPLITS, ImageDataset
from twinview.data.readers.columns import (
    CLASS_ORDER_COLUMN,
    CLUSTER_COLUMN,
    STATUS_COLUMN,
    ColumnSelection,
    format_columns,
)
from twinview.data.readers.directory_layout import SPLIT_NAMES
from twinview.data.readers.label_columns import LabelColumns, select_label_columns
from twinview.data.readers.label_parsing import normalize_cells, unify_spellings
from twinview.data.readers.status_column import exclude_images, find_reviewed_paths
from twinview.data.review_status import EXCLUDED, UNSURE
from twinview.errors import TwinviewError, format_parameter
from twinview.utils.csv_io import RowLocations
from twinview.utils.logging import logger
from twinview.utils.text import format_count

# The result columns that twinview's commands write. They are ignored without a warning.
RESULT_COLUMN_PATTERN = re.compile(
    r"confidence|unfamiliar|cluster|anomaly_score|is_anomalous|lower|upper|embedding|p\(.*\)|e\d+", re.DOTALL
)
# A cluster counts as labeled as a whole, instead of image by image, if this fraction of its rows has a label.
MIN_LABELED_FRACTION = 0.9

# The cells of each row, with its line number or index.
NumberedRows = Iterable[tuple[int | str, Sequence[str]]]


@dataclass(frozen=True)
class Table:
    """The cells of a table, column by column.

    Attributes:
        locations: The rows' positions, for messages.
        cells_by_role: The cells of each role of `RECOGNIZED_HEADERS`, and of the cluster and box columns.
        label_columns: The cells that hold the labels.
    """

    locations: RowLocations
    cells_by_role: Mapping[str, Sequence[str]]
    label_columns: LabelColumns

    def get_cells(self, role: str) -> Sequence[str]:
        """Get a column.

        Args:
            role: A key of `cells_by_role`.

        Returns:
            The cells as they were written, or empty cells if the role has no column.
        """
        return self.cells_by_role.get(role) or ("",) * len(self.locations.numbers)

    def get_first_cell(self, role: str) -> str | None:
        """Get the value of a role that has one for the whole table.

        Args:
            role: A key of `cells_by_role`.

        Returns:
            The first cell that is not empty, or None.
        """
        return next(filter(None, map(str.strip, self.get_cells(role))), None)


def build_table(
    name: str,
    unit: str,
    header: Sequence[str],
    rows: NumberedRows,
    columns: ColumnSelection,
    class_headers: Collection[str] = (),
) -> Table:
    """Assign a table's columns to roles, and collect their cells.

    Args:
        name: How messages refer to the table.
        unit: What the rows' numbers count, such as "line".
        header: The column names.
        rows: The cells of each row, with its number.
        columns: The columns that the user named.
        class_headers: The columns whose cells are class names that the source declares.

    Returns:
        The table.

    Raises:
        TwinviewError: If the table has no rows, lacks a required column, or has two columns for one role.
    """
    indices_by_role = columns.assign_roles(name, header)
    # The cluster column may be the label column as well.
    exact_roles = [CLUSTER_COLUMN, *BOX_COLUMNS] if set(BOX_COLUMNS).issubset(header) else [CLUSTER_COLUMN]
    indices_by_role |= {role: [header.index(role)] for role in exact_roles if role in header}
    assigned_indices = [index for indices in indices_by_role.values() for index in indices]
    # Embeddings are dropped while reading, since they have hundreds of columns. So are the probabilities of classes,
    # unless they must tell the predictions of a single-label classifier from those of tags.
    keeps_probabilities = "confidence" not in header
    other_indices = [
        index
        for index, column in enumerate(header)
        if column.strip()
        and index not in assigned_indices
        and (not RESULT_COLUMN_PATTERN.fullmatch(column) or (keeps_probabilities and column.startswith("p(")))
    ]
    retained_indices = [*assigned_indices, *other_indices]
    retained_rows = [(number, *(row[index] for index in retained_indices)) for number, row in rows]
    if not retained_rows:
        raise TwinviewError(f"{name} has a header but lists no images.")
    numbers, *retained_columns = zip(*retained_rows, strict=True)
    cells_by_index = dict(zip(retained_indices, retained_columns, strict=True))

    cells_by_role = {role: cells_by_index[indices[0]] for role, indices in indices_by_role.items()}
    label_columns = select_label_columns(
        header,
        assigned={header[index].strip(): cells_by_index[index] for index in indices_by_role.get("label", [])},
        others={header[index].strip(): cells_by_index[index] for index in other_indices},
        columns=columns,
        class_headers=class_headers,
    )
    return Table(RowLocations(name, numbers, unit), cells_by_role, label_columns)


def list_images(table: Table) -> ImageDataset:
    """List a table's rows with their splits and groups. The caller then resolves the paths, which are as written.

    Args:
        table: The table.

    Returns:
        One unlabeled image for each row, in order.

    Raises:
        TwinviewError: If a row has no path or an unknown split.
    """
    name = table.locations.source_name
    splits = _parse_splits(table)
    groups = unify_spellings(name, normalize_cells(table.get_cells("group")), "group")
    paths = list(table.get_cells("path"))
    for index, path in enumerate(paths):
        if not path.replace("\0", "").strip():
            location = table.locations.describe_row(index)
            raise TwinviewError(f"{location}: the row has no path. Fill it in or delete the row.")
    return ImageDataset(name, paths, [None] * len(paths), splits, groups, is_explicit_list=True)


def annotate_images(dataset: ImageDataset, table: Table) -> ImageDataset:
    """Apply a table's labels and review statuses. This needs resolved paths, since one has several spellings.

    Args:
        dataset: The result of `list_images`, with its paths resolved.
        table: The table.

    Returns:
        The images that are not excluded, in order.

    Raises:
        TwinviewError: If the table contradicts itself, or has an invalid box, status or task.
    """
    if set(BOX_COLUMNS).issubset(table.cells_by_role):
        box_cells = list(map(table.get_cells, BOX_COLUMNS))
        dataset = replace(dataset, paths=join_box_columns(dataset.paths, box_cells, table.locations))
    status_by_path = find_reviewed_paths(table.locations, dataset.paths, table.get_cells(STATUS_COLUMN))
    statuses = list(map(status_by_path.get, dataset.paths))
    dataset, withheld_labels = table.label_columns.assign(
        dataset, table.locations, table.cells_by_role, is_withheld=list(map(bool, statuses))
    )
    _warn_about_unused_columns(table)
    _validate_repeated_paths(dataset, table.locations)

    unsure_labels = {path: withheld_labels[path] for path, status in status_by_path.items() if status == UNSURE}
    if label_count := sum(map(bool, unsure_labels.values())):
        logger.warning(f"Not using {format_count(label_count, 'label')} marked as {UNSURE} in {dataset.name}.")
    dataset = replace(
        dataset,
        unsure_labels=unsure_labels,
        class_order=_parse_class_order(table.get_first_cell(CLASS_ORDER_COLUMN)),
        cluster_labeled_paths=_find_cluster_labeled_paths(dataset, withheld_labels, table.get_cells(CLUSTER_COLUMN)),
    )
    dataset = exclude_images(dataset, [status == EXCLUDED for status in statuses], withheld_labels)
    validate_group_splits(dataset)
    return dataset


def validate_group_splits(dataset: ImageDataset) -> None:
    """Check that no group leaks between splits. An image that is not in val or test counts as training data.

    Args:
        dataset: The dataset to check.

    Raises:
        TwinviewError: If a group has images in two of train, val and test.
    """
    split_by_group: dict[str, str] = {}
    for declared_split, group in zip(dataset.splits, dataset.groups, strict=True):
        split = declared_split if declared_split in HELD_OUT_SPLITS else "train"
        if group and split_by_group.setdefault(group, split) != split:
            raise TwinviewError(
                f"{dataset.name}: the group {group!r} is in both {split_by_group[group]} and {split}, which leaks data "
                "between them. Put the whole group in one split, or remove the split column."
            )


def _warn_about_unused_columns(table: Table) -> None:
    if not table.label_columns.unused_headers:
        return
    message = (
        f"Ignoring {format_columns(table.label_columns.unused_headers)} in {table.locations.source_name}: "
        "only the path, label, split and group columns are read."
    )
    if len(table.label_columns.cells_by_header) != 1:
        message += f" If one holds the labels, select it with {format_parameter('label_column')}."
    logger.warning(message)


def _parse_splits(table: Table) -> list[str | None]:
    cells = normalize_cells(table.get_cells("split"))
    for index, cell in enumerate(cells):
        if cell and cell.lower() not in SPLIT_NAMES:
            raise TwinviewError(
                f"{table.locations.describe_row(index)}: the split {cell!r} is not train, val, test or unlabeled. "
                "Correct it, or rename the column."
            )
    return [SPLIT_NAMES[cell.lower()] if cell else None for cell in cells]


def _parse_class_order(cell: str | None) -> tuple[str, ...]:
    """Parse a JSON list of names. Any other text is ignored, since the order only assigns the review page's keys."""
    with suppress(ValueError):
        names = json.loads(cell or "")
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return tuple(names)
    return ()


def _validate_repeated_paths(dataset: ImageDataset, locations: RowLocations) -> None:
    """Raise TwinviewError if two rows give one path different labels, splits or groups."""
    first_indices: dict[str, int] = {}
    for index, path in enumerate(dataset.paths):
        first_index = first_indices.setdefault(path, index)
        if first_index == index:
            continue
        for column, values in (("label", dataset.labels), ("split", dataset.splits), ("group", dataset.groups)):
            if values[first_index] != values[index]:
                advice = " Keep one row. Several tags go in one cell, as in cat;dog." if column == "label" else ""
                raise TwinviewError(
                    f"{dataset.name}: {locations.unit}s {locations.numbers[first_index]} and "
                    f"{locations.numbers[index]} give {path} different {column}s: "
                    f"{values[first_index] or ''!r} and {values[index] or ''!r}.{advice}"
                )


def _find_cluster_labeled_paths(
    dataset: ImageDataset, withheld_labels: Mapping[str, str | None], cluster_cells: Sequence[str]
) -> frozenset[str]:
    """Find the paths in the clusters that were labeled as a whole, including the rows that a review then withheld."""
    clusters = [cell.strip() for cell in cluster_cells]
    row_counts = Counter(clusters)
    labels = map(withheld_labels.get, dataset.paths, dataset.labels, strict=True)
    label_counts = Counter(cluster for cluster, label in zip(clusters, labels, strict=True) if label is not None)
    labeled_clusters = {
        cluster
        for cluster, label_count in label_counts.items()
        if cluster and label_count >= MIN_LABELED_FRACTION * row_counts[cluster]
    }
    return frozenset(path for path, cluster in zip(dataset.paths, clusters, strict=True) if cluster in labeled_clusters)

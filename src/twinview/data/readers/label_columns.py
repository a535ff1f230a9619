"""Selection of the columns that hold a table's labels, and of the task that the table states."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast, get_args

from twinview.config.types import TaskName
from twinview.data.class_names import find_unlabeled_markers
from twinview.data.image_dataset import ImageDataset
from twinview.data.label_format import NO_TAGS, format_tags
from twinview.data.readers.columns import TASK_COLUMN, ColumnSelection, format_columns, is_label_header
from twinview.data.readers.indicator_columns import find_indicator_columns, find_invalid_cell, join_indicator_columns
from twinview.data.readers.label_parsing import (
    Labels,
    assign_class_names,
    assign_label_cells,
    attach_labels,
    normalize_cells,
    parse_collection,
    remove_markers,
)
from twinview.errors import TwinviewError, format_parameter
from twinview.utils.csv_io import RowLocations

# The columns that identify the output of `predict`.
PREDICTION_COLUMN_PATTERN = re.compile(r"unfamiliar|p\(.*\)", re.DOTALL)
REGRESSION_OUTPUT_COLUMNS = {"value", "lower", "upper", "unfamiliar"}
# The probabilities of classes sum to 1 within this tolerance, which allows for their rounding.
PROBABILITY_SUM_TOLERANCE = 0.005


@dataclass(frozen=True)
class LabelColumns:
    """The cells that hold a table's labels.

    Attributes:
        cells_by_header: One label column, several indicator columns, or none.
        unused_headers: The columns that have no role.
        is_named: Whether the user named the columns.
        has_class_names: Whether the cells are class names that the source declares, to which no rule applies.
        is_prediction_output: Whether the labels are the output of `predict` that nobody has reviewed.
        predicted_task: The task that the columns of `predict` imply, if it is not single-label.
    """

    cells_by_header: Mapping[str, Sequence[str]]
    unused_headers: list[str]
    is_named: bool = False
    has_class_names: bool = False
    is_prediction_output: bool = False
    predicted_task: TaskName | None = None

    def assign(
        self,
        dataset: ImageDataset,
        locations: RowLocations,
        cells_by_role: Mapping[str, Sequence[str]],
        is_withheld: Sequence[bool],
    ) -> tuple[ImageDataset, dict[str, str | None]]:
        """Label the images.

        Args:
            dataset: One image for each row.
            locations: The rows' positions, for messages.
            cells_by_role: The table's other columns, which may state the task.
            is_withheld: For each row, whether its label is not to be used or checked.

        Returns:
            The labeled images, and the label of each withheld path.

        Raises:
            TwinviewError: If a cell of a named indicator column or of the task column is invalid.
        """
        if label_error := self._describe_invalid_indicator(locations):
            if self.is_named:
                raise TwinviewError(label_error)
            return replace(dataset, label_error=label_error), dict.fromkeys(dataset.paths)
        all_cells = self._join_cells(locations)
        cells = [None if is_hidden else cell for cell, is_hidden in zip(all_cells, is_withheld, strict=True)]
        withheld_labels = {
            path: _format_list(cell)
            for path, cell, is_hidden in zip(dataset.paths, all_cells, is_withheld, strict=True)
            if is_hidden
        }
        # The raw cells are checked, because a column of markers for a missing label is still a label column.
        dataset = replace(dataset, has_manifest_labels=any(all_cells), has_predicted_labels=self.is_prediction_output)
        return self._assign_cells(dataset, locations, cells, cells_by_role.get(TASK_COLUMN, ())), withheld_labels

    def _describe_invalid_indicator(self, locations: RowLocations) -> str | None:
        headers = list(self.cells_by_header)
        for header in headers if len(headers) > 1 else ():
            column = self.cells_by_header[header]
            if (index := find_invalid_cell(column)) is not None:
                return (
                    f"With {format_parameter('label_column', headers)}, each column must have only 0 and 1, but "
                    f"{locations.describe_row(index)} has {column[index]!r} in {header!r}. Correct the cell, or select "
                    "other columns."
                )
        return None

    def _join_cells(self, locations: RowLocations) -> Labels:
        """Return one cell for each row. That of several indicator columns is the list of the marked ones."""
        if len(self.cells_by_header) > 1:
            return join_indicator_columns(self.cells_by_header)
        cells = normalize_cells(next(iter(self.cells_by_header.values()), [""] * len(locations.numbers)))
        if self.predicted_task == "multi-label":  # `predict` labels every row.
            return [cell or NO_TAGS for cell in cells]
        return cells

    def _assign_cells(
        self, dataset: ImageDataset, locations: RowLocations, cells: Labels, task_cells: Sequence[str]
    ) -> ImageDataset:
        if len(self.cells_by_header) > 1:
            return _assign_indicator_rows(dataset, locations, cells, _parse_task(locations, task_cells))
        if not self.cells_by_header:
            if not self.unused_headers:
                return dataset
            label_error = (
                f"{dataset.name} has no column named label. If one of {format_columns(self.unused_headers)} holds "
                f"the labels, select it with {format_parameter('label_column')}."
            )
            return replace(dataset, label_error=label_error)
        if self.has_class_names:
            return assign_class_names(dataset, locations, cells)
        ((header, column),) = self.cells_by_header.items()
        if is_label_header(header):  # The task column says nothing about any other column.
            return assign_label_cells(
                dataset, locations, cells, self.predicted_task or _parse_task(locations, task_cells)
            )
        dataset = assign_label_cells(dataset, locations, cells, self.predicted_task)
        if dataset.raw_labels and find_invalid_cell(column) is None:
            return replace(dataset, raw_labels=replace(dataset.raw_labels, single_tag=header))
        return dataset


def select_label_columns(
    header: Sequence[str],
    assigned: Mapping[str, Sequence[str]],
    others: Mapping[str, Sequence[str]],
    columns: ColumnSelection,
    class_headers: Collection[str],
) -> LabelColumns:
    """Select the label columns of a table.

    Args:
        header: All column names.
        assigned: The cells of the columns that were named or recognized as the label, by header.
        others: The cells of the columns that have no role, by header.
        columns: The columns that the user named.
        class_headers: The columns whose cells are class names that the source declares.

    Returns:
        `assigned` or, if it is empty, the values of `predict`, the only column of classes, or the indicator columns.
    """
    if columns.ignores_labels:
        return LabelColumns({}, [])
    probabilities = [cells for name, cells in others.items() if PREDICTION_COLUMN_PATTERN.fullmatch(name)]
    unused = {name: cells for name, cells in others.items() if not PREDICTION_COLUMN_PATTERN.fullmatch(name)}
    is_regression_output = REGRESSION_OUTPUT_COLUMNS.issubset(header)
    if not assigned:
        candidates = ["value"] if is_regression_output else [name for name in unused if name in class_headers]
        names = candidates if len(candidates) == 1 else find_indicator_columns(unused)
        assigned = {name: unused.pop(name) for name in names}

    predicted_task: TaskName | None = None
    if is_regression_output and list(assigned) == ["value"]:
        predicted_task = "regression"
    elif probabilities and list(assigned) == ["label"] and not _are_class_probabilities(probabilities):
        predicted_task = "multi-label"
    return LabelColumns(
        cells_by_header=assigned,
        unused_headers=list(unused),
        is_named=bool(columns.labels),
        has_class_names=len(assigned) == 1 and min(assigned) in class_headers,
        # Naming the label column declares that its labels were reviewed.
        is_prediction_output=not columns.labels and any(map(PREDICTION_COLUMN_PATTERN.fullmatch, header)),
        predicted_task=predicted_task,
    )


def _are_class_probabilities(columns: Sequence[Sequence[str]]) -> bool:
    """Check that each row sums to 1. One that is not numeric, such as a row that was added by hand, is skipped."""
    for row in zip(*columns, strict=True):
        try:
            total = math.fsum(float(cell.replace(",", ".")) for cell in row)
        except ValueError:
            continue
        if abs(total - 1) > PROBABILITY_SUM_TOLERANCE:
            return False
    return True


def _parse_task(locations: RowLocations, cells: Sequence[str]) -> TaskName | None:
    task = None
    for index, cell in enumerate(cells):
        name = cell.strip().lower()
        if name and (name not in get_args(TaskName) or name != (task or name)):
            raise TwinviewError(
                f"{locations.describe_row(index)}: the {TASK_COLUMN} is {cell!r}, but it must be one of "
                f"{', '.join(get_args(TaskName))}, and the same in every row."
            )
        task = task or name
    return cast(TaskName | None, task or None)


def _format_list(cell: str | None) -> str | None:
    """Spell a list as a label of tags, and leave any other cell unchanged."""
    tags = parse_collection(cell or "")
    return cell if tags is None else format_tags(tags)


def _assign_indicator_rows(
    dataset: ImageDataset, locations: RowLocations, cells: Labels, declared_task: TaskName | None
) -> ImageDataset:
    """Read the lists of marked columns as one-hot classes, which requires exactly one in each."""
    names_by_cell = {cell: parse_collection(cell) or [] for cell in set(cells) if cell}
    label_by_cell = {cell: format_tags(names) for cell, names in names_by_cell.items()}
    class_error = None
    for index, cell in enumerate(cells):
        if cell and len(names_by_cell[cell]) != 1:
            class_error = (
                f"The label columns are not one-hot: {locations.describe_row(index)} marks "
                f"{len(names_by_cell[cell])} classes. Mark exactly one, empty those cells, or select the columns with "
                f"{format_parameter('label_column')}."
            )
            break
    markers = find_unlabeled_markers(set(label_by_cell.values()))
    labels = remove_markers(locations.source_name, [cell and label_by_cell[cell] for cell in cells], markers)
    return attach_labels(dataset, labels, locations, cells, class_error, declared_task)

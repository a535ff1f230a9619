"""The canonical text of a label that is a set of tags or a number, and the cells that it is parsed from.

Every task stores one string for each image, so that equal labels compare equal and are saved in the same way.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, override

from twinview.config.types import TaskName
from twinview.data.class_names import sort_classes
from twinview.utils.csv_io import RowLocations

TAG_SEPARATOR = ";"
# The label of an image that has no tag. It is not the empty string, since an empty cell means "not labeled".
NO_TAGS = "(none)"


class LabelCell(NamedTuple):
    """A non-empty label cell, with its row in `locations`. A list of tags is spelled as JSON."""

    text: str
    locations: RowLocations
    row_index: int

    def describe(self) -> str:
        """Format the cell for a message, as in "labels.csv, line 12: 'cat'"."""
        return f"{self.locations.describe_row(self.row_index)}: {self.text!r}"


@dataclass(frozen=True)
class ColumnCells(Mapping[str, LabelCell]):
    """The non-empty cells of a column, by path. They are indexed on first use, which most commands never reach.

    Attributes:
        paths: Each row's path.
        texts: Each row's text, or None for an empty cell.
        locations: The rows' positions.
    """

    paths: Sequence[str]
    texts: Sequence[str | None]
    locations: RowLocations

    @cached_property
    def _row_indices(self) -> dict[str, int]:
        return {path: index for index, path in enumerate(self.paths) if self.texts[index]}

    @override
    def __getitem__(self, path: str) -> LabelCell:
        row_index = self._row_indices[path]
        return LabelCell(self.texts[row_index] or "", self.locations, row_index)

    @override
    def __iter__(self) -> Iterator[str]:
        return iter(self._row_indices)

    @override
    def __len__(self) -> int:
        return len(self._row_indices)


@dataclass(frozen=True)
class RawLabels:
    """A table's labels before the task is known, since `-1`, `[]` and `none` have another meaning in each task.

    Attributes:
        cells: The cell of each path that has one.
        declared_task: The task that the source itself states, if any.
        class_error: Why the cells are not classes. Unlike other label errors, it does not apply to other tasks.
        single_tag: If the label column is one column of 0 and 1, its header, which is the tag in a multi-label task.
    """

    cells: Mapping[str, LabelCell]
    declared_task: TaskName | None = None
    class_error: str | None = None
    single_tag: str | None = None


def format_tags(tags: Iterable[str]) -> str:
    """Format a set of tags as a label.

    Args:
        tags: The tags, in any order. None may contain `TAG_SEPARATOR`.

    Returns:
        The distinct tags in sorted order, joined by `TAG_SEPARATOR`, or `NO_TAGS` if there are none.
    """
    return TAG_SEPARATOR.join(sort_classes(tags)) or NO_TAGS


def split_tags(label: str) -> list[str]:
    """List the tags of a label.

    Args:
        label: A result of `format_tags`.

    Returns:
        The tags, which are empty for `NO_TAGS`.
    """
    return [] if label == NO_TAGS else label.split(TAG_SEPARATOR)


def format_value(value: float) -> str:
    """Format a number as a label.

    Args:
        value: A finite number.

    Returns:
        The shortest text from which `float` restores the value, such as "2" or "2.5".
    """
    return repr(float(value) + 0.0).removesuffix(".0")  # Adding 0 turns -0.0 into 0.0.

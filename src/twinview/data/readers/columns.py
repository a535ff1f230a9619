"""Assignment of a manifest's columns to roles: path, label, split and group."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from twinview.errors import TwinviewError, format_parameter

# The normalized headers of each role, in tiers of decreasing priority. Two headers of one tier are ambiguous.
RECOGNIZED_HEADERS = {
    "path": (
        {"path"},
        {"paths", "filepath", "imagepath", "imgpath", "file", "filename", "image"},
        {"imageid", "imagename", "imgid", "img", "fname"},
        {"id"},
    ),
    "label": ({"label"}, {"labels", "class", "classname", "category"}),
    "split": ({"split"}, {"subset"}),
    "group": ({"group"}, {"groupid"}),
    "review_status": ({"reviewstatus"},),
    "label_task": ({"labeltask"},),
    "review_classes": ({"reviewclasses"},),
    "data_folder": ({"datafolder"},),
    "document_root": ({"documentroot"},),
    "picked_from": ({"pickedfrom"},),
    "picked_from_path_column": ({"pickedfrompathcolumn"},),
    "picked_from_annotations": ({"pickedfromannotations"},),
    "picked_from_fps": ({"pickedfromfps"},),
}
# The keys that are recognized in a dataset of dicts, or in a table that holds its images, in order of priority.
IMAGE_KEYS = ("image", "img", "pixel_values", "pixels", "input", "x", "image_bytes", "bytes", "content", "path")
LABEL_KEYS = ("label", "labels", "target", "class", "y")
# The parameter with which the user selects a role's column.
ROLE_PARAMETERS = {"path": "path_column", "label": "label_column"}
CLUSTER_COLUMN = "cluster"
STATUS_COLUMN = "review_status"
TASK_COLUMN = "label_task"
CLASS_ORDER_COLUMN = "review_classes"
# A message lists at most this many columns, since a table of embeddings or one-hot labels has hundreds.
MAX_LISTED_COLUMN_COUNT = 12


class MissingColumnError(TwinviewError):
    """A manifest has no path column, or no column of a requested name."""


@dataclass(frozen=True)
class ColumnSelection:
    """The columns that the user named. The other roles are recognized by `RECOGNIZED_HEADERS`.

    Attributes:
        path: The header of the path column, or None.
        labels: The header of the label column, or the headers of several columns of 0 and 1.
        ignores_labels: Whether the source only supplies unlabeled images, so that its label columns are not read.
    """

    path: str | None = None
    labels: tuple[str, ...] = ()
    ignores_labels: bool = False

    def has_path_column(self, header: Sequence[str]) -> bool:
        """Check whether a row can be the manifest's header.

        Args:
            header: The row's cells.

        Returns:
            Whether a cell is the named path column or, if none was named, a recognized one.
        """
        if self.path:
            return bool(_find_columns_by_name(header, self.path))
        return bool(_find_columns_by_role(header, "path", excluded_indices=set()))

    def assign_roles(self, source_name: str, header: Sequence[str]) -> dict[str, list[int]]:
        """Assign columns to roles.

        Args:
            source_name: How messages refer to the manifest.
            header: The column names.

        Returns:
            The column indices of each role that is present. Only "label" can have more than one.

        Raises:
            MissingColumnError: If the path column or a named column is missing.
            TwinviewError: If two columns match one role.
        """
        indices_by_role: dict[str, list[int]] = {}
        if self.path:
            indices_by_role["path"] = [_find_named_column(source_name, header, "path", self.path)]
        if self.labels:
            indices_by_role["label"] = [_find_named_column(source_name, header, "label", name) for name in self.labels]
        named_indices = {index for indices in indices_by_role.values() for index in indices}

        for role in RECOGNIZED_HEADERS:
            if role in indices_by_role or (role == "label" and self.ignores_labels):
                continue
            indices = _find_columns_by_role(header, role, named_indices)
            if len(indices) > 1:
                raise TwinviewError(_describe_ambiguous_role(source_name, role, [header[index] for index in indices]))
            if indices:
                indices_by_role[role] = indices
        if "path" not in indices_by_role:
            raise MissingColumnError(
                f"{source_name} has no column named path; its first row is {format_columns(header) or 'empty'}. "
                f"Name the columns with {format_parameter('path_column')} and {format_parameter('label_column')}, "
                "or add a header such as path,label,split,group."
            )
        return indices_by_role

    def find_path_header(self, source_name: str, header: Sequence[str]) -> str:
        """Find the column that `path` names, up to case and punctuation.

        Args:
            source_name: How messages refer to the table.
            header: The column names.

        Returns:
            The column's exact name.

        Raises:
            MissingColumnError: If there is no such column.
        """
        return header[_find_named_column(source_name, header, "path", self.path or "")]

    def reject_label_columns(self, source_name: str) -> None:
        """Fail if a label column was named for a source that has no columns.

        Args:
            source_name: How the message refers to the source.

        Raises:
            TwinviewError: If `labels` is not empty.
        """
        if self.labels:
            raise TwinviewError(
                f"{self.format_label_argument()} was passed, but there are no columns in {source_name}. "
                f"Pass the manifest as {format_parameter('data')}, or omit {format_parameter('label_column')}."
            )

    def format_label_argument(self) -> str:
        """Format the `label_column` argument with its value, for a message."""
        return format_parameter("label_column", self.labels[0] if len(self.labels) == 1 else list(self.labels))


def create_image_key_error(keys: Sequence[str]) -> TwinviewError:
    """Create the error for an item or table whose image is ambiguous.

    Args:
        keys: The keys or columns that could hold it.

    Returns:
        The error, which names `path_column`.
    """
    return TwinviewError(
        f"Cannot tell which of the keys {format_columns(keys)} holds the image. "
        f"Select one with {format_parameter('path_column')}."
    )


def is_label_header(name: str) -> bool:
    """Check for the header of a label column.

    Args:
        name: A column's name.

    Returns:
        Whether the column is recognized as the label without being named.
    """
    return bool(_find_columns_by_role([name], "label", excluded_indices=set()))


def format_columns(names: Sequence[str]) -> str:
    """Format column names for a message.

    Args:
        names: The column names.

    Returns:
        The first `MAX_LISTED_COLUMN_COUNT` names in quotes, followed by the number of omitted ones.
    """
    text = ", ".join(map(repr, names[:MAX_LISTED_COLUMN_COUNT]))
    if len(names) > MAX_LISTED_COLUMN_COUNT:
        text += f" and {len(names) - MAX_LISTED_COLUMN_COUNT:,} more"
    return text


def _describe_ambiguous_role(source_name: str, role: str, names: list[str]) -> str:
    if role in ROLE_PARAMETERS:
        advice = f"Select one with {format_parameter(ROLE_PARAMETERS[role])}."
    else:
        advice = f"Name exactly one of them {role!r}."
    return f"{source_name}: both {' and '.join(map(repr, names))} could be the {role} column. {advice}"


def _normalize_header(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _find_named_column(source_name: str, header: Sequence[str], role: str, name: str) -> int:
    """Find the one column that the user named for `role`, or raise MissingColumnError."""
    indices = _find_columns_by_name(header, name)
    if len(indices) != 1:
        raise MissingColumnError(
            f"{format_parameter(ROLE_PARAMETERS[role], name)} matches {len(indices) or 'no'} columns of "
            f"{source_name}. Its header is {format_columns(header) or 'empty'}."
        )
    return indices[0]


def _find_columns_by_name(header: Sequence[str], name: str) -> list[int]:
    """Find the columns with exactly this name or, if there are none, with this name up to case and punctuation."""
    if exact_indices := [index for index, cell in enumerate(header) if cell.strip() == name.strip()]:
        return exact_indices
    return [index for index, cell in enumerate(header) if _normalize_header(cell) == _normalize_header(name)]


def _find_columns_by_role(header: Sequence[str], role: str, excluded_indices: set[int]) -> list[int]:
    """Find the columns in the first tier of `RECOGNIZED_HEADERS[role]` that has any."""
    names = {index: _normalize_header(cell) for index, cell in enumerate(header) if index not in excluded_indices}
    for tier in RECOGNIZED_HEADERS[role]:
        if indices := [index for index, name in names.items() if name in tier]:
            return indices
    return []

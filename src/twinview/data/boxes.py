"""Boxes as samples. `a.jpg#xywh=10,20,30,40` identifies one, in the syntax of W3C Media Fragments."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from twinview.errors import TwinviewError
from twinview.utils.csv_io import RowLocations

BOX_FRAGMENT_PATTERN = re.compile(r"xywh=(\d+),(\d+),(\d+),(\d+)", re.ASCII)


class Box(NamedTuple):
    """A rectangle of an image in display orientation, in pixels from the top left corner. The maxima are exclusive."""

    x_min: int
    y_min: int
    x_max: int
    y_max: int

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height."""
        return self.x_max - self.x_min, self.y_max - self.y_min


BOX_COLUMNS = Box._fields


def format_box_path(image_path: str, box: Box) -> str:
    """Build the identifier of a box.

    Args:
        image_path: The image.
        box: The box.

    Returns:
        Text such as `a.jpg#xywh=10,20,30,40`.
    """
    width, height = box.size
    return f"{image_path}#xywh={box.x_min},{box.y_min},{width},{height}"


def parse_box_fragment(fragment: str) -> Box | None:
    """Parse a box's fragment.

    Args:
        fragment: The text after the `#` of an identifier.

    Returns:
        The box, or None if the text does not name one.
    """
    match = BOX_FRAGMENT_PATTERN.fullmatch(fragment)
    if match is None:
        return None
    x, y, width, height = map(int, match.groups())
    return Box(x, y, x + width, y + height)


def split_box_path(path: str) -> tuple[str, Box | None]:
    """Separate a box's identifier into its parts.

    Args:
        path: Any identifier.

    Returns:
        The image's path and the box or, if it does not identify a box, `path` and None.
    """
    image_path, separator, fragment = path.rpartition("#")
    box = parse_box_fragment(fragment) if separator else None
    return (path, None) if box is None else (image_path, box)


def has_boxes(paths: Sequence[str]) -> bool:
    """Check whether a table needs `BOX_COLUMNS`.

    Args:
        paths: The identifier of each row.

    Returns:
        Whether any of them is a box.
    """
    return any("#" in path and split_box_path(path)[1] is not None for path in paths)


def split_identifiers(paths: Sequence[str], with_boxes: bool | None = None) -> dict[str, list[Any]]:
    """Build the columns that identify samples in an output table.

    Args:
        paths: The identifier of each row.
        with_boxes: Whether to add `BOX_COLUMNS`. By default they are added if any row is a box. If `paths` is one
            batch of a table, pass `has_boxes` of the whole table.

    Returns:
        `path`, without any box, and the coordinate columns, which hold None for a sample that is not a box.
    """
    if not (has_boxes(paths) if with_boxes is None else with_boxes):
        return {"path": list(paths)}
    parts = list(map(split_box_path, paths))
    columns: dict[str, list[Any]] = {"path": [image_path for image_path, _ in parts]}
    for index, name in enumerate(BOX_COLUMNS):
        columns[name] = [None if box is None else box[index] for _, box in parts]
    return columns


def join_box_columns(paths: Sequence[str], cells: Sequence[Sequence[str]], locations: RowLocations) -> list[str]:
    """Turn the rows of a manifest with coordinates into identifiers. This is the inverse of `split_identifiers`.

    Args:
        paths: The image of each row.
        cells: The cells of each of `BOX_COLUMNS`, in that order. Fractional coordinates are rounded.
        locations: The rows, for messages.

    Returns:
        The identifier of each row. A row without any coordinate is its whole image.

    Raises:
        TwinviewError: If a row has a coordinate that is not a number, or an empty box.
    """
    identifiers = list(paths)
    for index, row in enumerate(zip(*cells, strict=True)):
        if not "".join(row).strip():
            continue
        box = _parse_coordinates(row)
        if box is None or min(box.size) <= 0:
            raise TwinviewError(
                f"{locations.describe_row(index)}: {', '.join(BOX_COLUMNS)} must be pixel coordinates, with each "
                f"maximum above its minimum; got {', '.join(map(repr, row))}. Correct them or delete the row."
            )
        identifiers[index] = format_box_path(paths[index], box)
    return identifiers


def _parse_coordinates(cells: Sequence[str]) -> Box | None:
    try:
        coordinates = list(map(float, cells))
    except ValueError:
        return None
    if not all(map(math.isfinite, coordinates)):
        return None
    return Box(*(max(0, round(coordinate)) for coordinate in coordinates))

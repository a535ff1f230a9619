"""The records that the parser of every annotation format returns, and the steps that the parsers share."""

import unicodedata
from dataclasses import dataclass, field
from typing import NamedTuple

from twinview.data.storage.locations import Location
from twinview.errors import TwinviewError
from twinview.utils.logging import logger
from twinview.utils.text import format_count

# Left, top, right and bottom, from the top left corner of the image in display orientation.
Corners = tuple[float, float, float, float]


class AnnotatedBox(NamedTuple):
    """One object.

    Attributes:
        name: Where the annotation file has it, such as "line 3".
        label: Its class.
        corners: Its edges in pixels or, if its image `has_relative_coordinates`, in fractions of the image.
    """

    name: str
    label: str
    corners: Corners


@dataclass
class AnnotatedImage:
    """The annotations of one image.

    Attributes:
        paths: The paths under which to look for the image, the most reliable first. The suffix may be missing.
        source: The file that holds the annotations.
        boxes: The usable objects.
        skipped_boxes: Why each other object is not usable, by its name.
        declared_size: The width and height that the coordinates refer to, if the file states them.
        split: The declared split.
        has_relative_coordinates: Whether the corners are fractions of the image's size.
    """

    paths: list[str]
    source: Location
    boxes: list[AnnotatedBox] = field(default_factory=list)
    skipped_boxes: dict[str, str] = field(default_factory=dict)
    declared_size: tuple[int, int] | None = None
    split: str | None = None
    has_relative_coordinates: bool = False

    def add_box(self, name: str, label: str, corners: Corners) -> None:
        """Add an object, or record it in `skipped_boxes` if it has no class.

        Args:
            name: Where the annotation file has it.
            label: Its class. It is normalized as a manifest's cell is.
            corners: Its edges.
        """
        if label := unicodedata.normalize("NFC", label.strip()):
            self.boxes.append(AnnotatedBox(name, label, corners))
        else:
            self.skipped_boxes[name] = "the object has no class name"


@dataclass
class Annotations:
    """The content of a set of annotation files.

    Attributes:
        images: The annotated images.
        skipped: Why each entry that belongs to no image is not usable, by its location.
    """

    images: list[AnnotatedImage] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)


def read_text(location: Location) -> str:
    """Read a text file.

    Args:
        location: A UTF-8 file, with or without a byte-order mark.

    Returns:
        Its content.

    Raises:
        TwinviewError: If it has another encoding.
    """
    try:
        return location.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TwinviewError(f"{location} is not UTF-8 text. Save it as UTF-8.") from error


def read_entries(location: Location) -> list[str]:
    """Read a list.

    Args:
        location: A text file with one entry on each line.

    Returns:
        The entries, without blank lines and padding.
    """
    return [line.strip() for line in read_text(location).splitlines() if line.strip()]


def resolve_declared_splits(paths_by_split: dict[str, list[str]], source_name: str) -> dict[str, str]:
    """Give each image one split, where the annotations list the images of each.

    Args:
        paths_by_split: The images of "train", "val" and "test". A split may be absent.
        source_name: The file or directory that declares the splits, for the warning.

    Returns:
        The split of each image. One that is listed in several gets the first, since it is not held out from that one.
    """
    split_by_path: dict[str, str] = {}
    repeated_paths = set()
    for split in ("train", "val", "test"):
        for path in paths_by_split.get(split, ()):
            if split_by_path.setdefault(path, split) != split:
                repeated_paths.add(path)
    if repeated_paths:
        logger.warning(
            f"{source_name} lists {format_count(len(repeated_paths), 'image')} in several splits, such as "
            f"{min(repeated_paths)}. Each counts only in the first of train, val and test."
        )
    return split_by_path

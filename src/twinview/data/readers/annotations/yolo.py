"""Parser of YOLO datasets in the Ultralytics layout. Coordinates are fractions of the image's size."""

import os
import posixpath
from typing import Any

from twinview.data.readers.annotations.records import (
    AnnotatedImage,
    Annotations,
    Corners,
    read_entries,
    read_text,
    resolve_declared_splits,
)
from twinview.data.readers.directory_layout import SPLIT_NAMES
from twinview.data.readers.file_listing import list_files
from twinview.data.storage.locations import Location, join_location, parse_location
from twinview.errors import TwinviewError
from twinview.utils.logging import logger

YAML_SUFFIXES = (".yaml", ".yml")
YAML_NULLS = ("", "~", "null", "Null", "NULL")
# A line has a class, then x_center, y_center, width and height, then optionally a confidence or a track id.
BOX_VALUE_COUNTS = (4, 5)
MIN_POLYGON_VALUE_COUNT = 6


def parse_yolo(location: Location) -> Annotations:
    """Read the boxes of the images that a data.yaml lists. A polygon or an oriented box gives its bounding box.

    Args:
        location: The data.yaml.

    Returns:
        The images of each split. One without a label file has no boxes, which is how YOLO marks a background.

    Raises:
        TwinviewError: If the file is malformed, has no class names, or lists no images that exist.
    """
    config = _read_config(location)
    class_names = _parse_class_names(config, location)
    result = Annotations()
    paths_by_split: dict[str, list[str]] = {}
    for key, value in config.items():
        if (split := SPLIT_NAMES.get(key)) is None:
            continue
        for entry in map(str, value if isinstance(value, list) else [value]):
            paths_by_split.setdefault(split, []).extend(_list_images(entry, config, location))
    for path, split in resolve_declared_splits(paths_by_split, str(location)).items():
        label_file = parse_location(_get_label_path(path))
        image = AnnotatedImage([path], label_file, split=split, has_relative_coordinates=True)
        if label_file.is_file():
            _add_objects(image, class_names, has_keypoints="kpt_shape" in config)
        result.images.append(image)
    if not result.images:
        raise TwinviewError(
            f"{location} leads to no images. Set its train, val and test keys to the directories of the images, "
            "relative to that file."
        )
    return result


def _read_config(location: Location) -> dict[str, Any]:
    import yaml

    try:
        # This loader keeps every scalar as text. The others would turn the class names `no` and `007` into False and 7.
        config = yaml.load(read_text(location), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise TwinviewError(f"{location} is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise TwinviewError(f"{location} is not a YOLO data.yaml, which has the keys names and train.")
    return {key: value for key, value in config.items() if value not in YAML_NULLS}


def _parse_class_names(config: dict[str, Any], location: Location) -> dict[str, str]:
    """Map each class index, as text, to its name. If only `nc` is given, the indices are the names."""
    names = config.get("names")
    if isinstance(names, list):
        return {str(index): str(name) for index, name in enumerate(names)}
    if isinstance(names, dict):
        return {index: str(name) for index, name in names.items()}
    if names is None and str(config.get("nc")).isdecimal():
        return {str(index): str(index) for index in range(int(config["nc"]))}
    raise TwinviewError(f"{location} must list the classes under the key names, such as `names: [cat, dog]`.")


def _list_images(entry: str, config: dict[str, Any], location: Location) -> list[str]:
    """List the locations of the images in one entry of a split: a directory, or a text file of paths."""
    directory = location.resolve().parent
    # `path` is often that of the machine that the dataset was made on, and Roboflow writes ../train for ./train.
    bases = [_join_path(directory, str(config.get("path", "."))), directory]
    spellings = [entry.removeprefix("../"), entry]
    candidates = (_join_path(base, spelling) for base in bases for spelling in spellings)
    target = next((candidate for candidate in candidates if candidate.exists()), None)
    if target is None:
        logger.warning(f"Skipped {entry!r} in {location}, since there is no such directory or file in {directory}.")
        return []
    if target.is_dir():
        return [_normalize_location(target / path) for path in list_files(target)[0]]
    return [_normalize_location(_join_path(target.parent, line)) for line in read_entries(target)]


def _join_path(base: Location, path: str) -> Location:
    return join_location(base, path.replace("\\", "/"))


def _normalize_location(location: Location) -> str:
    """Spell a location with forward slashes. Links are not followed, since the labels lie beside the link."""
    return str(location).replace(os.sep, "/")


def _get_label_path(image_path: str) -> str:
    """Replace the last `images` directory with `labels`, if there is one, and the suffix with .txt."""
    return posixpath.splitext("/labels/".join(image_path.rsplit("/images/", 1)))[0] + ".txt"


def _add_objects(image: AnnotatedImage, class_names: dict[str, str], has_keypoints: bool) -> None:
    # A label file is ASCII, so any other byte can be left to fail as a malformed line.
    lines = image.source.read_bytes().decode("utf-8-sig", errors="replace").splitlines()
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        name = f"line {number}"
        try:
            class_index, *values = map(float, line.split())
            corners = _compute_corners(values[:4] if has_keypoints else values)
        except ValueError:
            image.skipped_boxes[name] = "expected a class index, then x_center y_center width height or a polygon"
            continue
        if (label := class_names.get(f"{class_index:g}")) is None:
            image.skipped_boxes[name] = f"the class index {class_index:g} is not in names"
        else:
            image.add_box(name, label, corners)


def _compute_corners(values: list[float]) -> Corners:
    """Convert the values of a box or a polygon. Raise ValueError if their count fits neither."""
    if len(values) in BOX_VALUE_COUNTS:
        x_center, y_center, width, height = values[:4]
        return x_center - width / 2, y_center - height / 2, x_center + width / 2, y_center + height / 2
    if len(values) < MIN_POLYGON_VALUE_COUNT or len(values) % 2:
        raise ValueError(f"{len(values)} values are neither a box nor a polygon")
    return min(values[0::2]), min(values[1::2]), max(values[0::2]), max(values[1::2])

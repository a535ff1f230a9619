"""Selects the parser for the `annotations` argument, and recognizes annotations that were not asked for."""

import re
from collections.abc import Sequence

from twinview.data.codecs.registry import get_suffix
from twinview.data.readers.annotations.coco import parse_coco
from twinview.data.readers.annotations.matching import find_split_name
from twinview.data.readers.annotations.records import Annotations
from twinview.data.readers.annotations.voc import parse_voc
from twinview.data.readers.annotations.yolo import YAML_SUFFIXES, parse_yolo
from twinview.data.readers.file_listing import list_files
from twinview.data.storage.archive_index import has_archive_suffix
from twinview.data.storage.locations import Location, join_location
from twinview.errors import TwinviewError, format_parameter
from twinview.utils.logging import logger

# What the start of an annotation file contains, by suffix. A COCO file may begin with any of its three lists.
SIGNATURES = {
    ".json": re.compile(rb'"bbox"\s*:|"images"\s*:\s*\[\s*\{[^}]*"file_name"|"categories"\s*:\s*\[\s*\{'),
    ".xml": re.compile(rb"<annotation[\s>]"),
    **dict.fromkeys(YAML_SUFFIXES, re.compile(rb"(?ms)\A(?=.*^(names|nc)\s*:).*^(train|val)\s*:")),
}
SIGNATURE_BYTES = 1 << 16
# The notice examines this many files of each suffix, since a dataset may have a JSON file for every image.
MAX_EXAMINED_FILE_COUNT = 8
# The other tasks of the COCO release. Their files lie beside those of the boxes, and list the same images.
OTHER_COCO_TASK_PATTERN = re.compile(r"(?:^|/)(captions|person_keypoints|panoptic|stuff|image_info)_[^/]*$")
EXPECTED_FORMATS = "a COCO file (.json), a YOLO data.yaml or a directory of Pascal VOC files (.xml)"


def parse_annotations(location: Location) -> Annotations:
    """Read annotations in any supported format.

    Args:
        location: A COCO file, a YOLO data.yaml, a Pascal VOC file, or a directory or archive of such files.

    Returns:
        The annotated images.

    Raises:
        TwinviewError: If `location` does not exist, is in no supported format, or is malformed as a whole.
    """
    argument = format_parameter("annotations", str(location))
    if location.is_dir() or (has_archive_suffix(location.name) and location.is_file()):
        return _parse_directory(location, argument)
    if not location.is_file():
        raise TwinviewError(f"{argument} does not exist. Pass {EXPECTED_FORMATS}.")
    suffix = location.suffix.lower()
    if suffix == ".json":
        return parse_coco(location)
    if suffix in YAML_SUFFIXES:
        return parse_yolo(location)
    if suffix == ".xml":
        return parse_voc(location.parent, [location.name])
    raise TwinviewError(f"{argument} is not {EXPECTED_FORMATS}.")


def warn_about_unused_annotations(root: Location, other_paths: Sequence[str]) -> None:
    """Warn if a directory has box annotations, which are ignored without the `annotations` argument.

    Args:
        root: The directory, as the user passed it.
        other_paths: Its files that are not images, relative to it.
    """
    for suffix in SIGNATURES:
        paths = sorted((path for path in other_paths if get_suffix(path) == suffix), key=lambda path: path.count("/"))
        if annotation_paths := _select_annotation_files(root, paths[:MAX_EXAMINED_FILE_COUNT]):
            example = join_location(root, annotation_paths[0])
            location = root if suffix == ".xml" or len(annotation_paths) > 1 else example
            logger.warning(
                f"Ignoring the box annotations in {example}, so each whole image is one sample. "
                f"Pass {format_parameter('annotations', str(location))} to make each box one."
            )
            return


def _parse_directory(directory: Location, argument: str) -> Annotations:
    _, paths = list_files(directory)
    xml_paths = [path for path in paths if get_suffix(path) == ".xml"]
    if _select_annotation_files(directory, xml_paths[:MAX_EXAMINED_FILE_COUNT]):
        return parse_voc(directory, xml_paths)
    annotation_paths = _select_annotation_files(directory, paths)
    yaml_paths = [path for path in annotation_paths if get_suffix(path) in YAML_SUFFIXES]
    if len(annotation_paths) == len(yaml_paths) == 1:
        return parse_yolo(join_location(directory, yaml_paths[0]))
    if not annotation_paths:
        raise TwinviewError(f"Found no annotations in {argument}. Pass {EXPECTED_FORMATS}.")
    splits = list(map(find_split_name, annotation_paths))
    if yaml_paths or len(set(splits)) < len(splits):
        raise TwinviewError(
            f"{argument} has several annotation files, such as {annotation_paths[0]} and {annotation_paths[1]}. "
            "Pass one of them, or a directory with one COCO file for each split, named for it."
        )
    parts = [
        parse_coco(join_location(directory, path), split) for path, split in zip(annotation_paths, splits, strict=True)
    ]
    return Annotations(
        [image for part in parts for image in part.images],
        {name: reason for part in parts for name, reason in part.skipped.items()},
    )


def _select_annotation_files(root: Location, paths: Sequence[str]) -> list[str]:
    def has_signature(path: str) -> bool:
        signature = SIGNATURES.get(get_suffix(path))
        if signature is None or OTHER_COCO_TASK_PATTERN.search(path):
            return False
        try:
            with join_location(root, path).open("rb") as file:
                return bool(signature.search(file.read(SIGNATURE_BYTES)))
        except OSError:
            return False

    return list(filter(has_signature, paths))

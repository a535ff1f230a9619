"""Builds the dataset of the boxes that annotations mark in the images of another dataset."""

import math
from collections import defaultdict
from typing import NamedTuple

from twinview.data.boxes import Box, format_box_path
from twinview.data.codecs.image_size import read_display_size
from twinview.data.codecs.registry import get_suffix
from twinview.data.failures import describe_most_common_failure, warn_about_failures
from twinview.data.image_dataset import ImageDataset
from twinview.data.readers.annotations.formats import parse_annotations
from twinview.data.readers.annotations.matching import match_images
from twinview.data.readers.annotations.records import AnnotatedImage, Corners
from twinview.data.readers.file_groups import compute_file_group
from twinview.data.storage.files import StorageError, describe_error
from twinview.data.storage.locations import Location
from twinview.errors import TwinviewError, format_parameter
from twinview.utils.logging import logger
from twinview.utils.text import format_count

# A narrower box is a click without a drag. Pascal VOC's inclusive coordinates make that one pixel wide.
MIN_BOX_EDGE = 2
# A box is clipped to its image if at least this fraction of its area is inside. Otherwise its coordinates are suspect.
MIN_VISIBLE_FRACTION = 0.5


class _Sample(NamedTuple):
    path: str
    label: str
    split: str | None
    group: str


def read_box_dataset(images: ImageDataset, annotations: Location) -> ImageDataset:
    """List each annotated box of a dataset's images as one sample.

    Args:
        images: The images, from any source of files. Their labels are not used.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory.

    Returns:
        The boxes in the order of their images, labeled with their classes. They have their image's group or, if it has
        none, form one. The unusable boxes and images are in `excluded_files`.

    Raises:
        TwinviewError: If the annotations are malformed or ambiguous, or give no usable box.
    """
    argument = format_parameter("annotations", str(annotations))
    if images.is_in_memory:
        raise TwinviewError(f"{argument} refers to images by file name, so it cannot apply to images in memory.")
    images = images.drop_repeated_paths()
    parsed = parse_annotations(annotations)
    matches = match_images(images, parsed.images)
    skipped = dict(parsed.skipped)
    for record in matches.missing_records:
        if record.boxes:
            skipped[record.paths[0]] = f"the annotated image is not in {images.name}"
    annotated_indices = [
        index
        for index, records in matches.records_by_index.items()
        if any(record.boxes or record.skipped_boxes for record in records)
    ]
    samples = [
        sample
        for index in annotated_indices
        for sample in _list_samples(images, index, matches.records_by_index[index], skipped)
    ]
    if not samples:
        cause = f"It has no box for any of them. Set {format_parameter('data')} to the annotated images."
        if skipped:
            cause = describe_most_common_failure(skipped)
        raise TwinviewError(f"{argument} gives no usable box in the images of {images.name}. {cause}")
    warn_about_failures(skipped, "unusable annotation")
    if unannotated_count := len(images) - len(annotated_indices):
        logger.warning(f"Ignoring {format_count(unannotated_count, 'image')} of {images.name} without a box.")
    return ImageDataset(
        images.name,
        paths=[sample.path for sample in samples],
        labels=[sample.label for sample in samples],
        splits=[sample.split for sample in samples],
        groups=[sample.group for sample in samples],
        root=images.root,
        source_path=images.source_path,
        path_column=images.path_column,
        annotations_path=annotations.resolve(),
        excluded_files={**images.excluded_files, **skipped},
        has_manifest_labels=True,
    )


def _list_samples(
    images: ImageDataset, index: int, records: list[AnnotatedImage], skipped: dict[str, str]
) -> list[_Sample]:
    """List the usable boxes of one image, and add the reasons for the others to `skipped`."""
    path = images.paths[index]
    try:
        size, file_group = _inspect_image(images, index)
        for record in records:
            _validate_declared_size(record.declared_size, size)
    except StorageError:
        raise
    except Exception as error:
        skipped[path] = describe_error(error)
        return []

    boxes: list[tuple[Box, str, str]] = []
    labels_by_box = defaultdict[Box, set[str]](set)
    for record in records:
        skipped |= {f"{path} ({name})": reason for name, reason in record.skipped_boxes.items()}
        for name, label, corners in record.boxes:
            try:
                box = _convert_to_box(corners, size, record.has_relative_coordinates)
            except TwinviewError as error:
                skipped[f"{path} ({name})"] = str(error)
                continue
            boxes.append((box, name, label))
            labels_by_box[box].add(label)

    # An image that several files list is not held out from the first of its splits.
    declared_splits = {record.split for record in records}
    split = next((split for split in ("train", "val", "test") if split in declared_splits), images.splits[index])
    samples = []
    for box, name, label in boxes:
        if len(labels_by_box[box]) > 1:
            skipped[f"{path} ({name})"] = f"the same box is labeled {' and '.join(sorted(labels_by_box[box]))}"
        else:
            samples.append(_Sample(format_box_path(path, box), label, split, images.groups[index] or file_group))
    return samples


def _inspect_image(images: ImageDataset, index: int) -> tuple[tuple[int, int], str]:
    """Return the size of an image in display orientation, and the group of its boxes."""
    stored_file = images.get_file(index)
    if stored_file is None:
        raise TwinviewError("not an image file")
    with stored_file.open() as file:
        return read_display_size(file, get_suffix(stored_file.name)), compute_file_group(stored_file.name, file)


def _validate_declared_size(declared_size: tuple[int, int] | None, size: tuple[int, int]) -> None:
    if declared_size is None or declared_size == size:
        return
    cause = "it was resized or replaced after it was annotated"
    if declared_size == size[::-1]:
        cause = "the annotation tool ignored its EXIF orientation, or it was rotated since"
    raise TwinviewError(
        f"the image is {size[0]} x {size[1]}, but its annotations are for {declared_size[0]} x "
        f"{declared_size[1]}: {cause}"
    )


def _convert_to_box(corners: Corners, size: tuple[int, int], is_relative: bool) -> Box:
    """Round corners to the nearest pixel boundaries and clip them. Raise TwinviewError if the box is unusable."""
    limits = (*size, *size)
    coordinates = [value * limit if is_relative else value for value, limit in zip(corners, limits, strict=True)]
    if not all(map(math.isfinite, coordinates)):
        raise TwinviewError("a coordinate is not a finite number")
    box = Box(*map(round, coordinates))
    clipped_box = Box(*(min(max(0, value), limit) for value, limit in zip(box, limits, strict=True)))
    if min(box.size) >= MIN_BOX_EDGE and math.prod(clipped_box.size) < MIN_VISIBLE_FRACTION * math.prod(box.size):
        hint = "; YOLO coordinates are fractions from 0 to 1" if is_relative else ""
        raise TwinviewError(f"most of the box is outside the image{hint}")
    if min(clipped_box.size) < MIN_BOX_EDGE:
        raise TwinviewError(f"the box is empty, or less than {MIN_BOX_EDGE} pixels wide or high")
    return clipped_box

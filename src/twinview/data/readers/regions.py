"""Turns the files that any reader has listed into the samples within them: annotated boxes and video frames."""

from dataclasses import replace
from functools import cache

from twinview.config.types import PositiveFloat
from twinview.data.boxes import BOX_FRAGMENT_PATTERN, has_boxes
from twinview.data.image_dataset import ImageDataset
from twinview.data.readers.annotations.box_dataset import read_box_dataset
from twinview.data.readers.file_groups import compute_file_group
from twinview.data.readers.video import expand_videos
from twinview.data.samples import split_fragment
from twinview.data.storage.locations import Location, parse_location
from twinview.data.video_frames import FRAME_FRAGMENT_PATTERN
from twinview.errors import TwinviewError, format_parameter
from twinview.utils.logging import logger
from twinview.utils.typing import PathLike
from twinview.utils.validation import validate_argument


def apply_regions(dataset: ImageDataset, annotations: PathLike | Location | None, fps: float | None) -> ImageDataset:
    """Replace images with their boxes, and videos with their frames.

    Args:
        dataset: What a reader returned. It may already list boxes or frames, as an output that is read back does.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory, or None.
        fps: The number of frames to take from each second of a video, or None for the default.

    Returns:
        The samples. Those of one file share a group, unless the source gives them another.

    Raises:
        TwinviewError: If both `annotations` and `fps` are set, either is invalid, or no usable sample is left.
    """
    if fps is not None:
        fps = validate_argument("fps", fps, PositiveFloat)
    if annotations is not None:
        argument = format_parameter("annotations", str(parse_location(annotations)))
        if fps is not None:
            raise TwinviewError(f"{argument} applies to images, not to video. Remove it or {format_parameter('fps')}.")
        if not has_boxes(dataset.paths):
            return read_box_dataset(dataset, parse_location(annotations))
        logger.warning(f"Ignoring {argument}, since {dataset.name} already lists boxes.")
    if dataset.is_in_memory:
        return dataset
    return _assign_file_groups(expand_videos(dataset, fps))


def _assign_file_groups(dataset: ImageDataset) -> ImageDataset:
    """Give each box or frame that has no group that of its file."""

    @cache
    def read_file_group(location: str) -> str | None:
        try:
            with parse_location(location).open("rb") as file:
                return compute_file_group(location, file)
        except OSError:  # Decoding reports the file.
            return None

    indices = [index for index, path in enumerate(dataset.paths) if "#" in path and not dataset.groups[index]]
    if not indices:
        return dataset
    groups = list(dataset.groups)
    for index in indices:
        location, fragment = split_fragment(dataset.get_location(index))
        if BOX_FRAGMENT_PATTERN.fullmatch(fragment) or FRAME_FRAGMENT_PATTERN.fullmatch(fragment):
            groups[index] = read_file_group(location)
    return replace(dataset, groups=groups)

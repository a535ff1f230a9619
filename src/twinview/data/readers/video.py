"""Reader for videos: replaces each video of a dataset with its frames at a given rate."""

from dataclasses import replace

import numpy as np

from twinview.data.codecs.video import TIME_TOLERANCE_SECONDS, has_video_suffix, index_video, require_video_extra
from twinview.data.failures import describe_most_common_failure, warn_about_failures
from twinview.data.image_dataset import ImageDataset
from twinview.data.readers.file_groups import compute_file_group
from twinview.data.storage.files import StorageError, describe_error
from twinview.data.storage.locations import Location
from twinview.data.video_frames import format_frame_path
from twinview.errors import TwinviewError, format_parameter
from twinview.utils.logging import logger
from twinview.utils.text import format_count
from twinview.utils.typing import Array

# Consecutive frames are near duplicates, so a higher rate mostly adds cost.
DEFAULT_FPS = 1.0


def select_video_paths(
    root: Location, image_paths: list[str], other_paths: list[str], fps: float | None
) -> tuple[list[str], list[str]]:
    """Decide whether a directory's videos are data. They are if `fps` is set, or if it has no images.

    Args:
        root: The directory, for the warning.
        image_paths: Its images, sorted.
        other_paths: Its other files, sorted.
        fps: The rate that the user set.

    Returns:
        Both lists, with the videos moved to the first if they are data.
    """
    video_paths = list(filter(has_video_suffix, other_paths))
    if not video_paths:
        return image_paths, other_paths
    if image_paths and fps is None:
        logger.warning(
            f"Ignoring {format_count(len(video_paths), 'video')} among the images of {root}. "
            f"Pass {format_parameter('fps', 1)} to read frames too."
        )
        return image_paths, other_paths
    return sorted(image_paths + video_paths), [path for path in other_paths if not has_video_suffix(path)]


def expand_videos(dataset: ImageDataset, fps: float | None) -> ImageDataset:
    """Replace each video with its frames, without decoding any. Images stay as they are.

    Args:
        dataset: Files, of which some may be videos.
        fps: The number of frames to take from each second. The default is `DEFAULT_FPS`.

    Returns:
        The dataset. A frame has its video's label, split and group. If the video has no group, its frames form one.

    Raises:
        TwinviewError: If there is a video and PyAV is not installed, or if nothing readable is left.
    """
    video_count = sum(map(has_video_suffix, dataset.paths))
    if video_count == 0:
        return dataset
    require_video_extra()
    rate = fps or DEFAULT_FPS
    source_indices: list[int] = []
    paths: list[str] = []
    groups: list[str | None] = []
    failures: dict[str, str] = {}
    for index, path in enumerate(dataset.paths):
        is_video = has_video_suffix(path)
        sample_paths, file_group = _list_frames(dataset, index, rate, failures) if is_video else ([path], None)
        source_indices += [index] * len(sample_paths)
        paths += sample_paths
        groups += [dataset.groups[index] or file_group] * len(sample_paths)
    if not paths:
        raise TwinviewError(f"Cannot read any video of {dataset.name}. {describe_most_common_failure(failures)}")
    warn_about_failures(failures, "unusable video")
    frame_count = len(paths) - (len(dataset) - video_count)
    logger.info(
        f"Reading {format_count(frame_count, 'frame')} from {format_count(video_count, 'video')}, at "
        f"{format_parameter('fps', rate)}."
    )
    excluded_files = {**dataset.excluded_files, **failures}
    return replace(
        dataset.select_subset(source_indices), paths=paths, groups=groups, excluded_files=excluded_files, fps=rate
    )


def select_frame_times(times: Array, fps: float) -> Array:
    """Select the first frame of each interval of 1 / `fps` seconds. No frame is repeated to fill an empty interval.

    Args:
        times: The time of each frame, in ascending order, of shape (N,).
        fps: The number of intervals in a second.

    Returns:
        The times of the selected frames.
    """
    _, first_indices = np.unique(np.floor((times + TIME_TOLERANCE_SECONDS) * fps), return_index=True)
    return np.asarray(times[first_indices])


def _list_frames(
    dataset: ImageDataset, index: int, fps: float, failures: dict[str, str]
) -> tuple[list[str], str | None]:
    """Return the identifiers and the group of one video's frames, and add what is unreadable to `failures`."""
    path = dataset.paths[index]
    stored_file = dataset.get_file(index)
    assert stored_file is not None
    try:
        with stored_file.open() as file:
            video_index = index_video(file)
            group = compute_file_group(stored_file.name, file)
    except StorageError:
        raise
    except Exception as error:  # FFmpeg's errors are of many types.
        failures[path] = describe_error(error)
        return [], None
    if video_index.is_truncated:
        failures[path] = f"the file is truncated, so only its first {video_index.times[-1]:.1f} s are read"
    return [format_frame_path(path, seconds) for seconds in select_frame_times(video_index.times, fps)], group

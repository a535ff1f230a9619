"""The manifest column in which a review marks images as excluded or unsure."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from twinview.data.image_dataset import ImageDataset
from twinview.data.readers.columns import STATUS_COLUMN
from twinview.data.review_status import EXCLUDED, UNSURE
from twinview.errors import TwinviewError
from twinview.utils.csv_io import RowLocations
from twinview.utils.logging import logger
from twinview.utils.text import format_count


def find_reviewed_paths(locations: RowLocations, paths: Sequence[str], cells: Sequence[str]) -> dict[str, str]:
    """Parse the status column.

    Args:
        locations: The rows' positions, for messages.
        paths: Each row's path.
        cells: Each row's status, which is empty for most.

    Returns:
        `EXCLUDED` or `UNSURE` for each path that has a status. Of two statuses for one path, `EXCLUDED` applies.

    Raises:
        TwinviewError: If some cells are a status, and another is neither a status nor empty.
    """
    statuses = [cell.strip().lower() for cell in cells]
    if any(statuses) and {EXCLUDED, UNSURE}.isdisjoint(statuses):  # Other tools write a column of this name too.
        logger.warning(
            f"Ignoring the {STATUS_COLUMN} column of {locations.source_name}: it has values such as "
            f"{next(filter(None, statuses))!r}, and only {EXCLUDED} and {UNSURE} are read."
        )
        return {}
    status_by_path: dict[str, str] = {}
    for index, (path, status) in enumerate(zip(paths, statuses, strict=True)):
        if status not in ("", EXCLUDED, UNSURE):
            raise TwinviewError(
                f"{locations.describe_row(index)}: the {STATUS_COLUMN} {cells[index]!r} is not {EXCLUDED} or "
                f"{UNSURE}. Correct it, empty the cell, or rename the column."
            )
        if status and status_by_path.get(path) != EXCLUDED:
            status_by_path[path] = status
    return status_by_path


def exclude_images(
    dataset: ImageDataset, is_excluded: Sequence[bool], labels: Mapping[str, str | None]
) -> ImageDataset:
    """Move images from a dataset to its `excluded_images`, and list them in its `excluded_files`.

    Args:
        dataset: The images.
        is_excluded: For each image, whether to exclude it.
        labels: The label of each excluded path, which a later review page shows.

    Returns:
        The other images.

    Raises:
        TwinviewError: If every image is excluded.
    """
    if not any(is_excluded):
        return dataset
    if all(is_excluded):
        raise TwinviewError(f"{dataset.name} marks every image as {EXCLUDED}. Empty some {STATUS_COLUMN} cells.")
    excluded = dataset.select_subset(index for index, value in enumerate(is_excluded) if value)
    logger.info(f"Leaving out {format_count(len(excluded), 'image')} marked as {EXCLUDED} in {dataset.name}.")
    return replace(
        dataset.select_subset(index for index, value in enumerate(is_excluded) if not value),
        excluded_images=replace(excluded, labels=[labels[path] for path in excluded.paths]),
        excluded_files={**dataset.excluded_files, **dict.fromkeys(excluded.paths, f"marked as {EXCLUDED}")},
    )

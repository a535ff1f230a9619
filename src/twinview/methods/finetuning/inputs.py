"""Read the labeled and the unlabeled images that `finetune` was given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from twinview.curation.review_record import ReviewRecord
from twinview.data.factory import DataSource, load_dataset, load_unlabeled_dataset, source_exists
from twinview.data.image_dataset import ImageDataset
from twinview.data.targets import parse_targets
from twinview.errors import format_parameter
from twinview.methods.finetuning.task_selection import TaskRequest
from twinview.utils.logging import logger
from twinview.utils.typing import PathLike


@dataclass(frozen=True)
class FinetuningInputs:
    """The images of one `finetune` call, before any is selected for training.

    Attributes:
        dataset: The images of `data`, including those without a label. Its `task` is set.
        inferred_label_paths: The paths in `dataset` whose labels came from a cluster name or from `predict`.
        has_class_list: Whether a class list restricts `dataset`.
        load_unlabeled_pool: Returns the unlabeled images, or None if there are none. The pool may be large and is not
            always needed, so it is listed on the first call.
        review_record: The earlier reviews of the run.
    """

    dataset: ImageDataset
    inferred_label_paths: frozenset[str]
    has_class_list: bool
    load_unlabeled_pool: Callable[[], ImageDataset | None]
    review_record: ReviewRecord


def is_unlabeled_source(unlabeled: DataSource) -> bool:
    """Check whether the `unlabeled` argument names images.

    Args:
        unlabeled: The argument. It may be an array, which cannot be compared with a string.

    Returns:
        False for None, which selects the default pool, and for "none", which disables it.
    """
    return unlabeled is not None and not (isinstance(unlabeled, str) and unlabeled == "none")


def load_finetuning_inputs(
    data: DataSource,
    unlabeled: DataSource,
    task_request: TaskRequest,
    review_record: ReviewRecord,
    *,
    class_list_path: PathLike | None,
    path_column: str | None,
    label_column: str | Sequence[str] | None,
    annotations: PathLike | None,
    fps: float | None,
) -> FinetuningInputs:
    """List the images and read their labels. No image is decoded.

    Args:
        data: The labeled images.
        unlabeled: The unlabeled images, "none", or None for those that `pick` selected `data` from.
        task_request: How to read the labels.
        review_record: The earlier reviews of the run.
        class_list_path: A file that lists the classes to keep.
        path_column: The manifest column that holds the paths.
        label_column: The manifest column or columns that hold the labels.
        annotations: The bounding boxes of the labeled images.
        fps: The number of frames to read from each second of a video.

    Returns:
        The inputs.

    Raises:
        TwinviewError: If the labels do not suit the task, or if it is unset and they leave a doubt.
    """
    all_images = load_dataset(
        data, path_column=path_column, label_column=label_column, annotations=annotations, fps=fps
    )
    dataset = parse_targets(load_dataset(all_images, class_list_path), *task_request).dataset

    return FinetuningInputs(
        dataset=dataset,
        inferred_label_paths=frozenset(dataset.inferred_label_paths),
        has_class_list=class_list_path is not None,
        load_unlabeled_pool=cache(lambda: _load_unlabeled_pool(unlabeled, all_images, path_column)),
        review_record=review_record,
    )


def _load_unlabeled_pool(unlabeled: DataSource, dataset: ImageDataset, path_column: str | None) -> ImageDataset | None:
    if is_unlabeled_source(unlabeled):
        pool = load_unlabeled_dataset(
            unlabeled, path_column or dataset.picked_from_path_column, fps=dataset.fps or dataset.picked_from_fps
        )
        return pool.select_pretraining_images()
    if unlabeled is not None or dataset.picked_from is None:
        return None
    if not source_exists(dataset.picked_from):
        logger.warning(
            f"The images of {dataset.name} were picked from {dataset.picked_from}, which does not exist. To use the "
            f"unlabeled images, set {format_parameter('unlabeled')} to their current location."
        )
        return None
    pool = load_unlabeled_dataset(
        dataset.picked_from, dataset.picked_from_path_column, dataset.picked_from_annotations, dataset.picked_from_fps
    )
    return pool.select_pretraining_images()

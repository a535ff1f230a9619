"""Split the inputs of `finetune` into labeled training images, test images and unlabeled images."""

import shlex
from dataclasses import dataclass, replace

import numpy as np

from twinview.curation.deduplication import find_duplicate_ids
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.image_dataset import ImageDataset
from twinview.data.review_status import EXCLUDED
from twinview.errors import TwinviewError
from twinview.evaluation.splits import (
    DataSplit,
    get_test_split_name,
    parse_labels_per_class,
    sample_per_class_indices,
    split_dataset,
)
from twinview.methods.finetuning.inputs import FinetuningInputs
from twinview.methods.finetuning.method import OOD_SAMPLE_SIZE
from twinview.methods.finetuning.task import FinetuningTask
from twinview.methods.finetuning.task_selection import check_label_variety
from twinview.models.config import ModelConfig
from twinview.models.embedding import decode_dataset
from twinview.models.tasks import VALUE_OUTPUT_NAME
from twinview.probes.self_training import is_few_shot
from twinview.utils.logging import logger
from twinview.utils.sampling import sample_indices
from twinview.utils.text import format_count
from twinview.utils.typing import IntArray

MAX_UNLABELED_IMAGES = 10_000  # Bounds the time to embed the pool and to build its neighbor graph for self-training.
MIN_UNLABELED_IMAGE_LIMIT = 500  # The limit for large inputs is lower, down to this count.


@dataclass(frozen=True)
class LabelSplit:
    """The labeled images of a run, and which of them are held out.

    Attributes:
        images: The images that `split` indexes.
        split: The training and test indices, or None if all of `images` are for training.
        train_fraction: The fraction of the available training labels that is used.
    """

    images: ImageDataset
    split: DataSplit | None
    train_fraction: float


@dataclass(frozen=True)
class FinetuningData:
    """The images that one `finetune` call trains and tests on.

    Attributes:
        all_labeled_images: Every labeled image, including those outside the label budget.
        label_split: The training and test images.
        train_images: The labeled training images, in training order.
        inferred_label_paths: The paths whose labels came from a cluster name or from `predict`.
        unlabeled_images: The unlabeled training images. There may be none.
        unlabeled_fingerprint: Their fingerprint, or None if no pool is used.
    """

    all_labeled_images: ImageDataset
    label_split: LabelSplit
    train_images: ImageDataset
    inferred_label_paths: frozenset[str]
    unlabeled_images: ImageDataset
    unlabeled_fingerprint: str | None

    @property
    def output_names(self) -> list[str]:
        """The classes or tags of the training labels, or the name of a regression head's only output."""
        return self.train_images.classes or [VALUE_OUTPUT_NAME]


def select_finetuning_data(task: FinetuningTask, inputs: FinetuningInputs) -> FinetuningData:
    """Select the training, test and unlabeled images, and log their counts.

    Args:
        task: Supplies the label budget, the seed and the model that decodes the images.
        inputs: All images of the call.

    Returns:
        The selection. Only a run that starts from the probe uses unlabeled images.
    """
    labeled_images = _select_labeled_images(task, inputs.dataset)
    label_split = split_labels(labeled_images, task.label_budget, task.seed)
    train_images = label_split.images
    if label_split.split:
        train_images = train_images.select_subset(label_split.split.train_indices)
    check_label_variety(train_images)

    unlabeled_images = train_images.select_subset([])
    unlabeled_fingerprint = None
    if task.starts_from_probe and (pool := inputs.load_unlabeled_pool()):
        # With many labels there is no self-training, and the sample for the out-of-distribution detector suffices.
        # With an anomaly detector, the pool's scores also determine the importance weights of the labels.
        uses_self_training = task.name == "single-label" and is_few_shot(len(train_images), len(train_images.classes))
        needs_whole_pool = uses_self_training or task.source.anomaly_detector is not None
        max_count = task.source.spec.scale_image_count(MAX_UNLABELED_IMAGES, MIN_UNLABELED_IMAGE_LIMIT)
        sample = pool.sample_subset(max_count if needs_whole_pool else OOD_SAMPLE_SIZE)
        decoded_sample = _remove_excluded_images(decode_dataset(task.source, sample), pool, inputs, task.source.spec)
        unlabeled = _remove_labeled_images(task, decoded_sample, label_split)
        unlabeled_images = unlabeled.images
        unlabeled_fingerprint = unlabeled.compute_fingerprint()

    summary = _describe_labels(train_images)
    if len(unlabeled_images):
        summary += f", and {format_count(len(unlabeled_images), 'unlabeled image')}"
    logger.info(f"Training on {summary}.")
    return FinetuningData(
        all_labeled_images=labeled_images,
        label_split=label_split,
        train_images=train_images,
        inferred_label_paths=inputs.inferred_label_paths,
        unlabeled_images=unlabeled_images,
        unlabeled_fingerprint=unlabeled_fingerprint,
    )


def split_labels(dataset: ImageDataset, label_budget: str | None, seed: int) -> LabelSplit:
    """Split the labeled images as `evaluate` does, and select a class-balanced subset of the training labels.

    Labels are expensive, so none is held out unless the dataset has a test split or a budget is set.

    Args:
        dataset: Labeled images.
        label_budget: A count for each class or a percentage, or None for all training labels.
        seed: The seed of the split and of the subset.

    Returns:
        The images that are needed, and their split.
    """
    test_split_name = get_test_split_name(dataset)
    if test_split_name is None:
        if label_budget is None:
            return LabelSplit(dataset, split=None, train_fraction=1.0)
        split = split_dataset(dataset, seed, find_duplicate_ids(dataset))
        train_indices = _sample_label_budget(dataset, split.train_indices, label_budget, seed)
        train_fraction = len(train_indices) / len(split.train_indices)
        return LabelSplit(dataset, replace(split, train_indices=train_indices), train_fraction)

    is_test = np.array([name == test_split_name for name in dataset.splits])
    available_indices = np.flatnonzero(~is_test)
    train_indices = _sample_label_budget(dataset, available_indices, label_budget, seed)
    # The images outside the budget are dropped before the search for duplicates, which would decode them.
    images = dataset.select_subset(np.union1d(train_indices, np.flatnonzero(is_test)))
    split = split_dataset(images, seed, find_duplicate_ids(images))
    return LabelSplit(images, split, len(train_indices) / len(available_indices))


def _select_labeled_images(task: FinetuningTask, dataset: ImageDataset) -> ImageDataset:
    """Select the labeled images, and name the command that needs no second class if they have only one."""
    try:
        return dataset.select_labeled_images(allow_predictions=True)
    except TwinviewError as error:
        if task.name != "single-label" or len(dataset.classes) > 1:
            raise
        raise TwinviewError(
            f"{error} To find defects without labels of a second class, run `twinview anomalies "
            f"{shlex.quote(task.source.name)} IMAGES --out anomalies.html`."
        ) from None


def _describe_labels(images: ImageDataset) -> str:
    labels = format_count(len(images), "label")
    if images.task == "regression":
        values = [float(label) for label in images.labels if label is not None]
        return f"{labels} with values from {min(values):g} to {max(values):g}"
    return f"{labels} of {format_count(len(images.classes), 'tag' if images.task == 'multi-label' else 'class')}"


def _sample_label_budget(dataset: ImageDataset, indices: IntArray, label_budget: str | None, seed: int) -> IntArray:
    """Draw a class-balanced subset of `indices`. It is the first draw of `evaluate`'s few-shot curve at that count."""
    if label_budget is None:
        return indices
    if dataset.task not in (None, "single-label"):  # There are no classes to balance, so all labels count as one.
        label_count = parse_labels_per_class(label_budget, len(indices), class_count=1)
        return indices[sample_indices(len(indices), label_count, seed=seed, sort=True)]
    classes = dataset.classes
    labels_per_class = parse_labels_per_class(label_budget, len(indices), len(classes))
    rng = np.random.default_rng([seed, labels_per_class, 0])
    return sample_per_class_indices(indices, dataset.encode_labels(classes), labels_per_class, rng)


def _remove_excluded_images(
    decoded: DecodedDataset, pool: ImageDataset, inputs: FinetuningInputs, spec: ModelConfig
) -> DecodedDataset:
    """Remove from a sample of `pool` the images that this review or an earlier one excluded."""
    marks = inputs.review_record.merge_dataset(inputs.dataset, spec).match_images(decoded, pool)
    excluded_indices = [index for index, mark in marks.items() if mark.status == EXCLUDED]
    return decoded.select_subset(np.delete(np.arange(len(decoded)), excluded_indices))


def _remove_labeled_images(task: FinetuningTask, decoded: DecodedDataset, label_split: LabelSplit) -> DecodedDataset:
    """Remove the images that have the content of a labeled training image or of a test image."""
    labeled_images = label_split.images
    if split := label_split.split:
        labeled_images = labeled_images.select_subset([*split.train_indices, *split.test_indices])
    labeled_hashes = decode_dataset(task.source, labeled_images).hashes
    return decoded.select_subset(np.flatnonzero(~np.isin(decoded.hashes, labeled_hashes)))

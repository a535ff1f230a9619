"""Collect the labels of earlier rounds, so that a new labeling manifest holds all of them."""

from dataclasses import replace

from twinview.config.types import TaskName
from twinview.curation.review_manifest import ReviewRow, list_review_rows
from twinview.curation.stored_labels import LabeledImage, StoredLabels, format_class_counts
from twinview.data.image_dataset import ImageDataset
from twinview.data.targets import parse_targets
from twinview.errors import TwinviewError, format_parameter
from twinview.models.encoder import Encoder
from twinview.utils.logging import logger
from twinview.utils.text import format_count


def parse_carried_labels(dataset: ImageDataset, task: TaskName | None, model: Encoder) -> ImageDataset:
    """Read the labels of a dataset that a new round carries over, and clear the others.

    Args:
        dataset: The images to select from.
        task: The user's choice, or None for the task of a trained model or else of the labels.
        model: An encoder or a trained model.

    Returns:
        The same images, with `task` set.

    Raises:
        TwinviewError: If `task` is not the model's, or the labels leave it in doubt or are not valid for it.
    """
    if model.classes:
        if task not in (None, model.task.name):
            raise TwinviewError(
                f"{format_parameter('task', task)} differs from the task of {model.name}, which is {model.task.name}. "
                f"Omit {format_parameter('task')}, or pass the encoder as {format_parameter('model')}."
            )
        task = model.task.name
    training_labels = [
        label
        for label, split in zip(dataset.labels, dataset.splits, strict=True)
        if split not in dataset.pretraining_excluded_splits
    ]
    # The labels of a fully labeled directory are ignored, because they would leave nothing to select.
    is_manifest = dataset.has_manifest_labels and (dataset.is_explicit_list or None in training_labels)
    if not is_manifest and (any(training_labels) or dataset.label_error):
        dataset = replace(dataset, labels=[None] * len(dataset), raw_labels=None, label_error=None)
    return parse_targets(dataset, task, model.classes or None).dataset


def collect_earlier_rows(model: Encoder, dataset: ImageDataset, training_dataset: ImageDataset) -> list[ReviewRow]:
    """Merge the labels that a classifier stores with the labels and statuses of a dataset, which take precedence.

    Stored labels are matched to images by content. A warning lists those whose image is not found.

    Args:
        model: An encoder, or a classifier with stored labels.
        dataset: The result of `parse_carried_labels`.
        training_dataset: Its images that are not held out, among which to look for the stored labels.

    Returns:
        One row for each image that has a label or a status. Held-out images keep their split.
    """
    dataset_rows = {row.location: row for row in list_review_rows(dataset)}
    earlier_rows = {}
    for image in _collect_stored_labels(model, training_dataset) if model.classes else []:
        row = dataset_rows.get(image.file, ReviewRow(image.file))
        earlier_rows[image.file] = row._replace(label=image.label, group=image.group, is_inferred=image.is_inferred)
    earlier_rows |= {location: row for location, row in dataset_rows.items() if row.label is not None or row.status}
    return list(earlier_rows.values())


def _collect_stored_labels(model: Encoder, dataset: ImageDataset) -> list[LabeledImage]:
    """List the stored labels whose image is found, and has no label in `dataset`."""
    stored_labels = StoredLabels(model)
    if not stored_labels.labels:
        logger.warning(
            f"The classifier {model.name} was saved without its labels, so they are not carried over. "
            "Pass their manifest as the dataset."
        )
        return []
    if dataset.is_in_memory:  # No manifest is written, so the labels only steer the selection.
        stored_labels.match_recorded_paths()
        return [stored_labels.get_labeled_image(index) for index in stored_labels.matches]

    stored_labels.search(
        [dataset.select_subset(index for index, label in enumerate(dataset.labels) if label is not None)]
    )
    overridden_indices = set(stored_labels.matches)
    _match_remaining_labels(stored_labels, dataset, model.name)
    carried_indices = sorted(stored_labels.matches.keys() - overridden_indices)
    return [stored_labels.get_labeled_image(index) for index in carried_indices]


def _match_remaining_labels(stored_labels: StoredLabels, dataset: ImageDataset, model_name: str) -> None:
    """Look for the image of each unmatched label, with the cheapest search first, and warn of changed or lost ones."""
    stored_labels.match_recorded_paths(within=dataset)  # This usually finds all, without reading the other images.
    stored_labels.search([dataset])
    stored_labels.match_recorded_paths()
    if reencoded_count := stored_labels.match_reencoded(dataset):
        logger.warning(
            f"Carried {format_count(reencoded_count, 'label')} over to a re-encoded or resized duplicate, "
            "because the labeled file has changed."
        )
    if missing_indices := stored_labels.missing_indices:
        class_counts = format_class_counts(stored_labels.labels[index] for index in missing_indices)
        example_path = stored_labels.get_recorded_paths()[missing_indices[0]]
        logger.warning(
            f"Not carrying over {format_count(len(missing_indices), 'label')} ({class_counts}), whose images are not "
            f"in {dataset.name} or have changed, such as {example_path}. The classifier {model_name} still stores them."
        )

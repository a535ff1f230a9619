"""Labels that a model inferred: names given to whole clusters, and the output of `predict`.

They can be trained on. They follow a model's features, so a score on them measures agreement and not accuracy.
"""

from dataclasses import replace

from twinview.data.image_dataset import ImageDataset
from twinview.data.readers.columns import CLUSTER_COLUMN
from twinview.errors import TwinviewError, format_parameter
from twinview.utils.logging import logger
from twinview.utils.text import format_count


def describe_inferred_labels(label_count: int) -> str:
    """Format a number of inferred labels for a message.

    Args:
        label_count: The number of labels.

    Returns:
        A noun phrase that says where such labels come from.
    """
    return f"{format_count(label_count, 'label')} inferred from cluster names or by `predict`"


def format_inferred_label_advice() -> str:
    """Format the sentence that says how to mark inferred labels as ground truth."""
    return (
        f"If you verified each label, delete the manifest's `{CLUSTER_COLUMN}` column or, for the output of `predict`, "
        f"set {format_parameter('label_column', 'label')}."
    )


def remove_inferred_labels(dataset: ImageDataset, min_class_count: int = 0) -> ImageDataset:
    """Clear the labels that cannot measure accuracy, and warn about them.

    Args:
        dataset: The images.
        min_class_count: The number of classes that must remain if any label is cleared.

    Returns:
        The same images, with None in place of each inferred label.

    Raises:
        TwinviewError: If fewer than `min_class_count` classes remain.
    """
    inferred_paths = dataset.inferred_label_paths
    if not inferred_paths:
        return dataset
    labels = [
        None if path in inferred_paths else label for path, label in zip(dataset.paths, dataset.labels, strict=True)
    ]
    cleared_dataset = replace(dataset, labels=labels)
    reason = f"{dataset.name} has {describe_inferred_labels(len(inferred_paths))}, which cannot measure accuracy."
    class_count = len(set(labels) - {None})  # Each set of tags, and each value, counts as a class.
    if class_count < min_class_count:
        raise TwinviewError(
            f"{reason} The other labels have {format_count(class_count, 'class')}, and {min_class_count} are required. "
            f"{format_inferred_label_advice()}"
        )
    logger.warning(f"{reason} They are ignored. {format_inferred_label_advice()}")
    return cleared_dataset


def select_ground_truth_images(dataset: ImageDataset) -> ImageDataset:
    """Select the images whose labels can measure accuracy.

    Args:
        dataset: The images, with or without labels.

    Returns:
        The distinct images that have a label which was not inferred.

    Raises:
        TwinviewError: If the labels are ambiguous, or those images have fewer than 2 classes.
    """
    dataset = remove_inferred_labels(dataset.select_labeled_images(), min_class_count=2)
    return dataset.select_subset(index for index, label in enumerate(dataset.labels) if label is not None)

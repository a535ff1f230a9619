"""Merge new labels with those that an existing classifier stores, and list what changes."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

import numpy as np

from twinview.curation.image_signatures import decode_signature_thumbnails
from twinview.curation.review_record import ReviewRecord
from twinview.curation.stored_labels import LabeledImage, StoredLabels, format_class_counts
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.factory import load_dataset
from twinview.data.image_dataset import ImageDataset, LazySubset, hash_group_names
from twinview.data.readers.label_parsing import match_class_spellings, parse_added_labels, unify_spellings
from twinview.data.storage.urls import is_url
from twinview.errors import TwinviewError, format_parameter
from twinview.evaluation.inferred_labels import format_inferred_label_advice
from twinview.methods.finetuning.inputs import FinetuningInputs
from twinview.models.embedding import decode_dataset
from twinview.models.encoder import Encoder
from twinview.utils.logging import logger
from twinview.utils.text import format_count

# The stored labels that an update may remove: those whose image cannot be found, or all that the new data omits.
LabelRemoval = Literal["missing", "unlisted"]


class LabelChange(TypedDict):
    """One entry of label-changes.json.

    Attributes:
        path: The image's path.
        before: The previous label, or None if the label was added.
        after: The new label, or None if the label was removed.
    """

    path: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class MergedLabels:
    """The result of a merge. It holds no images, so it can be broadcast to the other processes.

    Attributes:
        labels: The label of each image of the new data, spelled like the classifier's classes.
        restored_paths: The paths whose inferred label was replaced by the stored ground-truth label.
        retained_images: The stored labels that the new data omits, and that are kept.
    """

    labels: list[str | None]
    restored_paths: frozenset[str]
    retained_images: list[LabeledImage]

    def apply_to_inputs(self, inputs: FinetuningInputs) -> FinetuningInputs:
        """Relabel the images of a call, and append the retained ones as training images.

        Args:
            inputs: The inputs that were merged.

        Returns:
            The inputs with all labels of the updated classifier.

        Raises:
            TwinviewError: If a new and a retained class name differ only in letter case.
        """
        retained_inferred_paths = {image.file for image in self.retained_images if image.is_inferred}
        return replace(
            inputs,
            dataset=_append_images(replace(inputs.dataset, labels=self.labels), self.retained_images),
            inferred_label_paths=(inputs.inferred_label_paths - self.restored_paths) | retained_inferred_paths,
        )


class _StoredLabel(NamedTuple):
    label: str
    path: str


def merge_labels(
    stored: StoredLabels, inputs: FinetuningInputs, source: Encoder, removal: LabelRemoval | None
) -> MergedLabels:
    """Merge the labels of a call into those of a classifier, and warn about the stored labels that are kept.

    A new label replaces the stored label of the same image, unless it is inferred and the stored one is not.

    Args:
        stored: The classifier's labels. They are matched to images in place.
        inputs: The images of the call. Those without a label are searched for stored images, but change no label.
        source: The model that the update starts from. It decodes the labeled images.
        removal: The stored labels that may be removed.

    Returns:
        The merged labels.

    Raises:
        TwinviewError: If the new labels are absent, ambiguous or unrelated to the classifier, or if the image of a
            stored label cannot be found and `removal` is None.
    """
    dataset = _parse_labels(inputs, stored.classifier.classes)
    labeled_images = dataset.select_subset(index for index, label in enumerate(dataset.labels) if label is not None)
    if not len(labeled_images):
        raise TwinviewError(f"{dataset.name} has no labels. Fill in its label column.")
    listed_indices = _match_listed_labels(stored, labeled_images, source, removal)
    _check_same_task(stored, labeled_images, listed_indices)
    if removal == "unlisted":
        return MergedLabels(dataset.labels, restored_paths=frozenset(), retained_images=[])

    _locate_missing_images(stored, replace(inputs, dataset=dataset))
    listed_indices |= _find_withheld_labels(stored, dataset, listed_indices)
    retained_classes = set(labeled_images.classes if inputs.has_class_list else stored.labels)
    retained_indices = [
        index for index, label in enumerate(stored.labels) if index not in listed_indices and label in retained_classes
    ]
    if removal is None:
        _check_images_located(stored, retained_indices)
    retained_images = [stored.get_labeled_image(index) for index in retained_indices if index in stored.matches]
    if retained_images:
        logger.warning(
            f"Kept {format_count(len(retained_images), 'earlier label')} that {dataset.name} does not list: "
            f"{format_class_counts(image.label for image in retained_images)}. "
            f"To remove them, set {format_parameter('remove_labels', 'unlisted')}."
        )
        _warn_about_new_tags(stored.classifier, dataset, len(retained_images))

    ground_truth_labels = _find_overwritten_ground_truth(stored, dataset)
    if ground_truth_labels:
        logger.warning(
            f"Kept {format_count(len(ground_truth_labels), 'earlier label')} that {dataset.name} would replace with "
            f"one inferred from a cluster name or by `predict`: {format_class_counts(ground_truth_labels.values())}. "
            f"{format_inferred_label_advice()}"
        )
    labels = [ground_truth_labels.get(path, label) for path, label in zip(dataset.paths, dataset.labels, strict=True)]
    return MergedLabels(labels, frozenset(ground_truth_labels), retained_images)


def find_stored_order(
    stored: StoredLabels, decoded: DecodedDataset, inferred_label_paths: frozenset[str]
) -> list[int] | None:
    """Find the permutation that turns the training images of a call into those of the classifier.

    Args:
        stored: The classifier's labels.
        decoded: The labeled training images of the call.
        inferred_label_paths: The paths in `decoded` whose labels were inferred.

    Returns:
        Indices into the dataset that was decoded, or None if an image, label or group differs.
    """
    table = stored.table
    dataset = decoded.images
    is_inferred = [path in inferred_label_paths for path in dataset.paths]
    stored_rows = list(zip(table.hashes.tolist(), stored.labels, table.group_keys, table.is_inferred, strict=True))
    new_rows = list(
        zip(decoded.hashes.tolist(), dataset.labels, hash_group_names(dataset.groups), is_inferred, strict=True)
    )
    if Counter(stored_rows) != Counter(new_rows):
        return None
    # Both lists are equal once they are sorted, so the two sort orders pair their rows.
    row_indices = range(len(new_rows))
    permutation = np.empty(len(new_rows), np.int64)
    permutation[sorted(row_indices, key=stored_rows.__getitem__)] = sorted(row_indices, key=new_rows.__getitem__)
    return [int(index) for index in decoded.source_indices[permutation]]


def list_label_changes(stored: StoredLabels, decoded: DecodedDataset) -> list[LabelChange]:
    """List each label that an update adds, changes or removes.

    Args:
        stored: The classifier's labels, after `merge_labels`.
        decoded: The labeled training images of the update.

    Returns:
        The additions and changes in the order of `decoded`, followed by the removals.
    """
    unmatched_by_hash: dict[int, list[_StoredLabel]] = defaultdict(list)
    for index, (label, path) in enumerate(zip(stored.labels, stored.get_recorded_paths(), strict=True)):
        match = stored.matches.get(index)
        content_hash = match.content_hash if match else int(stored.table.hashes[index])
        unmatched_by_hash[content_hash].append(_StoredLabel(label, path))

    # Identical files may have different labels, so all unchanged labels are paired before any changed one.
    differing_rows = []
    dataset = decoded.images
    for content_hash, path, new_label in zip(decoded.hashes.tolist(), dataset.paths, dataset.labels, strict=True):
        candidates = unmatched_by_hash[content_hash]
        if unchanged := next((candidate for candidate in candidates if candidate.label == new_label), None):
            candidates.remove(unchanged)
        else:
            differing_rows.append((content_hash, path, new_label))

    changes = []
    for content_hash, path, new_label in differing_rows:
        candidates = unmatched_by_hash[content_hash]
        previous_label = candidates.pop().label if candidates else None
        changes.append(LabelChange(path=path, before=previous_label, after=new_label))
    for removed_labels in unmatched_by_hash.values():
        changes += [LabelChange(path=path, before=label, after=None) for label, path in removed_labels]
    return changes


def log_label_changes(changes: list[LabelChange]) -> None:
    """Log the counts of added, changed and removed labels for each class. Changes and removals are warnings.

    Args:
        changes: The result of `list_label_changes`.
    """
    added = [change["after"] for change in changes if change["before"] is None and change["after"]]
    removed = [change["before"] for change in changes if change["after"] is None and change["before"]]
    changed = [f"{change['before']} -> {change['after']}" for change in changes if change["before"] and change["after"]]
    if added:
        logger.info(f"Added {format_count(len(added), 'label')}: {format_class_counts(added)}.")
    if changed:
        logger.warning(f"Changed {format_count(len(changed), 'label')}: {format_class_counts(changed)}.")
    if removed:
        logger.warning(f"Removed {format_count(len(removed), 'label')}: {format_class_counts(removed)}.")


def _parse_labels(inputs: FinetuningInputs, classes: list[str]) -> ImageDataset:
    """Interpret the new labels in the context of the classifier's classes, so that "1.0" is its class "1"."""
    dataset = inputs.dataset
    if dataset.task != "single-label":  # Tags and values have one spelling.
        return dataset
    labels = match_class_spellings(dataset.labels, classes)
    if not inputs.has_class_list:
        # The classes of a review page were entered one by one, so none of them is a combination of others.
        labels = parse_added_labels(dataset.name, labels, [*classes, *filter(None, dataset.class_order)])
    return replace(dataset, labels=labels)


def _match_listed_labels(
    stored: StoredLabels, labeled_images: ImageDataset, source: Encoder, removal: LabelRemoval | None
) -> set[int]:
    """Return the indices of the stored labels whose image, or a re-encoded duplicate of it, has a new label."""
    stored.match_identical(decode_dataset(source, labeled_images))
    identical_indices = set(stored.matches)
    # If the original file still exists, a duplicate of it is an additional image, and does not replace its label.
    if removal != "unlisted":
        stored.match_recorded_paths()
    located_indices = set(stored.matches)
    stored.match_reencoded(labeled_images)
    return identical_indices | (stored.matches.keys() - located_indices)


def _find_withheld_labels(stored: StoredLabels, dataset: ImageDataset, listed_indices: set[int]) -> set[int]:
    """Return the indices of the other located labels whose image a review has excluded or marked as unsure."""
    spec = stored.classifier.spec
    marks = ReviewRecord().merge_dataset(dataset, spec).marked_images
    marked_hashes = {mark.content_hash for mark in marks}
    hash_by_index = {
        index: match.content_hash
        for index, match in stored.matches.items()
        if index not in listed_indices and match.content_hash in marked_hashes
    }
    # An excluded copy has the content of its original, whose label stays if it is an unmarked row.
    unmarked_images = dataset.select_subset(
        index
        for index, (path, label) in enumerate(zip(dataset.paths, dataset.labels, strict=True))
        if label is None and path not in dataset.unsure_labels
    )
    if not (hash_by_index and unmarked_images):
        return set(hash_by_index)
    unmarked_hashes = set(decode_signature_thumbnails(unmarked_images, spec).hashes.tolist())
    marked_locations = {mark.location for mark in marks}
    return {
        index
        for index, content_hash in hash_by_index.items()
        if content_hash not in unmarked_hashes or stored.get_labeled_image(index).file in marked_locations
    }


def _check_same_task(stored: StoredLabels, labeled_images: ImageDataset, listed_indices: set[int]) -> None:
    """Raise if the new labels have neither an image nor a class in common with the classifier."""
    new_classes = labeled_images.classes
    # A single class cannot be a classification task by itself, so it is taken to be an addition. Values have none.
    if listed_indices or len(new_classes) <= 1 or set(new_classes) & set(stored.classifier.classes):
        return
    raise TwinviewError(
        f"{stored.classifier.name} holds a classifier of {', '.join(stored.classifier.classes)}, and "
        f"{labeled_images.name} has none of its classes or images. Set {format_parameter('out')} to a new directory. "
        "To add the classes to this classifier, list one of its labels too."
    )


def _warn_about_new_tags(classifier: Encoder, dataset: ImageDataset, retained_count: int) -> None:
    """Warn if the retained labels were given before a tag existed, since they then count as its negatives."""
    if dataset.task == "multi-label" and (
        new_tags := [tag for tag in dataset.classes if tag not in classifier.classes]
    ):
        logger.warning(
            f"The images of {format_count(retained_count, 'earlier label')} count as not having the new tags: "
            f"{', '.join(new_tags)}. If some have them, list those images in {dataset.name} with all of their tags."
        )


def _check_images_located(stored: StoredLabels, label_indices: list[int]) -> None:
    """Raise if the image of any of these stored labels was not found."""
    missing_indices = [index for index in label_indices if index not in stored.matches]
    if not missing_indices:
        return
    raise TwinviewError(
        f"{stored.classifier.name} has {format_count(len(missing_indices), 'label')} whose images were moved, changed "
        f"or deleted ({format_class_counts(stored.labels[index] for index in missing_indices)}), such as "
        f"{stored.get_recorded_paths()[missing_indices[0]]}. The classifier is unchanged. Set "
        f"{format_parameter('unlabeled')} to the directory that contains the images, or set "
        f"{format_parameter('remove_labels', 'missing')} to update without them."
    )


def _locate_missing_images(stored: StoredLabels, inputs: FinetuningInputs) -> None:
    """Search every location for identical files first, because a re-encoded duplicate is the less certain match."""
    if not stored.missing_indices:
        return
    searched_datasets = []
    for dataset in _iterate_search_locations(inputs):
        searched_datasets.append(dataset)
        stored.search([dataset])
        if not stored.missing_indices:
            return
    for dataset in searched_datasets:
        stored.match_reencoded(dataset)


def _iterate_search_locations(inputs: FinetuningInputs) -> Iterator[ImageDataset]:
    """Yield the sets of files that may contain moved images, from the cheapest to the most expensive to read."""
    dataset = inputs.dataset
    if not dataset.is_in_memory:
        yield dataset.select_subset(index for index, label in enumerate(dataset.labels) if label is None)
        if dataset.excluded_images:
            yield dataset.excluded_images
    pool = inputs.load_unlabeled_pool()
    if pool and not pool.is_in_memory:
        yield pool
    if dataset.is_in_memory or not dataset.is_explicit_list:
        return
    directories = {
        Path(location).parent for location in map(dataset.get_location, range(len(dataset))) if not is_url(location)
    }
    # Their parents contain the other class directories. The manifest's directory is not searched, because it may be as
    # large as a home directory.
    parents = {directory.parent for directory in directories if dataset.root in directory.parent.parents}
    for directory in (*sorted(directories), *sorted(parents)):
        with suppress(TwinviewError):  # The directory does not exist, or contains no image.
            yield load_dataset(directory)


def _find_overwritten_ground_truth(stored: StoredLabels, dataset: ImageDataset) -> dict[str, str]:
    """Return the stored ground-truth label for each path of `dataset` that has an inferred label."""
    inferred_paths = dataset.inferred_label_paths
    paths_by_absolute_path = {
        dataset.get_location(index): path for index, path in enumerate(dataset.paths) if path in inferred_paths
    }
    return {
        paths_by_absolute_path[image.file]: image.label
        for image in map(stored.get_labeled_image, stored.matches)
        if image.file in paths_by_absolute_path and not image.is_inferred
    }


def _append_images(dataset: ImageDataset, images: list[LabeledImage]) -> ImageDataset:
    """Append labeled files to a dataset of files or of in-memory images, outside any held-out split."""
    if not images:
        return dataset
    paths = [image.file for image in images]
    labels = [*dataset.labels, *(image.label for image in images)]
    merged = replace(
        dataset,
        paths=dataset.paths + paths,
        labels=unify_spellings(dataset.name, labels, "label") if dataset.task == "single-label" else labels,
        splits=dataset.splits + [None] * len(images),
        groups=dataset.groups + [image.group for image in images],
    )
    in_memory_images = dataset.in_memory_images
    if in_memory_images is None:
        return merged

    def get_image(index: int) -> object:
        return in_memory_images[index] if index < len(dataset) else paths[index - len(dataset)]

    return replace(merged, in_memory_images=LazySubset(get_image, range(len(merged))))

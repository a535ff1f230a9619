"""Locate the images of the labels that a classifier stores. Images are identified by content, never by path."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinview.checkpoint.run_directory import RunDirectory
from twinview.curation.image_signatures import decode_signature_thumbnails, match_signatures
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.image_dataset import ImageDataset, hash_group_names
from twinview.data.samples import select_existing_identifiers
from twinview.data.storage.urls import is_url
from twinview.models.encoder import Encoder

MAX_LISTED_LABEL_COUNT = 30  # Keeps a message readable if nearly every label differs, as values do.


@dataclass(frozen=True)
class LabeledImage:
    """One label, with the file that currently holds its image.

    Attributes:
        file: The absolute path of the image.
        label: The class name, the tags or the value.
        group: The image's group name, if it has one.
        is_inferred: Whether the label came from a cluster name or from `predict`.
    """

    file: str
    label: str
    group: str | None
    is_inferred: bool


@dataclass(frozen=True)
class ImageMatch:
    """The image that was matched to a stored label.

    Attributes:
        dataset: The dataset that holds the image.
        index: Its index in `dataset`.
        content_hash: Its current content hash, which differs from the stored one if it was re-encoded.
    """

    dataset: ImageDataset
    index: int
    content_hash: int


class StoredLabels:
    """The labels of a classifier, and the images that have been matched to them so far.

    Attributes:
        classifier: The model that stores the labels.
        table: Its label table, with one row for each label.
        labels: The text of each label.
        matches: The image of each label that has been located, by label index.
    """

    def __init__(self, classifier: Encoder) -> None:
        """Read the labels, with no image matched yet.

        Args:
            classifier: Any model. A student stores its teacher's labels, and an encoder stores none.
        """
        self.classifier = classifier
        self.table = classifier.provenance.training_data.labels
        self.labels = self.table.get_labels(classifier.classes)
        self.matches: dict[int, ImageMatch] = {}
        self._run = _find_supervised_run(classifier)
        self._manifest = self._run.read_manifest() if self._run else None
        group_names = self._manifest.groups if self._manifest else []
        self._group_names_by_hash = dict(zip(hash_group_names(group_names).tolist(), group_names, strict=True))

    @property
    def missing_indices(self) -> list[int]:
        """The indices of the labels whose image has not been located."""
        return [index for index in range(len(self.labels)) if index not in self.matches]

    def match_identical(self, decoded: DecodedDataset) -> None:
        """Match the missing labels to images that have the same content hash.

        Args:
            decoded: The candidate images.
        """
        image_indices_by_hash: dict[int, list[int]] = defaultdict(list)
        for image_index, content_hash in enumerate(decoded.hashes.tolist()):
            image_indices_by_hash[content_hash].append(image_index)
        for label_index in self.missing_indices:
            content_hash = int(self.table.hashes[label_index])
            if image_indices := image_indices_by_hash.get(content_hash):
                # Identical files may each have had a label, so they are paired in order, and the last file is reused.
                image_index = image_indices.pop(0) if len(image_indices) > 1 else image_indices[0]
                self.matches[label_index] = ImageMatch(decoded.images, image_index, content_hash)

    def match_reencoded(self, dataset: ImageDataset) -> int:
        """Match each missing label to the nearest re-encoded or resized duplicate of its image.

        Args:
            dataset: The candidate images. Those that are identical to a labeled image are ignored.

        Returns:
            The number of new matches.
        """
        signatures = self.classifier.provenance.training_data.signatures.select(self.table.hashes)
        if not (self.missing_indices and len(signatures.hashes) and len(dataset)):
            return 0
        thumbnails = decode_signature_thumbnails(dataset, self.classifier.spec)
        if not len(thumbnails):
            return 0
        signature_indices, relative_distances = match_signatures(signatures, thumbnails)
        candidate_indices = np.flatnonzero((relative_distances <= 1) & ~np.isin(thumbnails.hashes, self.table.hashes))
        candidate_indices = candidate_indices[np.argsort(relative_distances[candidate_indices], kind="stable")]
        nearest_index_by_hash: dict[int, int] = {}
        for image_index in candidate_indices.tolist():
            nearest_index_by_hash.setdefault(int(signatures.hashes[signature_indices[image_index]]), image_index)

        previous_match_count = len(self.matches)
        for label_index in self.missing_indices:
            nearest_index = nearest_index_by_hash.get(int(self.table.hashes[label_index]))
            if nearest_index is not None:
                content_hash = int(thumbnails.hashes[nearest_index])
                self.matches[label_index] = ImageMatch(thumbnails.images, nearest_index, content_hash)
        return len(self.matches) - previous_match_count

    def match_recorded_paths(self, within: ImageDataset | None = None) -> None:
        """Search for the missing images at their training paths, and at the same paths relative to a moved run.

        Args:
            within: If set, only the files of this dataset are considered.
        """
        if not self._run:
            return
        paths = self._list_expected_paths()
        if within is None:
            existing_paths = select_existing_identifiers(paths)
            candidates = ImageDataset.from_paths(self.classifier.name, existing_paths)
        else:
            path_set = set(paths)
            candidates = within.select_subset(
                index for index in range(len(within)) if within.get_location(index) in path_set
            )
        self.search([candidates])

    def search(self, datasets: Iterable[ImageDataset]) -> None:
        """Match the missing labels to identical files, and stop reading once no label is missing.

        Args:
            datasets: The candidate images, in the order in which to read them.
        """
        for dataset in datasets:
            if not self.missing_indices:
                return
            if len(dataset):
                self.match_identical(decode_signature_thumbnails(dataset, self.classifier.spec))

    def get_labeled_image(self, label_index: int) -> LabeledImage:
        """Return a label together with its image's file.

        Args:
            label_index: A key of `matches` whose image is a file.

        Returns:
            The label. The group that the image has in its dataset takes precedence over the stored one.
        """
        match = self.matches[label_index]
        group = match.dataset.groups[match.index]
        if group is None and (group_hash := int(self.table.group_keys[label_index])):
            # A model file without its run directory has only the hash of the group name.
            group = self._group_names_by_hash.get(group_hash, f"group-{group_hash:016x}")
        return LabeledImage(
            file=match.dataset.get_location(match.index),
            label=self.labels[label_index],
            group=group,
            is_inferred=bool(self.table.is_inferred[label_index]),
        )

    def get_recorded_paths(self) -> list[str]:
        """Return the path that each label's image had during training, or its hash if the run does not list it."""
        paths_by_hash = {}
        if self._manifest:
            paths_by_hash = dict(zip(self._manifest.hash_array.tolist(), self._manifest.paths, strict=True))
        return [paths_by_hash.get(content_hash, f"{content_hash:016x}") for content_hash in self.table.hashes.tolist()]

    def _list_expected_paths(self) -> list[str]:
        """List the training paths of the missing images, preceded by where they are if they moved with the run."""
        assert self._run
        assert self._manifest
        is_missing = np.isin(self._manifest.hash_array, self.table.hashes[self.missing_indices])
        training_paths = self._run.read_image_paths()
        paths = [training_paths[index] for index in np.flatnonzero(is_missing)]
        original_directory = self._manifest.run_directory
        if not original_directory or Path(original_directory) == self._run.path:
            return paths
        moved_paths = [
            os.path.normpath(self._run.path / os.path.relpath(path, original_directory))
            for path in paths
            # Windows has no relative path to another drive.
            if not is_url(path) and Path(path).anchor == Path(original_directory).anchor
        ]
        return moved_paths + paths


def format_class_counts(labels: Iterable[str]) -> str:
    """Format the number of labels of each class for a message.

    Args:
        labels: One class name for each label.

    Returns:
        Text such as "cat 3, dog 12", sorted by label. After `MAX_LISTED_LABEL_COUNT` distinct labels, it only counts.
    """
    counts = sorted(Counter(labels).items())
    text = ", ".join(f"{name} {count:,}" for name, count in counts[:MAX_LISTED_LABEL_COUNT])
    omitted_count = sum(count for _, count in counts[MAX_LISTED_LABEL_COUNT:])
    return f"{text}, and {omitted_count:,} more" if omitted_count else text


def _find_supervised_run(model: Encoder) -> RunDirectory | None:
    """Return the model's run directory if its image manifest lists the labeled images, which a student's does not."""
    if not model.provenance.run_directory:
        return None
    run = RunDirectory(model.provenance.run_directory)
    return run if run.manifest_path.exists() and run.read_metadata().is_supervised else None

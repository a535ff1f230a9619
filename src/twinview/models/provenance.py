"""Where a model came from, and which images trained it. Images are identified by content; no image path is stored."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from twinview.utils.typing import Array, HashArray, IntArray

# Length of a perceptual signature. It is part of the saved format.
SIGNATURE_DIM = 64


def _create_empty_hashes() -> HashArray:
    return np.empty(0, np.uint64)


@dataclass(frozen=True)
class LabelTable:
    """The labels that a classifier was trained on. Each array but `distinct_labels` has shape (N,).

    Attributes:
        hashes: Content hash of each image.
        class_indices: Index of each label in `distinct_labels` or, if that is empty, in the model's classes.
        group_keys: Hash of each image's group name, or 0 if it has no group.
        is_inferred: Whether the label came from a cluster or a prediction instead of being assigned to this image.
        distinct_labels: The sets of tags or the values, as the bytes of a JSON list of their texts. It is empty if
            every label is a class.
    """

    hashes: HashArray = field(default_factory=_create_empty_hashes)
    class_indices: IntArray = field(default_factory=lambda: np.empty(0, np.int64))
    group_keys: HashArray = field(default_factory=_create_empty_hashes)
    is_inferred: Array = field(default_factory=lambda: np.empty(0, bool))
    distinct_labels: Array = field(default_factory=lambda: np.empty(0, np.uint8))

    @classmethod
    def from_labels(
        cls,
        hashes: HashArray,
        labels: Sequence[str | None],
        classes: list[str],
        group_keys: HashArray,
        is_inferred: Array,
    ) -> Self:
        """Create the table of N labeled images.

        Args:
            hashes: Content hash of each image.
            labels: The label of each image.
            classes: The model's classes.
            group_keys: Hash of each image's group name, or 0.
            is_inferred: Whether each label came from a cluster or a prediction.

        Returns:
            The table.
        """
        texts = list(map(str, labels))
        are_classes = set(texts) <= set(classes)
        names = classes if are_classes else sorted(set(texts))
        index_by_name = {name: index for index, name in enumerate(names)}
        class_indices = np.array([index_by_name[text] for text in texts], np.int64)
        encoded_names = b"" if are_classes else json.dumps(names).encode()
        return cls(hashes, class_indices, group_keys, is_inferred, np.array(list(encoded_names), np.uint8))

    def __len__(self) -> int:
        return len(self.hashes)

    def get_labels(self, classes: list[str]) -> list[str]:
        """Return the label of each image.

        Args:
            classes: The model's classes.

        Returns:
            The labels that `from_labels` was given.
        """
        names = json.loads(self.distinct_labels.tobytes()) if len(self.distinct_labels) else classes
        return [names[index] for index in self.class_indices]


@dataclass(frozen=True)
class SignatureTable:
    """Perceptual signatures of labeled images, which identify them after re-encoding or resizing.

    Attributes:
        hashes: Content hash of each image, of shape (N,).
        vectors: Signatures of shape (N, SIGNATURE_DIM).
        neighbor_distances: Distance from each signature to that of the nearest different image, of shape (N,).
    """

    hashes: HashArray = field(default_factory=_create_empty_hashes)
    vectors: Array = field(default_factory=lambda: np.empty((0, SIGNATURE_DIM), np.float16))
    neighbor_distances: Array = field(default_factory=lambda: np.empty(0, np.float32))

    def select(self, hashes: HashArray) -> SignatureTable:
        """Select rows by content hash.

        Args:
            hashes: The hashes to keep. Those that the table lacks are ignored.

        Returns:
            The matching rows, in this table's order.
        """
        is_selected = np.isin(self.hashes, hashes)
        return SignatureTable(self.hashes[is_selected], self.vectors[is_selected], self.neighbor_distances[is_selected])

    def merge(self, other: SignatureTable) -> SignatureTable:
        """Compute the union of two tables.

        Args:
            other: The table whose row is kept if both contain a hash.

        Returns:
            One row for each hash, sorted by hash.
        """
        hashes, indices = np.unique(np.concatenate([other.hashes, self.hashes]), return_index=True)
        vectors = np.concatenate([other.vectors, self.vectors])
        neighbor_distances = np.concatenate([other.neighbor_distances, self.neighbor_distances])
        return SignatureTable(hashes, vectors[indices], neighbor_distances[indices])


@dataclass(frozen=True)
class TrainingDataHashes:
    """The training images of a model and of the weights that it started from.

    Attributes:
        labeled: Hashes of the images that were used with their labels.
        unlabeled: Hashes of the images that were used without labels.
        groups: Hashes of the labeled images' group names.
        head_only: The subset of `labeled` that trained a linear head only, and did not affect the features.
        labels: The labels of the current head.
        signatures: Signatures of labeled images. It may cover only some of them.
    """

    labeled: HashArray = field(default_factory=_create_empty_hashes)
    unlabeled: HashArray = field(default_factory=_create_empty_hashes)
    groups: HashArray = field(default_factory=_create_empty_hashes)
    head_only: HashArray = field(default_factory=_create_empty_hashes)
    labels: LabelTable = field(default_factory=LabelTable)
    signatures: SignatureTable = field(default_factory=SignatureTable)

    @property
    def encoder_labeled(self) -> HashArray:
        """Hashes of the images whose labels affected the features."""
        return np.setdiff1d(self.labeled, self.head_only)

    def add_unlabeled(self, hashes: HashArray) -> Self:
        """Record images that were used without labels.

        Args:
            hashes: Content hashes of the images.

        Returns:
            An updated copy.
        """
        return replace(self, unlabeled=np.union1d(self.unlabeled, hashes))

    def add_labeled(self, hashes: HashArray, group_keys: HashArray, is_head_only: bool) -> Self:
        """Record images that were used with their labels.

        Args:
            hashes: Content hashes of the images.
            group_keys: Hashes of their group names. 0 means no group.
            is_head_only: Whether the encoder was frozen while it was trained on them.

        Returns:
            An updated copy.
        """
        labeled = np.union1d(self.labeled, hashes)
        encoder_labeled = self.encoder_labeled if is_head_only else np.union1d(self.encoder_labeled, hashes)
        return replace(
            self,
            labeled=labeled,
            groups=np.union1d(self.groups, group_keys[group_keys != 0]),
            head_only=np.setdiff1d(labeled, encoder_labeled),
        )

    def add_teacher(self, teacher: TrainingDataHashes) -> Self:
        """Record a teacher's training images in its student.

        The teacher's head is part of the distillation loss, so all of its labels affect the student's features.

        Args:
            teacher: The teacher's training images.

        Returns:
            An updated copy, with the teacher's label table.
        """
        combined = self.add_unlabeled(teacher.unlabeled)
        combined = combined.add_labeled(teacher.labeled, teacher.groups, is_head_only=False)
        return replace(combined, labels=teacher.labels, signatures=self.signatures.merge(teacher.signatures))


@dataclass(frozen=True)
class Provenance:
    """The origin of a model's weights. It does not affect the model's outputs.

    Attributes:
        name: The name that messages and results use: a run directory as the caller spelled it, or a timm name.
        run_directory: The absolute path of the run that the model came from, or None.
        training_data: The images that trained the model, for detecting test-set leakage and updating labels.
    """

    name: str
    run_directory: Path | None = None
    training_data: TrainingDataHashes = field(default_factory=TrainingDataHashes)

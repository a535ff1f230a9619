"""Detect data leakage: test images that a model was trained on, directly or through a duplicate or a group."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from twinview.checkpoint.run_directory import RunDirectory
from twinview.curation.deduplication import find_duplicate_ids
from twinview.curation.image_signatures import decode_signature_thumbnails, match_signatures
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.image_dataset import ImageDataset, hash_group_names
from twinview.data.samples import select_existing_identifiers
from twinview.evaluation.splits import DataSplit
from twinview.models.encoder import Encoder
from twinview.utils.logging import logger
from twinview.utils.text import format_count
from twinview.utils.typing import Array, HashArray

# If a larger fraction of the test images had to be excluded, too few would remain to score on.
MAX_EXCLUDED_FRACTION = 0.9


class Leakage(NamedTuple):
    """The overlap between one model's training data and a test set.

    Attributes:
        overlap_count: The number of test images that the model was trained on, with or without their labels.
        is_leaked: Whether it was trained on the labels of so many test images that they could not be excluded.
        unlabeled_overlap_count: The number of scored images that it was trained on without their labels.
        is_fully_checked: False if re-encoded duplicates of some of its labeled images could not be searched for.
    """

    overlap_count: int
    is_leaked: bool
    unlabeled_overlap_count: int
    is_fully_checked: bool

    def list_caveats(self, model_name: str) -> list[str]:
        """List the sentences that must accompany the model's score.

        Args:
            model_name: The model's name in messages.

        Returns:
            The sentences. There are none for a leaked model, whose score is invalid in any case.
        """
        if self.is_leaked:
            return []
        caveats = []
        if self.unlabeled_overlap_count:
            caveats.append(
                f"{model_name} was trained on {format_count(self.unlabeled_overlap_count, 'scored image')} without "
                "labels, so it may score lower on new images."
            )
        if not self.is_fully_checked:
            caveats.append(
                f"Cannot check for re-encoded duplicates of the labeled training images of {model_name}: it was saved "
                "without their signatures, and the files have moved."
            )
        return caveats


def remove_leaked_samples(
    split: DataSplit, decoded: DecodedDataset, models: Sequence[Encoder]
) -> tuple[DataSplit, list[Leakage]]:
    """Exclude the test images whose label, or whose duplicate's or group's label, any of the models was trained on.

    Test images that a model was trained on without labels are reported, and stay in the split.

    Args:
        split: The split of `decoded`.
        decoded: The images.
        models: The models that will be scored on the same test images.

    Returns:
        The reduced split, and the leakage of each model. The images of a model with `is_leaked` are not excluded.
    """
    test_count = len(split.test_indices)
    is_excluded = np.zeros(test_count, bool)
    leakages = []
    for model in models:
        is_labeled, is_fully_checked = _find_labeled_overlap(split, decoded, model)
        is_unlabeled = _match_test_hashes(split, decoded, model.provenance.training_data.unlabeled) & ~is_labeled
        is_leaked = bool((is_labeled | is_excluded).mean() > MAX_EXCLUDED_FRACTION and is_labeled.any())
        if not is_leaked:
            is_excluded |= is_labeled
        if is_labeled.any():
            consequence = "Its scores are optimistic." if is_leaked else "They are not scored."
            logger.warning(
                f"{model.name} was trained on the labels of {is_labeled.sum():,} of the {test_count:,} test images. "
                f"{consequence}"
            )
        if is_unlabeled.any():
            logger.warning(
                f"{model.name} was trained on {is_unlabeled.sum():,} of the {test_count:,} test images without labels."
            )
        leakages.append(
            Leakage(
                overlap_count=int((is_labeled | is_unlabeled).sum()),
                is_leaked=is_leaked,
                unlabeled_overlap_count=int((is_unlabeled & ~is_excluded).sum()),
                is_fully_checked=is_fully_checked,
            )
        )
    return replace(split, test_indices=split.test_indices[~is_excluded]), leakages


def find_labels_leaked_into_features(decoded: DecodedDataset, model: Encoder) -> Array:
    """Find the images whose label, or whose duplicate's or group's label, affected a model's features.

    Labels that only trained a linear head do not count, because a new probe discards that head.

    Args:
        decoded: N images.
        model: The model whose features a probe will be cross-validated on.

    Returns:
        A mask of shape (N,).
    """
    training_data = model.provenance.training_data
    hashes = training_data.encoder_labeled
    if not len(hashes):
        return np.zeros(len(decoded), bool)
    is_in_trained_group = np.isin(hash_group_names(decoded.images.groups), training_data.groups)
    is_leaked = np.isin(decoded.hashes, hashes) | is_in_trained_group
    other_indices = np.flatnonzero(~is_leaked)
    is_duplicate, _ = _find_training_duplicates(decoded.images.select_subset(other_indices), model, hashes)
    is_leaked[other_indices] = is_duplicate
    return is_leaked


def _find_labeled_overlap(split: DataSplit, decoded: DecodedDataset, model: Encoder) -> tuple[Array, bool]:
    """Return a mask of the test images whose labels `model` was trained on, and whether the search was complete."""
    training_data = model.provenance.training_data
    test_images = decoded.images.select_subset(split.test_indices)
    is_labeled = _match_test_hashes(split, decoded, training_data.labeled)
    # The split already identifies duplicates within the dataset, so only the other training images are searched for.
    external_hashes = np.setdiff1d(training_data.labeled, decoded.hashes)
    is_duplicate, is_fully_checked = _find_training_duplicates(test_images, model, external_hashes)
    is_labeled |= is_duplicate

    is_in_trained_group = np.isin(hash_group_names(test_images.groups), training_data.groups) & ~is_labeled
    if is_in_trained_group.any():
        group_name = test_images.groups[is_in_trained_group.argmax()]
        logger.warning(
            f"{model.name} was trained on labels from the groups of "
            f"{format_count(int(is_in_trained_group.sum()), 'test image')}, such as {group_name!r}. "
            "If that is a different group with the same name, rename it."
        )
    return is_labeled | is_in_trained_group, is_fully_checked


def _match_test_hashes(split: DataSplit, decoded: DecodedDataset, hashes: HashArray) -> Array:
    """Return a mask of the test images that have one of `hashes`, or a duplicate in `decoded` that does."""
    matched_duplicate_ids = split.duplicate_ids[np.isin(decoded.hashes, hashes)]
    return np.isin(split.duplicate_ids[split.test_indices], matched_duplicate_ids)


def _find_training_duplicates(dataset: ImageDataset, model: Encoder, hashes: HashArray) -> tuple[Array, bool]:
    """Find re-encoded, resized or in-memory duplicates of some of a model's labeled training images.

    Training files that still exist are compared pixel by pixel, which is the more precise test. The others are
    recognized by the signatures that the model stores.

    Args:
        dataset: N readable images.
        model: The model.
        hashes: The content hashes of the training images to search for.

    Returns:
        A mask of shape (N,) of the duplicates, and whether every image in `hashes` could be searched for.
    """
    image_count = len(dataset)
    is_duplicate = np.zeros(image_count, bool)
    if not (len(hashes) and image_count):
        return is_duplicate, True
    training_paths, file_hashes = _find_training_files(model, hashes)
    if training_paths and not dataset.is_in_memory:
        paths = [dataset.get_location(index) for index in range(image_count)]
        duplicate_ids = find_duplicate_ids(ImageDataset.from_paths(dataset.name, paths + training_paths))
        is_duplicate |= np.isin(duplicate_ids[:image_count], duplicate_ids[image_count:])
        hashes = np.setdiff1d(hashes, file_hashes)
    signatures = model.provenance.training_data.signatures.select(hashes)
    if len(signatures.hashes):
        thumbnails = decode_signature_thumbnails(dataset, model.spec)
        _, relative_distances = match_signatures(signatures, thumbnails)
        is_duplicate[thumbnails.source_indices] |= relative_distances <= 1
    return is_duplicate, len(signatures.hashes) == len(hashes)


def _find_training_files(model: Encoder, hashes: HashArray) -> tuple[list[str], HashArray]:
    """Return the paths and hashes of the model's training files whose current content has one of `hashes`."""
    if not model.provenance.run_directory:
        return [], hashes[:0]
    run = RunDirectory(model.provenance.run_directory)
    if not run.manifest_path.exists():
        return [], hashes[:0]
    is_requested = np.isin(run.read_manifest().hash_array, hashes)
    paths = select_existing_identifiers(itertools.compress(run.read_image_paths(), is_requested))
    if not paths:
        return [], hashes[:0]
    thumbnails = decode_signature_thumbnails(ImageDataset.from_paths(model.name, paths), model.spec)
    is_unchanged = np.isin(thumbnails.hashes, hashes)
    return list(itertools.compress(thumbnails.images.paths, is_unchanged)), thumbnails.hashes[is_unchanged]

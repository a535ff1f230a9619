"""Select the images on which a trained model is scored, and state the result with its caveats."""

from typing import Literal, NamedTuple, TypedDict

import numpy as np

from twinview.curation.deduplication import find_duplicate_ids
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.image_dataset import ImageDataset
from twinview.evaluation.leakage import Leakage, remove_leaked_samples
from twinview.evaluation.splits import DataSplit, compute_cluster_ids, get_test_split_name
from twinview.evaluation.strata import encode_strata
from twinview.models.embedding import decode_dataset
from twinview.models.encoder import Encoder
from twinview.utils.text import format_count
from twinview.utils.typing import Array, IntArray

MAX_MISTAKES = 60  # The review page shows a thumbnail of each listed error.


class ReportSummary(TypedDict):
    """What the report of a trained model holds for every task.

    Attributes:
        verdict: A summary in sentences.
        outcome: "leaked" if the model was trained on nearly all test labels, so that the scores are invalid.
        model: The model's name.
        data: The dataset's name.
        test_images: The number of scored images.
        tested_on: Which part of the dataset they come from.
        skipped: The reason for each image that could not be decoded, by path.
    """

    verdict: str
    outcome: Literal["scored", "leaked"]
    model: str
    data: str
    test_images: int
    tested_on: str
    skipped: dict[str, str]


class ScoredImages(NamedTuple):
    """The test images of a dataset for one model.

    Attributes:
        model_name: The model's name in messages.
        test_set: All readable test images.
        decoded: The N images of `test_set` whose labels the model was not trained on, or all if `leakage.is_leaked`.
        cluster_ids: Ids of shape (N,) that are equal for duplicates and for the images of one group.
        leakage: The overlap of `test_set` with the model's training data.
        description: Which part of the dataset `test_set` is, as a phrase such as "its test split".
    """

    model_name: str
    test_set: DecodedDataset
    decoded: DecodedDataset
    cluster_ids: IntArray
    leakage: Leakage
    description: str

    def create_summary(self, score_text: str, sentences: list[str], is_error: bool = False) -> ReportSummary:
        """Combine a score with the caveats of these images.

        Args:
            score_text: The primary metric's name, value and interval.
            sentences: What else the verdict says about a valid score.
            is_error: Whether a lower score is better.

        Returns:
            The summary.
        """
        name = self.model_name
        images_text = format_count(len(self.decoded), "image")
        if self.leakage.is_fully_checked:
            images_text += " whose labels it was not trained on"
        verdict = " ".join([f"{name} has {score_text} on {images_text}.", *sentences, *self.leakage.list_caveats(name)])
        if self.leakage.is_leaked:
            bias = "too low" if is_error else "too high"
            verdict = f"No valid score: {name} was trained on these images' labels, so {score_text} is {bias}."
        return ReportSummary(
            verdict=verdict,
            outcome="leaked" if self.leakage.is_leaked else "scored",
            model=name,
            data=self.test_set.images.name,
            test_images=len(self.decoded),
            tested_on=self.description,
            skipped=self.test_set.skipped,
        )


def select_scored_images(model: Encoder, dataset: ImageDataset) -> ScoredImages:
    """Decode the test images, and exclude those whose labels the model was trained on.

    Args:
        model: A model with a supervised head.
        dataset: Labeled images. If it has a test or validation split, only that split is scored.

    Returns:
        The images to score.
    """
    description = "its labeled images"
    if split_name := get_test_split_name(dataset):
        dataset = dataset.select_subset(index for index, name in enumerate(dataset.splits) if name == split_name)
        description = f"its {split_name} split"
    test_set = decode_dataset(model, dataset)
    split, (leakage,) = remove_leaked_samples(_create_test_only_split(test_set.images, description), test_set, [model])
    indices = split.test_indices
    return ScoredImages(
        model.name, test_set, test_set.select_subset(indices), split.cluster_ids[indices], leakage, description
    )


def sort_selected_indices(mask: Array, keys: Array) -> IntArray:
    """Rank some of the images.

    Args:
        mask: The images to rank, as a boolean mask of shape (N,).
        keys: Shape (N,).

    Returns:
        The indices that `mask` selects, in order of decreasing key.
    """
    indices = np.flatnonzero(mask)
    return indices[np.argsort(-keys[indices], kind="stable")]


def _create_test_only_split(dataset: ImageDataset, test_description: str) -> DataSplit:
    """Create a split in which every image is a test image, and a leaked image affects its whole cluster."""
    cluster_ids = compute_cluster_ids(dataset, find_duplicate_ids(dataset))
    indices = np.arange(len(dataset))
    return DataSplit(
        classes=dataset.classes,
        targets=encode_strata(dataset),
        duplicate_ids=cluster_ids,
        cluster_ids=cluster_ids,
        train_indices=indices[:0],
        validation_indices=indices[:0],
        test_indices=indices,
        test_description=test_description,
        test_duplicate_count=0,
    )

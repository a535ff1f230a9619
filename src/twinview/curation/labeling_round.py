"""One round of active learning: from a dataset and its existing labels to the images to label next."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch

from twinview.config.types import TaskName
from twinview.curation.active_learning import (
    compute_margin_uncertainty,
    select_inspection_indices,
    select_representative_indices,
)
from twinview.curation.label_carryover import collect_earlier_rows, parse_carried_labels
from twinview.curation.review_manifest import (
    ReviewManifest,
    ReviewRow,
    create_marked_rows,
    create_rows,
    extend_class_order,
    resolve_class_order,
    select_locations,
)
from twinview.curation.review_record import ReviewRecord
from twinview.data.class_names import get_name_rules
from twinview.data.image_dataset import ImageDataset, list_locations
from twinview.data.readers.label_parsing import unify_spellings
from twinview.errors import TwinviewError, format_parameter
from twinview.feature_cache import CachedFeatures, extract_features
from twinview.models.encoder import Encoder
from twinview.utils.sampling import sample_indices
from twinview.utils.typing import HashArray

# Images are selected from a sample of this size, which bounds the time spent on embedding a large dataset, or from
# this many candidates per selected image if that is more.
CANDIDATE_POOL_SIZE = 20_000
MIN_CANDIDATES_PER_SELECTION = 10
MIN_CANDIDATE_POOL_SIZE = 500  # The sample for large inputs is smaller, down to this size.


@dataclass(frozen=True)
class LabelingRound:
    """The images to label next, and the labels that are carried over.

    Attributes:
        selected: The features of the images to label, in dataset order.
        manifest: The labels and review statuses of earlier rounds, followed by the selected images.
    """

    selected: CachedFeatures
    manifest: ReviewManifest


def plan_labeling_round(
    model: Encoder,
    dataset: ImageDataset,
    count: int,
    seed: int,
    task: TaskName | None = None,
    class_names: Sequence[str] = (),
) -> LabelingRound:
    """Select unlabeled images of the training split, by diversity and, for a trained model, by uncertainty.

    A model with an anomaly detector spends part of `count` on anomalous images and on small clusters.

    Args:
        model: An encoder, or a classifier whose stored labels are carried over.
        dataset: The images to select from. Labels that come from a manifest are carried over.
        count: The number of images to select.
        seed: Seeds the order of the candidates, and so the initialization of k-means.
        task: The type of the labels. The default is the model's, or else is inferred from `dataset`.
        class_names: Classes or tags to offer, after those that already have a key.

    Returns:
        The selection, in which no image is excluded or unsure, or has the content of a labeled one.

    Raises:
        TwinviewError: If the task is in doubt or is not the model's, or if `count` is less than 1 or exceeds the
            number of readable unlabeled images.
    """
    dataset = parse_carried_labels(dataset, task, model)
    _validate_class_names(class_names, dataset.task or "single-label")
    training_dataset = dataset.select_pretraining_images()
    earlier_rows = collect_earlier_rows(model, dataset, training_dataset)
    labeled_locations = [
        row.location for row in earlier_rows if row.label is not None and not row.status and not row.is_held_out
    ]
    labeled_features = None
    if labeled_locations:
        labeled_features = extract_features(model, select_locations(dataset, labeled_locations))

    pool = extract_features(model, _sample_pool(model, training_dataset, earlier_rows, count))
    marked_rows = create_marked_rows(model, pool.decoded, dataset)
    is_candidate = ~np.isin(pool.decoded.hashes, _collect_labeled_hashes(model, labeled_features))
    is_candidate &= ~np.isin(list_locations(pool.images), [row.location for row in marked_rows])
    candidate_indices = np.flatnonzero(is_candidate)
    _validate_count(count, len(candidate_indices))
    candidates = pool.select_subset(candidate_indices[sample_indices(len(candidate_indices), seed=seed)])
    selected = _select_candidates(candidates, labeled_features, count)

    class_order = extend_class_order(resolve_class_order(dataset, model), class_names)
    rows = [*earlier_rows, *marked_rows, *create_rows(selected.images)]
    return LabelingRound(selected, ReviewManifest(dataset, rows, dataset.task, class_order))


def _sample_pool(model: Encoder, dataset: ImageDataset, earlier_rows: list[ReviewRow], count: int) -> ImageDataset:
    """Sample the images that have no row yet. Those at the location of a mark are added, to be recognized."""
    record = ReviewRecord.read(model.provenance.run_directory)
    locations = list_locations(dataset)
    earlier_locations = {row.location for row in earlier_rows}
    unlabeled = dataset.select_subset(
        index for index, location in enumerate(locations) if location not in earlier_locations
    )
    _validate_count(count, len(unlabeled))
    default_pool_size = model.spec.scale_image_count(CANDIDATE_POOL_SIZE, MIN_CANDIDATE_POOL_SIZE)
    sample = unlabeled.sample_subset(max(default_pool_size, MIN_CANDIDATES_PER_SELECTION * count))
    pool_locations = {*list_locations(sample), *(image.location for image in record.marked_images)} - earlier_locations
    return dataset.select_subset(index for index, location in enumerate(locations) if location in pool_locations)


def _collect_labeled_hashes(model: Encoder, labeled_features: CachedFeatures | None) -> HashArray:
    """Return the content hashes of the images that have a label, in the classifier or in the dataset."""
    training_data = model.provenance.training_data
    # A classifier that was saved without its labels still has the hashes of its labeled images.
    lacks_label_table = bool(model.classes) and not len(training_data.labels)
    hashes = training_data.labeled if lacks_label_table else training_data.labels.hashes
    if labeled_features is None:
        return hashes
    return np.concatenate([hashes, labeled_features.decoded.hashes])


def _select_candidates(
    candidates: CachedFeatures, labeled_features: CachedFeatures | None, count: int
) -> CachedFeatures:
    """Select `count` of the shuffled `candidates`, and return them in dataset order."""
    model = candidates.model
    uncertainty = None
    if model.classes:
        logits = model.task.select_decision_logits(torch.from_numpy(candidates.compute_head_outputs()))
        uncertainty = compute_margin_uncertainty(logits, torch.from_numpy(candidates.detect_ood())).to(model.device)
    embeddings = candidates.to_tensor()
    labeled_count = 0
    if labeled_features is not None:
        embeddings = torch.cat([labeled_features.to_tensor(), embeddings])
        labeled_count = len(labeled_features)
    if model.patch_summary_dim:
        selection = select_inspection_indices(embeddings, model.patch_summary_dim, labeled_count, count, uncertainty)
    else:
        selection = select_representative_indices(embeddings, labeled_count, count, uncertainty)
    indices = np.array(selection) - labeled_count
    return candidates.select_subset(indices[np.argsort(candidates.decoded.source_indices[indices])])


def _validate_class_names(names: Sequence[str], task: TaskName) -> None:
    if names and task == "regression":
        raise TwinviewError(f"The labels of a regression task are numbers. Omit {format_parameter('classes')}.")
    for name, rule in product(names, get_name_rules(task)):
        if re.fullmatch(rule["pattern"], name, re.IGNORECASE):
            raise TwinviewError(f"{format_parameter('classes')} lists {name!r}. {rule['message']} Rename it.")
    unify_spellings(format_parameter("classes"), list(names), "label")  # It rejects names that differ only in case.


def _validate_count(count: int, unlabeled_count: int) -> None:
    if not 1 <= count <= unlabeled_count:
        raise TwinviewError(
            f"{format_parameter('count', count)} is out of range: it must be from 1 to the number of unlabeled "
            f"images, {unlabeled_count:,}."
        )

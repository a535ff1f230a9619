"""Find the classes, tags or values that a probe contradicts when it is fitted without them."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from twinview.config.types import TaskName
from twinview.curation.issue_scores import compute_label_error_scores, compute_value_error_scores
from twinview.data.label_format import format_tags, format_value
from twinview.data.targets import Targets, parse_targets
from twinview.feature_cache import CachedFeatures
from twinview.metrics.tags import compute_tag_scores
from twinview.probes.embedding_layout import EmbeddingLayout
from twinview.probes.tag_probe import fit_tag_probe
from twinview.probes.value_probe import fit_value_probe
from twinview.utils.logging import logger
from twinview.utils.sampling import sample_indices
from twinview.utils.text import format_count
from twinview.utils.typing import IntArray

MIN_LABEL_ERROR_SCORE = 0.5  # Even odds. Correct labels reach lower scores.
# An image has many tags, and a probe misjudges some of them far more often than a person does. So a tag scores 0.5 only
# if the probe contradicts it at these odds.
MIDPOINT_TAG_ODDS = 9
MIN_VALUE_COUNT = 10  # Fewer values do not determine the 90% interval with which each one is compared.
MAX_SUGGESTED_DECIMALS = 12  # Bounds the search for the precision of the labels.


class LabelError(NamedTuple):
    """One suspect label.

    Attributes:
        image_index: The image's index.
        score: How strongly the other labels contradict it, from `MIN_LABEL_ERROR_SCORE` to 1.
        suggested_label: The label that they imply.
    """

    image_index: int
    score: float
    suggested_label: str


def find_label_errors(features: CachedFeatures, duplicate_ids: IntArray) -> Iterator[LabelError]:
    """Check each label against the others.

    Args:
        features: The features of N images. Their labels are checked if `parse_targets` has read them.
        duplicate_ids: Ids of shape (N,) that are equal for duplicates, which must not confirm each other's tags or
            values.

    Yields:
        The suspect labels, in no particular order.
    """
    if features.images.task is not None and any(features.images.labels):
        targets = parse_targets(features.images)
        yield from _FINDERS[targets.task](features, targets, duplicate_ids)


def _find_class_errors(features: CachedFeatures, targets: Targets, duplicate_ids: IntArray) -> Iterator[LabelError]:
    classes = targets.names
    if len(classes) < 2:
        return
    class_indices = targets.values  # -1 for an unlabeled image.
    class_sizes = np.bincount(class_indices + 1)[class_indices + 1]
    # The other labels cannot confirm the only label of a class.
    indices = np.flatnonzero((class_indices >= 0) & (class_sizes > 1))
    if not len(indices):
        return
    indices = indices[sample_indices(len(indices))]
    device_targets = torch.from_numpy(class_indices[indices]).to(features.model.device)
    scores, alternative_classes = compute_label_error_scores(features.to_tensor(indices), device_targets, len(classes))
    for index, score, class_index in zip(indices.tolist(), scores.tolist(), alternative_classes.tolist(), strict=True):
        if score > MIN_LABEL_ERROR_SCORE:
            yield LabelError(index, score, classes[class_index])


def _find_tag_errors(features: CachedFeatures, targets: Targets, duplicate_ids: IntArray) -> Iterator[LabelError]:
    """Score an image by its least plausible tag, which may be wrongly present or wrongly absent."""
    indices = np.flatnonzero(targets.is_labeled)
    has_tag = targets.values[indices] > 0
    if len(np.unique(has_tag, axis=0)) < 2:
        return
    embeddings = features.to_tensor(indices)
    cluster_ids = duplicate_ids[indices]
    logits = fit_tag_probe(
        embeddings, has_tag, cluster_ids, embeddings[:0], EmbeddingLayout.from_model(features.model)
    ).held_out_logits
    scores = compute_tag_scores(logits, has_tag, cluster_ids, targets.names)
    assert scores is not None
    # Without this test, every occurrence of a rare tag that the features do not show would be listed.
    is_learned = np.array(
        [(entry["average_precision_interval"] or [0])[0] > (entry["chance"] or 0) for entry in scores["per_tag"]]
    )
    if not is_learned.all():
        logger.warning(
            f"Not checking {format_count(int((~is_learned).sum()), 'tag')} that a probe predicts no better than "
            f"chance, such as {targets.names[is_learned.argmin()]!r}."
        )
    contrary_log_odds = torch.from_numpy(np.where(has_tag, -logits, logits))
    error_scores = is_learned * (contrary_log_odds - math.log(MIDPOINT_TAG_ODDS)).sigmoid().numpy()
    is_wrong = error_scores > MIN_LABEL_ERROR_SCORE
    for row in np.flatnonzero(is_wrong.any(1)):
        suggested_tags = (targets.names[index] for index in np.flatnonzero(has_tag[row] ^ is_wrong[row]))
        yield LabelError(int(indices[row]), float(error_scores[row].max()), format_tags(suggested_tags))


def _find_value_errors(features: CachedFeatures, targets: Targets, duplicate_ids: IntArray) -> Iterator[LabelError]:
    indices = np.flatnonzero(targets.is_labeled)
    values = targets.values[indices]
    if len(values) < MIN_VALUE_COUNT or np.ptp(values) == 0:
        logger.warning(f"Labels are not checked. That requires {MIN_VALUE_COUNT} values that are not all equal.")
        return
    embeddings = features.to_tensor(indices)
    fit = fit_value_probe(
        embeddings, values, duplicate_ids[indices], embeddings[:0], EmbeddingLayout.from_model(features.model)
    )
    scores = compute_value_error_scores(values, fit.held_out_outputs, fit.mapping)
    # A suggestion has as many decimals as the labels, so that a grade stays an integer.
    decimals = next(
        (count for count in range(MAX_SUGGESTED_DECIMALS) if np.mean(values.round(count) == values) > 1 / 2),
        MAX_SUGGESTED_DECIMALS,
    )
    suggestions = fit.mapping.apply(fit.held_out_outputs).numpy().round(decimals)
    for row in np.flatnonzero((scores > MIN_LABEL_ERROR_SCORE) & (suggestions != values)):
        yield LabelError(int(indices[row]), float(scores[row]), format_value(float(suggestions[row])))


_FINDERS: dict[TaskName, Callable[[CachedFeatures, Targets, IntArray], Iterator[LabelError]]] = {
    "single-label": _find_class_errors,
    "multi-label": _find_tag_errors,
    "regression": _find_value_errors,
}

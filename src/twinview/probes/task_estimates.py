"""Estimate the scores of a tag probe or a value probe on new images, from its cross-validated outputs."""

from statistics import fmean
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from twinview.metrics.regression import RegressionScores, compute_margin_of_error, compute_regression_scores
from twinview.metrics.tags import TagScores, compute_mean_average_precision, compute_tag_scores
from twinview.probes.accuracy_estimate import CONFIDENCE_WEIGHT, INTERVAL_Z_SCORE
from twinview.probes.selection_bias import SampleDesign
from twinview.probes.tag_probe import TagFit
from twinview.probes.value_probe import ValueFit
from twinview.utils.typing import Array

MIN_CLUSTER_COUNT = 3  # With fewer, a fold is trained on one cluster, which says nothing about a model of several.


class LabelCounts(TypedDict):
    """The sample sizes of an estimate.

    Attributes:
        labels: The number of labels that the probe was trained on.
        held_out_labels: How many of them were cross-validated.
    """

    labels: int
    held_out_labels: int


class TagEstimate(TagScores, LabelCounts):
    """The content of estimate.json for a multi-label model."""


class ValueEstimate(RegressionScores, LabelCounts):
    """The content of estimate.json for a regression model."""


def estimate_tag_scores(
    fit: TagFit, tags: list[str], targets: Array, design: SampleDesign, unlabeled: Tensor
) -> TagEstimate | None:
    """Score the held-out logits of a tag probe, and combine each average precision with the one that it expects.

    Picked images are unlike each other, so cross-validation alone underestimates the average precision.

    Args:
        fit: The probe.
        tags: The K tag names.
        targets: Its labels, as indicators of shape (N, K).
        design: The origin of the labels.
        unlabeled: Unlabeled features of shape (U, D). U may be 0.

    Returns:
        The estimate, or None if too few labels can be tested on.
    """
    if not _has_enough_clusters(design):
        return None
    rows = design.is_testable
    scores = compute_tag_scores(
        fit.held_out_logits[rows], targets[rows], design.cluster_ids[rows], tags, _get_weights(design), INTERVAL_Z_SCORE
    )
    if scores is None:
        return None
    if len(unlabeled) >= CONFIDENCE_WEIGHT:
        expected_weight = CONFIDENCE_WEIGHT / (CONFIDENCE_WEIGHT + int(rows.sum()))
        _add_expected_precisions(scores, fit.probe(unlabeled).cpu().double(), expected_weight)
    return TagEstimate(**scores, **_count_labels(design))


def estimate_value_scores(fit: ValueFit, values: Array, design: SampleDesign) -> ValueEstimate | None:
    """Score the held-out outputs of a value probe. They determined its interval, so they cannot test its coverage.

    Args:
        fit: The probe.
        values: Its labels, of shape (N,).
        design: The origin of the labels.

    Returns:
        The estimate, or None if too few labels can be tested on. `above_chance` is also true if the errors are
        significantly below those of the median, image by image.
    """
    if not _has_enough_clusters(design):
        return None
    rows = design.is_testable
    predictions = fit.mapping.apply(fit.held_out_outputs).numpy()[rows]
    values = values[rows]
    cluster_ids = design.cluster_ids[rows]
    scores = compute_regression_scores(
        predictions, values, cluster_ids, weights=_get_weights(design), z_score=INTERVAL_Z_SCORE
    )
    if scores is None:
        return None
    # The error and the chance level vary together with the sample, so their difference needs far fewer labels.
    gains = np.abs(np.median(values) - values) - np.abs(predictions - values)
    margin = compute_margin_of_error(gains, cluster_ids, np.full(len(gains), 1 / len(gains)))
    scores["above_chance"] |= bool(gains.mean() > margin) and scores["mean_absolute_error"] < scores["chance"]
    return ValueEstimate(**scores, **_count_labels(design))


def _add_expected_precisions(scores: TagScores, unlabeled_logits: Tensor, expected_weight: float) -> None:
    """Move each average precision toward its value if the probabilities of the unlabeled images are right, in place.

    Each interval is extended to cover both values with its margins.
    """
    is_positive = np.repeat([[True], [False]], len(unlabeled_logits), axis=0)
    shifts = []
    for entry, logits in zip(scores["per_tag"], unlabeled_logits.T, strict=True):
        if entry["average_precision"] is None or entry["average_precision_interval"] is None:
            continue
        # Each image counts once as a positive and once as a negative, weighted by the probability of each.
        weights = torch.cat([logits, -logits]).sigmoid().numpy()
        expected = compute_mean_average_precision(logits.repeat(2)[:, None].numpy(), is_positive, weights)
        shifts.append(expected - entry["average_precision"])
        entry["average_precision"] += expected_weight * shifts[-1]
        entry["average_precision_interval"] = _extend_interval(entry["average_precision_interval"], shifts[-1])
    shift = fmean(shifts)
    scores["mean_average_precision"] += expected_weight * shift
    scores["mean_average_precision_interval"] = _extend_interval(scores["mean_average_precision_interval"], shift)


def _extend_interval(interval: list[float], shift: float) -> list[float]:
    """Return the union of an interval of percentages and its shifted copy."""
    lower, upper = interval
    return [max(0.0, lower + min(0, shift)), min(100.0, upper + max(0, shift))]


def _has_enough_clusters(design: SampleDesign) -> bool:
    return len(np.unique(design.cluster_ids[design.is_testable])) >= MIN_CLUSTER_COUNT


def _get_weights(design: SampleDesign) -> Array | None:
    return None if design.importance_weights is None else design.importance_weights[design.is_testable]


def _count_labels(design: SampleDesign) -> LabelCounts:
    return LabelCounts(labels=len(design.is_testable), held_out_labels=int(design.is_testable.sum()))

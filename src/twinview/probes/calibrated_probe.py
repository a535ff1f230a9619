"""The probe that `finetune` starts from: class-balanced, calibrated, and with an estimate of its accuracy."""

import numpy as np
import torch
from torch import Tensor

from twinview.probes.accuracy_estimate import AccuracyEstimate, estimate_accuracy
from twinview.probes.calibration import fit_logit_scale
from twinview.probes.cross_validation import cross_validate
from twinview.probes.feature_weighting import fit_weighted_probe
from twinview.probes.linear_probe import LinearProbe
from twinview.probes.logit_adjustment import compute_rarity, fit_offset_coefficient
from twinview.probes.recall_threshold import RecallTarget, select_recall_threshold
from twinview.probes.self_training import NeighborGraph, is_few_shot
from twinview.utils.typing import Array, IntArray

# With n labels per class, the prior scale of a ridge probe's logits is n / (n + this value), so that a probe from
# very few labels starts out less confident.
PRIOR_SCALE_PSEUDO_COUNT = 0.8


def fit_calibrated_probe(
    features: Tensor,
    targets: IntArray,
    cluster_ids: IntArray,
    classes: list[str],
    unlabeled: Tensor,
    is_testable: Array | None = None,
    *,
    patch_summary_dim: int = 0,
    importance_weights: Array | None = None,
    recall_target: RecallTarget | None = None,
) -> tuple[LinearProbe, AccuracyEstimate | None]:
    """Fit a calibrated probe that treats all classes as equally important, and estimate its accuracy.

    Args:
        features: Labeled features of shape (N, D).
        targets: Indices into `classes`, of shape (N,).
        cluster_ids: Ids of shape (N,) that are equal for images that must be held out together, such as duplicates.
        classes: The K class names.
        unlabeled: Unlabeled features of shape (U, D). U may be 0.
        is_testable: Mask (N,) of the labels that are independent of the features. The default is all.
        patch_summary_dim: The number of trailing columns of the features that hold a patch summary.
        importance_weights: Weights (N,) that correct the estimate and the threshold for the selection of the labels.
        recall_target: If set, the estimate has a decision threshold that is selected on the held-out logits.

    Returns:
        The probe, and the estimate, which is None if too few labels can be held out.
    """
    class_count = len(classes)
    is_ridge = is_few_shot(len(features), class_count)
    graph = NeighborGraph.from_features(features, unlabeled) if is_ridge else None
    device_targets = torch.from_numpy(targets).to(features.device)
    probe = fit_weighted_probe(features, device_targets, class_count, graph, patch_summary_dim)
    if is_testable is None:
        is_testable = np.ones(len(targets), bool)
    held_out = cross_validate(features, targets, cluster_ids, class_count, graph, is_testable, patch_summary_dim)

    offset_coefficient = fit_offset_coefficient(held_out, targets, is_ridge)
    label_counts = torch.from_numpy(np.bincount(targets, minlength=class_count)).to(features)
    offsets = offset_coefficient * compute_rarity(label_counts, is_ridge)
    held_out_logits = held_out.logits + offset_coefficient * compute_rarity(held_out.class_counts, is_ridge)

    labels_per_class = len(features) / class_count
    prior_scale = labels_per_class / (labels_per_class + PRIOR_SCALE_PSEUDO_COUNT) if is_ridge else 1.0
    scale = fit_logit_scale(held_out_logits, device_targets[held_out.indices], prior_scale)
    probe = LinearProbe(scale * probe.weight, scale * (probe.bias + offsets - offsets.mean()), probe.l2)
    held_out_logits = scale * held_out_logits

    unlabeled_logits = probe(unlabeled) if len(unlabeled) else held_out_logits[:0]
    threshold = None
    if recall_target is not None:
        weights = np.ones(len(targets)) if importance_weights is None else importance_weights
        threshold = select_recall_threshold(
            recall_target,
            classes,
            held_out_logits,
            targets[held_out.indices],
            weights[held_out.indices],
            unlabeled_logits,
        )
    estimate = estimate_accuracy(
        classes,
        targets,
        cluster_ids,
        held_out.indices,
        held_out_logits,
        unlabeled_logits,
        importance_weights,
        threshold,
    )
    return probe, estimate

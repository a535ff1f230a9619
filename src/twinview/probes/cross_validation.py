"""Stratified, grouped k-fold cross-validation of a linear probe."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from twinview.probes.feature_weighting import fit_weighted_probe
from twinview.probes.self_training import ABSENT_CLASS_LOGIT, NeighborGraph
from twinview.utils.sampling import sample_indices
from twinview.utils.typing import Array, IntArray

# Each fold's probe is trained on 90% of the labels, so it is nearly as accurate as the probe on all of them.
FOLD_COUNT = 10
# To bound the time, no further fold is fitted once this many labels are held out, in total and of each class.
SUFFICIENT_LABEL_COUNT = 1000
SUFFICIENT_LABELS_PER_CLASS = 50


class HeldOutLogits(NamedTuple):
    """The logits of M labeled samples, each from a probe that was not trained on it.

    Attributes:
        indices: The index of each held-out sample, of shape (M,).
        logits: Shape (M, K).
        class_counts: The label counts that each sample's probe was trained on, of shape (M, K).
    """

    indices: IntArray
    logits: Tensor
    class_counts: Tensor


def cross_validate(
    features: Tensor,
    targets: IntArray,
    cluster_ids: IntArray,
    class_count: int,
    neighbor_graph: NeighborGraph | None,
    is_testable: Array,
    patch_summary_dim: int = 0,
) -> HeldOutLogits:
    """Predict labeled samples with probes that are trained on the other folds.

    Args:
        features: Labeled features of shape (N, D).
        targets: Class indices of shape (N,).
        cluster_ids: Ids of shape (N,) that are equal for samples that must be in the same fold, such as duplicates.
        class_count: K.
        neighbor_graph: The unlabeled samples, as for `fit_semi_supervised_probe`.
        is_testable: Mask of shape (N,) of the samples that may be held out.
        patch_summary_dim: As for `fit_weighted_probe`. Each fold estimates its own weights.

    Returns:
        The held-out logits. A class whose samples are all in one cluster is never held out.
    """
    target_tensor = torch.from_numpy(targets).to(features.device)
    folds = assign_folds(targets, cluster_ids)
    required_counts = np.bincount(targets[is_testable], minlength=class_count).clip(max=SUFFICIENT_LABELS_PER_CLASS)
    held_out_indices = np.arange(0)
    logits = [features.new_empty(0, class_count)]
    class_counts = [features.new_empty(0, class_count)]
    for fold in np.unique(folds):
        held_out_counts = np.bincount(targets[held_out_indices], minlength=class_count)
        if len(held_out_indices) >= SUFFICIENT_LABEL_COUNT and (held_out_counts >= required_counts).all():
            break
        train_indices = np.flatnonzero(folds != fold).tolist()
        test_indices = np.flatnonzero((folds == fold) & is_testable & np.isin(targets, targets[train_indices]))
        if not len(test_indices):
            continue
        probe = fit_weighted_probe(
            features[train_indices], target_tensor[train_indices], class_count, neighbor_graph, patch_summary_dim
        )
        held_out_indices = np.concatenate([held_out_indices, test_indices])
        logits.append(probe(features[test_indices.tolist()]).clamp(min=ABSENT_CLASS_LOGIT))
        train_counts = torch.from_numpy(np.bincount(targets[train_indices], minlength=class_count)).to(features)
        class_counts.append(train_counts.expand(len(test_indices), -1))
    return HeldOutLogits(held_out_indices, torch.cat(logits), torch.cat(class_counts))


def assign_folds(targets: Array, cluster_ids: IntArray) -> IntArray:
    """Sort the shuffled clusters by their first sample's target, and distribute them over the folds in rotation.

    Args:
        targets: Class indices or values to stratify by, of shape (N,).
        cluster_ids: Ids of shape (N,) that are equal for samples that must be in the same fold.

    Returns:
        The fold of each sample, of shape (N,).
    """
    _, first_sample_indices, cluster_indices = np.unique(cluster_ids, return_index=True, return_inverse=True)
    shuffled_clusters = sample_indices(len(first_sample_indices))
    cluster_targets = targets[first_sample_indices[shuffled_clusters]]
    clusters_by_class = shuffled_clusters[np.argsort(cluster_targets, kind="stable")]
    return (clusters_by_class.argsort() % FOLD_COUNT)[cluster_indices]

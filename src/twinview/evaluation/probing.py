"""Score frozen features on a split with a k-NN classifier, a linear probe and few-shot probes."""

from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from twinview.evaluation.splits import DataSplit, sample_per_class_indices
from twinview.evaluation.verdict import FEW_SHOT_DRAW_COUNT
from twinview.metrics.classification import AccuracyScores, compute_accuracy, compute_accuracy_scores
from twinview.ops.standardization import FeatureScaler
from twinview.probes.adamw_probe import compute_adamw_probe_logits
from twinview.probes.knn import compute_knn_votes
from twinview.probes.logistic_regression import fit_logistic_probe, fit_tuned_logistic_probe
from twinview.utils.typing import IntArray

# The points of the few-shot curve, in labels per class. The second set is that of the STL-10 tutorial.
FEW_SHOT_LABEL_COUNTS = (1, 10, 100)
TUTORIAL_LABEL_COUNTS = (10, 20, 50, 100, 200, 500)
# A point with more labels in total is skipped, because it adds little to the probe on all labels.
MAX_FEW_SHOT_LABELS = 10_000


class FewShotScores(TypedDict):
    """One point of the few-shot curve. Accuracies are in percent, averaged over the draws of labels.

    Attributes:
        per_class: The number of labels of each class.
        top1: Top-1 accuracy.
        mean_per_class: Balanced accuracy.
        spread: The standard deviation of the primary metric over the draws.
    """

    per_class: int
    top1: float
    mean_per_class: float
    spread: float


def compute_knn_scores(features: Tensor, split: DataSplit, query_indices: IntArray) -> AccuracyScores:
    """Score a k-NN classifier whose neighbors are the training images.

    Args:
        features: Features of all images of `split`, of shape (N, D).
        split: The labels and the training indices.
        query_indices: The test images to classify.

    Returns:
        The scores on the query images.
    """
    train_features, train_targets = _select_samples(features, split, split.train_indices)
    votes = compute_knn_votes(train_features, train_targets, len(split.classes), features[query_indices])
    scores, _ = compute_accuracy_scores(votes, split.targets[query_indices], split.cluster_ids[query_indices])
    return scores


def compute_linear_probe_logits(features: Tensor, split: DataSplit, probe: str = "lbfgs", seed: int = 0) -> Tensor:
    """Fit a linear probe on all training labels, and apply it to the test images.

    Args:
        features: Features of all images of `split`, of shape (N, D).
        split: The labels and the indices.
        probe: "tutorial" for the STL-10 tutorial's AdamW probe. Otherwise it is logistic regression, with a
            regularization strength that is selected on the validation images.
        seed: The seed of the AdamW probe.

    Returns:
        Logits of shape (len(split.test_indices), K).
    """
    class_count = len(split.classes)
    train_features, train_targets = _select_samples(features, split, split.train_indices)
    if probe == "tutorial":
        return compute_adamw_probe_logits(
            train_features, train_targets, class_count, features[split.test_indices], seed
        )
    is_validation = torch.from_numpy(np.isin(split.train_indices, split.validation_indices)).to(features.device)
    linear_probe = fit_tuned_logistic_probe(train_features, train_targets, class_count, is_validation)
    return linear_probe(features[split.test_indices])


def compute_few_shot_curve(features: Tensor, split: DataSplit, seed: int, probe: str = "lbfgs") -> list[FewShotScores]:
    """Measure test accuracy from a few labels of each class. No other label is used, not even for hyperparameters.

    Args:
        features: Features of all images of `split`, of shape (N, D).
        split: The labels and the indices.
        seed: The seed of the draws of labels.
        probe: "tutorial" for the STL-10 tutorial's protocol, which takes the first labels of each class once.

    Returns:
        One point for each label count that the median class can supply, in increasing order.
    """
    class_count = len(split.classes)
    class_sizes = np.bincount(split.targets[split.train_indices])
    median_class_size = np.median(class_sizes[class_sizes > 0])
    test_features = features[split.test_indices]
    scaler = FeatureScaler.fit(features[split.train_indices])

    def compute_logits_for_draws(labels_per_class: int) -> list[Tensor]:
        if probe == "tutorial":
            indices = sample_per_class_indices(split.train_indices, split.targets, labels_per_class, rng=None)
            samples = _select_samples(features, split, indices)
            return [compute_adamw_probe_logits(*samples, class_count, test_features, seed)]
        logits = []
        for draw_index in range(FEW_SHOT_DRAW_COUNT):
            rng = np.random.default_rng([seed, labels_per_class, draw_index])
            indices = sample_per_class_indices(split.train_indices, split.targets, labels_per_class, rng)
            samples = _select_samples(features, split, indices)
            logits.append(fit_logistic_probe(*samples, class_count, scaler)(test_features))
        return logits

    label_counts = TUTORIAL_LABEL_COUNTS if probe == "tutorial" else FEW_SHOT_LABEL_COUNTS
    return [
        _average_draws(compute_logits_for_draws(labels_per_class), split, labels_per_class)
        for labels_per_class in label_counts
        if labels_per_class <= median_class_size and labels_per_class * class_count <= MAX_FEW_SHOT_LABELS
    ]


def _average_draws(logits_by_draw: list[Tensor], split: DataSplit, labels_per_class: int) -> FewShotScores:
    targets = split.targets[split.test_indices]
    top1_accuracies = [compute_accuracy(logits, targets, "top1") for logits in logits_by_draw]
    balanced_accuracies = [compute_accuracy(logits, targets, "mean_per_class") for logits in logits_by_draw]
    return FewShotScores(
        per_class=labels_per_class,
        top1=float(np.mean(top1_accuracies)),
        mean_per_class=float(np.mean(balanced_accuracies)),
        spread=float(np.std(top1_accuracies if split.metric == "top1" else balanced_accuracies)),
    )


def _select_samples(features: Tensor, split: DataSplit, indices: IntArray) -> tuple[Tensor, Tensor]:
    """Return the features and the class indices of some images, on the same device."""
    return features[indices], torch.from_numpy(split.targets[indices]).to(features.device)

"""A linear classifier from a few labeled samples and many unlabeled ones: ridge regression with self-training."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from twinview.ops.linalg import normalize_rows
from twinview.ops.nearest_neighbors import find_nearest_neighbors
from twinview.ops.standardization import FeatureScaler
from twinview.probes.linear_probe import LinearProbe
from twinview.probes.logistic_regression import fit_logistic_probe
from twinview.probes.ridge import fit_dual_ridge

# From either of these label counts on, logistic regression is as accurate as ridge regression, and unlabeled samples
# add nothing.
SUFFICIENT_LABELS_PER_CLASS = 50
SUFFICIENT_LABEL_COUNT = 2000
# The L2 penalty and the kernel's constant term. Both suit features whose norm is about 1.
RIDGE_PENALTY = 0.3
INTERCEPT_VARIANCE = 0.1
RIDGE_LOGIT_SCALE = 8.5  # Turns the regression's outputs into logits that are roughly calibrated on most datasets.
ABSENT_CLASS_LOGIT = -1e4  # Gives a class without labels zero probability, and keeps the logits finite.

NEIGHBOR_COUNT = 10  # Predictions on unlabeled samples are smoothed over this many neighbors.
NEIGHBOR_WEIGHT_EXPONENT = 3  # A neighbor's weight is its cosine similarity to this power, which favors the nearest.
MIN_NEIGHBOR_SIMILARITY = 1e-3  # Keeps every neighbor's weight positive.
SELF_TRAINING_ROUNDS = 2  # The second round takes its pseudo-labels from the probe that the first one refitted.
CENTROID_WEIGHT = 4.0  # The centroid of each pseudo-labeled class counts as this many labels.
# If the centroids explain less than the first fraction of the variance, the classes do not form clusters, and their
# centroids would mislead. Their weight rises linearly to its full value at the second fraction.
MIN_EXPLAINED_VARIANCE = 0.1
FULL_WEIGHT_EXPLAINED_VARIANCE = 0.2


class NeighborGraph(NamedTuple):
    """The k-nearest-neighbor graph of M unlabeled samples. It depends on no label, so all folds can share it.

    Attributes:
        scaler: Standardizes features to a mean squared norm of about 1.
        points: The standardized unlabeled features, of shape (M, D). M is 0 if there are too few for a graph.
        neighbor_indices: Shape (M, K). Each sample is among its own neighbors.
        neighbor_weights: Shape (M, K). Each row sums to 1.
    """

    scaler: FeatureScaler
    points: Tensor
    neighbor_indices: Tensor
    neighbor_weights: Tensor

    @classmethod
    def from_features(cls, labeled_features: Tensor, unlabeled_features: Tensor) -> NeighborGraph:
        """Build the graph under cosine similarity.

        Args:
            labeled_features: Shape (N, D). They contribute only to the scaler.
            unlabeled_features: Shape (M, D). M may be 0.

        Returns:
            The graph, which has no points if M is at most `NEIGHBOR_COUNT`.
        """
        mean, std = FeatureScaler.fit(torch.cat([labeled_features, unlabeled_features]))
        scaler = FeatureScaler(mean, std * len(std) ** 0.5)
        points = scaler.transform(unlabeled_features)
        if len(points) <= NEIGHBOR_COUNT:
            return cls(scaler, points[:0], points[:0].long(), points[:0])
        normalized = normalize_rows(points)
        similarities, neighbor_indices = find_nearest_neighbors(normalized, normalized, NEIGHBOR_COUNT + 1)
        weights = similarities.clamp(min=MIN_NEIGHBOR_SIMILARITY) ** NEIGHBOR_WEIGHT_EXPONENT
        return cls(scaler, points, neighbor_indices, F.normalize(weights, p=1))

    def propagate(self, probabilities: Tensor) -> Tensor:
        """Run one step of label propagation.

        Args:
            probabilities: Class probabilities of the M points, one row for each.

        Returns:
            For each point, the weighted mean of its own row and its neighbors' rows.
        """
        return F.embedding_bag(
            self.neighbor_indices, probabilities, per_sample_weights=self.neighbor_weights, mode="sum"
        )


def is_few_shot(label_count: int, class_count: int) -> bool:
    """Tell whether the labels are few enough for ridge regression with self-training to be the better probe.

    Args:
        label_count: The number of labeled samples.
        class_count: The number of classes.

    Returns:
        False if logistic regression on the labels alone is as accurate.
    """
    return label_count < min(SUFFICIENT_LABELS_PER_CLASS * class_count, SUFFICIENT_LABEL_COUNT)


def compute_balanced_weights(one_hot_targets: Tensor) -> Tensor:
    """Compute sample weights that give every class the same total weight.

    Args:
        one_hot_targets: Shape (N, K).

    Returns:
        Weights of shape (N,). A class's total is the harmonic mean of the label counts, which stays bounded as a
        common class grows.
    """
    label_counts = one_hot_targets.sum(0)
    harmonic_mean_count = 1 / (1 / label_counts[label_counts > 0]).mean()
    return (harmonic_mean_count / label_counts)[one_hot_targets.argmax(1)]


def fit_semi_supervised_probe(
    features: Tensor, targets: Tensor, class_count: int, graph: NeighborGraph | None
) -> LinearProbe:
    """Fit a class-balanced ridge regression, and refit it with the centroids of the pseudo-labeled classes.

    The unlabeled samples enter only through one centroid per class, so they cannot outweigh the labels.

    Args:
        features: Labeled features of shape (N, D).
        targets: Class indices of shape (N,).
        class_count: The number of classes, K.
        graph: The unlabeled samples, which may be empty. Pass None if `is_few_shot` is false, to fit a logistic
            regression instead.

    Returns:
        A probe for features that are not standardized.
    """
    if graph is None:
        return fit_logistic_probe(features, targets, class_count)
    points = graph.scaler.transform(features)
    one_hot_targets = F.one_hot(targets, class_count).to(features.dtype)
    has_labels = one_hot_targets.sum(0) > 0
    sample_weights = compute_balanced_weights(one_hot_targets)
    probe = _fit_ridge_classifier(points, one_hot_targets, sample_weights)

    round_count = SELF_TRAINING_ROUNDS if len(graph.points) else 0
    for _ in range(round_count):
        centroids, explained_variance = _estimate_centroids(probe, graph, points, one_hot_targets)
        variance_range = FULL_WEIGHT_EXPLAINED_VARIANCE - MIN_EXPLAINED_VARIANCE
        weight_fraction = min(1, (explained_variance - MIN_EXPLAINED_VARIANCE) / variance_range)
        if weight_fraction <= 0:
            break
        probe = _fit_ridge_classifier(
            torch.cat([points, centroids]),
            torch.cat([one_hot_targets, torch.eye(class_count, device=points.device)[has_labels]]),
            F.pad(sample_weights, (0, len(centroids)), value=weight_fraction * CENTROID_WEIGHT),
        )
    weight = probe.weight / graph.scaler.std
    return LinearProbe(weight, probe.bias - weight @ graph.scaler.mean, RIDGE_PENALTY)


def _estimate_centroids(
    probe: LinearProbe, graph: NeighborGraph, labeled_points: Tensor, one_hot_targets: Tensor
) -> tuple[Tensor, float]:
    """Pseudo-label the graph, and return the centroids of the labeled classes and the variance that they explain."""
    probabilities = graph.propagate(graph.propagate(probe(graph.points).softmax(1)))
    pseudo_targets = F.one_hot(probabilities.argmax(1), one_hot_targets.shape[1]).to(labeled_points.dtype)
    label_counts = one_hot_targets.sum(0)
    has_labels = label_counts > 0
    class_sizes = pseudo_targets.sum(0) + label_counts
    class_sums = pseudo_targets.T @ graph.points + one_hot_targets.T @ labeled_points
    centroids = (class_sums / class_sizes[:, None])[has_labels]
    # The points are centered and their total variance is 1, so this mean squared norm is a fraction.
    return centroids, float(centroids.square().sum(1) @ class_sizes[has_labels] / class_sizes.sum())


def _fit_ridge_classifier(points: Tensor, one_hot_targets: Tensor, sample_weights: Tensor) -> LinearProbe:
    """Regress on centered one-hot targets in the dual form, whose cost depends on the label count and not on D."""
    centered_targets = one_hot_targets - 1 / one_hot_targets.shape[1]
    coefficients = fit_dual_ridge(points, centered_targets, RIDGE_PENALTY, sample_weights, INTERCEPT_VARIANCE)
    coefficients = RIDGE_LOGIT_SCALE * coefficients
    bias = (INTERCEPT_VARIANCE * coefficients.sum(0)).masked_fill(one_hot_targets.sum(0) == 0, ABSENT_CLASS_LOGIT)
    return LinearProbe(coefficients.T @ points, bias, RIDGE_PENALTY)

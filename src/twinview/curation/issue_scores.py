"""Scores from 0 to 1 for outliers and label errors, computed from features alone."""

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from twinview.models.value_mapping import INTERVAL_COVERAGE, ValueMapping
from twinview.ops.linalg import matmul_transposed
from twinview.ops.standardization import FeatureScaler, standardize_and_normalize
from twinview.probes.calibration import fit_logit_scale
from twinview.probes.ridge import predict_leave_one_out
from twinview.probes.self_training import INTERCEPT_VARIANCE, RIDGE_LOGIT_SCALE
from twinview.utils.typing import Array

# Out-of-distribution images tend to come in batches, and are then each other's nearest neighbors. The distance is
# therefore measured to the first neighbor beyond this fraction of the reference set.
SKIPPED_NEIGHBOR_FRACTION = 0.025
MIN_NEIGHBOR_RANK = 2  # The nearest reference point may be the image itself.
MAD_TO_STD = 1.4826  # The standard deviation of a normal distribution, in median absolute deviations.
MIDPOINT_Z_SCORE = 5.0  # The robust z-score that maps to an outlier score of 0.5.
NOISY_LABEL_PENALTY = 1.0  # The ridge penalty. It is stronger than the one for labels that are assumed correct.
MAX_CALIBRATION_SAMPLES = 5000  # Bounds the time to fit the logit scale, which is a single parameter.
# A value scores 0.5 at this multiple of the 90% interval's radius. For normal errors, that is 3.3 standard deviations.
MIDPOINT_RADIUS_MULTIPLE = 2.0
MIN_INTERVAL_RADIUS = 0.1  # In standard deviations of the labels. The radius is 0 if 90% of the grades are exact.


class KnnOutlierDetector:
    """Measures each sample's distance to its k-th nearest neighbor in a reference set, in standardized features."""

    def __init__(self, reference_features: Tensor) -> None:
        """Store the reference set.

        Args:
            reference_features: A random sample of the dataset's backbone features, of shape (M, D).
        """
        self.scaler = FeatureScaler.fit(reference_features)
        self.reference_points = self.scaler.transform(reference_features)
        reference_count = len(reference_features)
        self.neighbor_rank = min(
            reference_count, MIN_NEIGHBOR_RANK + round(SKIPPED_NEIGHBOR_FRACTION * reference_count)
        )

    def compute_distances(self, features: Tensor) -> Tensor:
        """Compute Euclidean distances to the reference point of rank `neighbor_rank`.

        Args:
            features: Shape (N, D).

        Returns:
            Distances of shape (N,).
        """
        points = self.scaler.transform(features)
        reference_norms = self.reference_points.square().sum(1)
        partial_distances = matmul_transposed(points, self.reference_points).mul_(-2).add_(reference_norms)
        kth_distances = partial_distances.topk(self.neighbor_rank, largest=False).values[:, -1]
        return (kth_distances + points.square().sum(1)).clamp(min=0).sqrt()


def compute_outlier_scores(distances: Tensor) -> Tensor:
    """Map each distance's robust z-score z to `z / (z + MIDPOINT_Z_SCORE)`.

    Args:
        distances: The kNN distances of a whole dataset, of shape (N,).

    Returns:
        Scores of shape (N,) in [0, 1). Distances up to the median score 0.
    """
    deviations = distances - distances.median()
    z_scores = deviations.clamp(min=0) / (MAD_TO_STD * deviations.abs().median()).clamp(min=1e-9)
    return z_scores / (z_scores + MIDPOINT_Z_SCORE)


def compute_label_error_scores(features: Tensor, targets: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Score each label by a calibrated ridge classifier that is trained on all other labels.

    Args:
        features: Shape (N, D), in random order, because the first rows calibrate the probabilities.
        targets: Class indices of shape (N,).
        class_count: The number of classes.

    Returns:
        The probability that each sample belongs to another class, and the most probable other class, each of
        shape (N,).
    """
    points = F.pad(standardize_and_normalize(features), (0, 1), value=INTERCEPT_VARIANCE**0.5)
    centered_targets = F.one_hot(targets, class_count) - 1 / class_count
    logits = predict_leave_one_out(points, centered_targets, NOISY_LABEL_PENALTY, scale=RIDGE_LOGIT_SCALE)
    scale = fit_logit_scale(logits[:MAX_CALIBRATION_SAMPLES], targets[:MAX_CALIBRATION_SAMPLES], prior_scale=1.0)
    probabilities = (scale * logits).softmax(1)
    label_probabilities = probabilities.gather(1, targets[:, None])[:, 0]
    alternative_classes = probabilities.scatter(1, targets[:, None], -1).argmax(1)
    return 1 - label_probabilities, alternative_classes


def compute_value_error_scores(values: Array, held_out_outputs: Tensor, mapping: ValueMapping) -> Array:
    """Score each value by its distance d from its prediction, in interval radii: `d / (d + MIDPOINT_RADIUS_MULTIPLE)`.

    Args:
        values: The labels, of shape (N,).
        held_out_outputs: The outputs (N,) of regressions that were fitted without them, on the CPU.
        mapping: The conversion from those outputs to values.

    Returns:
        Scores of shape (N,) in [0, 1).
    """
    outputs = held_out_outputs.numpy()
    radius = max(mapping.interval_radius, MIN_INTERVAL_RADIUS)
    distances = np.abs(outputs - outputs.clip(*mapping.find_output_ranges(values))) / radius
    # A mapping by rank puts a value in the wrong unit just beside the largest correct one, so the distance is also
    # measured between the values themselves.
    errors = np.abs(values - mapping.apply(held_out_outputs).numpy())
    widths = (mapping.apply(held_out_outputs + radius) - mapping.apply(held_out_outputs - radius)).numpy()
    scales = np.maximum(widths, np.quantile(errors, INTERVAL_COVERAGE))
    distances = np.maximum(distances, np.divide(errors, scales, out=np.zeros_like(errors), where=scales > 0))
    return np.asarray(distances / (distances + MIDPOINT_RADIUS_MULTIPLE))

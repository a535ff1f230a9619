"""Out-of-distribution detection for classifiers, by distance from the principal subspace of the training features."""

from typing import Self

import torch
from torch import Tensor, nn

from twinview.ops.linalg import compute_principal_basis

# Upper bound on the number of principal axes, each of which is saved with the model.
MAX_SUBSPACE_DIM = 96
# The subspace spans at most a third of the samples and of the feature dimensions, so that a residual remains.
SUBSPACE_DIM_DIVISOR = 3
# The threshold comes from cross-validation, because samples lie closer to a subspace that was fitted on them.
FOLD_COUNT = 4
# The fraction of held-out in-distribution images whose distance exceeds the threshold.
FALSE_POSITIVE_RATE = 0.02
# Lower bound on a feature's standard deviation, relative to the mean one. Nearly constant features would dominate.
MIN_RELATIVE_STD = 0.1
# These two keep the scale positive if all samples are identical.
MIN_STD = 1e-12
MIN_THRESHOLD = 1e-6


class SubspaceOODDetector(nn.Module):
    """Scores backbone features by their distance from the subspace in which in-distribution images vary.

    It does not use an adapter's output, because an adapter moves every image toward a cluster of its training set.

    Args:
        subspace_dim: The number of principal axes.
        feature_dim: Length of the backbone features.

    Attributes:
        mean: Mean of the in-distribution features, of shape (feature_dim,).
        scale: Their standard deviation times the distance threshold, of shape (feature_dim,).
        basis: Principal axes of the standardized features, of shape (feature_dim, subspace_dim).
    """

    mean: Tensor
    scale: Tensor
    basis: Tensor

    def __init__(self, subspace_dim: int, feature_dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_dim))
        self.register_buffer("scale", torch.ones(feature_dim))
        self.register_buffer("basis", torch.zeros(feature_dim, subspace_dim))

    @classmethod
    def from_features(cls, features: Tensor) -> Self:
        """Fit a detector, and calibrate its threshold to `FALSE_POSITIVE_RATE`.

        Args:
            features: Backbone features of at least two in-distribution images, of shape (N, D).

        Returns:
            The detector, on the device of `features`.
        """
        fold_ids = torch.arange(len(features), device=features.device) % FOLD_COUNT
        fold_distances = []
        for fold_id in range(FOLD_COUNT):
            fold_detector = cls._fit_subspace(features[fold_ids != fold_id])
            fold_distances.append(fold_detector(features[fold_ids == fold_id]))
        held_out_distances = torch.cat(fold_distances)
        threshold_rank = max(1, int(FALSE_POSITIVE_RATE * (len(held_out_distances) + 1)))
        detector = cls._fit_subspace(features)
        detector.scale *= held_out_distances.topk(threshold_rank).values[-1].clamp(min=MIN_THRESHOLD)
        return detector.eval()  # In training mode, it would make every inference call switch the whole model's mode.

    def forward(self, features: Tensor) -> Tensor:
        """Compute distances from the subspace, in units of the threshold.

        Args:
            features: Backbone features of shape (B, D).

        Returns:
            Distances of shape (B,). Above 1, an image is out-of-distribution.
        """
        standardized = (features - self.mean) / self.scale
        residuals = standardized - standardized @ self.basis @ self.basis.T
        return residuals.square().sum(1).sqrt()

    @classmethod
    def _fit_subspace(cls, features: Tensor) -> Self:
        """Fit a detector whose distances are not calibrated."""
        subspace_dim = max(1, min(MAX_SUBSPACE_DIM, min(features.shape) // SUBSPACE_DIM_DIVISOR))
        detector = cls(subspace_dim, features.shape[1])
        detector.mean = features.mean(0)
        std = features.std(0, correction=0)
        detector.scale = std.clamp(min=max(MIN_RELATIVE_STD * float(std.mean()), MIN_STD))
        standardized = (features - detector.mean) / detector.scale
        detector.basis = compute_principal_basis(standardized, subspace_dim, torch.Generator().manual_seed(0))
        return detector

"""Per-dimension standardization of feature vectors."""

from typing import NamedTuple

from torch import Tensor

from twinview.ops.linalg import normalize_rows

# Larger inputs are subsampled with a stride to about this many rows, which bounds the cost of a fit.
TARGET_SAMPLE_SIZE = 8192
# Lower bound of each standard deviation, as a fraction of their mean. Without it, a dimension that is almost always
# zero would be amplified until it dominates.
MIN_RELATIVE_STD = 1e-2
MIN_STD = 1e-20  # Prevents a division by zero when every dimension is constant.


class FeatureScaler(NamedTuple):
    """The statistics that map each feature dimension to zero mean and unit variance.

    Attributes:
        mean: Shape (D,).
        std: Positive standard deviations of shape (D,).
    """

    mean: Tensor
    std: Tensor

    @classmethod
    def fit(cls, features: Tensor) -> FeatureScaler:
        """Estimate the statistics from evenly spaced rows.

        Args:
            features: Shape (N, D).

        Returns:
            A scaler on the device of `features`.
        """
        sample = features[:: max(1, len(features) // TARGET_SAMPLE_SIZE)]
        mean = sample.mean(0)
        std = (sample - mean).square().mean(0).sqrt()
        return cls(mean, std.clamp(min=max(MIN_RELATIVE_STD * float(std.mean()), MIN_STD)))

    def transform(self, features: Tensor) -> Tensor:
        """Compute `(features - mean) / std`.

        Args:
            features: Shape (N, D). It is not modified.

        Returns:
            Standardized features of shape (N, D).
        """
        return (features - self.mean).div_(self.std)


def standardize_and_normalize(features: Tensor, scaler: FeatureScaler | None = None) -> Tensor:
    """L2-normalize the rows, standardize each dimension, and L2-normalize again.

    This removes what all rows have in common, so cosine similarity measures similarity within the dataset.

    Args:
        features: Shape (N, D). It is not modified.
        scaler: Statistics of the L2-normalized rows of a reference set. By default they are fitted on `features`.

    Returns:
        Unit vectors of shape (N, D).
    """
    normalized = normalize_rows(features)
    if scaler is None:
        scaler = FeatureScaler.fit(normalized)
    return normalize_rows(normalized.sub_(scaler.mean).div_(scaler.std))

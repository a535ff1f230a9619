"""The fitted linear classifier that logistic and ridge regression both return."""

from typing import NamedTuple

from torch import Tensor

from twinview.ops.linalg import matmul_transposed


class LinearProbe(NamedTuple):
    """An affine map from features to logits. Any standardization is already folded into its parameters.

    Attributes:
        weight: Shape (K, D).
        bias: Shape (K,).
        l2: The L2 penalty that it was fitted with.
    """

    weight: Tensor
    bias: Tensor
    l2: float

    def __call__(self, features: Tensor) -> Tensor:
        """Map features of shape (N, D) to logits of shape (N, K)."""
        return matmul_transposed(features, self.weight) + self.bias

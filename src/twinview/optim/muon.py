"""The Muon optimizer, extended to convolution filters. `torch.optim.Muon` accepts only 2-D weights."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from twinview.optim.momentum import get_group_tensors

# The coefficients of x, x^3 and x^5 in the Newton-Schulz iteration of Jordan et al.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
# These prevent division by zero for an all-zero gradient and an all-zero weight.
GRADIENT_NORM_EPSILON = 1e-20
MIN_ROW_NORM = 1e-6


class Muon(Optimizer):
    """Nesterov momentum with approximately orthogonalized updates, for weights that a normalization layer follows.

    The scale of such a weight does not affect the output, so its norm is held at sqrt(output channels). That replaces
    weight decay, and makes the learning rate an angle that has the same meaning in every layer.

    Args:
        params: Weights with at least two dimensions, of which the first indexes output channels.
        lr: The learning rate. A captured CUDA graph sees it change only if it is a tensor on the device.
        momentum: Decay factor of the gradient's moving average.
        dtype: The dtype in which updates are orthogonalized.
    """

    def __init__(self, params: Iterable[Any], lr: float | Tensor, momentum: float, dtype: torch.dtype) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every weight that has a gradient, and overwrite that gradient.

        Args:
            closure: Not supported.
        """
        for group in self.param_groups:
            weights, gradients, momentum_buffers = get_group_tensors(self, group)
            if not weights:
                continue
            torch._foreach_lerp_(momentum_buffers, gradients, 1 - group["momentum"])
            torch._foreach_lerp_(gradients, momentum_buffers, group["momentum"])
            indices_by_shape = defaultdict(list)
            for index, weight in enumerate(weights):
                indices_by_shape[weight.shape].append(index)
            # Column order does not matter, so filters are read in their channels-last order, without a transpose.
            for indices in indices_by_shape.values():
                same_shape_weights = [weights[index].movedim(1, -1) for index in indices]
                directions = torch.stack([gradients[index].movedim(1, -1) for index in indices])
                self._update_batch(same_shape_weights, directions, group["lr"])

    def _update_batch(self, weights: list[Tensor], directions: Tensor, lr: float | Tensor) -> None:
        """Update B `weights` of one shape (rows, ...) along `directions` (B, rows, ...), which are overwritten."""
        matrices = directions.flatten(2)
        _, row_count, column_count = matrices.shape
        matrices /= torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).add_(GRADIENT_NORM_EPSILON)
        matrices.copy_(orthogonalize_matrices(matrices.to(self.dtype)))
        # An orthogonalized tall matrix has columns of unit norm, and it is the rows that need unit norm.
        matrices *= lr * max(1, row_count / column_count) ** 0.5
        row_norms = (torch.stack(torch._foreach_norm(weights)) / row_count**0.5).clamp_(min=MIN_ROW_NORM)
        torch._foreach_div_(weights, row_norms.unbind())
        torch._foreach_sub_(weights, directions.unbind())


def orthogonalize_matrices(matrices: Tensor, iteration_count: int = 3) -> Tensor:
    """Move the singular values of a batch of matrices toward 1 by Newton-Schulz iteration.

    Args:
        matrices: Shape (B, rows, columns), each with Frobenius norm 1.
        iteration_count: More iterations raise smaller singular values.

    Returns:
        Matrices of the same shape and with the same singular vectors.
    """
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    is_tall = matrices.shape[1] > matrices.shape[2]
    for _ in range(iteration_count):
        gram = matrices.mT @ matrices if is_tall else matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factors = (matrices, polynomial) if is_tall else (polynomial, matrices)
        matrices = torch.baddbmm(matrices, *factors, beta=linear)
    return matrices

"""Matrix products through oneDNN.

On the CPU, `@` calls MKL, which is far slower on some AMD processors. oneDNN's product is a private torch operator.
"""

from functools import cache

import torch
from torch import Tensor


def matmul_onednn(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right.T` without autograd support. Check `is_onednn_matmul_available` first.

    Args:
        left: CPU float32 tensor of shape (N, D).
        right: CPU float32 tensor of shape (M, D).

    Returns:
        Tensor of shape (N, M).
    """
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return product


@cache
def is_onednn_matmul_available() -> bool:
    """Return whether this torch build has the private operator, and whether it gives the correct result."""
    matrix = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3)
    try:
        return matmul_onednn(matrix, matrix + 1).tolist() == [[8, 17], [26, 62]]
    except AttributeError, RuntimeError:
        return False

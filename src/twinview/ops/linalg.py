"""Linear algebra for large similarity matrices, which are processed in row blocks to keep memory linear."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from twinview.ops.onednn import is_onednn_matmul_available, matmul_onednn
from twinview.utils import cpu

# A CPU is fastest on blocks that fit its cache, and an accelerator on a few large kernel launches.
CPU_BLOCK_ELEMENTS = 1 << 20
ACCELERATOR_BLOCK_ELEMENTS = 1 << 26
MIN_BLOCK_ROWS = 256  # Blocks have at least this many rows, because thin matrix products are inefficient.
MIN_MULTIPLICATIONS_FOR_ONEDNN = 1 << 22  # A smaller product takes too little time for the library to matter.
MIN_TOP_K_GROUP_SIZE = 4  # Smaller groups rule out too few columns to justify a second pass.
SUBSPACE_ITERATION_COUNT = 3  # The basis only has to be near the principal axes.
# A multiple of the identity that is added to the Gram matrix, so that the basis keeps full rank when the samples span
# fewer dimensions.
SUBSPACE_REGULARIZATION = 1e-4
MIN_NONZERO_NORM = 1e-12  # The default `eps` of `F.normalize`.


def get_block_element_count(device: torch.device) -> int:
    """Choose the size of the blocks into which a large matrix is divided.

    Args:
        device: Where the blocks are processed.

    Returns:
        The number of elements in one block.
    """
    return CPU_BLOCK_ELEMENTS if device.type == "cpu" else ACCELERATOR_BLOCK_ELEMENTS


def iterate_row_blocks(
    row_count: int, column_count: int, device: torch.device, min_rows: int = MIN_BLOCK_ROWS
) -> Iterator[slice]:
    """Divide a matrix into blocks of rows.

    Args:
        row_count: Number of rows in the matrix.
        column_count: Number of elements in each row.
        device: Determines the number of elements in a block.
        min_rows: Minimum number of rows in every block but the last.

    Yields:
        Consecutive slices that cover all rows.
    """
    block_rows = max(min_rows, get_block_element_count(device) // max(column_count, 1))
    for start in range(0, row_count, block_rows):
        cpu.update_cpu_resources()
        yield slice(start, min(start + block_rows, row_count))


def matmul_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right.T` with the fastest available library. The result is not differentiable.

    Args:
        left: Shape (N, D).
        right: Shape (M, D).

    Returns:
        The dot products of all pairs of rows, of shape (N, M).
    """
    is_large = left.numel() * len(right) > MIN_MULTIPLICATIONS_FOR_ONEDNN
    if left.is_cpu and left.dtype == torch.float32 and is_large and is_onednn_matmul_available():
        return matmul_onednn(left, right)
    return left @ right.T


def select_top_k(matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Compute `matrix.topk(k)` in two passes, which is faster for wide matrices.

    `topk` reads values one at a time, whereas `amax` is vectorized. The k largest values of a row lie in the k groups
    of columns with the largest maxima, so only those groups are searched.

    Args:
        matrix: Shape (N, M).
        k: Number of values to select in each row.

    Returns:
        The values in descending order and their column indices, both of shape (N, k).
    """
    row_count, column_count = matrix.shape
    group_size = math.isqrt(column_count // k)
    if group_size < MIN_TOP_K_GROUP_SIZE:
        return matrix.topk(k)
    group_count = column_count // group_size
    grouped_count = group_size * group_count
    # Group g consists of the columns g, g + group_count, g + 2 * group_count, and so on.
    group_maxima = matrix[:, :grouped_count].unflatten(1, (group_size, group_count)).amax(1)
    top_groups = group_maxima.topk(k, sorted=False).indices
    member_offsets = group_count * torch.arange(group_size, device=matrix.device)
    member_columns = (top_groups[:, None] + member_offsets[:, None]).flatten(1)
    ungrouped_columns = torch.arange(grouped_count, column_count, device=matrix.device).expand(row_count, -1)
    candidate_columns = torch.cat([member_columns, ungrouped_columns], dim=1)
    values, candidate_indices = matrix.gather(1, candidate_columns).topk(k)
    return values, candidate_columns.gather(1, candidate_indices)


def compute_principal_basis(samples: Tensor, component_count: int, generator: torch.Generator) -> Tensor:
    """Approximate the principal subspace by randomized subspace iteration.

    Args:
        samples: Shape (N, D). They are not centered here.
        component_count: Number of basis vectors. Those beyond the rank of `samples` are random.
        generator: CPU generator for the initial basis.

    Returns:
        Orthonormal columns of shape (D, component_count), on the device of `samples`.
    """
    basis = torch.randn(samples.shape[1], component_count, generator=generator).to(samples.device)
    for _ in range(SUBSPACE_ITERATION_COUNT):
        projections = matmul_transposed(basis.T, samples)  # (component_count, N)
        directions = matmul_transposed(samples.T, projections) + SUBSPACE_REGULARIZATION * basis
        basis = torch.linalg.qr(directions.cpu()).Q.to(samples.device)
    return basis.contiguous()


def normalize_rows(vectors: Tensor) -> Tensor:
    """Scale vectors to unit L2 norm.

    Args:
        vectors: Shape (..., D).

    Returns:
        The same shape, in float32 or float64. A zero vector stays zero and gets a zero gradient.
    """
    vectors = promote_to_float32(vectors)
    norms: Tensor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors / norms.masked_fill(norms < MIN_NONZERO_NORM, torch.inf)


def promote_to_float32(values: Tensor) -> Tensor:
    """Convert a tensor to a dtype that is safe for reductions.

    Args:
        values: A tensor of any dtype.

    Returns:
        `values` itself if it is float32 or float64, or else a float32 copy.
    """
    return values if values.dtype == torch.float64 else values.float()

"""Metrics of an embedding. The package docstring defines anchors, positives and negatives, and lists the papers."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from twinview.errors import TwinviewError
from twinview.ops import linalg
from twinview.ops.linalg import iterate_row_blocks, matmul_transposed, normalize_rows, select_top_k

type TensorLike = Tensor | ArrayLike

# Exponentials are computed with exp2, which is 4 times faster than exp.
LOG2_E = math.log2(math.e)
# The entropy clamps its base-2 logits here, so that a masked pair contributes 0 rather than 0 * -inf.
MIN_LOG2_WEIGHT = -100
# A negative ties with the positive within this many machine epsilons, since different kernels compute the two.
TIE_TOLERANCE_EPSILONS = 16
# The Gram matrix is accumulated from this many rows at a time, which bounds the size of their float64 copy.
GRAM_CHUNK_ROWS = 4096
# Avoids a division by zero if all embeddings are zero.
MIN_SINGULAR_VALUE_SUM = 1e-300


def alignment(*views: TensorLike) -> float:
    """Compute the mean squared distance between two views of one image (Wang & Isola, 2020).

    Args:
        *views: Two or more embeddings of shape (N, D).

    Returns:
        A value from 0, for identical views, to 4. Unrelated vectors give about 2.

    Raises:
        TwinviewError: If there are fewer than two views, or their shapes are invalid.
    """
    embeddings = _stack_and_normalize(*views, min_view_count=2)
    squared_deviations = (embeddings - embeddings.mean(0)).square().sum((0, 2))  # (N,)
    return float(2 * squared_deviations.mean() / (len(embeddings) - 1))


def uniformity(z: TensorLike, t: float = 2.0) -> float:
    """Compute `-log mean exp(-t * distance²)` over all pairs of distinct images.

    This is the negative of the uniformity loss of Wang & Isola (2020), as Wang & Liu report it in their Table 1.

    Args:
        z: Embeddings of shape (N, D).
        t: The scale of the Gaussian kernel.

    Returns:
        A value that is higher for a more uniform distribution on the sphere. A collapsed embedding gives 0, and with
        the default `t`, random vectors of dimension 128 give about 3.94.

    Raises:
        TwinviewError: If the shape is invalid.
    """
    embeddings = _stack_and_normalize(z)[0]
    image_count = len(embeddings)
    block_width = _compute_block_width(embeddings)
    # The sum is accumulated in place, since a list of small tensors would prevent the reuse of freed blocks.
    logsumexp = torch.tensor(-torch.inf, dtype=torch.float64)
    for block_rows in iterate_row_blocks(image_count - 1, block_width, embeddings.device, min_rows=1):
        first_column = block_rows.start + 1  # The matrix is symmetric, so its upper triangle is enough.
        for start in range(first_column, image_count, block_width):
            block = matmul_transposed(embeddings[block_rows], embeddings[start : start + block_width])
            if start == first_column:
                diagonal_block = block[:, : len(block)]
                diagonal_block.masked_fill_(torch.ones_like(diagonal_block, dtype=torch.bool).tril(-1), -torch.inf)
            # For unit vectors, -t * distance² is 2t * (similarity - 1).
            maximum = block.amax()
            exponential_sum = block.sub_(maximum).mul_(2 * t * LOG2_E).exp2_().sum()
            block_logsumexp = 2 * t * (maximum - 1) + exponential_sum.log()
            logsumexp.copy_(logsumexp.logaddexp(block_logsumexp.cpu()))
    return math.log(math.comb(image_count, 2)) - float(logsumexp)


def tolerance(z: TensorLike, labels: TensorLike) -> float:
    """Compute the mean cosine similarity over pairs of distinct images of one class (Wang & Liu, Eq. 11).

    The equation averages over all pairs, and counts those of different classes as 0. The paper's Table 1 instead
    requires the mean over same-class pairs, which this function returns.

    Args:
        z: Embeddings of shape (N, D).
        labels: The class of each image, as numbers or strings, of shape (N,).

    Returns:
        A value from -1 to 1.

    Raises:
        TwinviewError: If the shapes are invalid, or no class has two images.
    """
    embeddings = _stack_and_normalize(z)[0].cpu().double()
    label_array = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if label_array.shape != (len(embeddings),):
        raise TwinviewError(f"Expected `labels` of shape ({len(embeddings)},), got {label_array.shape}.")
    _, class_indices, class_sizes = np.unique(label_array, return_inverse=True, return_counts=True)
    pair_count = int((class_sizes * (class_sizes - 1)).sum())
    if not pair_count:
        raise TwinviewError(
            f"Tolerance needs two images of one class, but all {len(label_array):,} values of `labels` are distinct."
        )
    class_sums = embeddings.new_zeros(len(class_sizes), embeddings.shape[1])
    class_sums.index_add_(0, torch.from_numpy(class_indices), embeddings)
    # The squared norm of a class's sum adds up the similarities of all its pairs, and of each image with itself.
    return float((class_sums.square().sum() - embeddings.square().sum()) / pair_count)


def relative_penalty(*views: TensorLike, temperature: float, anchors: slice = slice(256)) -> Tensor:
    """Compute Wang & Liu's relative penalty `r`, each negative's fraction of an anchor's NT-Xent gradient.

    For the anchor's similarities `s` to its negatives, `r` is `softmax(s/τ)`.

    Args:
        *views: One or more embeddings of shape (N, D).
        temperature: The temperature τ, above 0.
        anchors: The rows to return, out of the V * N rows of the concatenated views. The whole matrix is quadratic in
            N, so the default is the first 256.

    Returns:
        A tensor of shape (anchors, V * N). Each row adds up to 1, and is 0 for the views of the anchor's image.

    Raises:
        TwinviewError: If the shapes are invalid, or `temperature` is not positive.
    """
    _validate_temperature(temperature)
    penalties = [
        (torch.cat(list(negative_blocks), dim=1) / temperature).softmax(1)
        for _, negative_blocks in _iterate_similarities(_stack_and_normalize(*views), anchors)
    ]
    return torch.cat(penalties)


def penalty_entropy(*views: TensorLike, temperature: float) -> float:
    """Compute the mean entropy `-Σ r log r` of the `relative_penalty` over all anchors (Wang & Liu).

    Args:
        *views: One or more embeddings of shape (N, D).
        temperature: The temperature τ, above 0. The entropy increases with it.

    Returns:
        The entropy in nats. Its exponential is the effective number of negatives that receive a gradient.

    Raises:
        TwinviewError: If the shapes are invalid, or `temperature` is not positive.
    """
    _validate_temperature(temperature)
    embeddings = _stack_and_normalize(*views)
    view_count, image_count, _ = embeddings.shape
    entropy_sum = embeddings.new_zeros(())
    for _, negative_blocks in _iterate_similarities(embeddings):
        block_results = [_compute_block_entropy(block, temperature) for block in negative_blocks]
        log_masses, block_entropies = torch.stack(block_results, dim=2)  # Each is (anchors, blocks).
        # By the chain rule, the entropy is that of the choice of a block plus the expected entropy within the block.
        entropy_sum += (log_masses.softmax(1) * (block_entropies - log_masses.log_softmax(1))).sum()
    return float(entropy_sum) / (view_count * image_count)


def nearest_similarities(*views: TensorLike, k: int = 10) -> dict[str, Any]:
    """Compare the similarity of the positive with those of the nearest negatives, as Wang & Liu do.

    Args:
        *views: Two or more embeddings of shape (N, D).
        k: The number of negatives. It is reduced if an anchor has fewer.

    Returns:
        A dictionary of mean cosine similarities over all anchors: `positive` is a float, and `negatives` is a list
        for the nearest negative, the second nearest, and so on.

    Raises:
        TwinviewError: If there are fewer than two views, or their shapes are invalid.
    """
    embeddings = _stack_and_normalize(*views, min_view_count=2)
    view_count, image_count, _ = embeddings.shape
    k = min(k, view_count * (image_count - 1))
    similarity_sums = embeddings.new_zeros(1 + k)
    for positives, negative_blocks in _iterate_similarities(embeddings):
        candidates = [select_top_k(block, min(k, block.shape[1]))[0] for block in negative_blocks]
        nearest_negatives = torch.cat(candidates, dim=1).topk(k).values
        similarity_sums += torch.cat([positives, nearest_negatives], dim=1).sum(0)
    positive_mean, *negative_means = (similarity_sums / (view_count * image_count)).tolist()
    return {"positive": positive_mean, "negatives": negative_means}


def positive_rank(*views: TensorLike, top: tuple[int, ...] = (1, 5)) -> dict[str, float]:
    """Rank each anchor's positive among its negatives, by similarity.

    `top1` corresponds to SimCLR's contrastive accuracy (Table 5). A tie counts against the positive, so a collapsed
    encoder gets the worst score rather than the best.

    Args:
        *views: Two or more embeddings of shape (N, D).
        top: The values of k for which to report the top-k accuracy.

    Returns:
        A dictionary with the fraction of anchors whose positive is among the k most similar (`top1`, `top5`, ...),
        and the positive's `mean_rank`, counted from 1.

    Raises:
        TwinviewError: If there are fewer than two views, or their shapes are invalid.
    """
    embeddings = _stack_and_normalize(*views, min_view_count=2)
    view_count, image_count, _ = embeddings.shape
    tie_tolerance = TIE_TOLERANCE_EPSILONS * torch.finfo(embeddings.dtype).eps
    # The ranks are filled in place, since a small result from each block would pin that block's memory in the heap.
    ranks = embeddings.new_ones(view_count * image_count)
    start = 0
    for positives, negative_blocks in _iterate_similarities(embeddings):
        for block in negative_blocks:
            ranks[start : start + len(positives)] += block.ge_(positives - tie_tolerance).sum(1)
        start += len(positives)
    accuracies = {f"top{k}": float((ranks <= k).float().mean()) for k in top}
    return {**accuracies, "mean_rank": float(ranks.mean())}


def singular_values(z: TensorLike) -> Tensor:
    """Compute the singular values of the embedding matrix, from its Gram matrix in float64.

    Args:
        z: Embeddings of shape (N, D). They are neither normalized nor centered.

    Returns:
        A float64 CPU tensor of shape (min(N, D),), in descending order.

    Raises:
        TwinviewError: If the shape is invalid.
    """
    matrix = _stack_views(z)[0]
    if matrix.shape[0] < matrix.shape[1]:
        matrix = matrix.T
    gram_matrix = torch.zeros(matrix.shape[1], matrix.shape[1], dtype=torch.float64)
    for chunk in matrix.split(GRAM_CHUNK_ROWS):
        chunk = chunk.cpu().double()
        gram_matrix.addmm_(chunk.T, chunk)
    eigenvalues: Tensor = torch.linalg.eigvalsh(gram_matrix)
    return eigenvalues.clamp(min=0).sqrt().flip(0)


def effective_rank(z: TensorLike) -> float:
    """Compute RankMe (Garrido et al., 2023), the exponential of the entropy of the normalized singular values.

    Args:
        z: Embeddings of shape (N, D). They are neither normalized nor centered.

    Returns:
        The effective number of dimensions in use, from 1 to min(N, D).

    Raises:
        TwinviewError: If the shape is invalid.
    """
    spectrum = singular_values(z)
    return float(torch.special.entr(spectrum / spectrum.sum().clamp(min=MIN_SINGULAR_VALUE_SUM)).sum().exp())


def chance_loss(images: int, views: int = 2) -> float:
    """Compute NT-Xent at chance level, where all similarities are equal.

    Args:
        images: The number of images N in a batch.
        views: The number of views V of each image.

    Returns:
        `log(1 + V * (N - 1))`, which is `log(2N - 1)` for two views, at any temperature.
    """
    return math.log1p(views * (images - 1))


def orthogonal_loss(images: int, temperature: float, views: int = 2) -> float:
    """Compute NT-Xent for identical positives and orthogonal negatives, which is far above 0 at a high temperature.

    Args:
        images: The number of images N in a batch.
        temperature: The temperature τ, above 0.
        views: The number of views V of each image.

    Returns:
        `log(1 + V * (N - 1) * exp(-1/τ))`.

    Raises:
        TwinviewError: If `temperature` is not positive.
    """
    _validate_temperature(temperature)
    return math.log1p(views * (images - 1) * math.exp(-1 / temperature))


def _compute_block_entropy(block: Tensor, temperature: float) -> Tensor:
    """Return log Σ exp(s/τ) and the entropy of softmax(s/τ) for each row, as (2, anchors). `block` is overwritten."""
    row_maxima = block.amax(1, keepdim=True).clamp_(min=-1)  # A row without negatives would give -inf.
    log2_weights = block.sub_(row_maxima).mul_(LOG2_E / temperature).clamp_(min=MIN_LOG2_WEIGHT)
    weights = log2_weights.exp2()
    masses = weights.sum(1)
    entropies = masses.log() - weights.mul_(log2_weights).sum(1) / (masses * LOG2_E)
    return torch.stack([row_maxima[:, 0] / temperature + masses.log(), entropies])


def _iterate_similarities(
    embeddings: Tensor, anchors: slice = slice(None)
) -> Iterator[tuple[Tensor, Iterator[Tensor]]]:
    """Iterate over the similarity matrix of `embeddings` (V, N, D), for B of the `anchors` at a time.

    Yields:
        The anchors' similarities (B, 1) to their positives, and an iterator over column blocks (B, columns) of their
        similarities to all V * N vectors, with -inf for the views of the anchor's image.
    """
    view_count, image_count, _ = embeddings.shape
    device = embeddings.device
    keys = embeddings.flatten(0, 1)
    anchor_indices = torch.arange(len(keys), device=device)[anchors]
    view_offsets = image_count * torch.arange(view_count, device=device)
    block_width = _compute_block_width(keys)

    def iterate_column_blocks(anchor_vectors: Tensor, same_image_columns: Tensor) -> Iterator[Tensor]:
        for start in range(0, len(keys), block_width):
            with torch.autocast(device.type, enabled=False):
                block = matmul_transposed(anchor_vectors, keys[start : start + block_width])
            # Columns outside this block are clamped into it and get 0 added, which avoids boolean indexing.
            relative_columns = same_image_columns - start
            clamped_columns = relative_columns.clamp(0, block.shape[1] - 1)
            masks = torch.where(clamped_columns == relative_columns, -torch.inf, 0).to(block.dtype)
            yield block.scatter_add_(1, clamped_columns, masks)

    for block_rows in iterate_row_blocks(len(anchor_indices), block_width, device):
        same_image_columns = (anchor_indices[block_rows, None] + view_offsets) % len(keys)  # (B, V)
        anchor_vectors = keys[anchor_indices[block_rows]]
        positives = (anchor_vectors * keys[same_image_columns[:, 1 % view_count]]).sum(1, keepdim=True)
        yield positives, iterate_column_blocks(anchor_vectors, same_image_columns)


def _compute_block_width(keys: Tensor) -> int:
    """Return a column count at which a block stays in the cache for all passes, and is at least as wide as high."""
    return min(len(keys), 2 * math.isqrt(linalg.get_block_element_count(keys.device)))


def _stack_views(*views: TensorLike, min_view_count: int = 1) -> Tensor:
    """Validate the views, and return them detached as (V, N, D). A single view is not copied."""
    tensors = [torch.as_tensor(view).detach() for view in views]
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if len(shapes) < min_view_count or len(set(shapes)) != 1 or len(shapes[0]) != 2 or shapes[0][0] < 2:
        raise TwinviewError(
            f"Expected {min_view_count} or more arrays of one shape (N, D) with N ≥ 2, got the shapes {shapes}."
        )
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]


def _stack_and_normalize(*views: TensorLike, min_view_count: int = 1) -> Tensor:
    return normalize_rows(_stack_views(*views, min_view_count=min_view_count))


def _validate_temperature(temperature: float) -> None:
    if not temperature > 0:
        raise TwinviewError(f"`temperature` must be greater than 0, got temperature={temperature!r}.")

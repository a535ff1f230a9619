"""Evaluates any contrastive loss in row blocks of the similarity matrix, so that memory is linear in the batch size."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from twinview.config.schema import LossConfig
from twinview.errors import TwinviewError
from twinview.losses.kernels import LOSS_KERNELS
from twinview.losses.memory_bank import MemoryBank
from twinview.losses.pair_masks import PairLayout, SimilarityBlock
from twinview.ops.linalg import iterate_row_blocks, matmul_transposed, normalize_rows, promote_to_float32


def contrastive_loss(
    z: Tensor,
    objective: LossConfig,
    *,
    groups: Tensor | None = None,
    bank: MemoryBank | None = None,
    indices: Tensor | None = None,
    rows: slice = slice(None),
) -> Tensor:
    """Compute the loss that a configuration selects. All other loss functions call this one.

    Args:
        z: The embeddings of V views of N images, of shape (V, N, D).
        objective: The name of the loss and its parameters. A `twinview.Recipe` can be passed.
        groups: An integer group ID for each image or, with a bank, for each row of the bank.
        bank: A memory bank whose rows replace the batch as the negatives.
        indices: The bank row of each image, of shape (N,). Required with `bank`.
        rows: The images whose views are anchors. The results for a partition of the batch add up to the whole loss,
            so each process of a distributed run can evaluate only its shard.

    Returns:
        The sum of the anchors' losses divided by V * N, as a scalar in float32, or in float64 for float64 input.

    Raises:
        TwinviewError: If the batch has no positives or no negatives, or the shapes are inconsistent.
    """
    _validate_inputs(z, groups, bank, indices)
    view_count, image_count, _ = z.shape
    with torch.autocast(z.device.type, enabled=False):
        keys = (normalize_rows(z) if objective.normalize else promote_to_float32(z)).flatten(0, 1)  # (V * N, D)
        bank_keys = None if bank is None else bank.vectors.to(keys.dtype)
        if groups is None:
            key_groups = None
        elif bank is None:
            key_groups = groups.repeat(view_count)
        else:
            key_groups = torch.cat([groups[indices].repeat(view_count), groups])
        layout = PairLayout(
            view_count,
            image_count,
            bank_indices=None if bank is None else indices,
            key_groups=key_groups,
            has_group_positives=objective.group_role == "positive",
            has_same_view_negatives=LOSS_KERNELS[objective.loss].has_same_view_negatives,
        )
        anchor_indices = torch.arange(len(keys), device=z.device).view(view_count, image_count)[:, rows].flatten()
        loss_sum: Tensor = _BlockwiseLoss.apply(keys, bank_keys, anchor_indices, layout, objective)
        return loss_sum / len(keys)


def compute_chance_loss(config: LossConfig, view_count: int, image_count: int, bank_size: int | None = None) -> float:
    """Compute the loss of a collapsed encoder, whose embeddings are all equal.

    Args:
        config: The name of the loss and its parameters.
        view_count: The number of views of each image.
        image_count: The number of images in a batch.
        bank_size: The number of rows of the memory bank, if there is one.

    Returns:
        The loss at chance level, ignoring groups.
    """
    kernel = LOSS_KERNELS[config.loss]
    if bank_size:
        negative_count = bank_size - 1
    elif kernel.has_same_view_negatives:
        negative_count = view_count * (image_count - 1)
    else:
        negative_count = (view_count - 1) * (image_count - 1)
    block = SimilarityBlock(
        positives=torch.ones(1, 1),
        positive_weights=torch.ones(1, 1),
        negatives=torch.ones(1, negative_count),
        negative_counts=torch.full((1, 1), float(negative_count)),
    )
    return float(kernel.compute(block, config).pair_losses)


class _BlockwiseLoss(torch.autograd.Function):
    """The sum of the anchors' losses. `forward` also computes the gradient, so no block is stored or recomputed."""

    @staticmethod
    def forward(
        ctx: Any, keys: Tensor, bank_keys: Tensor | None, anchor_indices: Tensor, layout: PairLayout, config: LossConfig
    ) -> Tensor:
        compute_block_loss = LOSS_KERNELS[config.loss].compute
        all_keys = keys if bank_keys is None else torch.cat([keys, bank_keys])
        loss_sum = keys.new_zeros(())
        # Each embedding is both an anchor and a key, and gets a gradient in each role.
        anchor_gradients = torch.zeros_like(keys)  # (V * N, D)
        key_gradients = keys.new_zeros(keys.T.shape)  # (D, V * N)
        for block_rows in iterate_row_blocks(len(anchor_indices), len(all_keys), keys.device):
            block_indices = anchor_indices[block_rows]
            anchors = keys[block_indices]
            block, positive_columns = layout.split_similarities(matmul_transposed(anchors, all_keys), block_indices)
            block_loss = compute_block_loss(block, config)
            loss_sum += (block_loss.pair_losses * block.positive_weights).sum()
            if ctx.needs_input_grad[0]:
                positive_gradients = block_loss.positive_gradients * block.positive_weights
                gradients = block_loss.negative_gradients.scatter_add_(1, positive_columns, positive_gradients)
                anchor_gradients.index_copy_(0, block_indices, matmul_transposed(gradients, all_keys.T))
                key_gradients += matmul_transposed(anchors.T, gradients[:, : len(keys)].contiguous().T)
        ctx.save_for_backward(anchor_gradients.add_(key_gradients.T))
        return loss_sum

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None, None]:
        return ctx.saved_tensors[0] * grad_output, None, None, None, None


def _validate_inputs(
    embeddings: Tensor, groups: Tensor | None, bank: MemoryBank | None, indices: Tensor | None
) -> None:
    view_count, image_count, embedding_dim = embeddings.shape
    if bank is None:
        if view_count < 2:
            raise TwinviewError(f"A contrastive loss needs two or more views or a memory bank, got {view_count} view.")
        if image_count < 2:
            raise TwinviewError(f"A batch of size {image_count} has no negatives. Pass at least 2 images.")
    elif indices is None or indices.shape != (image_count,):
        actual_shape = None if indices is None else tuple(indices.shape)
        raise TwinviewError(
            f"A memory bank needs `indices` of shape ({image_count},) with each image's bank row, got {actual_shape}."
        )
    elif bank.vectors.shape[1] != embedding_dim:
        raise TwinviewError(
            f"The memory bank has size={bank.vectors.shape[1]}, but the embeddings have dimension {embedding_dim}."
        )
    expected_count = image_count if bank is None else len(bank.vectors)
    if groups is not None and groups.shape != (expected_count,):
        unit = "image" if bank is None else "bank row"
        raise TwinviewError(
            f"Expected `groups` of shape ({expected_count},) with one group ID per {unit}, got {tuple(groups.shape)}."
        )

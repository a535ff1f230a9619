"""The value and the gradient of each loss on one block of similarities.

The gradients are written out, since that takes a third of the passes over the block that autograd would. To add a loss,
write its kernel, list it in `LOSS_KERNELS`, and add its name to `twinview.config.types.LossName`.

Shapes: A anchors in a block, M keys, P positives per anchor. `losses.functional` gives the formulas.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from twinview.config.schema import LossConfig
from twinview.losses.pair_masks import MASKED_SIMILARITY, SimilarityBlock, compute_negative_mask

# A floor on the logits of NT-Logistic. It changes nothing in float32, and keeps exp off its slow underflow path.
MIN_LOGISTIC_LOGIT = -60
# Above this input, softplus is the identity even in float64. PyTorch's default of 20 is accurate only for float32.
SOFTPLUS_THRESHOLD = 40
# The hard losses round their fraction of the negatives up. This relative tolerance makes 0.1 of 30 give 3, not 4.
ROUNDING_TOLERANCE = 1e-6


class BlockLoss(NamedTuple):
    """The result of a loss kernel. The gradients are with respect to the similarities.

    Attributes:
        pair_losses: The loss of each anchor with each of its positives, of shape (A, P).
        positive_gradients: The gradient of each of those losses, of shape (A, P).
        negative_gradients: The gradient of each anchor's weighted sum of those losses, of shape (A, M).
    """

    pair_losses: Tensor
    positive_gradients: Tensor
    negative_gradients: Tensor


type KernelFunction = Callable[[SimilarityBlock, LossConfig], BlockLoss]


class LossKernel(NamedTuple):
    """The definition of one loss.

    Attributes:
        compute: Evaluates the loss on a block. It may overwrite the block's `negatives`.
        has_same_view_negatives: Whether other images in the anchor's view are negatives.
    """

    compute: KernelFunction
    has_same_view_negatives: bool = True


def _compute_nt_xent(block: SimilarityBlock, config: LossConfig) -> BlockLoss:
    exponentials, exponential_sums, logsumexp = _compute_softmax_terms(block.negatives, config.temperature)
    log_odds = logsumexp - block.positives / config.temperature  # (A, P): the negatives against each positive.
    gradient_magnitudes = log_odds.sigmoid() / config.temperature
    negative_scales = (gradient_magnitudes * block.positive_weights).sum(1, keepdim=True) / exponential_sums
    return BlockLoss(_compute_softplus(log_odds), -gradient_magnitudes, exponentials.mul_(negative_scales))


def _compute_decoupled(block: SimilarityBlock, config: LossConfig) -> BlockLoss:
    exponentials, exponential_sums, logsumexp = _compute_softmax_terms(block.negatives, config.temperature)
    inverse_temperature = torch.full_like(block.positives, 1 / config.temperature)
    negative_gradients = exponentials.mul_(_compute_anchor_mask(block) / (config.temperature * exponential_sums))
    return BlockLoss(logsumexp - block.positives * inverse_temperature, -inverse_temperature, negative_gradients)


def _compute_simple(block: SimilarityBlock, config: LossConfig) -> BlockLoss:
    negative_weights = _compute_anchor_mask(block) * (config.negative_weight or _compute_mean_weights(block))
    negative_gradients = compute_negative_mask(block.negatives).mul_(negative_weights)
    negative_sums = block.negatives.mul_(negative_gradients).sum(1, keepdim=True)
    return BlockLoss(negative_sums - block.positives, -torch.ones_like(block.positives), negative_gradients)


def _compute_nt_logistic(block: SimilarityBlock, config: LossConfig) -> BlockLoss:
    logits = block.negatives.div_(config.temperature).clamp_(min=MIN_LOGISTIC_LOGIT)
    sigmoids = logits.sigmoid()
    # softplus(x) = max(x, 0) - log max(σ(x), 1 - σ(x)), which reuses the sigmoids.
    relu_sums = logits.clamp_(min=0).sum(1, keepdim=True)
    softplus_sums = relu_sums - (sigmoids - 0.5).abs_().add_(0.5).log_().sum(1, keepdim=True)
    positive_losses, gradient_magnitudes = _compute_logistic_loss(-block.positives, config.temperature)
    mean_weights = _compute_mean_weights(block)
    negative_gradients = sigmoids.mul_(_compute_anchor_mask(block) * mean_weights / config.temperature)
    return BlockLoss(positive_losses + softplus_sums * mean_weights, -gradient_magnitudes, negative_gradients)


def _compute_nt_logistic_semi_hard(block: SimilarityBlock, config: LossConfig) -> BlockLoss:
    mined_similarities, mined_columns, mined_mask = _mine_semi_hard_negatives(block, config.margin)
    positive_losses, gradient_magnitudes = _compute_logistic_loss(-block.positives, config.temperature)
    mined_losses, mined_gradients = _compute_logistic_loss(mined_similarities, config.temperature)
    negative_gradients = _scatter_mined_gradients(block, mined_columns, mined_gradients * mined_mask)
    return BlockLoss(positive_losses + mined_losses * mined_mask, -gradient_magnitudes, negative_gradients)


def _compute_triplet(block: SimilarityBlock, config: LossConfig) -> BlockLoss:
    hinge_sums = torch.empty_like(block.positives)
    violation_counts = torch.empty_like(block.positives)
    negative_gradients = torch.zeros_like(block.negatives)
    mean_weights = _compute_mean_weights(block)
    for index in range(block.positives.shape[1]):  # One positive at a time keeps the memory at the size of a block.
        hinges = (block.negatives - (block.positives[:, index, None] - config.margin)).clamp_(min=0)
        hinge_sums[:, index] = hinges.sum(1)
        violation_mask = hinges.sign_()
        violation_counts[:, index] = violation_mask.sum(1)
        negative_gradients.addcmul_(violation_mask, block.positive_weights[:, index, None] * mean_weights)
    return BlockLoss(hinge_sums * mean_weights, -violation_counts * mean_weights, negative_gradients)


def _compute_triplet_semi_hard(block: SimilarityBlock, config: LossConfig) -> BlockLoss:
    mined_similarities, mined_columns, mined_mask = _mine_semi_hard_negatives(block, config.margin)
    pair_losses = (mined_similarities - block.positives + config.margin) * mined_mask
    return BlockLoss(pair_losses, -mined_mask, _scatter_mined_gradients(block, mined_columns, mined_mask))


def _compute_on_hard_negatives(compute_loss: KernelFunction, block: SimilarityBlock, config: LossConfig) -> BlockLoss:
    """Evaluate `compute_loss` on only the most similar negatives of each anchor."""
    hard_counts = _count_hard_negatives(block.negative_counts, config)
    max_hard_count = int(_count_hard_negatives(torch.tensor(float(block.negatives.shape[1])), config))
    min_hard_count = int(_count_hard_negatives(torch.tensor(float(block.min_negative_count)), config))
    hard_negatives, hard_columns = block.negatives.topk(max_hard_count, sorted=False)
    # The anchors keep different numbers of negatives. Masking the few in excess is much faster than sorting them all.
    if max_excess_count := max_hard_count - min_hard_count:
        easiest_indices = hard_negatives.topk(max_excess_count, largest=False).indices
        is_excess = torch.arange(max_excess_count, device=hard_counts.device) < max_hard_count - hard_counts
        easiest_negatives = hard_negatives.gather(1, easiest_indices).masked_fill_(is_excess, MASKED_SIMILARITY)
        hard_negatives.scatter_(1, easiest_indices, easiest_negatives)
    block_loss = compute_loss(block._replace(negatives=hard_negatives, negative_counts=hard_counts), config)
    negative_gradients = block.negatives.zero_().scatter_(1, hard_columns, block_loss.negative_gradients)
    return block_loss._replace(negative_gradients=negative_gradients)


# SimCLR's logistic and triplet losses take their negatives only from the other view (Appendix B.10).
LOSS_KERNELS = {
    "nt-xent": LossKernel(_compute_nt_xent),
    "decoupled": LossKernel(_compute_decoupled),
    "nt-logistic": LossKernel(_compute_nt_logistic, has_same_view_negatives=False),
    "nt-logistic-semi-hard": LossKernel(_compute_nt_logistic_semi_hard, has_same_view_negatives=False),
    "triplet": LossKernel(_compute_triplet, has_same_view_negatives=False),
    "triplet-semi-hard": LossKernel(_compute_triplet_semi_hard, has_same_view_negatives=False),
    "simple": LossKernel(_compute_simple),
    "hard": LossKernel(partial(_compute_on_hard_negatives, _compute_nt_xent)),
    "hard-simple": LossKernel(partial(_compute_on_hard_negatives, _compute_simple)),
}


def _count_hard_negatives(negative_counts: Tensor, config: LossConfig) -> Tensor:
    """Return how many of `negative_counts` negatives a hard loss keeps."""
    if config.hard_count:
        return negative_counts.clamp(max=config.hard_count)
    return (negative_counts * config.hard_share * (1 - ROUNDING_TOLERANCE)).ceil()


def _compute_softmax_terms(negatives: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return exp((s - max s)/τ) (A, M) in place of `negatives`, its row sums (A, 1), and log Σ exp(s/τ) (A, 1)."""
    row_maxima = negatives.amax(1, keepdim=True)
    exponentials = negatives.sub_(row_maxima).mul_(math.log2(math.e) / temperature).exp2_()  # 4x faster than exp.
    exponential_sums = exponentials.sum(1, keepdim=True)
    return exponentials, exponential_sums, row_maxima / temperature + exponential_sums.log()


def _mine_semi_hard_negatives(block: SimilarityBlock, margin: float) -> tuple[Tensor, Tensor, Tensor]:
    """Find the most similar negative below each positive.

    Returns:
        Its similarity, its column, and a float mask of whether it is within `margin` of the positive, each of shape
        (A, P). The similarity is 0 where the mask is 0.
    """
    similarities = torch.empty_like(block.positives)
    columns = torch.empty_like(block.positives, dtype=torch.long)
    buffer = torch.empty_like(block.negatives)
    for index in range(block.positives.shape[1]):
        excluded_mask = torch.ge(block.negatives, block.positives[:, index, None], out=buffer)
        nearest = excluded_mask.mul_(MASKED_SIMILARITY).add_(block.negatives).max(1)
        similarities[:, index] = nearest.values
        columns[:, index] = nearest.indices
    mined_mask = (similarities > block.positives - margin).to(similarities.dtype)
    return similarities * mined_mask, columns, mined_mask


def _scatter_mined_gradients(block: SimilarityBlock, columns: Tensor, gradients: Tensor) -> Tensor:
    """Return the gradient (A, M) of all negatives from that (A, P) of the mined ones, in place of `block.negatives`."""
    return block.negatives.zero_().scatter_add_(1, columns, gradients * block.positive_weights)


def _compute_logistic_loss(similarities: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return -log σ(-s/τ) and its derivative with respect to s."""
    logits = similarities / temperature
    return _compute_softplus(logits), logits.sigmoid() / temperature


def _compute_softplus(logits: Tensor) -> Tensor:
    return F.softplus(logits, threshold=SOFTPLUS_THRESHOLD)


def _compute_mean_weights(block: SimilarityBlock) -> Tensor:
    """Return the factors (A, 1) that turn a sum over each anchor's negatives into their mean."""
    return 1 / block.negative_counts.clamp(min=1)


def _compute_anchor_mask(block: SimilarityBlock) -> Tensor:
    """Return floats of shape (A, 1): 0 for an anchor without negatives, which has no loss, and otherwise 1."""
    return block.negative_counts.clamp(max=1)

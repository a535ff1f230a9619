"""The contrastive losses that take their positives or negatives from elsewhere than SimCLR does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from twinview.config.types import PositiveFloat
from twinview.errors import TwinviewError
from twinview.losses.validation import detach_targets, disable_autocast, encode_ids, stack_views
from twinview.ops.linalg import normalize_rows
from twinview.utils.validation import validate_argument


@disable_autocast
def moco(
    queries: Tensor, keys: Tensor, negatives: Tensor, *, temperature: float = 0.2, ignored: Tensor | None = None
) -> Tensor:
    """Compute MoCo's InfoNCE loss against a queue (He et al., "Momentum Contrast", 2020, Algorithm 1).

    The loss of one pair is `-log(exp(p/τ) / (exp(p/τ) + Σ exp(s/τ)))`. Only `queries` get a gradient.

    Args:
        queries: Projections of shape (N, D).
        keys: The momentum encoder's projections of another view, of shape (N, D), or of T views, (T, N, D).
        negatives: The queue of keys, of shape (K, D).
        temperature: The temperature τ, above 0. The default is that of MoCo v2.
        ignored: A boolean mask of shape (N, K), true where a queued key is no negative of a query.

    Returns:
        The mean loss, as a scalar tensor.

    Raises:
        TwinviewError: If the shapes are inconsistent, or `temperature` is out of range.
    """
    temperature = float(validate_argument("temperature", temperature, PositiveFloat))
    keys = normalize_rows(detach_targets(queries, keys))
    scaled_queries = normalize_rows(queries) / temperature
    positive_logits = (scaled_queries * keys).sum(-1)  # (T, N)
    negative_logits = scaled_queries @ normalize_rows(negatives.detach()).to(scaled_queries.dtype).T  # (N, K)
    if ignored is not None:
        # A finite value keeps the gradient finite for a query whose negatives are all ignored.
        negative_logits = negative_logits.masked_fill(ignored, torch.finfo(negative_logits.dtype).min)
    return (torch.logaddexp(positive_logits, negative_logits.logsumexp(-1)) - positive_logits).mean()


@disable_autocast
def nnclr(predictions: Tensor, neighbors: Tensor, *, temperature: float = 0.1) -> Tensor:
    """Compute the NNCLR loss (Dwibedi et al., "With a Little Help from My Friends", 2021, Equation 3).

    Each neighbor must pick its image's prediction among those of the batch. Only `predictions` get a gradient.

    Args:
        predictions: The predictor's outputs for one view, of shape (N, D).
        neighbors: For another view's projections, their nearest neighbors in the support set, of shape (N, D), or
            (T, N, D) for T views.
        temperature: The temperature τ, above 0.

    Returns:
        The mean loss, as a scalar tensor.

    Raises:
        TwinviewError: If the shapes are inconsistent, or `temperature` is out of range.
    """
    temperature = float(validate_argument("temperature", temperature, PositiveFloat))
    neighbors = normalize_rows(detach_targets(predictions, neighbors))
    logits = neighbors @ (normalize_rows(predictions) / temperature).T  # (T, N, N)
    return -logits.log_softmax(-1).diagonal(dim1=-2, dim2=-1).mean()


@disable_autocast
def supcon(*views: Tensor, labels: Tensor | Sequence[Any], temperature: float = 0.1) -> Tensor:
    """Compute the supervised contrastive loss (Khosla et al., "Supervised Contrastive Learning", 2020, Equation 2).

    An anchor's positives are all other views with its label. The loss of one pair is `-log(exp(p/τ) / Σ exp(a/τ))`,
    where `a` runs over every view but the anchor, positives included.

    Args:
        *views: One or more embeddings of shape (N, D).
        labels: The class of each image, of length N.
        temperature: The temperature τ, above 0.

    Returns:
        The mean loss of the anchors that have a positive, as a scalar tensor.

    Raises:
        TwinviewError: If the shapes are inconsistent, or `temperature` is out of range.
    """
    temperature = float(validate_argument("temperature", temperature, PositiveFloat))
    embeddings = normalize_rows(stack_views(views))
    view_count, image_count, _ = embeddings.shape
    label_ids = encode_ids(labels, embeddings.device)
    if label_ids.shape != (image_count,):
        raise TwinviewError(f"Expected `labels` of shape ({image_count},), got {tuple(label_ids.shape)}.")
    label_ids = label_ids.repeat(view_count)
    embeddings = embeddings.flatten(0, 1)  # (V * N, D)
    is_anchor = torch.eye(len(embeddings), dtype=torch.bool, device=embeddings.device)
    is_positive = (label_ids[:, None] == label_ids) & ~is_anchor
    logits = (embeddings @ embeddings.T / temperature).masked_fill(is_anchor, torch.finfo(embeddings.dtype).min)
    positive_counts = is_positive.sum(1)
    anchor_losses = -logits.log_softmax(1).where(is_positive, 0).sum(1) / positive_counts.clamp(min=1)
    return anchor_losses.sum() / positive_counts.count_nonzero().clamp(min=1)

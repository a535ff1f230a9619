"""The public loss functions, in the style of `torch.nn.functional`."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack

import torch
from torch import Tensor

from twinview.config.schema import LossConfig
from twinview.losses.contrastive import contrastive_loss
from twinview.losses.memory_bank import MemoryBank
from twinview.losses.validation import encode_ids, stack_views


class Options(TypedDict, total=False):
    """The keywords that every loss function accepts.

    Attributes:
        normalize: Whether similarity is the cosine, which is the default, or the plain dot product.
        groups: An ID for each image or, with a bank, for each row of the bank. Images of one group, such as the scans
            of one patient, are never each other's negatives.
        group_role: With "positive", the images of one group are also each other's positives. The default is "ignore".
        bank: A memory bank whose rows replace the batch as the negatives. A single view's positive is its bank row.
        indices: The bank row of each image, of shape (N,). Required with `bank`.
    """

    normalize: bool
    groups: Tensor | Sequence[Any] | None
    group_role: Literal["ignore", "positive"]
    bank: MemoryBank | None
    indices: Tensor | None


def nt_xent(*views: Tensor, temperature: float = 0.5, **options: Unpack[Options]) -> Tensor:
    """Compute NT-Xent, the normalized temperature-scaled cross-entropy loss (SimCLR, Algorithm 1).

    The loss of one pair is `-log(exp(p/τ) / (exp(p/τ) + Σ exp(s/τ)))`. With more than two views, the anchor's other
    positives are not in the denominator. The authors' code adds the means of the two views, and so returns twice this
    value.

    Args:
        *views: Two or more embeddings of shape (N, D). With a memory bank, one is enough.
        temperature: The temperature τ, above 0. A lower value concentrates the gradient on the nearest negatives.
        **options: The keywords of `Options`.

    Returns:
        The mean loss, as a scalar tensor.

    Raises:
        TwinviewError: If the shapes are inconsistent, the batch has no negatives, or a parameter is out of range.
    """
    return _compute_loss(views, loss="nt-xent", temperature=temperature, **options)


def decoupled(*views: Tensor, temperature: float = 0.5, **options: Unpack[Options]) -> Tensor:
    """Compute the decoupled contrastive loss, which is NT-Xent without the positive in the denominator.

    The loss of one pair is `-p/τ + log Σ exp(s/τ)` (Yeh et al., "Decoupled Contrastive Learning", 2021). It can be
    negative.

    Args:
        *views: Two or more embeddings of shape (N, D). With a memory bank, one is enough.
        temperature: The temperature τ, above 0. A lower value concentrates the gradient on the nearest negatives.
        **options: The keywords of `Options`.

    Returns:
        The mean loss, as a scalar tensor.

    Raises:
        TwinviewError: If the shapes are inconsistent, the batch has no negatives, or a parameter is out of range.
    """
    return _compute_loss(views, loss="decoupled", temperature=temperature, **options)


def nt_logistic(
    *views: Tensor, temperature: float = 0.5, semi_hard: bool = False, margin: float = 0.4, **options: Unpack[Options]
) -> Tensor:
    """Compute the NT-Logistic loss (SimCLR, Table 2).

    The loss of one pair is `-log σ(p/τ) - mean log σ(-s/τ)`. As in the paper's Appendix B.10, the negatives come only
    from views other than the anchor's.

    Args:
        *views: Two or more embeddings of shape (N, D). With a memory bank, one is enough.
        temperature: The temperature τ, above 0.
        semi_hard: Whether each positive gets only its most similar negative in `(p - margin, p)`. If there is none,
            the negative's term is 0.
        margin: The margin of semi-hard mining. It has no effect without `semi_hard`.
        **options: The keywords of `Options`.

    Returns:
        The mean loss, as a scalar tensor.

    Raises:
        TwinviewError: If the shapes are inconsistent, the batch has no negatives, or a parameter is out of range.
    """
    loss_name = "nt-logistic-semi-hard" if semi_hard else "nt-logistic"
    return _compute_loss(views, loss=loss_name, temperature=temperature, margin=margin, **options)


def triplet(*views: Tensor, margin: float = 0.4, semi_hard: bool = False, **options: Unpack[Options]) -> Tensor:
    """Compute the margin triplet loss (SimCLR, Table 2).

    The loss of one pair is `mean max(0, s - p + margin)`. As in the paper's Appendix B.10, the negatives come only
    from views other than the anchor's.

    Args:
        *views: Two or more embeddings of shape (N, D). With a memory bank, one is enough.
        margin: The amount by which a positive's similarity should exceed a negative's.
        semi_hard: Whether each positive gets only its most similar negative in `(p - margin, p)`. If there is none,
            the negative's term is 0.
        **options: The keywords of `Options`.

    Returns:
        The mean loss, as a scalar tensor.

    Raises:
        TwinviewError: If the shapes are inconsistent, the batch has no negatives, or a parameter is out of range.
    """
    loss_name = "triplet-semi-hard" if semi_hard else "triplet"
    return _compute_loss(views, loss=loss_name, margin=margin, **options)


def simple(*views: Tensor, weight: float | None = None, **options: Unpack[Options]) -> Tensor:
    """Compute Wang & Liu's simple loss, which gives all negatives the same gradient.

    The loss of one pair is `-p + λ Σ s`.

    Args:
        *views: Two or more embeddings of shape (N, D). With a memory bank, one is enough.
        weight: The weight λ. The default, one over the number of negatives, gives the limit of NT-Xent as τ grows.
        **options: The keywords of `Options`.

    Returns:
        The mean loss, as a scalar tensor.

    Raises:
        TwinviewError: If the shapes are inconsistent, the batch has no negatives, or a parameter is out of range.
    """
    return _compute_loss(views, loss="simple", negative_weight=weight, **options)


def hard(
    *views: Tensor, temperature: float = 0.5, share: float = 0.0819, k: int | None = None, **options: Unpack[Options]
) -> Tensor:
    """Compute Wang & Liu's hard contrastive loss, which is NT-Xent over each anchor's most similar negatives.

    Args:
        *views: Two or more embeddings of shape (N, D). With a memory bank, one is enough.
        temperature: The temperature τ, above 0. A lower value concentrates the gradient on the nearest negatives.
        share: The fraction α of each anchor's negatives to keep, rounded up. The default is the paper's for CIFAR.
        k: If set, keep this many negatives instead, or all if there are fewer.
        **options: The keywords of `Options`.

    Returns:
        The mean loss, as a scalar tensor.

    Raises:
        TwinviewError: If the shapes are inconsistent, the batch has no negatives, or a parameter is out of range.
    """
    return _compute_loss(views, loss="hard", temperature=temperature, hard_share=share, hard_count=k, **options)


def hard_simple(
    *views: Tensor, weight: float | None = None, share: float = 0.0819, k: int | None = None, **options: Unpack[Options]
) -> Tensor:
    """Compute Wang & Liu's hard simple loss, which is `-p + λ Σ s` over each anchor's most similar negatives.

    Args:
        *views: Two or more embeddings of shape (N, D). With a memory bank, one is enough.
        weight: The weight λ. The default is one over the number of negatives that are kept.
        share: The fraction α of each anchor's negatives to keep, rounded up. The default is the paper's for CIFAR.
        k: If set, keep this many negatives instead, or all if there are fewer.
        **options: The keywords of `Options`.

    Returns:
        The mean loss, as a scalar tensor.

    Raises:
        TwinviewError: If the shapes are inconsistent, the batch has no negatives, or a parameter is out of range.
    """
    return _compute_loss(views, loss="hard-simple", negative_weight=weight, hard_share=share, hard_count=k, **options)


def _compute_loss(
    views: tuple[Tensor, ...],
    groups: Any = None,
    bank: MemoryBank | None = None,
    indices: Any = None,
    **config_fields: Any,
) -> Tensor:
    """Convert the arguments of a public loss function, and call `contrastive_loss`."""
    embeddings = stack_views(views)
    if groups is not None:
        groups = encode_ids(groups, embeddings.device)
    if indices is not None:
        indices = torch.as_tensor(indices, device=embeddings.device)
    return contrastive_loss(embeddings, LossConfig(**config_fields), groups=groups, bank=bank, indices=indices)

"""Selects the positives and the negatives of each anchor in a block of the similarity matrix.

Shapes: A anchors in a block, M keys, P positives per anchor.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

# Replaces the similarity of a pair that is not a negative. It is finite, so that multiplying it by zero gives zero.
MASKED_SIMILARITY = -1e30


class SimilarityBlock(NamedTuple):
    """The similarities of A anchors to M keys.

    Attributes:
        positives: The similarities to the positives, of shape (A, P).
        positive_weights: Each positive's weight in its anchor's loss, of shape (A, P). A row adds up to 1. Padding and
            anchors without negatives have weight 0.
        negatives: All similarities (A, M), with `MASKED_SIMILARITY` where the key is not a negative. A loss kernel may
            overwrite them.
        negative_counts: The number of negatives of each anchor, as floats of shape (A, 1).
        min_negative_count: A lower bound on `negative_counts` that is known without synchronizing with the device.
    """

    positives: Tensor
    positive_weights: Tensor
    negatives: Tensor
    negative_counts: Tensor
    min_negative_count: int = 0


@dataclass(frozen=True)
class PairLayout:
    """The order of the M keys: V views of N images, view by view, followed by the rows of the memory bank, if any.

    Attributes:
        view_count: V.
        image_count: N.
        bank_indices: The bank row of each image, of shape (N,). If set, only bank rows are negatives.
        key_groups: The group ID of each key, of shape (M,). Keys in the anchor's group are not negatives.
        has_group_positives: Whether the keys in the anchor's group are positives.
        has_same_view_negatives: Whether other images in the anchor's view are negatives.
    """

    view_count: int
    image_count: int
    bank_indices: Tensor | None = None
    key_groups: Tensor | None = None
    has_group_positives: bool = False
    has_same_view_negatives: bool = True

    @property
    def batch_key_count(self) -> int:
        """The number of keys that come from the batch, V * N."""
        return self.view_count * self.image_count

    def split_similarities(self, similarities: Tensor, anchor_indices: Tensor) -> tuple[SimilarityBlock, Tensor]:
        """Extract the positives from a block of similarities, and mask all keys that are not negatives.

        Args:
            similarities: The similarities (A, M). They are masked in place, and become the block's `negatives`.
            anchor_indices: The key index of each anchor, of shape (A,).

        Returns:
            The block, and the columns (A, P) of its positives.
        """
        same_image_columns = self._find_same_image_columns(anchor_indices)
        # The positives are the image's other views. A single view has only its bank row as a positive.
        positive_columns = same_image_columns[:, 1 : max(2, self.view_count)]
        weights = similarities.new_ones(positive_columns.shape)
        is_same_group = None if self.key_groups is None else self.key_groups[anchor_indices, None] == self.key_groups
        if is_same_group is not None and self.has_group_positives:
            group_mask = is_same_group.to(similarities.dtype).scatter_(1, anchor_indices[:, None], 0.0)
            # topk pads the rows of smaller groups with columns of weight 0, so the shape does not depend on the block.
            weights, positive_columns = group_mask[:, self._positive_range].topk(self._max_group_size, sorted=False)
            positive_columns = positive_columns + self._positive_range.start
        positives = similarities.gather(1, positive_columns)
        negative_counts, min_negative_count = self._mask_non_negatives(similarities, same_image_columns, is_same_group)
        weights = weights / weights.sum(1, keepdim=True) * (negative_counts > 0)
        return SimilarityBlock(positives, weights, similarities, negative_counts, min_negative_count), positive_columns

    def _find_same_image_columns(self, anchor_indices: Tensor) -> Tensor:
        """Return the columns of each anchor's image: the anchor itself, its other views, and its bank row, if any."""
        view_offsets = self.image_count * torch.arange(self.view_count, device=anchor_indices.device)
        view_columns = (anchor_indices[:, None] + view_offsets) % self.batch_key_count
        if self.bank_indices is None:
            return view_columns
        bank_columns = self.batch_key_count + self.bank_indices[anchor_indices % self.image_count, None]
        return torch.cat([view_columns, bank_columns], dim=1)

    def _mask_non_negatives(
        self, similarities: Tensor, same_image_columns: Tensor, is_same_group: Tensor | None
    ) -> tuple[Tensor, int]:
        """Mask `similarities` in place. Return the number (A, 1) of negatives that remain, and a lower bound on it."""
        if self.bank_indices is not None:
            similarities[:, : self.batch_key_count] = MASKED_SIMILARITY
            negative_count = similarities.shape[1] - self.batch_key_count - 1
        elif self.has_same_view_negatives:
            negative_count = self.batch_key_count - self.view_count
        else:
            view_starts = same_image_columns[:, :1] // self.image_count * self.image_count
            same_view_columns = view_starts + torch.arange(self.image_count, device=similarities.device)
            similarities.scatter_(1, same_view_columns, MASKED_SIMILARITY)
            negative_count = (self.view_count - 1) * (self.image_count - 1)
        if is_same_group is None:
            similarities.scatter_(1, same_image_columns, MASKED_SIMILARITY)
            return similarities.new_full((len(similarities), 1), negative_count), negative_count
        similarities.masked_fill_(is_same_group, MASKED_SIMILARITY)
        return compute_negative_mask(similarities).sum(1, keepdim=True), 0

    @property
    def _positive_range(self) -> slice:
        """The columns that can be positives: those of the batch or, for a single view, those of the bank."""
        return slice(0, self.batch_key_count) if self.view_count > 1 else slice(self.batch_key_count, None)

    @cached_property
    def _max_group_size(self) -> int:
        assert self.key_groups is not None
        return int(self.key_groups[self._positive_range].unique(return_counts=True)[1].max())


def compute_negative_mask(similarities: Tensor) -> Tensor:
    """Mark the negatives with floats, since arithmetic on them is much faster than on a boolean mask.

    Args:
        similarities: Masked similarities of shape (A, M).

    Returns:
        A new tensor of the same shape and dtype: 1 for a negative, and 0 for `MASKED_SIMILARITY`.
    """
    return torch.gt(similarities, MASKED_SIMILARITY / 2, out=torch.empty_like(similarities))

"""The supervised objectives of fine-tuning for tags and for values."""

from typing import override

import torch
from torch import Tensor
from torch.nn import functional as F

from twinview.training.objectives.base import BatchOutputs, Objective
from twinview.utils.typing import Array


class TagObjective(Objective):
    """Binary cross-entropy between the logits of each view and the tags of its image, averaged over the tags.

    Args:
        indicators: The tags of every image in the dataset, of shape (N, K).
    """

    indicators: Tensor

    def __init__(self, indicators: Array) -> None:
        super().__init__()
        self.register_buffer("indicators", torch.tensor(indicators, dtype=torch.float32), persistent=False)

    @override
    def compute_loss(self, batch: BatchOutputs, local_slice: slice) -> Tensor:
        logits = batch.outputs[:, local_slice].float()
        targets = self.indicators[batch.indices[local_slice]].expand_as(logits)
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / batch.outputs.numel()


class ValueObjective(Objective):
    """Huber loss on the distance from each view's output to the range of outputs that map to its image's value.

    Args:
        lowest_outputs: The start of that range for every image in the dataset, of shape (N,).
        highest_outputs: Its end, of shape (N,).
    """

    ranges: Tensor

    def __init__(self, lowest_outputs: Array, highest_outputs: Array) -> None:
        super().__init__()
        ranges = torch.stack([torch.from_numpy(lowest_outputs), torch.from_numpy(highest_outputs)]).float()
        self.register_buffer("ranges", ranges, persistent=False)

    @override
    def compute_loss(self, batch: BatchOutputs, local_slice: slice) -> Tensor:
        local_outputs = batch.outputs[:, local_slice, 0].float()
        lowest, highest = self.ranges[:, batch.indices[local_slice]]
        return F.huber_loss(local_outputs, local_outputs.detach().clamp(lowest, highest), reduction="sum") / (
            batch.outputs.numel()
        )

"""The supervised objective of fine-tuning."""

import math
from typing import override

import torch
from torch import Tensor
from torch.nn import functional as F

from twinview.checkpoint.metadata import MetricsRecord
from twinview.training.objectives.base import BatchOutputs, Objective
from twinview.utils.typing import IntArray


class ClassificationObjective(Objective):
    """Cross-entropy between the logits of each view and the label of its image.

    Args:
        targets: Class index of every image in the dataset, of shape (N,).
        balanced_class_count: The number of classes K, to add each class's log frequency to its logit (logit
            adjustment). The model's own logits then do not favor the classes with more labels.
    """

    targets: Tensor
    logit_offsets: Tensor

    def __init__(self, targets: IntArray, balanced_class_count: int | None = None) -> None:
        super().__init__()
        logit_offsets = torch.zeros(1)
        if balanced_class_count:
            label_counts = torch.from_numpy(targets).bincount(minlength=balanced_class_count).clamp(min=1)
            logit_offsets = (label_counts / label_counts.max()).log()
        self.register_buffer("logit_offsets", logit_offsets, persistent=False)
        self.register_buffer("targets", torch.from_numpy(targets), persistent=False)

    @override
    def compute_loss(self, batch: BatchOutputs, local_slice: slice) -> Tensor:
        view_count, batch_size, _ = batch.outputs.shape
        targets = self.targets[batch.indices[local_slice]].repeat(view_count)
        logits = batch.outputs[:, local_slice].flatten(0, 1).float() + self.logit_offsets
        return F.cross_entropy(logits, targets, reduction="sum") / (view_count * batch_size)

    @override
    def compute_step_metrics(self, batch: BatchOutputs) -> MetricsRecord:
        is_correct = batch.outputs.argmax(-1) == self.targets[batch.indices]
        return {"chance": math.log(batch.outputs.shape[-1]), "top1": float(is_correct.float().mean())}

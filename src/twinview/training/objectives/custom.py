"""An objective defined by a user-supplied loss function."""

from collections.abc import Callable
from typing import override

import torch
from torch import Tensor

from twinview import metrics
from twinview.checkpoint.metadata import MetricsRecord
from twinview.errors import TwinviewError, format_parameter
from twinview.models.encoder import Encoder
from twinview.ops.linalg import promote_to_float32
from twinview.training.objectives.base import BatchOutputs, Objective
from twinview.training.objectives.embedding_metrics import compute_embedding_metrics

LossFunction = Callable[..., Tensor]


class CustomObjective(Objective):
    """Adapts a loss function to the trainer.

    Args:
        function: Maps one tensor of shape (B, D) for each view of the whole batch to a scalar. If it is a module, its
            parameters are trained and saved.
    """

    is_capturable = False
    has_monitor_metrics = True

    def __init__(self, function: LossFunction) -> None:
        super().__init__()
        self.function = function

    @override
    def compute_loss(self, batch: BatchOutputs, local_slice: slice) -> Tensor:
        loss = self.function(*promote_to_float32(batch.outputs))
        _validate_loss(loss)
        return batch.select_local_fraction(loss.sum(), local_slice)

    @override
    def compute_step_metrics(self, batch: BatchOutputs) -> MetricsRecord:
        return metrics.positive_rank(*batch.outputs)

    @override
    def compute_monitor_metrics(self, encoder: Encoder, views: Tensor) -> MetricsRecord:
        return compute_embedding_metrics(encoder, views, temperature=None)


def _validate_loss(loss: object) -> None:
    if not isinstance(loss, Tensor):
        actual = f"a value of type {type(loss).__name__}"
    elif loss.numel() != 1:
        actual = f"a tensor of shape {tuple(loss.shape)}"
    elif torch.is_grad_enabled() and not loss.requires_grad:
        actual = "a tensor that does not require a gradient"
    else:
        return
    raise TwinviewError(
        f"{format_parameter('loss')} must return a scalar tensor that is computed from its arguments, "
        f"but it returned {actual}."
    )

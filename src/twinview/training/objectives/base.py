"""The interface between the trainer and a loss."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from twinview.checkpoint.metadata import MetricsRecord
from twinview.models.encoder import Encoder
from twinview.training.momentum_encoder import MomentumEncoder


class BatchOutputs(NamedTuple):
    """The network's outputs for the whole batch of one step, over all processes.

    Attributes:
        outputs: Head outputs of shape (V, B, D). The G global views come first, and any local views follow.
        targets: Outputs for the global views that have no gradient, of shape (G, B, D). They are the momentum encoder's
            if the objective has one.
        indices: Dataset indices of the images, of shape (B,).
    """

    outputs: Tensor
    targets: Tensor
    indices: Tensor

    def select_local_fraction(self, loss: Tensor, local_slice: slice) -> Tensor:
        """Scale a loss that every process computes in full, so that its sum over the processes is that loss.

        Args:
            loss: The scalar loss of the whole batch.
            local_slice: This process's shard of the B images.

        Returns:
            The fraction of `loss` that corresponds to the shard.
        """
        return loss * (len(self.indices[local_slice]) / len(self.indices))


class Objective(nn.Module, ABC):
    """A loss on the outputs of an encoder's head. Its parameters are trained, and checkpoints hold its state.

    Attributes:
        is_capturable: Whether it runs the same kernels at every step, as a CUDA graph requires.
        has_monitor_metrics: Whether it implements `compute_monitor_metrics`.
        state_prefix: The start of its tensors' names in a checkpoint.
        momentum_encoder: The network that computes `BatchOutputs.targets`, or None.
    """

    is_capturable = True
    has_monitor_metrics = False
    state_prefix = ""

    def __init__(self) -> None:
        super().__init__()
        self.momentum_encoder: MomentumEncoder | None = None

    @abstractmethod
    def compute_loss(self, batch: BatchOutputs, local_slice: slice) -> Tensor:
        """Compute this process's part of the batch's mean loss.

        Args:
            batch: The outputs of the whole batch.
            local_slice: This process's shard of the B images.

        Returns:
            A scalar whose sum over the processes is the loss.
        """

    def update_state(self, batch: BatchOutputs) -> None:
        """Update state that is not trained, such as a queue. It is called after each optimizer step, without autograd.

        Args:
            batch: The outputs of that step.
        """

    def compute_step_metrics(self, batch: BatchOutputs) -> MetricsRecord:
        """Compute the metrics that are logged with a step's loss.

        Args:
            batch: The outputs of the whole batch.

        Returns:
            Values by metric name. The default has none.
        """
        return {}

    def compute_monitor_metrics(self, encoder: Encoder, views: Tensor) -> MetricsRecord:
        """Compute metrics on a fixed sample, so that they are comparable across the steps of a run.

        Args:
            encoder: The model being trained.
            views: The same two views of the same images at every call, of shape (2, N, C, H, W).

        Returns:
            Values by metric name. The default has none.
        """
        return {}

"""The base class of the self-supervised methods other than SimCLR, built-in or the user's."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, override

import torch
from torch import Tensor

from twinview import metrics
from twinview.checkpoint.key_maps import METHOD_STATE_PREFIX
from twinview.checkpoint.metadata import MetricsRecord
from twinview.config.layers import ConfigLayer
from twinview.config.recipe import Recipe
from twinview.data.image_dataset import ImageDataset
from twinview.models.encoder import Encoder
from twinview.ops.linalg import promote_to_float32
from twinview.training.objectives.base import BatchOutputs, Objective
from twinview.training.objectives.embedding_metrics import compute_embedding_metrics


class SelfSupervisedObjective(Objective):
    """A pretraining method: a loss on the projections of a whole batch, with any modules and state that it needs.

    A subclass implements `forward`. Its parameters are trained and its buffers are checkpointed. `forward` sees the
    batch of all processes and chunks, so its result does not depend on how the batch is divided.

    Args:
        encoder: The model in training. Do not store it: `MomentumEncoder` makes a copy.
        recipe: The resolved config.
        dataset: The training images, with their labels and groups.

    Attributes:
        defaults: Fields of `Recipe` that take precedence over the preset, but not over the user's choices.
        scratch_defaults: Further such fields, for the automatic recipe from random weights with Muon only.
        uses_labels: Whether the labels affect training, so that they are recorded and must not change on a resume.
        recipe: The resolved config.
        projection_dim: The length D of the projections z.
    """

    defaults: ClassVar[ConfigLayer] = {}
    scratch_defaults: ClassVar[ConfigLayer] = {}
    uses_labels: ClassVar[bool] = False
    has_monitor_metrics = True
    state_prefix = METHOD_STATE_PREFIX

    def __init__(self, encoder: Encoder, recipe: Recipe, dataset: ImageDataset) -> None:
        super().__init__()
        self.recipe = recipe
        self.projection_dim = encoder.get_output_dim("z")

    @abstractmethod
    def forward(self, batch: BatchOutputs) -> Tensor:
        """Compute the loss. State such as a queue must change in `update_state`, since a step may be repeated.

        Args:
            batch: The projections of the whole batch, in at least float32.

        Returns:
            The mean loss, as a scalar.
        """

    @override
    def compute_loss(self, batch: BatchOutputs, local_slice: slice) -> Tensor:
        loss = self(
            batch._replace(outputs=promote_to_float32(batch.outputs), targets=promote_to_float32(batch.targets))
        )
        return batch.select_local_fraction(loss, local_slice)

    @override
    def compute_step_metrics(self, batch: BatchOutputs) -> MetricsRecord:
        return metrics.positive_rank(*batch.outputs)

    @override
    def compute_monitor_metrics(self, encoder: Encoder, views: Tensor) -> MetricsRecord:
        return compute_embedding_metrics(encoder, views, temperature=None)


def average_over_view_pairs(loss: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, targets: Tensor) -> Tensor:
    """Average a loss over all pairs of a view's output and the target of a different view.

    Args:
        loss: Maps one view's outputs (B, D) and T targets (T, B, D) to their mean loss.
        outputs: Shape (V, B, D).
        targets: The targets of the first G views, of shape (G, B, D).

    Returns:
        A scalar in which every pair has the same weight.
    """
    loss_sums = []
    pair_count = 0
    for view_index, view_outputs in enumerate(outputs):
        other_targets = torch.cat([targets[:view_index], targets[view_index + 1 :]])
        if len(other_targets):
            loss_sums.append(len(other_targets) * loss(view_outputs, other_targets))
            pair_count += len(other_targets)
    return torch.stack(loss_sums).sum() / pair_count

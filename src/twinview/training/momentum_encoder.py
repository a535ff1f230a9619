"""A moving average of the network in training, which supplies the targets of MoCo, BYOL and DINO."""

import copy
import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from twinview.config.recipe import Recipe
from twinview.models.encoder import Encoder
from twinview.training.training_module import TrainingModule


class MomentumEncoder(nn.Module):
    """A copy of an encoder and its head whose weights follow the trained ones. It has no gradients and no dropout.

    Assign it to an objective's `momentum_encoder`. The trainer then runs it on the global views, passes the result as
    `BatchOutputs.targets`, and updates it after each step.

    Args:
        encoder: The model in training.
        recipe: Gives `teacher_momentum` and `freeze`.
        is_scheduled: Raise the momentum to 1 along a cosine, as BYOL and DINO do.
    """

    update_weight: Tensor

    def __init__(self, encoder: Encoder, recipe: Recipe, is_scheduled: bool = True) -> None:
        super().__init__()
        self.network = TrainingModule(copy.deepcopy(encoder), recipe.freeze).train().requires_grad_(False)
        # Batch norm uses the batch's statistics, since the running ones do not fit the averaged weights.
        for module in self.network.modules():
            module.training = module.training and hasattr(module, "running_mean")
        self._initial_update_weight = 1 - recipe.teacher_momentum
        self._is_scheduled = is_scheduled
        # It is a tensor, so that a captured CUDA graph sees it change.
        self.register_buffer("update_weight", torch.tensor(self._initial_update_weight), persistent=False)

    @torch.no_grad()
    def forward(self, views: Tensor) -> Tensor:
        """Compute projections.

        Args:
            views: Images of shape (N, C, H, W).

        Returns:
            Shape (N, D).
        """
        projections: Tensor = self.network(views)
        return projections

    def set_progress(self, progress: float) -> None:
        """Set the momentum of the next update.

        Args:
            progress: The completed fraction of the run, from 0 to 1.
        """
        if self._is_scheduled:
            self.update_weight.fill_(self._initial_update_weight * (1 + math.cos(math.pi * progress)) / 2)

    def update_from(self, encoder: Encoder) -> None:
        """Move the weights toward those of the model in training.

        Args:
            encoder: The model that was copied.
        """
        self.update_averages(self.network.parameters(), encoder.parameters())

    @torch.no_grad()
    def update_averages(self, averages: Iterable[Tensor], values: Iterable[Tensor]) -> None:
        """Update moving averages with the current momentum, such as those of an objective's own parameters.

        Args:
            averages: The tensors to update in place.
            values: The current value of each.
        """
        average_list = list(averages)
        changes = torch._foreach_sub(list(values), average_list)
        torch._foreach_mul_(changes, self.update_weight)
        torch._foreach_add_(average_list, changes)

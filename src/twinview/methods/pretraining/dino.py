"""DINO (Caron et al., "Emerging Properties in Self-Supervised Vision Transformers", 2021)."""

import math
from functools import partial
from typing import ClassVar, override

import torch
from torch import Tensor, nn

from twinview import losses
from twinview.checkpoint.metadata import MetricsRecord
from twinview.config.layers import ConfigLayer
from twinview.config.recipe import Recipe
from twinview.data.image_dataset import ImageDataset
from twinview.models.encoder import Encoder
from twinview.ops.linalg import normalize_rows
from twinview.training.momentum_encoder import MomentumEncoder
from twinview.training.objectives.base import BatchOutputs
from twinview.training.objectives.self_supervised import SelfSupervisedObjective, average_over_view_pairs

CENTER_MOMENTUM = 0.9  # The paper's value.


class DINO(SelfSupervisedObjective):
    """Each view predicts the teacher's assignment of the other views to prototypes.

    The projection is the paper's bottleneck, and the prototypes are its weight-normalized last layer. As in the
    authors' code, they are frozen for the first epoch.
    """

    # A sharper or faster teacher, or a higher learning rate, reduces a short run's features to a few clusters.
    defaults: ClassVar[ConfigLayer] = {"temperature": 0.1, "teacher_temperature": 0.07, "teacher_momentum": 0.98}
    scratch_defaults: ClassVar[ConfigLayer] = {"lr": 0.02}
    momentum_encoder: MomentumEncoder
    teacher_prototypes: Tensor
    center: Tensor
    frozen_step_count: Tensor

    def __init__(self, encoder: Encoder, recipe: Recipe, dataset: ImageDataset) -> None:
        super().__init__(encoder, recipe, dataset)
        self.momentum_encoder = MomentumEncoder(encoder, recipe)
        self.prototypes = nn.Parameter(normalize_rows(torch.randn(recipe.prototypes, self.projection_dim)))
        self.register_buffer("teacher_prototypes", self.prototypes.detach().clone())
        self.register_buffer("center", torch.zeros(recipe.prototypes))
        self.register_buffer("frozen_step_count", torch.tensor(len(dataset) // recipe.batch_size))

    @override
    def forward(self, batch: BatchOutputs) -> Tensor:
        loss = partial(
            losses.dino,
            center=self.center,
            temperature=self.recipe.temperature,
            teacher_temperature=self.recipe.teacher_temperature,
        )
        prototypes = torch.where(self.frozen_step_count > 0, self.prototypes.detach(), self.prototypes)
        student_logits = normalize_rows(batch.outputs) @ normalize_rows(prototypes).T
        return average_over_view_pairs(loss, student_logits, self._compute_teacher_logits(batch))

    @override
    def update_state(self, batch: BatchOutputs) -> None:
        batch_center = self._compute_teacher_logits(batch).mean((0, 1))
        # One half-precision step that overflows must not leave NaN in the center permanently.
        self.center.lerp_(batch_center.where(batch_center.isfinite(), self.center), 1 - CENTER_MOMENTUM)
        self.momentum_encoder.update_averages([self.teacher_prototypes], [self.prototypes])
        self.frozen_step_count.sub_(1).clamp_(min=0)

    @override
    def compute_step_metrics(self, batch: BatchOutputs) -> MetricsRecord:
        centered_logits = self._compute_teacher_logits(batch).flatten(0, 1) - self.center
        probabilities = (centered_logits / self.recipe.teacher_temperature).softmax(-1)
        return {
            "chance": math.log(self.recipe.prototypes),
            "teacher_entropy": float(torch.special.entr(probabilities).sum(-1).mean()),
            "prototype_entropy": float(torch.special.entr(probabilities.mean(0)).sum()),
            **super().compute_step_metrics(batch),
        }

    def _compute_teacher_logits(self, batch: BatchOutputs) -> Tensor:
        """Return the cosine similarities (G, B, K) of the teacher's projections and prototypes."""
        return normalize_rows(batch.targets) @ normalize_rows(self.teacher_prototypes).T

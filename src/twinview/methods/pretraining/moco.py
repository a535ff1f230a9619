"""MoCo (He et al., 2020; Chen et al., "Improved Baselines with Momentum Contrastive Learning", 2020)."""

import math
from functools import partial
from typing import ClassVar, override

import torch
from torch import Tensor

from twinview import losses
from twinview.checkpoint.metadata import MetricsRecord
from twinview.config.layers import ConfigLayer
from twinview.config.recipe import Recipe
from twinview.data.image_dataset import ImageDataset
from twinview.losses.queue import Queue
from twinview.methods.contrastive import validate_negatives
from twinview.models.encoder import Encoder
from twinview.training.momentum_encoder import MomentumEncoder
from twinview.training.objectives.base import BatchOutputs
from twinview.training.objectives.self_supervised import SelfSupervisedObjective, average_over_view_pairs


class MoCo(SelfSupervisedObjective):
    """Contrasts each view with the momentum encoder's keys: its image's are positives, and queued ones negatives."""

    defaults: ClassVar[ConfigLayer] = {"temperature": 0.2, "teacher_momentum": 0.95, "queue_size": 1024}
    image_ids: Tensor

    def __init__(self, encoder: Encoder, recipe: Recipe, dataset: ImageDataset) -> None:
        super().__init__(encoder, recipe, dataset)
        validate_negatives(dataset)
        self.momentum_encoder = MomentumEncoder(encoder, recipe, is_scheduled=False)
        self.queue = Queue(recipe.queue_size, self.projection_dim)
        group_ids = dataset.encode_groups()
        image_ids = torch.arange(len(dataset)) if group_ids is None else torch.from_numpy(group_ids)
        self.register_buffer("image_ids", image_ids, persistent=False)

    @override
    def forward(self, batch: BatchOutputs) -> Tensor:
        # The paper shuffles batch norm across GPUs, so that a positive cannot be recognized by its batch's statistics.
        # Here the batch's own keys are negatives too, which has that effect on any number of devices.
        batch_ids = self.image_ids[batch.indices]
        negatives = torch.cat([batch.targets[0], self.queue.vectors])
        # On a small dataset, the queue holds earlier keys of the same image.
        is_same_image = batch_ids[:, None] == torch.cat([batch_ids, self.queue.ids])
        loss = partial(losses.moco, negatives=negatives, temperature=self.recipe.temperature, ignored=is_same_image)
        return average_over_view_pairs(loss, batch.outputs, batch.targets)

    @override
    def update_state(self, batch: BatchOutputs) -> None:
        self.queue.enqueue(batch.targets[0], self.image_ids[batch.indices])

    @override
    def compute_step_metrics(self, batch: BatchOutputs) -> MetricsRecord:
        return {"chance": math.log(len(batch.indices) + self.recipe.queue_size), **super().compute_step_metrics(batch)}

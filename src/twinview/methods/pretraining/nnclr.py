"""NNCLR (Dwibedi et al., "With a Little Help from My Friends", 2021)."""

import math
from functools import partial
from typing import ClassVar, override

from torch import Tensor

from twinview import losses
from twinview.checkpoint.metadata import MetricsRecord
from twinview.config.layers import ConfigLayer
from twinview.config.recipe import Recipe
from twinview.data.image_dataset import ImageDataset
from twinview.losses.queue import Queue
from twinview.models.encoder import Encoder
from twinview.models.predictor_head import PredictorHead
from twinview.training.objectives.base import BatchOutputs
from twinview.training.objectives.self_supervised import SelfSupervisedObjective, average_over_view_pairs


class NNCLR(SelfSupervisedObjective):
    """A contrastive loss whose positive is another view's nearest neighbor among recent projections."""

    defaults: ClassVar[ConfigLayer] = {"temperature": 0.18}

    def __init__(self, encoder: Encoder, recipe: Recipe, dataset: ImageDataset) -> None:
        super().__init__(encoder, recipe, dataset)
        self.predictor = PredictorHead(self.projection_dim, recipe.predictor_width)
        self.support_set = Queue(recipe.queue_size, self.projection_dim)

    @override
    def forward(self, batch: BatchOutputs) -> Tensor:
        loss = partial(losses.nnclr, temperature=self.recipe.temperature)
        neighbors = self.support_set.find_nearest(batch.targets)
        return average_over_view_pairs(loss, self.predictor(batch.outputs), neighbors)

    @override
    def update_state(self, batch: BatchOutputs) -> None:
        self.support_set.enqueue(batch.targets[0], batch.indices)

    @override
    def compute_step_metrics(self, batch: BatchOutputs) -> MetricsRecord:
        return {"chance": math.log(len(batch.indices)), **super().compute_step_metrics(batch)}

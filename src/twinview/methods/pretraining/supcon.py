"""Supervised contrastive learning (Khosla et al., 2020)."""

import math
from typing import ClassVar, override

import numpy as np
import torch
from torch import Tensor

from twinview import losses
from twinview.checkpoint.metadata import MetricsRecord
from twinview.config.layers import ConfigLayer
from twinview.config.recipe import Recipe
from twinview.data.image_dataset import ImageDataset
from twinview.models.encoder import Encoder
from twinview.training.objectives.base import BatchOutputs
from twinview.training.objectives.self_supervised import SelfSupervisedObjective


class SupCon(SelfSupervisedObjective):
    """A contrastive loss whose positives are all views of the anchor's class. An unlabeled image is its own class."""

    # At the paper's 0.1, the loss of a short run stays at the chance level.
    defaults: ClassVar[ConfigLayer] = {"temperature": 0.3}
    uses_labels = True
    class_ids: Tensor

    def __init__(self, encoder: Encoder, recipe: Recipe, dataset: ImageDataset) -> None:
        super().__init__(encoder, recipe, dataset)
        classes = dataset.classes
        labels = dataset.encode_labels(classes)
        class_ids = np.where(labels >= 0, labels, len(classes) + np.arange(len(dataset)))
        self.register_buffer("class_ids", torch.from_numpy(class_ids), persistent=False)

    @override
    def forward(self, batch: BatchOutputs) -> Tensor:
        return losses.supcon(*batch.outputs, labels=self.class_ids[batch.indices], temperature=self.recipe.temperature)

    @override
    def compute_step_metrics(self, batch: BatchOutputs) -> MetricsRecord:
        view_count, batch_size, _ = batch.outputs.shape
        return {"chance": math.log(view_count * batch_size - 1), **super().compute_step_metrics(batch)}

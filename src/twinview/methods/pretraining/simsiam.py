"""SimSiam (Chen and He, "Exploring Simple Siamese Representation Learning", 2021)."""

from typing import override

from torch import Tensor

from twinview import losses
from twinview.config.recipe import Recipe
from twinview.data.image_dataset import ImageDataset
from twinview.models.encoder import Encoder
from twinview.models.predictor_head import PredictorHead
from twinview.training.objectives.base import BatchOutputs
from twinview.training.objectives.self_supervised import SelfSupervisedObjective, average_over_view_pairs


class SimSiam(SelfSupervisedObjective):
    """Each view predicts the other views' projections, through which no gradient flows."""

    def __init__(self, encoder: Encoder, recipe: Recipe, dataset: ImageDataset) -> None:
        super().__init__(encoder, recipe, dataset)
        self.predictor = PredictorHead(self.projection_dim, recipe.predictor_width)

    @override
    def forward(self, batch: BatchOutputs) -> Tensor:
        return average_over_view_pairs(losses.simsiam, self.predictor(batch.outputs), batch.targets)

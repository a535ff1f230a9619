"""SimCLR (Chen et al., 2020): pretraining with a contrastive loss between augmented views."""

from typing import override

from twinview.config.recipe import Recipe
from twinview.methods.contrastive import validate_contrastive_config
from twinview.methods.pretraining.method import PretrainingMethod
from twinview.training.method import PlanningContext, TrainingSession
from twinview.training.objectives.base import Objective
from twinview.training.objectives.contrastive import ContrastiveObjective


class SimCLRPretraining(PretrainingMethod):
    """Pretraining with the built-in contrastive loss that `Recipe.loss` names."""

    @override
    def validate_config(self, recipe: Recipe, context: PlanningContext) -> None:
        validate_contrastive_config(recipe, context.statistics.images)
        super().validate_config(recipe, context)

    @override
    def build_objective(self, session: TrainingSession) -> Objective:
        return ContrastiveObjective.from_recipe(session.recipe, session.model, session.decoded.images)

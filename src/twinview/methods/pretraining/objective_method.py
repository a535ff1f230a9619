"""Pretraining with any `SelfSupervisedObjective`, built-in or the user's."""

from typing import override

from twinview.config.layers import parse_layer
from twinview.config.recipe import Recipe
from twinview.config.user_config import UserConfig
from twinview.errors import TwinviewError, format_parameter
from twinview.methods.pretraining.method import PretrainingMethod
from twinview.training.custom_components import CustomComponents
from twinview.training.method import PlanningContext, TrainingSession
from twinview.training.objectives.base import Objective
from twinview.training.objectives.self_supervised import SelfSupervisedObjective


class ObjectivePretraining(PretrainingMethod):
    """Takes the defaults and the loss of a run from an objective class.

    Args:
        user_config: The user's choices.
        components: The user's custom backbone, augmentation and method.
        objective_class: The method.
    """

    def __init__(
        self, user_config: UserConfig, components: CustomComponents, objective_class: type[SelfSupervisedObjective]
    ) -> None:
        super().__init__(user_config, components)
        self.objective_class = objective_class
        self.objective_defaults = parse_layer(objective_class.defaults)
        self.scratch_defaults = parse_layer(objective_class.scratch_defaults)
        self.uses_labels = objective_class.uses_labels

    @override
    def validate_config(self, recipe: Recipe, context: PlanningContext) -> None:
        method = format_parameter("method", recipe.method)
        if recipe.total_view_count < 2:
            raise TwinviewError(
                f"{method} compares views of an image, so {format_parameter('views', 1)} is too few. "
                f"Pass {format_parameter('views', 2)}, which also overrides a preset."
            )
        dataset = context.statistics.images
        if self.uses_labels:
            dataset.select_labeled_images(allow_predictions=True)  # It raises the error that names the cause.
        super().validate_config(recipe, context)

    @override
    def build_objective(self, session: TrainingSession) -> Objective:
        objective = self.objective_class(session.model, session.recipe, session.decoded.images)
        objective.is_capturable = self.components.method is None
        return objective

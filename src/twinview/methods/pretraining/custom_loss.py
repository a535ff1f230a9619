"""Pretraining with a user-supplied loss function."""

from typing import override

from twinview.config.layers import ConfigLayer
from twinview.config.user_config import UserConfig
from twinview.methods.pretraining.simclr import SimCLRPretraining
from twinview.training.custom_components import CustomComponents
from twinview.training.method import TrainingSession
from twinview.training.objectives.base import Objective
from twinview.training.objectives.custom import CustomObjective


class CustomLossPretraining(SimCLRPretraining):
    """SimCLR with `components.loss` in place of the contrastive loss."""

    def __init__(self, user_config: UserConfig, components: CustomComponents) -> None:
        super().__init__(user_config, components)
        # The `auto` preset would choose four views, but most loss functions take two arguments.
        self.objective_defaults = ConfigLayer(views=2)

    @override
    def build_objective(self, session: TrainingSession) -> Objective:
        assert self.components.loss is not None
        return CustomObjective(self.components.loss)

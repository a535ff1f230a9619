"""Barlow Twins (Zbontar et al., "Self-Supervised Learning via Redundancy Reduction", 2021)."""

from typing import override

from torch import Tensor

from twinview import losses
from twinview.training.objectives.base import BatchOutputs
from twinview.training.objectives.self_supervised import SelfSupervisedObjective


class BarlowTwins(SelfSupervisedObjective):
    """Drives the cross-correlation matrix of two views' projections toward the identity."""

    @override
    def forward(self, batch: BatchOutputs) -> Tensor:
        return losses.barlow_twins(*batch.outputs, redundancy_weight=self.recipe.redundancy_weight)

"""VICReg (Bardes et al., "Variance-Invariance-Covariance Regularization for Self-Supervised Learning", 2022)."""

from typing import override

from torch import Tensor

from twinview import losses
from twinview.checkpoint.metadata import MetricsRecord
from twinview.training.objectives.base import BatchOutputs
from twinview.training.objectives.self_supervised import SelfSupervisedObjective


class VICReg(SelfSupervisedObjective):
    """Matches the views' projections, while each dimension keeps its variance and is uncorrelated with the others."""

    @override
    def forward(self, batch: BatchOutputs) -> Tensor:
        return losses.vicreg(
            *batch.outputs,
            invariance_weight=self.recipe.invariance_weight,
            variance_weight=self.recipe.variance_weight,
            covariance_weight=self.recipe.covariance_weight,
        )

    @override
    def compute_step_metrics(self, batch: BatchOutputs) -> MetricsRecord:
        return {"output_std": float(batch.outputs.float().std(1).mean()), **super().compute_step_metrics(batch)}

"""The parts from which the built-in pretraining methods are made, for writing another one."""

from twinview.losses.queue import Queue
from twinview.models.predictor_head import PredictorHead
from twinview.training.momentum_encoder import MomentumEncoder
from twinview.training.objectives.base import BatchOutputs
from twinview.training.objectives.self_supervised import SelfSupervisedObjective, average_over_view_pairs

__all__ = [
    "BatchOutputs",
    "MomentumEncoder",
    "PredictorHead",
    "Queue",
    "SelfSupervisedObjective",
    "average_over_view_pairs",
]

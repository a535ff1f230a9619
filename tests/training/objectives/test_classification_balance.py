import numpy as np
import torch

from twinview.training.objectives.base import BatchOutputs
from twinview.training.objectives.classification import ClassificationObjective


def test_balanced_objective_is_stationary_at_equal_logits():
    objective = ClassificationObjective(np.array([0] * 9 + [1]), 2)
    logits = torch.zeros(1, 10, 2, requires_grad=True)
    objective.compute_loss(BatchOutputs(logits, logits.detach(), torch.arange(10)), slice(None)).backward()
    torch.testing.assert_close(logits.grad.sum((0, 1)), torch.zeros(2))

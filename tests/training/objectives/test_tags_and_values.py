import numpy as np
import pytest
import torch
from torch.nn import functional as F

from twinview.training.objectives.base import BatchOutputs
from twinview.training.objectives.tags_and_values import TagObjective, ValueObjective

INDICES = torch.tensor([2, 0, 1])


def sum_shard_losses(objective, outputs):
    batch = BatchOutputs(outputs, outputs.detach(), INDICES)
    return sum(objective.compute_loss(batch, shard) for shard in (slice(0, 1), slice(1, 3)))


def test_tag_objective_shards_sum_to_mean_cross_entropy():
    indicators = np.array([[True, False], [False, False], [True, True]])
    logits = torch.randn(2, 3, 2, generator=torch.Generator().manual_seed(0))
    expected = F.binary_cross_entropy(logits.sigmoid(), torch.tensor(indicators).float()[INDICES].expand(2, -1, -1))
    torch.testing.assert_close(sum_shard_losses(TagObjective(indicators), logits), expected)


def test_value_objective_penalizes_only_outputs_outside_their_range():
    objective = ValueObjective(np.array([-np.inf, 1, 2]), np.array([0, 1, np.inf]))
    outputs = torch.tensor([[[9.0], [0.5], [-2.0]]], requires_grad=True)
    loss = sum_shard_losses(objective, outputs)
    loss.backward()
    assert loss.item() == pytest.approx((0 + 0.125 + 2.5) / 3)
    assert outputs.grad.flatten().tolist() == pytest.approx([0, 0.5 / 3, -1 / 3])

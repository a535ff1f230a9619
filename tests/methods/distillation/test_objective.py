"""The distillation loss on inputs whose value is known without evaluating its formula."""

import pytest
import torch

from twinview.training.objectives.base import BatchOutputs
from twinview.training.objectives.distillation import DistillationObjective, OutputDistillationObjective

TEACHER_MEAN = torch.tensor([5.0, 5.0])
CENTERED_TARGETS = torch.tensor([[1.0, 0.0], [-1.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
# After centering over the classes, this classifier reads only the first dimension.
CLASSIFIER_WEIGHT = torch.tensor([[1.0, 3.0], [-1.0, 3.0]])


def compute_loss(outputs, indices, classifier_weight=None):
    objective = DistillationObjective(CENTERED_TARGETS + TEACHER_MEAN, classifier_weight)
    batch = BatchOutputs(torch.tensor(outputs), torch.tensor(outputs), torch.tensor(indices))
    return float(objective.compute_loss(batch, slice(None)))


@pytest.mark.parametrize(("output", "expected_loss"), [([9.0, 0.0], 0), ([0.0, 2.0], 1), ([-3.0, 0.0], 2)])
def test_distillation_loss_depends_on_angle_to_centered_target(output, expected_loss):
    assert compute_loss([[output]], [0]) == pytest.approx(expected_loss, abs=1e-6)


def test_distillation_loss_averages_over_views_and_images():
    aligned_views = [[0.0, 1.0], [-1.0, 0.0]]
    opposite_views = [[0.0, -1.0], [1.0, 0.0]]
    assert compute_loss([aligned_views, opposite_views], [2, 1]) == pytest.approx(1)


@pytest.mark.parametrize(("output", "expected_increase"), [([1.0, 4.0], 0), ([-1.0, 4.0], 2)])
def test_distillation_loss_penalizes_only_disagreeing_logits(output, expected_increase):
    increase = compute_loss([[output]], [0], CLASSIFIER_WEIGHT) - compute_loss([[output]], [0])
    assert increase == pytest.approx(expected_increase, abs=1e-6)


@pytest.mark.parametrize(("output", "expected_increase"), [([7.0, 0.0], 0), ([0.0, 2.0], 1), ([-3.0, 0.0], 4)])
def test_output_distillation_loss_penalizes_error_of_single_output(output, expected_increase):
    objective = OutputDistillationObjective(CENTERED_TARGETS + TEACHER_MEAN, torch.tensor([[5.0, 0.0]]))
    outputs = torch.tensor([[output]])
    loss = float(objective.compute_loss(BatchOutputs(outputs, outputs, torch.tensor([0])), slice(None)))
    assert loss - compute_loss([[output]], [0]) == pytest.approx(expected_increase, abs=1e-5)

import math

import pytest
import torch
from torch import nn

from twinview.optim.muon import Muon, orthogonalize_matrices

LR = 0.05
MOMENTUM = 0.8


def apply_reference_update(weight, direction):
    """Apply Muon's update with an explicit SVD in place of the matrix iteration."""
    left, singular_values, right = torch.linalg.svd(direction.flatten(1), full_matrices=False)
    singular_values = singular_values / singular_values.norm()
    for _ in range(3):
        singular_values = 3.4445 * singular_values - 4.775 * singular_values**3 + 2.0315 * singular_values**5
    singular_values *= math.sqrt(len(weight) / len(singular_values))
    normalized_weight = weight * math.sqrt(len(weight)) / weight.norm()
    return normalized_weight - LR * (left * singular_values @ right).view(weight.shape)


@pytest.mark.parametrize("shape", [(8, 5, 3, 3), (40, 6, 1, 1), (7, 12)])
def test_muon_matches_svd_reference(shape):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(shape, dtype=torch.float64))
    optimizer = Muon([weight], torch.tensor(LR), MOMENTUM, torch.float64)
    expected = weight.detach().clone()
    momentum_buffer = torch.zeros_like(weight)
    for _ in range(3):
        gradient = torch.randn_like(weight)
        weight.grad = gradient.clone()
        optimizer.step()
        momentum_buffer = MOMENTUM * momentum_buffer + gradient
        expected = apply_reference_update(expected, gradient + MOMENTUM * momentum_buffer)
        torch.testing.assert_close(weight.data, expected)


def test_orthogonalize_matrices_moves_singular_values_toward_one():
    matrix = torch.diag(torch.tensor([0.97, 0.2, 0.05]))
    assert all(0.6 < value < 1.3 for value in torch.linalg.svdvals(orthogonalize_matrices(matrix[None])[0]))

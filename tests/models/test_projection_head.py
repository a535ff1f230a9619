"""The layout of the projection head."""

import pytest
from torch import nn

from twinview.config.schema import ArchitectureConfig
from twinview.models.projection_head import build_projection_head


@pytest.mark.parametrize(
    ("layer_count", "expected_types"),
    [(0, []), (1, [nn.Linear]), (3, [nn.Linear, nn.ReLU, nn.Linear, nn.ReLU, nn.Linear])],
)
def test_build_projection_head_alternates_linear_and_relu(layer_count, expected_types):
    head = build_projection_head(16, ArchitectureConfig(head_layers=layer_count, head_bn=False))
    assert [type(layer) for layer in head] == expected_types


def test_build_projection_head_has_bias_only_in_hidden_batch_norm():
    head = build_projection_head(16, ArchitectureConfig())
    assert {name: tuple(parameter.shape) for name, parameter in head.named_parameters()} == {
        "0.weight": (16, 16),
        "1.weight": (16,),
        "1.bias": (16,),
        "3.weight": (128, 16),
        "4.weight": (128,),
    }

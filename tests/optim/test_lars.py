import json

import pytest
import torch
from torch import nn

from twinview.config.schema import OptimizerConfig
from twinview.optim.factory import LearningRate, build_optimizers


def build_lars(parameters, weight_decay):
    learning_rate = LearningRate(torch.device("cpu"))
    config = OptimizerConfig(optimizer="lars", weight_decay=weight_decay)
    (optimizer,) = build_optimizers(parameters, config, learning_rate, torch.float32)
    return optimizer, learning_rate


@pytest.mark.parametrize(
    ("initial_values", "expected"),
    [
        ([[1.0, -2.0], [0.5, 3.0]], [0.941871, -1.977536, 0.554105, 3.032449]),
        ([1.0, -2.0], [-17.220301, 0.44854]),
        ([[0.0, 0.0]], [-10.843853, -5.776213]),
    ],
    ids=["kernel", "bias", "zeros"],
)
def test_lars_matches_tensorflow_implementation(initial_values, expected):
    """The expected values come from the update rule of lars_optimizer.py in google-research/simclr."""
    parameter = nn.Parameter(torch.tensor(initial_values))
    optimizer, learning_rate = build_lars([parameter], weight_decay=0.1)
    for step, value in enumerate((4, 8, 2)):
        learning_rate.set_value(value)
        parameter.grad = (torch.arange(parameter.numel()) + step).cos().view(parameter.shape)
        optimizer.step()
    assert parameter.flatten().tolist() == pytest.approx(expected, abs=1e-5)


def test_lars_matches_recorded_reference_trajectory(shared_data_directory):
    reference = json.loads((shared_data_directory / "official_values.json").read_text())["lars"]
    parameters = {name: nn.Parameter(torch.tensor(values)) for name, values in reference["start"].items()}
    optimizer, learning_rate = build_lars(parameters.values(), reference["weight_decay"])
    for step in reference["steps"]:
        learning_rate.set_value(step["lr"])
        for name, parameter in parameters.items():
            parameter.grad = torch.tensor(step["grad"][name])
        optimizer.step()
        for name, parameter in parameters.items():
            torch.testing.assert_close(parameter.data, torch.tensor(step["after"][name]))

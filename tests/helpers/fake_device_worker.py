"""Run every command on the fake device, and print the results and the host synchronizations as JSON."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import fake_device
from helpers.command_results import run_all_commands

from twinview.training.train_step import TrainStep


def assert_device_is_strict():
    tensor = torch.ones(2, device=fake_device.DEVICE)
    for invalid_operation in (lambda: tensor + torch.ones(2), tensor.numpy, tensor.double):
        with pytest.raises((RuntimeError, TypeError)):
            invalid_operation()


def main(data_directory, output_directory):
    step_synchronizations = set()
    run_step = TrainStep.__call__

    def record_step_synchronizations(*arguments):
        initial_count = len(fake_device.synchronizations)
        result = run_step(*arguments)
        step_synchronizations.update(map(str, fake_device.synchronizations[initial_count:]))
        return result

    TrainStep.__call__ = record_step_synchronizations
    with fake_device.FakeDeviceMode():
        assert_device_is_strict()
        results = run_all_commands(data_directory, output_directory, fake_device.DEVICE_TYPE)
    output = {
        "results": {name: np.asarray(values).tolist() for name, values in results.items()},
        "step_synchronizations": sorted(step_synchronizations),
        "synchronization_count": len(fake_device.synchronizations),
    }
    print(json.dumps(output))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

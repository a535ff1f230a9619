"""Every command on a device that is not the CPU."""

import json

import pytest
from helpers.command_results import assert_results_match, run_all_commands
from helpers.forked_process import ForkedProcess
from helpers.processes import create_environment, wait_for_exit


@pytest.fixture(scope="module")
def fake_device_output(labeled_directory, tmp_path_factory):
    arguments = [labeled_directory, tmp_path_factory.mktemp("fake_device")]
    stdout, _ = wait_for_exit(ForkedProcess("helpers.fake_device_worker", arguments, create_environment()))
    return json.loads(stdout)


def test_commands_match_cpu_results(fake_device_output, labeled_directory, tmp_path):
    assert_results_match(fake_device_output["results"], run_all_commands(labeled_directory, tmp_path, "cpu"))


def test_train_step_never_synchronizes_with_host(fake_device_output):
    assert fake_device_output["synchronization_count"] > 100, "the fake device records no synchronizations"
    assert fake_device_output["step_synchronizations"] == []

"""A library call leaves the process unchanged, and its result does not depend on the machine's load."""

import itertools
import json

import pytest
import torch
from helpers.processes import create_environment, run_helper_module
from helpers.synthetic_data import QUICK_SETTINGS

import twinview
from twinview.utils import cpu


@pytest.fixture(scope="module")
def state_changes(pretrained_run_directory, labeled_directory, tmp_path_factory):
    environment = create_environment()
    del environment["OMP_NUM_THREADS"]
    arguments = (pretrained_run_directory, labeled_directory, tmp_path_factory.mktemp("output"))
    return json.loads(run_helper_module("process_state_worker", *arguments, environment=environment).stdout)


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    previous_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(previous_count)


@pytest.mark.parametrize("call_name", ["load", "embed", "pretrain", "export"])
def test_library_call_leaves_process_state_unchanged(state_changes, call_name):
    assert state_changes[call_name] == {}


def test_pretrain_weights_do_not_depend_on_cpu_load(labeled_directory, tmp_path, monkeypatch, two_threads):
    def train_under_load(name, free_core_counts):
        monkeypatch.setattr(cpu._load_monitor, "get_free_core_count", itertools.cycle(free_core_counts).__next__)
        return twinview.pretrain(labeled_directory, tmp_path / name, **QUICK_SETTINGS, device="cpu").state_dict()

    torch.testing.assert_close(train_under_load("busy", [0, 1, 1, 2]), train_under_load("idle", [2]), atol=0, rtol=0)

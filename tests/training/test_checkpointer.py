from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import twinview
from twinview.checkpoint.metadata import TrainerState
from twinview.checkpoint.run_directory import RunDirectory
from twinview.errors import DivergenceError
from twinview.optim.lr_scheduler import TrainingSchedule
from twinview.training import checkpointer as checkpointer_module
from twinview.training.checkpointer import Checkpointer

TRAINER_STATE = TrainerState(3, 1.0, TrainingSchedule.from_recipe(twinview.Recipe(steps=10), 8, 2, 1), {})


@pytest.fixture
def metadata(pretrained_run_directory):
    return RunDirectory(pretrained_run_directory).read_metadata()


@pytest.mark.parametrize(
    ("interval_seconds", "expected_times"),
    [(None, [5, 10, 20, 40, 80, 160, 280, 400]), (150, [150, 300])],
    ids=["default", "explicit"],
)
def test_checkpointer_saves_at_interval(metadata, monkeypatch, interval_seconds, expected_times):
    now = 0
    monkeypatch.setattr(checkpointer_module, "time", SimpleNamespace(perf_counter=lambda: now))
    checkpointer = Checkpointer(Mock(RunDirectory), metadata, interval_seconds)
    save_times = []
    while now < 400:
        now += 1
        if checkpointer.is_due():
            checkpointer.save_checkpoint({"weight": torch.ones(1)}, TRAINER_STATE)
            save_times.append(now)
    assert save_times == expected_times


def test_checkpointer_does_not_save_nan_weights(metadata):
    run = Mock(RunDirectory)
    with pytest.raises(DivergenceError, match="not finite at step 3"):
        Checkpointer(run, metadata, None).save_checkpoint({"weight": torch.tensor([torch.nan])}, TRAINER_STATE)
    run.save_checkpoint.assert_not_called()

"""Fault injection into the training loop."""

from contextlib import contextmanager

import pytest

from twinview.training.train_step import TrainStep


class SimulatedInterruption(Exception):
    """Stands in for a crash of the training process."""


@contextmanager
def inject_fault(step, fault):
    """Call `fault(train_step)` once `step` steps are complete, before the next one runs."""
    run_step = TrainStep.__call__

    def run_step_with_fault(train_step, current_step, *arguments):
        if current_step == step:
            fault(train_step)
        return run_step(train_step, current_step, *arguments)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(TrainStep, "__call__", run_step_with_fault)
        yield


@contextmanager
def interrupt_training(step):
    """End the block's training once `step` steps are complete. The test fails if training does not get that far."""

    def raise_interruption(train_step):
        raise SimulatedInterruption

    with inject_fault(step, raise_interruption), pytest.raises(SimulatedInterruption):
        yield

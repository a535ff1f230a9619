"""Accelerated steps and their verification, run on the CPU with fake and real compilers."""

import math

import pytest
import torch
from helpers.training_runs import ACCELERATION_REJECTED_MESSAGE, STABLE_LR, pretrain_and_read_losses

from twinview.checkpoint.run_directory import RunDirectory
from twinview.training import profiling, train_step, trainer


@pytest.fixture
def pretrain(labeled_directory, tmp_path, monkeypatch):
    """A function that trains the run of a given name with compilation enabled, and returns its losses."""
    monkeypatch.setattr(train_step, "ACCELERATED_DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(trainer, "MIN_SECONDS_FOR_COMPILATION", 0)

    def run_pretraining(name, **settings):
        return pretrain_and_read_losses(labeled_directory, tmp_path / name, lr=STABLE_LR, **settings)

    return run_pretraining


def compile_unchanged(function, **options):
    return function


def raise_compiler_error(*arguments, **options):
    raise RuntimeError("Cannot find a working triton installation.\nMore")


def compile_to_failing_function(function, **options):
    return raise_compiler_error


def create_gradient_scaling_compiler(factor):
    """Return a fake compiler whose functions give correct outputs, and gradients multiplied by `factor`."""

    def compile_function(function, **options):
        def run_function(*arguments):
            outputs = function(*arguments)
            if outputs.requires_grad:
                outputs.register_hook(lambda gradient: gradient * factor)
            return outputs

        return run_function

    return compile_function


def test_speedups_false_skips_compilation(pretrain, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("torch.compile was called"))
    pretrain("eager", speedups=False)


def test_verification_accepts_correct_step(pretrain, monkeypatch, caplog):
    compiled_functions = []

    def record_compilation(function, **options):
        compiled_functions.append(function)
        return function

    monkeypatch.setattr(torch, "compile", record_compilation)
    assert pretrain("verified") == pretrain("eager", speedups=False)
    assert compiled_functions
    assert ACCELERATION_REJECTED_MESSAGE not in caplog.text


@pytest.mark.parametrize(
    ("compiler", "precision", "expected_warning"),
    [
        pytest.param(raise_compiler_error, "fp32", "torch.compile failed", id="compilation fails"),
        pytest.param(compile_to_failing_function, "fp32", "working triton installation.)", id="call fails"),
        pytest.param(create_gradient_scaling_compiler(1.05), "fp32", "does not match", id="5% error in fp32"),
        pytest.param(create_gradient_scaling_compiler(1.3), "bf16", "does not match", id="30% error in bf16"),
        pytest.param(create_gradient_scaling_compiler(math.nan), "fp32", "does not match", id="NaN"),
    ],
)
def test_verification_falls_back_to_eager_step(pretrain, monkeypatch, caplog, compiler, precision, expected_warning):
    monkeypatch.setattr(torch, "compile", compiler)
    assert pretrain("verified", precision=precision) == pretrain("eager", precision=precision, speedups=False)
    assert caplog.text.count(ACCELERATION_REJECTED_MESSAGE) == 1
    assert expected_warning in caplog.text


def test_verification_restores_fp16_loss_scale(pretrain, monkeypatch, caplog):
    # The first steps overflow at this scale, and each halves it.
    monkeypatch.setattr(train_step, "INITIAL_LOSS_SCALE", 2.0**18)
    monkeypatch.setattr(torch, "compile", compile_unchanged)
    settings = {"precision": "fp16", "steps": 8, "batch_size": 4}
    assert pretrain("verified", **settings) == pretrain("eager", speedups=False, **settings)
    assert ACCELERATION_REJECTED_MESSAGE not in caplog.text


def test_real_compiler_matches_eager_step(pretrain, caplog):
    settings = {"steps": 6, "depth": 0, "jitter": 0}
    eager_losses = pretrain("eager", speedups=False, **settings)
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiled_losses = pretrain("compiled", **settings)
    assert ACCELERATION_REJECTED_MESSAGE not in caplog.text
    assert compiled_losses != eager_losses  # Generated kernels round differently.
    assert compiled_losses == pytest.approx(eager_losses, rel=1e-3)


def test_slow_compilation_does_not_shorten_warmup(pretrain, tmp_path, monkeypatch):
    elapsed_seconds = 0.0
    run_step = train_step.TrainStep.__call__

    def run_step_and_advance_clock(self, step, *arguments):
        nonlocal elapsed_seconds
        elapsed_seconds += 30 if step == 0 else 1
        return run_step(self, step, *arguments)

    monkeypatch.setattr(torch, "compile", compile_unchanged)
    monkeypatch.setattr(train_step.TrainStep, "__call__", run_step_and_advance_clock)
    monkeypatch.setattr(trainer.Trainer, "get_elapsed_seconds", lambda self: elapsed_seconds)
    monkeypatch.setattr(profiling, "estimate_step_seconds", lambda *_: 1)
    pretrain("run", steps=None, time=100, warmup_share=0.2)
    history = RunDirectory(tmp_path / "run").read_metrics()
    assert 95 <= history[-1]["seconds"] <= 100
    assert max(history, key=lambda record: record["lr"])["step"] >= 14

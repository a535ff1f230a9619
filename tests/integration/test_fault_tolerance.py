"""A run survives crashes, signals and corrupt files, and ends with the weights of an uninterrupted run."""

import errno
import json
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers.interruptions import inject_fault, interrupt_training
from helpers.processes import build_pretrain_arguments, start_cli, wait_for_exit, wait_for_step
from helpers.synthetic_data import QUICK_SETTINGS, create_smooth_image, write_image

import twinview
from twinview import TwinviewError
from twinview.checkpoint.run_directory import RunDirectory
from twinview.training.train_step import TrainStep

SETTINGS = QUICK_SETTINGS | {"steps": 10, "checkpoint_every": 1e-9, "device": "cpu", "bank": True}
FAULT_STEP = 5
KILL_WHILE_DECODING = """
import itertools, os, signal
from twinview.data.preprocessing import Preprocessing
preprocess = Preprocessing.__call__
call_counter = itertools.count(1)
def preprocess_or_exit(*arguments):
    if next(call_counter) > 30:
        os.kill(os.getpid(), signal.SIGKILL)
    return preprocess(*arguments)
Preprocessing.__call__ = preprocess_or_exit
"""
KILL_WHILE_SAVING = """
import itertools, os, pathlib, signal
write_bytes = pathlib.Path.write_bytes
call_counter = itertools.count(1)
def write_or_exit(path, content):
    if path.suffix == ".safetensors" and next(call_counter) > 6:
        write_bytes(path, content[: len(content) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    return write_bytes(path, content)
pathlib.Path.write_bytes = write_or_exit
"""
# The step at which each signal is sent, and the exit status that it causes.
SIGNAL_SCHEDULE = {signal.SIGKILL: (100, -signal.SIGKILL), signal.SIGTERM: (200, 143), signal.SIGINT: (300, 130)}


def assert_runs_identical(actual_directory, expected_directory):
    def read_weights(directory):
        return safetensors.torch.load_file(directory / "model.safetensors")

    def read_history(directory):
        return [(record["step"], record["lr"], record["loss"]) for record in RunDirectory(directory).read_metrics()]

    torch.testing.assert_close(read_weights(actual_directory), read_weights(expected_directory), atol=0, rtol=0)
    assert read_history(actual_directory) == read_history(expected_directory)


def read_visible_files(directory):
    return {path: path.read_bytes() for path in directory.glob("[!.]*")}


@pytest.fixture(scope="module")
def repeatedly_killed_run(labeled_directory, tmp_path_factory):
    """The parent of a finished run named "killed" and its cache, and the stderr of each start that got a signal."""
    root = tmp_path_factory.mktemp("signals")
    arguments = build_pretrain_arguments(labeled_directory, root / "killed", steps=400, checkpoint_every=0.02)
    stderr_by_signal = {}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("TWINVIEW_CACHE", str(root / "cache"))
        for setup_code in (KILL_WHILE_DECODING, KILL_WHILE_SAVING):
            wait_for_exit(start_cli(arguments, setup_code), -signal.SIGKILL)
        for signal_number, (step, expected_status) in SIGNAL_SCHEDULE.items():
            process = start_cli(arguments)
            wait_for_step(process, root / "killed", step)
            process.send_signal(signal_number)
            _, stderr_by_signal[signal_number] = wait_for_exit(process, expected_status)
        wait_for_exit(start_cli(arguments))
    return root, stderr_by_signal


def test_killed_run_matches_uninterrupted_run(repeatedly_killed_run, labeled_directory, tmp_path):
    root, _ = repeatedly_killed_run
    wait_for_exit(start_cli(build_pretrain_arguments(labeled_directory, tmp_path, steps=400)))
    assert_runs_identical(root / "killed", tmp_path)


def test_killed_run_leaves_no_temporary_files(repeatedly_killed_run):
    root, _ = repeatedly_killed_run
    assert list(root.rglob(".partial*")) == []


def test_killed_run_resumes_from_checkpoint(repeatedly_killed_run):
    _, stderr_by_signal = repeatedly_killed_run
    for stderr in stderr_by_signal.values():
        assert "Resuming at step" in stderr


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_termination_signal_saves_checkpoint_without_traceback(repeatedly_killed_run, signal_number):
    _, stderr_by_signal = repeatedly_killed_run
    assert "and saved" in stderr_by_signal[signal_number]
    assert "Traceback" not in stderr_by_signal[signal_number]


@pytest.fixture(scope="module")
def reference_run(labeled_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    twinview.pretrain(labeled_directory, directory, **SETTINGS)
    return directory


@pytest.fixture
def interrupted_run(labeled_directory, tmp_path):
    with interrupt_training(FAULT_STEP):
        twinview.pretrain(labeled_directory, tmp_path / "run", **SETTINGS)
    return tmp_path / "run"


def fill_disk(train_step, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)


def corrupt_weights(train_step, monkeypatch):
    train_step.module.encoder.head[0].weight.data.fill_(torch.nan)


def exhaust_memory(train_step, monkeypatch):
    torch.empty(1 << 50)


@pytest.fixture(
    params=[(fill_disk, "No space left"), (corrupt_weights, "is not finite"), (exhaust_memory, "Out of memory")],
    ids=["disk full", "divergence", "out of memory"],
)
def failed_run(request, labeled_directory, tmp_path):
    """A run that has failed with a TwinviewError that names the cause."""
    fault, expected_message = request.param
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        inject_fault(FAULT_STEP, lambda train_step: fault(train_step, monkeypatch)),
        pytest.raises(TwinviewError, match=expected_message),
    ):
        twinview.pretrain(labeled_directory, tmp_path, **SETTINGS)
    return tmp_path


def test_failed_run_loads_last_finite_checkpoint(failed_run, caplog):
    assert all(parameter.isfinite().all() for parameter in twinview.load(failed_run).parameters())
    assert f"step {FAULT_STEP}" in caplog.text


def test_failed_run_resumes_exactly(failed_run, labeled_directory, reference_run):
    twinview.pretrain(labeled_directory, failed_run, **SETTINGS)
    assert_runs_identical(failed_run, reference_run)


@pytest.mark.parametrize("truncated_count", [1, 2])
def test_resume_skips_truncated_checkpoints(labeled_directory, interrupted_run, reference_run, caplog, truncated_count):
    for path in RunDirectory(interrupted_run).checkpoint_paths[:truncated_count]:
        path.write_bytes(path.read_bytes()[:-1000])
    twinview.pretrain(labeled_directory, interrupted_run, **SETTINGS)
    assert "corrupt" in caplog.text
    assert_runs_identical(interrupted_run, reference_run)


def test_resume_rejects_locked_run(labeled_directory, interrupted_run):
    with RunDirectory(interrupted_run).acquire_lock(), pytest.raises(TwinviewError, match="another process"):
        twinview.pretrain(labeled_directory, interrupted_run, **SETTINGS)


def test_resume_rejects_changed_recipe(labeled_directory, interrupted_run):
    initial_files = read_visible_files(interrupted_run)
    with pytest.raises(TwinviewError, match=r"temperature\W* was unset, is now 0\.3"):
        twinview.pretrain(labeled_directory, interrupted_run, **SETTINGS, temperature=0.3)
    assert read_visible_files(interrupted_run) == initial_files


def test_resume_rejects_changed_image(labeled_directory, interrupted_run, tmp_path):
    initial_files = read_visible_files(interrupted_run)
    changed_directory = shutil.copytree(labeled_directory, tmp_path / "changed")
    write_image(changed_directory / "train" / "dots" / "00.png", create_smooth_image())
    with pytest.raises(TwinviewError, match="different images"):
        twinview.pretrain(changed_directory, interrupted_run, **SETTINGS)
    assert read_visible_files(interrupted_run) == initial_files


def test_resume_accepts_moved_dataset(labeled_directory, interrupted_run, reference_run, tmp_path):
    twinview.pretrain(shutil.copytree(labeled_directory, tmp_path / "moved"), interrupted_run, **SETTINGS)
    assert_runs_identical(interrupted_run, reference_run)


def test_pretrain_returns_finished_run_without_training(labeled_directory, reference_run, monkeypatch):
    monkeypatch.setattr(TrainStep, "__call__", lambda *_: pytest.fail("a training step ran"))
    encoder = twinview.pretrain(labeled_directory, reference_run, **SETTINGS)
    torch.testing.assert_close(encoder.state_dict(), twinview.load(reference_run).state_dict(), atol=0, rtol=0)


@pytest.fixture
def newer_format_run(interrupted_run):
    metadata_path = interrupted_run / "run.json"
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | {"twinview_format": 99}))
    return interrupted_run


def test_load_rejects_newer_format(newer_format_run):
    with pytest.raises(TwinviewError, match="Upgrade twinview"):
        twinview.load(newer_format_run)


def test_resume_rejects_newer_format(labeled_directory, newer_format_run):
    with pytest.raises(TwinviewError, match="Upgrade twinview"):
        twinview.pretrain(labeled_directory, newer_format_run, **SETTINGS)

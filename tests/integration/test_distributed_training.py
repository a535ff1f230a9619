"""Training in several processes gives the result of one process, and reports failures once."""

import json
import signal

import psutil
import pytest
import torch
from helpers.processes import (
    TORCHRUN,
    build_pretrain_arguments,
    create_environment,
    run_ranks,
    start_cli,
    wait_for_exit,
    wait_for_step,
)
from helpers.step_cases import CHUNKED_CASE, STEP_CASES, compute_step_tensors, create_step_and_batch
from helpers.synthetic_data import QUICK_SETTINGS
from helpers.training_runs import ACCELERATION_REJECTED_MESSAGE, STABLE_LR, pretrain_and_read_losses, read_losses

from twinview.checkpoint.run_directory import RunDirectory

PEER_EXITED_MESSAGE = "Another process has exited"
ODD_BATCH_SIZE = 15
FAIL_IN_RANK_1 = """
import os
if os.environ.get("RANK") == "1":
    from twinview import TwinviewError
    from twinview.training.train_step import TrainStep
    def raise_error(*_):
        raise {error_type}("failure in rank 1")
    TrainStep.compute_gradients = raise_error
"""


@pytest.fixture(scope="module", params=[2, 3], ids=["2 processes", "3 processes"])
def step_tensors_by_rank(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("steps")
    run_ranks("helpers.step_cases", directory, process_count=request.param)
    return [torch.load(directory / f"{rank}.pt") for rank in range(request.param)]


@pytest.mark.parametrize("case", STEP_CASES)
def test_train_step_matches_single_process(step_tensors_by_rank, case):
    expected = compute_step_tensors(*create_step_and_batch(**STEP_CASES[case]))
    for step_tensors in step_tensors_by_rank:
        torch.testing.assert_close(step_tensors[case], expected, atol=1e-5, rtol=1e-5)


def test_gradient_cache_gives_all_ranks_identical_tensors(step_tensors_by_rank):
    first_rank, *_, last_rank = step_tensors_by_rank
    torch.testing.assert_close(first_rank[CHUNKED_CASE], last_rank[CHUNKED_CASE], atol=0, rtol=0)


@pytest.fixture(scope="module")
def torchrun_result(labeled_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("torchrun")
    arguments = [*build_pretrain_arguments(labeled_directory, directory, batch_size=ODD_BATCH_SIZE), "--json"]
    stdout, stderr = wait_for_exit(start_cli(arguments, launcher=(*TORCHRUN, "--nproc-per-node=2")))
    return directory, stdout, stderr


def test_torchrun_losses_match_single_process(torchrun_result, labeled_directory, tmp_path):
    run_directory, _, _ = torchrun_result
    expected = pretrain_and_read_losses(labeled_directory, tmp_path, batch_size=ODD_BATCH_SIZE)
    assert read_losses(run_directory) == pytest.approx(expected, rel=1e-3)


def test_torchrun_prints_only_from_main_process(torchrun_result):
    _, stdout, stderr = torchrun_result
    assert json.loads(stdout)["steps"] == QUICK_SETTINGS["steps"]
    assert stderr.count("Trained for") == 1


def test_compiled_ddp_matches_single_process(labeled_directory, tmp_path):
    stdout, stderr = run_ranks("helpers.ddp_worker", labeled_directory, tmp_path / "ddp", "cpu")
    assert ACCELERATION_REJECTED_MESSAGE not in stderr
    assert int(stdout) >= QUICK_SETTINGS["steps"], "DDP did not reduce a bucket at every step"
    expected = pretrain_and_read_losses(labeled_directory, tmp_path / "single", lr=STABLE_LR)
    assert read_losses(tmp_path / "ddp") == pytest.approx(expected, rel=1e-3)


@pytest.fixture(scope="module")
def run_with_killed_worker(labeled_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("killed_worker")
    arguments = build_pretrain_arguments(labeled_directory, directory, steps=100, checkpoint_every=0.01)
    launcher = start_cli([*arguments, "--devices=2"])
    wait_for_step(launcher, directory, 10)
    psutil.Process(launcher.pid).children()[-1].send_signal(signal.SIGKILL)
    _, stderr = wait_for_exit(launcher, expected_status=1)
    return directory, stderr


def test_launcher_reports_killed_worker_without_traceback(run_with_killed_worker):
    _, stderr = run_with_killed_worker
    assert PEER_EXITED_MESSAGE in stderr
    assert "Traceback" not in stderr


def test_pretrain_resumes_distributed_run_in_one_process(run_with_killed_worker, labeled_directory):
    run_directory, _ = run_with_killed_worker
    pretrain_and_read_losses(labeled_directory, run_directory, steps=100)
    assert [record["step"] for record in RunDirectory(run_directory).read_metrics()] == [1, *range(5, 101, 5)]


@pytest.mark.parametrize("error_type", ["ValueError", "TwinviewError"])
def test_launcher_reports_only_first_error(labeled_directory, tmp_path, error_type):
    (tmp_path / "sitecustomize.py").write_text(FAIL_IN_RANK_1.format(error_type=error_type))
    arguments = [*build_pretrain_arguments(labeled_directory, tmp_path / "run"), "--devices=2"]
    _, stderr = wait_for_exit(start_cli(arguments, environment=create_environment(tmp_path)), expected_status=1)
    assert stderr.count("Error: failure in rank 1") == 1
    assert PEER_EXITED_MESSAGE not in stderr

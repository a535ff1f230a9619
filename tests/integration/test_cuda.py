"""The CUDA code paths, compared with the CPU's. They are skipped without a GPU, and `benchmarks/gpu.py` runs them."""

import numpy as np
import pytest
import torch
from helpers.command_results import assert_results_match, run_all_commands
from helpers.interruptions import interrupt_training
from helpers.processes import run_ranks
from helpers.synthetic_data import QUICK_SETTINGS
from helpers.training_runs import ACCELERATION_REJECTED_MESSAGE, STABLE_LR, pretrain_and_read_losses, read_losses

import twinview
from twinview import metrics
from twinview.config.schema import AugmentationConfig, LossConfig
from twinview.losses.contrastive import contrastive_loss
from twinview.losses.kernels import LOSS_KERNELS
from twinview.training import batch_loader, trainer
from twinview.training.cuda_graphs import WARMUP_STEP_COUNT
from twinview.training.train_step import TrainStep
from twinview.transforms.multi_view import generate_views
from twinview.transforms.parameters import sample_view_parameters

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
STEP_COUNT = 12
GRAPHS_PER_STEP = 2  # One for the views, and one for the update.


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.fixture
def graph_replays(monkeypatch):
    """A list that receives an item for each replay of a CUDA graph."""
    replays = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    return replays


@pytest.fixture
def pretrain(labeled_directory, tmp_path):
    """A function that trains the run of a given name, on the GPU by default, and returns its losses."""

    def run_pretraining(name, **settings):
        settings = {"steps": STEP_COUNT, "device": "cuda"} | settings
        return pretrain_and_read_losses(labeled_directory, tmp_path / name, **settings)

    return run_pretraining


@pytest.mark.parametrize("loss_name", LOSS_KERNELS)
def test_contrastive_loss_matches_cpu(loss_name):
    def compute_loss_and_gradient(device):
        outputs = torch.randn(3, 300, 32, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        outputs = outputs.to(device).requires_grad_()
        loss = contrastive_loss(outputs, LossConfig(loss=loss_name), groups=torch.arange(300, device=device) // 2)
        return loss.cpu(), torch.autograd.grad(loss, outputs)[0].cpu()

    torch.testing.assert_close(compute_loss_and_gradient("cuda"), compute_loss_and_gradient("cpu"))


def test_generate_views_matches_cpu():
    pixels = torch.randint(0, 256, (16, 40, 50, 3), dtype=torch.uint8)
    config = AugmentationConfig(turn=0.5, tilt=10, cutout=0.5, noise=0.5, sobel=0.5)
    parameters = sample_view_parameters(config, np.full(16, 1.25), 3, np.random.default_rng(0))
    gpu_parameters = {name: values.cuda() for name, values in parameters.items()}
    actual = generate_views(pixels.cuda(), gpu_parameters, 32, "bicubic")
    torch.testing.assert_close(actual.cpu(), generate_views(pixels, parameters, 32, "bicubic"), atol=2e-4, rtol=0)


def test_uniformity_matches_cpu():
    embeddings = torch.randn(500, 16)
    assert metrics.uniformity(embeddings.cuda()) == pytest.approx(metrics.uniformity(embeddings), rel=1e-4)


def test_positive_rank_matches_cpu():
    views = torch.randn(2, 500, 16)
    assert metrics.positive_rank(*views.cuda()) == pytest.approx(metrics.positive_rank(*views), rel=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"lr": STABLE_LR},
        {"optimizer": "lars", "loss": "hard", "lr": 0.01},
        {"optimizer": "adamw", "loss": "triplet", "blur": 0.5},
        {"optimizer": "sgd", "bank": True, "lr": 0.02},
    ],
)
def test_cuda_graph_step_matches_cpu(pretrain, graph_replays, settings):
    losses = pretrain("cuda", **settings)
    assert len(graph_replays) == GRAPHS_PER_STEP * (STEP_COUNT - WARMUP_STEP_COUNT)
    assert losses == pytest.approx(pretrain("cpu", device="cpu", **settings), rel=0.02)


def test_prefetched_batches_match_resident_batches(pretrain, monkeypatch):
    resident_losses = pretrain("resident", lr=STABLE_LR)
    monkeypatch.setattr(batch_loader, "MAX_RESIDENT_MEMORY_FRACTION", 0)
    assert pretrain("prefetched", lr=STABLE_LR) == pytest.approx(resident_losses, rel=5e-3)


@pytest.mark.parametrize("settings", [{"precision": "bf16"}, {"precision": "fp16"}, {"chunk_size": 16}])
def test_pretrain_decreases_loss(pretrain, settings):
    losses = pretrain("run", steps=60, **settings)
    assert np.mean(losses[-4:]) < losses[0] - 0.7


def test_resumed_run_matches_uninterrupted_run(pretrain):
    with interrupt_training(6):
        pretrain("resumed", lr=STABLE_LR, checkpoint_every=1e-9)
    assert pretrain("resumed", lr=STABLE_LR) == pytest.approx(pretrain("reference", lr=STABLE_LR), rel=5e-3)


def test_pretrain_preserves_cuda_random_state(pretrain):
    initial_state = torch.cuda.get_rng_state()
    pretrain("run")
    assert torch.equal(torch.cuda.get_rng_state(), initial_state)


def test_commands_match_cpu_results(labeled_directory, tmp_path):
    actual = run_all_commands(labeled_directory, tmp_path / "cuda", "cuda")
    assert_results_match(actual, run_all_commands(labeled_directory, tmp_path / "cpu", "cpu"))


@pytest.mark.parametrize("encoder", ["compact", "simclr-resnet18"])
def test_compiled_step_passes_verification(pretrain, monkeypatch, caplog, graph_replays, encoder):
    monkeypatch.setattr(trainer, "MIN_SECONDS_FOR_COMPILATION", 0)
    pretrain("run", precision="bf16", encoder=encoder)
    assert graph_replays
    assert ACCELERATION_REJECTED_MESSAGE not in caplog.text


def test_fuse_batch_norm_succeeds_with_tf32_enabled(pretrained_run_directory):
    encoder = twinview.load(pretrained_run_directory, "cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert encoder.fuse_batch_norm().backbone is not encoder.backbone


def test_cuda_graph_step_captures_each_view_size(pretrain, caplog, graph_replays):
    settings = {"steps": 32, "image_size": 32, "view_size": 32, "growing_views": True, "lr": 0.002}
    view_size_count = 3
    eager_losses = pretrain("eager", speedups=False, **settings)
    assert pretrain("graphs", **settings) == pytest.approx(eager_losses, rel=0.01)
    assert len(graph_replays) == GRAPHS_PER_STEP * (settings["steps"] - view_size_count * WARMUP_STEP_COUNT)
    assert ACCELERATION_REJECTED_MESSAGE not in caplog.text


def test_compiled_ddp_matches_single_process(pretrain, labeled_directory, tmp_path):
    _, stderr = run_ranks("helpers.ddp_worker", labeled_directory, tmp_path / "ddp", "cuda:0")
    assert ACCELERATION_REJECTED_MESSAGE not in stderr
    expected = pretrain("single", steps=QUICK_SETTINGS["steps"], lr=STABLE_LR)
    assert read_losses(tmp_path / "ddp") == pytest.approx(expected, rel=0.01)


def test_failed_capture_falls_back_to_eager_step(pretrain, monkeypatch, caplog):
    eager_losses = pretrain("eager", lr=STABLE_LR, speedups=False)
    compute_gradients = TrainStep.compute_gradients

    def synchronize_during_capture(*arguments):
        if torch.cuda.is_current_stream_capturing():
            torch.ones(1, device="cuda").item()
        return compute_gradients(*arguments)

    monkeypatch.setattr(TrainStep, "compute_gradients", synchronize_during_capture)
    assert pretrain("failed_capture", lr=STABLE_LR) == pytest.approx(eager_losses, rel=5e-3)
    assert caplog.text.count(ACCELERATION_REJECTED_MESSAGE) == 1
    assert torch.rand(1, device="cuda") < 1, "the generator is unusable"

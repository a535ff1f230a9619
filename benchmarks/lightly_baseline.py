"""A tuned SimCLR training loop from the lightly library's components.

It has the channels-last format and a fused optimizer. For timings, `time_training` adds twinview's allocator settings
and the fastest number of forked loader workers.
"""

import itertools
import math
import multiprocessing
import os
import time
from typing import NamedTuple

# Without this, importing lightly asks its server for the latest version.
os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"

import torch
import torchvision
from lightly.data import LightlyDataset
from lightly.loss import NTXentLoss
from lightly.models.modules.heads import ProjectionHead, SimCLRProjectionHead
from lightly.transforms import SimCLRTransform
from torch import nn
from torch.utils.data import DataLoader

import twinview

# With the defaults of `LightlyConfig`, these are the best values of those tried on CIFAR-10.
LEARNING_RATE = 2e-3
TEMPERATURE = 0.2
MIN_CROP_AREA = 0.2
WARMUP_FRACTION = 0.05
HEAD_HIDDEN_DIM = 512
PROJECTION_DIM = 128
# The length of the trial that times each number of workers. Its first two steps include start-up and are not counted.
TRIAL_STEP_COUNT = 6


class LightlyConfig(NamedTuple):
    """The settings that the benchmarks vary.

    Attributes:
        precision: "bf16" or "fp32".
        initial_model_path: A twinview model file to train in place of torchvision's ResNet-18.
        worker_count: Number of loader processes.
        batch_size: Number of images in a step.
        view_size: Size of the augmented views, in pixels.
        color_strength: Strength of the color jitter.
        has_linear_head: Whether the projection head is one linear layer instead of SimCLR's MLP.
    """

    precision: str
    initial_model_path: os.PathLike | str | None = None
    worker_count: int = 0
    batch_size: int = 256
    view_size: int = 32
    color_strength: float = 0.5
    has_linear_head: bool = False


def build_encoder(config):
    """Return the encoder, the module within it whose weights are saved, and its output dimension."""
    if config.initial_model_path:
        encoder = twinview.load(config.initial_model_path).train()
        return encoder, encoder.backbone, encoder.embedding_dim
    resnet = torchvision.models.resnet18()
    embedding_dim = resnet.fc.in_features
    resnet.fc = nn.Identity()
    return resnet, resnet, embedding_dim


def build_head(config, embedding_dim):
    if config.has_linear_head:
        return ProjectionHead([(embedding_dim, PROJECTION_DIM, nn.BatchNorm1d(PROJECTION_DIM), None)])
    return SimCLRProjectionHead(embedding_dim, HEAD_HIDDEN_DIM, PROJECTION_DIM)


def build_loader(directory, config):
    # A twinview encoder standardizes its own input.
    options = {"normalize": None} if config.initial_model_path else {}
    transform = SimCLRTransform(
        config.view_size, min_scale=MIN_CROP_AREA, cj_strength=config.color_strength, gaussian_blur=0.0, **options
    )
    return DataLoader(
        LightlyDataset(directory, transform),
        config.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=config.worker_count,
        persistent_workers=config.worker_count > 0,
    )


def train_simclr(directory, config, step_count=None, budget_seconds=None, weights_path=None):
    """Train on a directory of images, with linear warm-up and cosine decay.

    Args:
        directory: The images, in class subdirectories.
        config: A `LightlyConfig`.
        step_count: The length in steps.
        budget_seconds: The length in seconds, if `step_count` is None.
        weights_path: Where to save the backbone's weights, if anywhere.

    Returns:
        The seconds from the start to the end of each step, and the total seconds.
    """
    start_time = time.perf_counter()
    encoder, backbone, embedding_dim = build_encoder(config)
    model = nn.Sequential(encoder, build_head(config, embedding_dim)).to(memory_format=torch.channels_last)
    loader = build_loader(directory, config)
    criterion = NTXentLoss(TEMPERATURE)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], fused=True)
    step_end_times = []
    for views, *_ in itertools.chain.from_iterable(itertools.repeat(loader)):
        elapsed_seconds = time.perf_counter() - start_time
        progress = len(step_end_times) / step_count if step_count else elapsed_seconds / budget_seconds
        if progress >= 1:
            break
        schedule_factor = min(progress / WARMUP_FRACTION, (1 + math.cos(math.pi * progress)) / 2)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * schedule_factor
        with torch.autocast("cpu", torch.bfloat16, enabled=config.precision == "bf16"):
            z = model(torch.cat(views).contiguous(memory_format=torch.channels_last))
        criterion(*z.float().chunk(2)).backward()
        optimizer.step()
        optimizer.zero_grad()
        step_end_times.append(time.perf_counter() - start_time)
    if weights_path:
        torch.save(backbone.state_dict(), weights_path)
    return step_end_times, time.perf_counter() - start_time


def time_training(directory, precision, initial_model_path=None, run_count=1, **training_arguments):
    """Time `train_simclr` with the fastest number of workers. It changes process settings, so run it in a subprocess.

    Returns:
        The `worker_count`, the `steps` of the last run, and the `seconds` of each run. The trials are not counted.
    """
    multiprocessing.set_start_method("fork")
    twinview.configure_runtime()
    torch.manual_seed(0)

    def time_trial(config):
        step_end_times, _ = train_simclr(directory, config, TRIAL_STEP_COUNT)
        return step_end_times[-1] - step_end_times[1]

    worker_counts = {0, os.cpu_count() // 2, os.cpu_count()}
    config = min((LightlyConfig(precision, initial_model_path, count) for count in worker_counts), key=time_trial)
    runs = [train_simclr(directory, config, **training_arguments) for _ in range(run_count)]
    last_step_end_times, _ = runs[-1]
    return {
        "worker_count": config.worker_count,
        "steps": len(last_step_end_times),
        "seconds": [seconds for _, seconds in runs],
    }

"""Compare time to accuracy on CIFAR-10 with a tuned lightly loop: python benchmarks/time_to_accuracy.py

Both are timed from the image files to saved weights, in the same precision, and scored by the same linear probe.
"""

from statistics import fmean

import torch
from harness import (
    SEEDS,
    ResultFile,
    call_in_subprocess,
    compute_linear_top1,
    create_temporary_directory,
    get_cpu_precision,
    time_call,
    unpack_dataset,
    use_empty_cache,
)
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

import twinview
from twinview.checkpoint.loading import resolve_encoder
from twinview.checkpoint.run_directory import RunDirectory
from twinview.config.schema import ArchitectureConfig
from twinview.data.factory import load_dataset
from twinview.models.config import ModelConfig

SHORT_BUDGET_SECONDS = 1
LONG_BUDGET_SECONDS = 12
# lightly gets ten times the longer budget with twinview's encoder, and with ResNet-18 a hundred times the measured
# duration of the shorter run.
SAME_ENCODER_BUDGET_FACTOR = 10
RESNET_BUDGET_FACTOR = 100
# twinview embeds at a higher resolution than it trains at, so the baseline gets the better of both.
BASELINE_IMAGE_SIZES = (32, 48)


def measure_twinview(results, directory, budget_seconds):
    """Save a row with one run for each seed. Return their mean duration, and the last run's `RunDirectory`."""
    durations = []
    accuracies = []
    for seed in SEEDS:
        use_empty_cache()
        run = RunDirectory(create_temporary_directory())
        encoder, seconds = time_call(
            twinview.pretrain, directory / "train", run.path, time=budget_seconds, seed=seed, device="cpu", report=False
        )
        durations.append(seconds)
        accuracies.append(compute_linear_top1(encoder, load_dataset(directory)))
    results.add_row(method=f"twinview, `--time {budget_seconds}s`", seconds=durations, top1=accuracies)
    return fmean(durations), run


def create_resnet18():
    """Return an untrained twinview encoder with the architecture and the input scaling of the baseline."""
    config = ModelConfig(
        ArchitectureConfig(encoder="resnet18"),
        backbone_arguments={},
        bands=3,
        image_size=32,
        center_crop=1.0,
        interpolation="bilinear",
        mean=list(IMAGENET_DEFAULT_MEAN),
        std=list(IMAGENET_DEFAULT_STD),
    )
    return twinview.Encoder(config)


def measure_lightly(results, directory, method, budget_seconds, initial_model_path=None):
    """Save a row for one lightly run of the model at `initial_model_path`, or of ResNet-18."""
    weights_path = create_temporary_directory() / "weights.pt"
    timing = call_in_subprocess(
        "lightly_baseline",
        "time_training",
        directory=directory / "train",
        precision=get_cpu_precision(),
        initial_model_path=initial_model_path,
        budget_seconds=budget_seconds,
        weights_path=weights_path,
    )
    encoder = twinview.load(initial_model_path) if initial_model_path else create_resnet18()
    encoder.backbone.load_state_dict(torch.load(weights_path))
    dataset = load_dataset(directory)
    top1 = max(compute_linear_top1(resolve_encoder(encoder, image_size=size), dataset) for size in BASELINE_IMAGE_SIZES)
    results.add_row(method=method, **timing, top1=[top1])


def main():
    results = ResultFile("time_to_accuracy")
    directory = unpack_dataset("cifar10")
    # This run imports the libraries, which the baseline's time does not include either.
    twinview.pretrain(directory / "test" / "cat", create_temporary_directory(), steps=1, report=False)
    short_run_seconds, _ = measure_twinview(results, directory, SHORT_BUDGET_SECONDS)
    _, long_run = measure_twinview(results, directory, LONG_BUDGET_SECONDS)
    measure_lightly(
        results,
        directory,
        "lightly, with twinview's encoder and whitening stem",
        SAME_ENCODER_BUDGET_FACTOR * LONG_BUDGET_SECONDS,
        long_run.initial_model_path,
    )
    measure_lightly(results, directory, "lightly, ResNet-18", RESNET_BUDGET_FACTOR * short_run_seconds)


if __name__ == "__main__":
    main()

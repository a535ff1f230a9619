"""Time NT-Xent against lightly's, and the metrics that compare all pairs: python benchmarks/loss_speed.py

Each measurement has its own process, so that the peak memory is its own. All get the same allocator settings.
"""

from pathlib import Path

import torch
from harness import REPEAT_COUNT, ResultFile, call_in_subprocess, measure_median_seconds

import twinview
from twinview import losses, metrics

PROJECTION_DIM = 128
# The second view of a pair is the first plus noise of this standard deviation.
VIEW_NOISE_STD = 2
LOSS_TEMPERATURE = 0.5
# For each number of pairs, the number of calls whose median is one timing. A small batch takes only milliseconds.
CALL_COUNT_BY_PAIR_COUNT = {256: 50, 4096: 1}
METRIC_PAIR_COUNT = 50_000
# Each takes projections of shape (2, N, D).
METRIC_FUNCTIONS = {
    "uniformity": lambda z: metrics.uniformity(z.flatten(0, 1)),
    "penalty_entropy": lambda z: metrics.penalty_entropy(*z, temperature=0.2),
    "positive_rank": lambda z: metrics.positive_rank(*z),
    "nearest_similarities": lambda z: metrics.nearest_similarities(*z),
}


def create_projections(pair_count):
    """Return random float32 projections of shape (2, N, D), whose two views are correlated."""
    first_views = torch.randn(pair_count, PROJECTION_DIM)
    second_views = first_views + VIEW_NOISE_STD * torch.randn(pair_count, PROJECTION_DIM)
    return torch.stack([first_views, second_views]).requires_grad_()


def read_peak_megabytes():
    """Return this process's peak resident memory so far. It needs Linux."""
    status_lines = Path("/proc/self/status").read_text().splitlines()
    peak_kilobytes = next(int(line.split()[1]) for line in status_lines if line.startswith("VmHWM"))
    return peak_kilobytes / 1000


def profile_function(function, call_count, should_warm_up):
    """Return the `seconds` of each timing, and the `megabytes` by which the calls raise the peak memory."""
    twinview.configure_runtime()
    initial_megabytes = read_peak_megabytes()
    if should_warm_up:
        function()
    durations = [measure_median_seconds(function, call_count) for _ in range(REPEAT_COUNT)]
    return {"seconds": durations, "megabytes": read_peak_megabytes() - initial_megabytes}


def profile_twinview_loss(pair_count, call_count):
    z = create_projections(pair_count)
    return profile_function(
        lambda: losses.nt_xent(*z, temperature=LOSS_TEMPERATURE).backward(), call_count, should_warm_up=True
    )


def profile_lightly_loss(pair_count, call_count):
    from lightly_baseline import NTXentLoss  # The other measurements do not import lightly.

    z = create_projections(pair_count)
    criterion = NTXentLoss(LOSS_TEMPERATURE)
    return profile_function(lambda: criterion(*z).backward(), call_count, should_warm_up=True)


def profile_metric(name, pair_count):
    z = create_projections(pair_count)
    return profile_function(lambda: METRIC_FUNCTIONS[name](z), call_count=1, should_warm_up=False)


def main():
    results = ResultFile("loss_speed")
    for pair_count, call_count in CALL_COUNT_BY_PAIR_COUNT.items():
        workload = {"pair_count": pair_count, "call_count": call_count}
        baseline_profile = call_in_subprocess("loss_speed", "profile_lightly_loss", **workload)
        twinview_profile = call_in_subprocess("loss_speed", "profile_twinview_loss", **workload)
        results.add_row(
            task=f"NT-Xent forward and backward, N = {pair_count:,}",
            baseline="lightly",
            baseline_seconds=baseline_profile["seconds"],
            twinview_seconds=twinview_profile["seconds"],
            baseline_megabytes=baseline_profile["megabytes"],
            twinview_megabytes=twinview_profile["megabytes"],
        )
    for name in METRIC_FUNCTIONS:
        profile = call_in_subprocess("loss_speed", "profile_metric", name=name, pair_count=METRIC_PAIR_COUNT)
        results.add_row(metric=name, **profile)


if __name__ == "__main__":
    main()

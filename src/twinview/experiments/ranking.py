"""The ranking of a sweep's arms, which names a winner only if noise cannot explain its lead."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from twinview.evaluation.splits import DataSplit
from twinview.experiments.definitions import ResultRow
from twinview.experiments.hypothesis_tests import ArmScore, compute_noise_margin
from twinview.experiments.summary_table import get_arm_name
from twinview.metrics.classification import Z_95, compute_sample_weights, compute_standard_error


class Ranking(NamedTuple):
    """The outcome of a sweep.

    Attributes:
        winner: The name of the arm that beats every other beyond noise, or None.
        sentence: The outcome with its evidence.
    """

    winner: str | None
    sentence: str


def rank_arms(arm_rows: Sequence[ResultRow], split: DataSplit | None) -> Ranking:
    """Compare the most accurate arm with each of the others.

    It must pass every comparison, so their number does not raise the chance of a false winner.

    Args:
        arm_rows: One row per arm.
        split: The labeled images that the arms were scored on, if any.

    Returns:
        The outcome.
    """
    if split is None:
        return Ranking(None, "No winner: without class labels, the arms cannot be ranked by accuracy.")
    if len(arm_rows) == 1:
        return Ranking(None, "No winner: only one arm has results.")
    best, *others = sorted((ArmScore(row, "top1") for row in arm_rows), key=lambda score: -score.mean)
    margins = [compute_noise_margin(best, other, split) for other in others]
    name = get_arm_name(best.row)
    tied_arms = [
        f"{get_arm_name(other.row)} ({other.mean:.1f}, noise ±{margin:.1f})"
        for other, margin in zip(others, margins, strict=True)
        if best.mean - other.mean <= margin
    ]
    if tied_arms:
        return Ranking(None, f"No winner: {name} ({best.mean:.1f}) is within noise of {', '.join(tied_arms)}.")
    evidence = f"{best.mean:.1f} against {others[0].mean:.1f} for {get_arm_name(others[0].row)}"
    return Ranking(name, f"Winner: {name} ({evidence}, noise ±{margins[0]:.1f}).")


def compute_accuracy_interval(arm_row: ResultRow, split: DataSplit) -> list[float]:
    """Compute a 95% interval of an arm's accuracy, from the sample of test images and the variation between seeds.

    Args:
        arm_row: The arm's row.
        split: The labeled images that it was scored on.

    Returns:
        The lower and upper bound, in percent.
    """
    from scipy.stats import t

    score = ArmScore(arm_row, "top1")
    indices = split.test_indices
    weights = compute_sample_weights(split.targets[indices], split.metric)
    accuracies = score.compute_image_accuracies(len(indices))
    margin = 100 * Z_95 * compute_standard_error(accuracies, split.cluster_ids[indices], weights)
    if (seed_count := arm_row["seeds"]) > 1:
        margin = math.hypot(margin, t.ppf(0.975, seed_count - 1) * arm_row["spread"]["top1"] / math.sqrt(seed_count))
    return [max(0, score.mean - margin), min(100, score.mean + margin)]

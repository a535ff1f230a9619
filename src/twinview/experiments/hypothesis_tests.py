"""Test whether a difference between two arms exceeds the noise from seeds and from the choice of test images."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from twinview.evaluation.splits import DataSplit
from twinview.experiments.definitions import Hypothesis, ResultRow, RowFilter
from twinview.metrics.classification import Z_95, compute_paired_difference, compute_sample_weights
from twinview.utils.typing import Array

# The smallest significant difference of each metric that has no per-image error. It stands in for the noise when
# there are too few seeds to show it.
MIN_SIGNIFICANT_DIFFERENCE = {"uniformity": 0.05, "tolerance": 0.01}


class HypothesisResult(TypedDict):
    """One entry of a study's `claims`.

    Attributes:
        claim: The hypothesis.
        outcome: "held", "did not hold" or "within noise".
        higher: The score that should be higher.
        lower: The score that should be lower.
        margin: The largest difference that noise explains.
        sentence: The outcome with its evidence.
    """

    claim: str
    outcome: str
    higher: float
    lower: float
    margin: float
    sentence: str


class ArmScore(NamedTuple):
    """One metric of one arm, over its seeds."""

    row: ResultRow
    metric: str

    @property
    def mean(self) -> float:
        """The mean over the seeds."""
        return float(self.row[self.metric])

    def compute_image_accuracies(self, image_count: int) -> Array:
        """Compute the fraction of seeds that classified each test image correctly.

        Args:
            image_count: Number of test images, N.

        Returns:
            The fractions, of shape (N,).
        """
        packed_bits = [np.frombuffer(bytes.fromhex(hits[self.metric]), np.uint8) for hits in self.row["hits"]]
        return np.asarray(np.unpackbits(np.stack(packed_bits), axis=1, count=image_count).mean(0))


def evaluate_hypothesis(
    hypothesis: Hypothesis, rows: Sequence[ResultRow], split: DataSplit | None
) -> HypothesisResult | None:
    """Compare the best arm on each side of a hypothesis.

    Args:
        hypothesis: The claim to test.
        rows: One row per arm.
        split: The labeled images that the arms were scored on, if any.

    Returns:
        The result, or None if the study lacks the arms or the labels that the hypothesis needs.
    """
    higher = _select_best_score(rows, hypothesis.higher, hypothesis.metric)
    lower = _select_best_score(rows, hypothesis.lower, hypothesis.lower_metric or hypothesis.metric)
    if higher is None or lower is None:
        return None
    margin = compute_noise_margin(higher, lower, split)
    if abs(higher.mean - lower.mean) <= margin:
        outcome = "within noise"
    elif higher.mean > lower.mean:
        outcome = "held"
    else:
        outcome = "did not hold"
    decimals = 2 if hypothesis.metric in MIN_SIGNIFICANT_DIFFERENCE else 1
    evidence = f"{higher.mean:.{decimals}f} against {lower.mean:.{decimals}f}, noise ±{margin:.{decimals}f}"
    return HypothesisResult(
        claim=hypothesis.text,
        outcome=outcome,
        higher=higher.mean,
        lower=lower.mean,
        margin=margin,
        sentence=f"{hypothesis.text}: {outcome} ({evidence}).",
    )


def compute_noise_margin(first: ArmScore, second: ArmScore, split: DataSplit | None) -> float:
    """Compute the largest difference between two arms that seeds and the choice of test images can explain.

    Args:
        first: The score of one arm.
        second: The score of the other.
        split: The labeled images that the arms were scored on, if any.

    Returns:
        The half-width of a 95% interval, in the unit of the metric.
    """
    sampling_margin = MIN_SIGNIFICANT_DIFFERENCE.get(first.metric) or _compute_sampling_margin(first, second, split)
    return max(_compute_seed_margin(first, second), sampling_margin)


def _select_best_score(rows: Sequence[ResultRow], row_filter: RowFilter, metric: str) -> ArmScore | None:
    scores = [ArmScore(row, metric) for row in rows if row_filter(row) and metric in row]
    return max(scores, key=lambda score: score.mean, default=None)


def _compute_seed_margin(first: ArmScore, second: ArmScore) -> float:
    """Use Student's t distribution, because a few seeds estimate their standard deviation poorly."""
    from scipy.stats import t

    seed_count = first.row["seeds"]
    if seed_count == 1:
        return 0
    std = math.hypot(first.row["spread"][first.metric], second.row["spread"][second.metric])
    return float(t.ppf(0.975, 2 * seed_count - 2)) * std / math.sqrt(seed_count)


def _compute_sampling_margin(first: ArmScore, second: ArmScore, split: DataSplit | None) -> float:
    """Use a paired test, since the arms are scored on the same images and only their disagreements count.

    With one seed, nothing shows how much a rerun would differ. The wider margin of an unpaired test allows for that.
    """
    row, metric = first
    if split and metric in row["hits"][0] and row["seeds"] > 1:
        indices = split.test_indices
        _, margin = compute_paired_difference(
            first.compute_image_accuracies(len(indices)),
            second.compute_image_accuracies(len(indices)),
            split.cluster_ids[indices],
            compute_sample_weights(split.targets[indices], split.metric),
        )
        return margin
    image_count = row["scored_on" if metric.startswith("top1") else "read_on"]
    return Z_95 * math.sqrt(sum(score.mean * (100 - score.mean) for score in (first, second)) / image_count)

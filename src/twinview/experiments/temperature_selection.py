"""Recommend a temperature from the results of the temperature study."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from twinview.evaluation.splits import DataSplit
from twinview.experiments.definitions import ResultRow
from twinview.experiments.hypothesis_tests import ArmScore, compute_noise_margin

# Uniformity alone always favors the lowest temperature. Without labels, the recommendation is the highest temperature
# that retains this fraction of the best uniformity, which is where Wang & Liu's CIFAR accuracy peaks.
MIN_UNIFORMITY_FRACTION = 0.93


class TemperatureRecommendation(NamedTuple):
    """A recommendation and its evidence.

    Attributes:
        temperature: The temperature to use, or None if none is better beyond noise.
        sentence: The advice with its evidence.
    """

    temperature: float | None
    sentence: str


def recommend_temperature(
    arm_rows: Sequence[ResultRow], current_temperature: float, split: DataSplit | None
) -> TemperatureRecommendation | None:
    """Recommend another temperature only if the study shows a difference beyond noise.

    Args:
        arm_rows: One row per arm.
        current_temperature: The temperature of the base recipe. The arm nearest to it is the reference.
        split: The labeled images that the arms were scored on, if any.

    Returns:
        The recommendation, or None if the study has no arm of the ordinary loss.
    """
    rows = [row for row in arm_rows if row["series"] == "ordinary"]
    if not rows:
        return None
    if "top1" in rows[0]:
        return _recommend_by_accuracy(rows, current_temperature, split)
    return _recommend_by_uniformity(rows, current_temperature)


def _recommend_by_accuracy(
    rows: Sequence[ResultRow], current_temperature: float, split: DataSplit | None
) -> TemperatureRecommendation:
    best = max(rows, key=lambda row: row["top1"])
    reference = min(rows, key=lambda row: abs(math.log(row["value"] / current_temperature)))
    margin = compute_noise_margin(ArmScore(best, "top1"), ArmScore(reference, "top1"), split)
    evidence = f"{reference['top1']:.1f}% at τ = {reference['value']:g}, noise ±{margin:.1f}"
    if best["top1"] - reference["top1"] > margin:
        sentence = f"Use τ = {best['value']:g}: it scored {best['top1']:.1f}%, against {evidence}."
        return TemperatureRecommendation(best["value"], sentence)
    return TemperatureRecommendation(
        None,
        f"Keep τ = {current_temperature:g}: no temperature is better beyond noise "
        f"({evidence}, best {best['top1']:.1f}%).",
    )


def _recommend_by_uniformity(rows: Sequence[ResultRow], current_temperature: float) -> TemperatureRecommendation:
    best = max(rows, key=lambda row: row["uniformity"])
    worst = min(rows, key=lambda row: row["uniformity"])
    max_uniformity = best["uniformity"]
    margin = compute_noise_margin(ArmScore(best, "uniformity"), ArmScore(worst, "uniformity"), split=None)
    min_decrease = max(margin, (1 - MIN_UNIFORMITY_FRACTION) * max_uniformity)
    if max_uniformity - worst["uniformity"] <= min_decrease or best["value"] > worst["value"]:
        return TemperatureRecommendation(
            None,
            f"Keep τ = {current_temperature:g}: there are no labels, and uniformity does not fall with τ beyond "
            "noise. Run the study for longer, or on labeled images.",
        )
    candidates = [row for row in rows if row["uniformity"] >= MIN_UNIFORMITY_FRACTION * max_uniformity]
    selected = max(candidates, key=lambda row: row["value"])
    return TemperatureRecommendation(
        selected["value"],
        f"Try τ = {selected['value']:g}. There are no labels, so the evidence is weak: it is the highest τ that "
        f"retains {MIN_UNIFORMITY_FRACTION:.0%} of the best uniformity ({selected['uniformity']:.2f} of "
        f"{max_uniformity:.2f}), where Wang & Liu's CIFAR accuracy peaks.",
    )

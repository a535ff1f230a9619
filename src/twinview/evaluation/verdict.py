"""The conclusion from comparing a model with its best baseline, for any metric."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple, TypedDict

from twinview.metrics.classification import Z_95
from twinview.metrics.task_scores import MetricFormat

# Few-shot scores depend on which labels are drawn, so each point is the mean of this many draws.
FEW_SHOT_DRAW_COUNT = 5

# The model is significantly better than the best baseline, is significantly worse, is neither, is better by one probe
# and worse by the other, or was trained on the test labels.
ComparisonOutcome = Literal["helped", "worse", "noise", "mixed", "leaked"]


class Verdict(TypedDict):
    """The conclusion of a comparison.

    Attributes:
        verdict: The conclusion in sentences.
        outcome: The conclusion as a keyword.
        chance: The chance level of the primary metric.
        above_chance: Whether the whole 95% interval of the model's linear probe is better than `chance`.
        difference: The primary metric of the model's linear probe minus that of the best baseline's.
        margin: The 95% margin of error of `difference`.
    """

    verdict: str
    outcome: ComparisonOutcome
    chance: float
    above_chance: bool
    difference: float
    margin: float


class PrimaryScores(NamedTuple):
    """One candidate's values of the primary metric.

    Attributes:
        name: The candidate's name.
        is_leaked: Whether it was trained on the labels of the test images.
        linear: The score of the linear probe on all training labels.
        few_shot_points: The mean and the standard deviation over the draws of labels, for each label count.
    """

    name: str
    is_leaked: bool
    linear: float
    few_shot_points: list[tuple[float, float]]

    @property
    def few_shot(self) -> float:
        """The mean of the few-shot curve, or 0 if there is none."""
        return fmean(score for score, _ in self.few_shot_points) if self.few_shot_points else 0

    @property
    def few_shot_error(self) -> float:
        """The standard error of `few_shot` over the draws of labels."""
        spreads = [spread for _, spread in self.few_shot_points]
        return math.hypot(*spreads) / (len(spreads) * math.sqrt(FEW_SHOT_DRAW_COUNT))


class _ScoreGap(NamedTuple):
    """Two scores, and the 95% margin of error of their difference."""

    metric: MetricFormat
    model_score: float
    baseline_score: float
    margin: float

    @property
    def improvement(self) -> float:
        return _orient_score(self.model_score - self.baseline_score, self.metric)

    def __str__(self) -> str:
        metric = self.metric
        difference = self.model_score - self.baseline_score
        return (
            f"{metric.format_score(self.model_score)} against {metric.format_score(self.baseline_score)}, "
            f"{'+' if difference >= 0 else ''}{metric.format_number(difference)} ± {metric.format_number(self.margin)}"
            f"{' points' if metric.is_percentage else ''}"
        )


def select_best_baseline(candidates: Sequence[PrimaryScores], metric: MetricFormat) -> int:
    """Rank the baselines by their linear probe plus their few-shot mean, with the leaked ones below all others.

    Args:
        candidates: The model under test, followed by at least one baseline.
        metric: The primary metric.

    Returns:
        An index into `candidates`, of at least 1.
    """
    keys = [(not scores.is_leaked, _orient_score(scores.linear + scores.few_shot, metric)) for scores in candidates]
    return max(range(1, len(candidates)), key=keys.__getitem__)


def create_verdict(
    candidates: Sequence[PrimaryScores],
    metric: MetricFormat,
    difference: float,
    margin: float,
    chance: float,
    is_above_chance: bool,
) -> Verdict:
    """Decide the outcome from the linear probe and the few-shot curve, which count equally, and describe it.

    Args:
        candidates: The model under test, followed by at least one baseline.
        metric: The primary metric.
        difference: The score of the model's linear probe minus that of `select_best_baseline`.
        margin: The 95% margin of error of `difference`.
        chance: The chance level.
        is_above_chance: Whether the model's linear probe is significantly better than `chance`.

    Returns:
        The conclusion.
    """
    model, *baselines = candidates
    outcome, summary = _summarize_gaps(model, candidates[select_best_baseline(candidates, metric)], metric, margin)
    for baseline in baselines:
        if baseline.is_leaked and outcome != "leaked":
            summary += f" {baseline.name} is excluded, because it was trained on the labels of the test images."
    if not is_above_chance:
        chance_text = metric.format_score(chance)
        summary += f" The linear probe of {model.name} is not significantly better than chance ({chance_text})."
    return Verdict(
        verdict=summary,
        outcome=outcome,
        chance=chance,
        above_chance=is_above_chance,
        difference=difference,
        margin=margin,
    )


def _summarize_gaps(
    model: PrimaryScores, baseline: PrimaryScores, metric: MetricFormat, margin: float
) -> tuple[ComparisonOutcome, str]:
    if model.is_leaked:
        return (
            "leaked",
            f"No valid comparison: {model.name} was trained on the test labels, so its scores are optimistic.",
        )

    gaps = [_ScoreGap(metric, model.linear, baseline.linear, margin)]
    details = f"linear {metric.name} {gaps[0]}"
    if model.few_shot_points:
        few_shot_margin = math.hypot(margin, Z_95 * math.hypot(model.few_shot_error, baseline.few_shot_error))
        gaps.append(_ScoreGap(metric, model.few_shot, baseline.few_shot, few_shot_margin))
        details += f"; few-shot {gaps[1]}"

    is_better = any(gap.improvement > gap.margin for gap in gaps)
    is_worse = any(gap.improvement < -gap.margin for gap in gaps)
    baseline_text = f"the best baseline, {baseline.name}"
    if is_better and is_worse:
        return "mixed", f"Whether {model.name} outperforms {baseline_text}, depends on the label count: {details}."
    if is_better:
        return "helped", f"{model.name} outperforms {baseline_text}: {details}."
    if is_worse:
        return "worse", f"{model.name} is less accurate than {baseline_text}: {details}."
    return "noise", f"{model.name} does not differ significantly from {baseline_text}: {details}."


def _orient_score(score: float, metric: MetricFormat) -> float:
    """Negate an error, so that a higher result is always better."""
    return score if metric.is_percentage else -score

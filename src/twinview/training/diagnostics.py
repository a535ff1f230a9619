"""Diagnosis of a self-supervised run from label-free metrics. It detects failures, and does not prove usefulness.

The thresholds separate healthy runs from runs with deliberately bad settings: see benchmarks/diagnostics.py.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from twinview.checkpoint.metadata import MetricsRecord, RunMetadata
from twinview.config.recipe import Recipe
from twinview.errors import DivergenceError, format_parameter
from twinview.utils.text import format_count

MIN_UNIFORMITY = 0.5  # Embeddings with a lower uniformity have collapsed. Healthy runs reach 2 to 4.
MIN_EFFECTIVE_RANK_FRACTION = 0.12  # Of the largest possible rank of z. Less indicates dimensional collapse.
EARLY_STEP_COUNT = 200  # A trivial task or an excessive learning rate shows within this many steps.
MAX_EARLY_WEIGHT_GROWTH = 5.0  # Weights that grow by a larger factor in those steps have too high a learning rate.

# The task is trivial if top-1 accuracy exceeds this value within the early steps and the first part of the run.
MAX_EARLY_TOP1 = 0.95
EARLY_RUN_FRACTION = 0.25
# The images of a small batch or a small dataset are soon told apart under any augmentation, so those are exempt.
MIN_BATCH_SIZE_FOR_TRIVIAL_TASK = 32
MIN_BATCHES_FOR_TRIVIAL_TASK = 4
# The encoder relies on color if less than this fraction of its top-1 accuracy remains when colors are changed.
MIN_COLOR_INVARIANCE = 0.3

# The temperature is too low if it is below this value, or if the effective number of negatives is below the minimum
# although the sample has many times more.
MIN_TEMPERATURE = 0.03
MIN_EFFECTIVE_NEGATIVES = 4.0
MIN_NEGATIVES_FOR_LOW_TEMPERATURE = 10 * MIN_EFFECTIVE_NEGATIVES
# The temperature is too high if the effective number of negatives is more than this fraction of all negatives.
MAX_EFFECTIVE_NEGATIVE_FRACTION = 0.985

# The loss is at chance if it has covered less than this fraction of the way from chance to a perfect match, or, for
# losses without that reference, if it is within this fraction of chance.
MIN_LOSS_PROGRESS = 0.1
MIN_RELATIVE_LOSS_GAIN = 0.02
MIN_TOP1_OVER_CHANCE = 1.5  # If the loss has no known chance level, top-1 accuracy must exceed this ratio.

FINAL_WINDOW_DIVISOR = 10  # The final loss and top-1 are means over the last tenth of the records, to reduce noise.
TREND_WINDOW_DIVISOR = 5  # The trend of the loss compares the last two fifths of the records.
# A run has converged if that trend is at most this fraction of the total decrease, and it has had this many epochs.
MAX_CONVERGED_LOSS_DECREASE = 0.01
MIN_CONVERGED_EPOCHS = 10

# DINO's teacher has collapsed if its assignment to prototypes carries less information about the image, in nats.
MIN_TEACHER_INFORMATION = 0.1
MIN_OUTPUT_STD = 0.3  # VICReg's variance term holds each dimension's standard deviation near 1.

# Its optimum has one point for each class, so a low uniformity or rank is no fault. A collapse shows in its loss.
SUPERVISED_METHOD = "supcon"

# Values that the advice suggests, unless the run's are already beyond them.
SUGGESTED_TEMPERATURE = 0.15
SUGGESTED_COLOR_SETTINGS = {"jitter": 0.8, "color_strength": 0.5, "grey": 0.1}
SUGGESTED_COLOR_STRENGTH_FACTOR = 1.5
COLLAPSE_LR_DIVISOR = 10
WEIGHT_GROWTH_LR_DIVISOR = 30


class HealthFinding(NamedTuple):
    """One result of a diagnosis. The field names are keys in the result of `report`.

    Attributes:
        name: Stable identifier, such as "collapsed".
        title: Heading in the report.
        evidence: The measured values that led to the finding.
        advice: What to try next.
        is_fault: Whether the run has failed.
    """

    name: str
    title: str
    evidence: str
    advice: str
    is_fault: bool = True


def create_divergence_error(subject: str, step: int, recipe: Recipe) -> DivergenceError:
    """Create the error for a run whose values are no longer finite.

    Args:
        subject: What is not finite, as the start of a sentence.
        step: Number of completed steps.
        recipe: The run's recipe, on which the advice depends.

    Returns:
        The error, for the caller to raise.
    """
    advice = f"Try a lower learning rate than {_format_setting('lr', recipe.lr, digits=6)}"
    if recipe.precision not in (None, "fp32"):
        advice += f", or {format_parameter('precision', 'fp32')}"
    return DivergenceError(
        f"{subject} is not finite at step {step:,}. Any earlier checkpoint is intact. "
        f"{advice}, and set {format_parameter('out')} to a new directory."
    )


def get_early_warning(metrics: MetricsRecord, warmup_steps: int, total_steps: int, metadata: RunMetadata) -> str | None:
    """Check one record for the failures that are visible during training.

    Args:
        metrics: The latest record.
        warmup_steps: Steps of learning rate warmup, during which a low uniformity is normal.
        total_steps: Planned length of the run.
        metadata: Gives the recipe and the number of images.

    Returns:
        A lower-case clause that names the failure, followed by advice, or None.
    """
    if metrics["step"] > warmup_steps and _is_collapsed(metrics, metadata.recipe):
        advice = _suggest_lower_lr(metadata.recipe, COLLAPSE_LR_DIVISOR)
        return f"the encoder has collapsed (uniformity {metrics['uniformity']:.2f}). {advice}"
    if _is_task_trivial(metrics, total_steps, metadata):
        advice = _suggest_stronger_augmentation(metadata.recipe)
        return f"the views are already matched (top-1 {metrics['top1']:.0%}). {advice}"
    return None


def diagnose_run(
    history: Sequence[MetricsRecord], final_metrics: MetricsRecord, metadata: RunMetadata, is_adapted: bool = False
) -> list[HealthFinding]:
    """Diagnose a self-supervised run. A check applies only if the run's objective logs the metrics that it needs.

    Args:
        history: The logged records in step order. There must be at least one.
        final_metrics: Metrics of the finished encoder on a sample of images. It is empty if no images are available.
        metadata: Gives the recipe and the number of images.
        is_adapted: Whether the run trained an adapter on cached features.

    Returns:
        At least one finding, the most important first. They are either all faults, or begin with "healthy".
    """
    metrics = _summarize_history(history, final_metrics)
    faults = _find_faults(history, metrics, metadata)
    if faults and is_adapted:
        # `adapt` has none of the parameters that the usual advice names.
        advice = (
            f"Run adapt on more images or with a different {format_parameter('init')}, "
            "and compare the results with twinview evaluate."
        )
        return [fault._replace(advice=advice) for fault in faults]
    if faults:
        return faults
    findings = [_create_healthy_finding(metrics)]
    # A larger time budget does not lengthen the training of an adapter.
    if not is_adapted and (convergence_finding := _check_convergence(history)):
        findings.append(convergence_finding)
    return findings


def _summarize_history(history: Sequence[MetricsRecord], final_metrics: MetricsRecord) -> MetricsRecord:
    """Return the latest value of every metric, with the loss and top-1 averaged over the end of the run."""
    metrics = {name: value for record in (*history, final_metrics) for name, value in record.items()}
    final_records = history[-max(1, len(history) // FINAL_WINDOW_DIVISOR) :]
    for name in ("loss", "top1"):
        metrics[name] = fmean(record[name] for record in final_records)
    return metrics


def _find_faults(
    history: Sequence[MetricsRecord], metrics: MetricsRecord, metadata: RunMetadata
) -> list[HealthFinding]:
    recipe = metadata.recipe
    # Collapse distorts every other metric, so it is reported alone.
    collapse = _check_teacher_collapse(metrics, recipe) or _check_output_variance(metrics, recipe)
    if collapse := collapse or _check_collapse(metrics, recipe):
        return [collapse]
    chance_finding = _check_chance_level(metrics, recipe)
    # Color invariance is a ratio of two accuracies, which is only noise if both are at the chance level.
    color_finding = None if chance_finding else _check_color_invariance(metrics, recipe)
    results = [
        _check_temperature(metrics, recipe),
        _check_weight_growth(history, recipe),
        _check_task_difficulty(history, metadata) or color_finding,
        _check_effective_rank(metrics, recipe),
    ]
    if not any(results):  # A loss at chance is only a symptom, so it is reported if no cause was identified.
        results = [chance_finding]
    return [finding for finding in results if finding]


def _is_collapsed(metrics: MetricsRecord, recipe: Recipe) -> bool:
    return recipe.method != SUPERVISED_METHOD and "uniformity" in metrics and metrics["uniformity"] < MIN_UNIFORMITY


def _is_task_trivial(metrics: MetricsRecord, total_steps: float, metadata: RunMetadata) -> bool:
    recipe = metadata.recipe
    is_contrastive = "mean_rank" in metrics
    if not is_contrastive or recipe.init:  # Pretrained weights tell images apart from the first step.
        return False
    is_early = metrics["step"] <= min(EARLY_STEP_COUNT, EARLY_RUN_FRACTION * total_steps)
    max_batch_size = metadata.image_count / MIN_BATCHES_FOR_TRIVIAL_TASK
    has_enough_images = MIN_BATCH_SIZE_FOR_TRIVIAL_TASK <= recipe.batch_size <= max_batch_size
    return is_early and has_enough_images and metrics["top1"] > MAX_EARLY_TOP1


def _check_collapse(metrics: MetricsRecord, recipe: Recipe) -> HealthFinding | None:
    if not _is_collapsed(metrics, recipe):
        return None
    evidence = (
        f"All images have nearly the same embedding: uniformity is {metrics['uniformity']:.2f}, and 2 to 4 is typical."
    )
    return HealthFinding("collapsed", "Collapsed", evidence, _suggest_lower_lr(recipe, COLLAPSE_LR_DIVISOR))


def _check_teacher_collapse(metrics: MetricsRecord, recipe: Recipe) -> HealthFinding | None:
    if "teacher_entropy" not in metrics:
        return None
    if metrics["prototype_entropy"] - metrics["teacher_entropy"] >= MIN_TEACHER_INFORMATION:
        return None
    effective_count = math.exp(metrics["teacher_entropy"])
    evidence = f"The teacher gives every image the same {effective_count:.0f} of {recipe.prototypes} prototypes."
    # Sharpening counters a uniform assignment, and centering counters the dominance of a few prototypes.
    is_uniform = effective_count**2 > recipe.prototypes
    setting = _format_setting("teacher_temperature", recipe.teacher_temperature * (0.5 if is_uniform else 2))
    return HealthFinding("collapsed", "Collapsed", evidence, f"Try {setting}.")


def _check_output_variance(metrics: MetricsRecord, recipe: Recipe) -> HealthFinding | None:
    if metrics.get("output_std", 1) >= MIN_OUTPUT_STD:
        return None
    evidence = f"The standard deviation of the projections is {metrics['output_std']:.2f}, and its target is 1."
    setting = _format_setting("variance_weight", max(recipe.invariance_weight, 2 * recipe.variance_weight))
    return HealthFinding("collapsed", "Collapsed", evidence, f"Try {setting}.")


def _check_temperature(metrics: MetricsRecord, recipe: Recipe) -> HealthFinding | None:
    if not ("penalty_entropy" in metrics and recipe.loss in ("nt-xent", "decoupled") and recipe.normalize):
        return None
    temperature = recipe.temperature
    effective_count = math.exp(metrics["penalty_entropy"])
    negative_count = 2 * (metrics["sample"] - 1)
    evidence = (
        f"At temperature {temperature:g}, the gradient is distributed over about {effective_count:.0f} "
        f"of an image's {negative_count} negatives."
    )
    is_concentrated = effective_count < MIN_EFFECTIVE_NEGATIVES and negative_count > MIN_NEGATIVES_FOR_LOW_TEMPERATURE
    if is_concentrated or temperature < MIN_TEMPERATURE:
        setting = _format_setting("temperature", max(SUGGESTED_TEMPERATURE, 2 * temperature))
        advice = f"Only the hardest negatives are repelled, and many of those are of the same class. Try {setting}."
        return HealthFinding("temperature-low", "Temperature too low", evidence, advice)
    if effective_count > MAX_EFFECTIVE_NEGATIVE_FRACTION * negative_count:
        setting = _format_setting("temperature", min(SUGGESTED_TEMPERATURE, temperature / 2))
        advice = (
            f"Hard negatives get no more weight than easy ones. Try {setting}, or {format_parameter('loss', 'hard')}."
        )
        return HealthFinding("temperature-high", "Temperature too high", evidence, advice)
    return None


def _check_weight_growth(history: Sequence[MetricsRecord], recipe: Recipe) -> HealthFinding | None:
    early_norms = [record["weight_norm"] for record in history if record["step"] <= EARLY_STEP_COUNT]
    growth = max(early_norms) / early_norms[0] if early_norms else 1
    if growth > MAX_EARLY_WEIGHT_GROWTH:
        evidence = (
            f"The weight norm grew by a factor of {growth:.0f} in the first steps, so each update overwrites the last."
        )
        advice = _suggest_lower_lr(recipe, WEIGHT_GROWTH_LR_DIVISOR)
        return HealthFinding("rate-high", "Learning rate too high", evidence, advice)
    return None


def _check_task_difficulty(history: Sequence[MetricsRecord], metadata: RunMetadata) -> HealthFinding | None:
    for record in history:
        if _is_task_trivial(record, history[-1]["step"], metadata):
            evidence = (
                f"{record['top1']:.0%} of the views were matched by step {record['step']}, "
                "which leaves little to learn."
            )
            return HealthFinding("too-easy", "Task too easy", evidence, _suggest_stronger_augmentation(metadata.recipe))
    return None


def _check_color_invariance(metrics: MetricsRecord, recipe: Recipe) -> HealthFinding | None:
    color_invariance = metrics.get("colour_kept", 1)
    if color_invariance < MIN_COLOR_INVARIANCE:
        evidence = (
            f"Views are matched by color: with colors changed, only {color_invariance:.0%} of top-1 accuracy remains."
        )
        advice = f"Unless color distinguishes the classes, train with {_format_stronger_color_settings(recipe)}."
        return HealthFinding("too-easy", "Task too easy", evidence, advice)
    return None


def _check_effective_rank(metrics: MetricsRecord, recipe: Recipe) -> HealthFinding | None:
    max_rank = min(metrics.get("sample", 0), recipe.head_dim)
    effective_rank = metrics.get("effective_rank_z", max_rank)
    if (
        recipe.method != SUPERVISED_METHOD
        and recipe.head_layers
        and effective_rank < MIN_EFFECTIVE_RANK_FRACTION * max_rank
    ):
        evidence = f"The effective rank of the projection z is {effective_rank:.0f}, of a possible {max_rank}."
        settings = ["lr", "temperature"] if "penalty_entropy" in metrics else ["lr"]
        advice = f"Lower {' or '.join(map(format_parameter, settings))}, or train for longer."
        return HealthFinding("few-dimensions", "Too few dimensions in use", evidence, advice)
    return None


def _check_chance_level(metrics: MetricsRecord, recipe: Recipe) -> HealthFinding | None:
    """Return a finding if the final loss, or else the top-1 accuracy, is that of random embeddings."""
    if "chance" in metrics:
        chance_loss = metrics["chance"]
        if "orthogonal" in metrics:
            min_gain = MIN_LOSS_PROGRESS * (chance_loss - metrics["orthogonal"])
        else:
            min_gain = MIN_RELATIVE_LOSS_GAIN * abs(chance_loss)
        is_chance_level = chance_loss - metrics["loss"] <= min_gain
        evidence = f"The loss is {metrics['loss']:.2f}, and the chance level is {chance_loss:.2f}."
    else:
        chance_top1 = 1 / (2 * recipe.batch_size - 1)
        is_chance_level = metrics["top1"] <= MIN_TOP1_OVER_CHANCE * chance_top1
        evidence = f"{metrics['top1']:.1%} of the views are matched, and the chance level is {chance_top1:.1%}."
    if not is_chance_level:
        return None
    advice = (
        "Train for longer. If the loss does not decrease, try weaker augmentation, "
        f"or a learning rate other than {_format_setting('lr', recipe.lr, digits=6)}."
    )
    return HealthFinding("at-chance", "No better than chance", evidence, advice)


def _create_healthy_finding(metrics: MetricsRecord) -> HealthFinding:
    evidence = f"The loss decreased to {metrics['loss']:.2f}"
    if "chance" in metrics:
        evidence += f" (chance level {metrics['chance']:.2f})"
    evidence += f", and the nearest neighbor of {metrics['top1']:.0%} of the views is their positive."
    advice = "To measure whether the embeddings are useful, run twinview evaluate with labeled images."
    return HealthFinding("healthy", "Healthy", evidence, advice, is_fault=False)


def _check_convergence(history: Sequence[MetricsRecord]) -> HealthFinding | None:
    window_length = len(history) // TREND_WINDOW_DIVISOR
    if window_length == 0:
        evidence = f"The run ended after only {format_count(int(history[-1]['step']), 'step')}."
        advice = f"Increase {format_parameter('time')}."
        return HealthFinding("improving", "Still improving", evidence, advice, is_fault=False)
    previous_loss = fmean(record["loss"] for record in history[-2 * window_length : -window_length])
    final_loss = fmean(record["loss"] for record in history[-window_length:])
    total_decrease = history[-1].get("chance", history[0]["loss"]) - final_loss
    epochs = history[-1]["epoch"]
    if previous_loss - final_loss > MAX_CONVERGED_LOSS_DECREASE * total_decrease or epochs < MIN_CONVERGED_EPOCHS:
        evidence = (
            f"The loss changed from {previous_loss:.2f} to {final_loss:.2f} late in the run, after {epochs:.0f} epochs."
        )
        advice = f"A run with three times the {format_parameter('time')} should give a better encoder."
        return HealthFinding("improving", "Still improving", evidence, advice, is_fault=False)
    return None


def _suggest_lower_lr(recipe: Recipe, divisor: float) -> str:
    return f"Try {_format_setting('lr', recipe.lr / divisor, digits=1)}."


def _suggest_stronger_augmentation(recipe: Recipe) -> str:
    crop_setting = _format_setting("crop_min", recipe.crop_min / 2)
    return f"Use stronger augmentation: try {crop_setting} and {_format_stronger_color_settings(recipe)}."


def _format_stronger_color_settings(recipe: Recipe) -> str:
    settings = {name: value for name, value in SUGGESTED_COLOR_SETTINGS.items() if getattr(recipe, name) < value}
    if not settings:
        settings = {"color_strength": SUGGESTED_COLOR_STRENGTH_FACTOR * recipe.color_strength}
    return " and ".join(_format_setting(name, value) for name, value in settings.items())


def _format_setting(name: str, value: float, digits: int = 2) -> str:
    """Format a parameter with its value rounded to `digits` significant digits."""
    return format_parameter(name, float(f"{value:.{digits}g}"))

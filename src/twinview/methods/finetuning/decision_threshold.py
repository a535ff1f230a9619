"""Resolve the recall target of a `finetune` call, and keep a classifier's decision threshold valid."""

from dataclasses import replace

import torch

from twinview.checkpoint.run_directory import RunDirectory
from twinview.data.readers.label_parsing import match_class_spellings
from twinview.errors import TwinviewError, format_parameter
from twinview.feature_cache import CachedFeatures, extract_features
from twinview.methods.finetuning.task import FinetuningTask
from twinview.metrics.ranking import compute_log_odds
from twinview.models.config import DecisionThreshold
from twinview.models.encoder import Encoder
from twinview.probes.recall_threshold import (
    DEFAULT_TARGET_RECALL,
    RecallTarget,
    ThresholdEstimate,
    convert_to_probability,
    count_required_labels,
)
from twinview.utils.logging import logger
from twinview.utils.text import format_count


def resolve_recall_target(positive_class: str | None, recall: float | None, run: RunDirectory) -> RecallTarget | None:
    """Complete the arguments of a call with those of the run that it resumes or updates.

    Args:
        positive_class: The `positive_class` argument.
        recall: The `target_recall` argument.
        run: The output directory, which need not exist.

    Returns:
        The target, or None if neither the call nor the run has one.

    Raises:
        TwinviewError: If there is a recall but no class.
    """
    metadata = run.read_existing_metadata() if run.metadata_path.exists() else None
    saved_request = metadata.overrides if metadata else {}
    if positive_class is None:
        positive_class = saved_request.get("positive_class")
    if positive_class is not None:
        return RecallTarget(positive_class, recall or float(saved_request.get("target_recall", DEFAULT_TARGET_RECALL)))
    if recall is not None:
        raise TwinviewError(
            f"{format_parameter('target_recall', recall)} applies to one class. "
            f"Set {format_parameter('positive_class')} to its name."
        )
    return None


def match_positive_class(task: FinetuningTask, classes: list[str]) -> FinetuningTask:
    """Check the positive class against the labels.

    Args:
        task: The task, with or without a recall target.
        classes: The classes of the training labels.

    Returns:
        The task, with the class spelled as in `classes`.

    Raises:
        TwinviewError: If no training label has that class.
    """
    if task.recall_target is None:
        return task
    (name,) = match_class_spellings([task.recall_target.positive_class], classes)
    if name is None or name not in classes:
        raise TwinviewError(
            f"{format_parameter('positive_class', name)} is not a class of the training labels. "
            f"Set it to one of: {', '.join(classes)}."
        )
    return replace(task, recall_target=task.recall_target._replace(positive_class=name))


def log_threshold_estimate(estimate: ThresholdEstimate) -> None:
    """Log the threshold, and warn if the labels are too few to support its recall.

    Args:
        estimate: A result of `select_recall_threshold`.
    """
    name = estimate["positive_class"]
    target_text = format_parameter("target_recall", estimate["target_recall"])
    logger.info(f"Predicting {name!r} from a probability of {estimate['probability']:.3g}, for {target_text}.")
    if estimate["is_supported"]:
        return
    evidence = f"{name!r} has {format_count(estimate['positive_labels'], 'held-out label')}"
    if round(estimate["effective_positive_labels"]) < estimate["positive_labels"]:
        evidence += f", equivalent to {estimate['effective_positive_labels']:.1f} randomly selected ones"
    required_count = count_required_labels(estimate["target_recall"])
    requirement = f"at least {required_count:,} are required" if required_count else "no finite number is sufficient"
    logger.warning(
        f"The labels are too few to support {target_text}: {evidence}, and {requirement}. The threshold is "
        "extrapolated, so the recall may be lower, or the false-positive rate needlessly high. Label more images of "
        "that class, and measure both with `twinview evaluate`."
    )


def transfer_threshold(features: CachedFeatures, initial_model: Encoder) -> DecisionThreshold | None:
    """Find the threshold at which a fine-tuned model predicts the positive class as often as its probe does.

    Fine-tuning leaves no held-out label to select a threshold on.

    Args:
        features: The fine-tuned model's features of a sample of the images.
        initial_model: The probe that it started from.

    Returns:
        The threshold, or None if the probe has none.
    """
    threshold = initial_model.spec.decision_threshold
    if threshold is None:
        return None
    class_index = initial_model.classes.index(threshold.positive_class)
    initial_logits = extract_features(initial_model, features.decoded).compute_head_outputs()
    negative_count = int((initial_model.predict_classes(initial_logits) != class_index).sum())
    if not 0 < negative_count < len(features):  # The sample does not bound the threshold on both sides.
        return threshold
    scores = compute_log_odds(torch.from_numpy(features.compute_head_outputs()), class_index)
    scores.sort()
    return replace(
        threshold, probability=convert_to_probability(scores[negative_count - 1 : negative_count + 1].mean())
    )

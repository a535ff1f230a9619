"""Checks that the labels, values and flags of an export's usage code follow from its outputs, and match twinview's."""

import numpy as np
import torch
from torch import Tensor

from twinview.data.label_format import format_tags
from twinview.errors import TwinviewError, format_parameter
from twinview.exporters.request import ExportRequest
from twinview.exporters.usage_code import InferenceResult
from twinview.utils.typing import Array

# An export converts its head's output to a value in float32. This change of that output, whose standard deviation is
# about 1, and this relative change of the value cover the rounding.
VALUE_TOLERANCE = 1e-5


def count_changed_labels(
    request: ExportRequest, results: list[InferenceResult], actual: Tensor, expected: Tensor
) -> int | None:
    """Count the files for which the usage code prints another class, or other tags, than `predict`.

    Args:
        request: The export.
        results: What the usage code computed for each of N files.
        actual: The export's logits, of shape (N, K).
        expected: Those of `predict`.

    Returns:
        The count, or None if the export has no classes or tags.

    Raises:
        TwinviewError: If a changed label does not follow from `actual`.
    """
    task = request.task
    if task is None or not task.has_classes:
        return None
    predictions = [result.prediction for result in results]
    labels = [prediction if isinstance(prediction, str) else format_tags(prediction) for prediction in predictions]
    implied_labels, expected_labels = (np.array(task.predict(logits.numpy()).labels) for logits in (actual, expected))
    return _count_changed_decisions("label", np.array(labels), implied_labels, expected_labels)


def measure_value_error(
    request: ExportRequest, results: list[InferenceResult], actual: Tensor, expected: Tensor
) -> float | None:
    """Compare the values and bounds of the usage code with those of `predict`.

    Args:
        request: The export.
        results: What the usage code computed for each of N files.
        actual: The output of the export's head, of shape (N, 1).
        expected: That of `predict`.

    Returns:
        The largest absolute difference, or None if the export predicts no value.

    Raises:
        TwinviewError: If a value or a bound does not follow from `actual`.
    """
    task = request.task
    if task is None or task.has_classes:
        return None

    def decode_outputs(head_outputs: Tensor) -> Tensor:
        return torch.stack(list(task.decode_outputs(head_outputs.double()).values()), dim=1)

    values = torch.stack([torch.cat(list(result.decoded.values())) for result in results]).double()  # (N, 3)
    implied = values.clamp(decode_outputs(actual - VALUE_TOLERANCE), decode_outputs(actual + VALUE_TOLERANCE))
    _check_consistency("value", torch.isclose(values, implied, VALUE_TOLERANCE, atol=0).all(1).numpy())
    return float((values - decode_outputs(expected)).abs().max())


def count_changed_flags(
    request: ExportRequest, results: list[InferenceResult], actual: list[Tensor], expected: list[Tensor]
) -> int | None:
    """Count the files whose anomaly flag differs from that of `anomalies`.

    Args:
        request: The export.
        results: What the usage code computed for each of N files.
        actual: The export's anomaly outputs, which start with the scores (N, 1).
        expected: Those of `anomalies`.

    Returns:
        The count, or None if the export has no anomaly outputs.

    Raises:
        TwinviewError: If a changed flag does not follow from `actual`.
    """
    threshold = request.anomaly_threshold
    if threshold is None:
        return None
    flags = np.array([result.is_anomalous for result in results])
    implied_flags, expected_flags = ((scores[:, 0] > threshold).numpy() for scores, *_ in (actual, expected))
    return _count_changed_decisions("anomaly flag", flags, implied_flags, expected_flags)


def _count_changed_decisions(description: str, actual: Array, implied: Array, expected: Array) -> int:
    """Count the decisions (N,) that differ from twinview's. Raise unless the export's own values imply each of them."""
    is_changed = actual != expected
    _check_consistency(description, ~is_changed | (actual == implied))
    return int(is_changed.sum())


def _check_consistency(description: str, is_consistent: Array) -> None:
    if not is_consistent.all():
        raise TwinviewError(
            f"The export's {description} contradicts its other outputs for {(~is_consistent).sum()} of "
            f"{len(is_consistent)} files, so it was not written. Try another {format_parameter('format')}."
        )

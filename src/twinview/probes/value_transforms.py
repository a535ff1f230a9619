"""Monotonic transforms from the labels of a regression to targets of unit variance, each with its inverse."""

from typing import NamedTuple

import numpy as np
import torch

from twinview.models.value_mapping import ValueMapping
from twinview.utils.typing import Array

# Labels are levels, such as grades, if they have at most this many distinct values with this many labels on average.
MAX_LEVEL_COUNT = 12
MIN_LABELS_PER_LEVEL = 3
# Between two levels, the value changes over this fraction of the distance of their targets. A step would let a
# rounding error of an exported model change the value by a whole level.
LEVEL_RAMP_FRACTION = 0.25
MAX_KNOT_COUNT = 33  # Bounds the size of a saved mapping.
# The mapping extends this many standard deviations of the targets beyond the labels.
EXTRAPOLATION_DISTANCE = 4.0
MIN_KNOT_DISTANCE = 1e-4  # Keeps the knots distinct in float32.
MIN_LABELS_AT_LIMIT = 3  # The lowest or highest value is a limit of the scale if this many labels have it.


class ValueTransform(NamedTuple):
    """The targets of one regression.

    Attributes:
        targets: The transformed labels, of shape (N,).
        mapping: The inverse of the transform. Its interval radius is 0.
    """

    targets: Array
    mapping: ValueMapping


def create_value_transforms(values: Array) -> list[ValueTransform]:
    """Create a linear transform, and one to normal scores, which a heavy tail or an outlier does not distort.

    Args:
        values: Finite float64 labels of shape (N,), not all equal.

    Returns:
        The two transforms.
    """
    distinct_values, value_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    normal_scores = torch.special.ndtri(torch.from_numpy((counts.cumsum() - counts / 2) / len(values))).numpy()
    unit_values = (distinct_values - distinct_values[0]) / np.ptp(distinct_values)  # Their squares cannot overflow.
    are_levels = len(counts) <= min(MAX_LEVEL_COUNT, len(values) / MIN_LABELS_PER_LEVEL)
    transforms = []
    for scores in (unit_values, normal_scores):
        targets = (scores - scores[value_indices].mean()) / scores[value_indices].std()
        if are_levels:
            knot_outputs, knot_values = _create_level_knots(targets, distinct_values)
        else:
            knot_outputs, knot_values = _create_continuous_knots(targets, distinct_values, counts)
        # Adding a constant to each distance, where it is needed, keeps the outputs strictly increasing.
        offsets = MIN_KNOT_DISTANCE * np.arange(len(knot_outputs))
        knot_outputs = np.maximum.accumulate(knot_outputs - offsets) + offsets
        mapping = ValueMapping(knot_outputs.tolist(), knot_values.tolist(), interval_radius=0.0)
        transforms.append(ValueTransform(targets[value_indices], mapping))
    return transforms


def _create_level_knots(targets: Array, levels: Array) -> tuple[Array, Array]:
    """Create a staircase that rounds to the nearest level, which minimizes the absolute error."""
    midpoints = (targets[:-1] + targets[1:]) / 2
    half_widths = LEVEL_RAMP_FRACTION / 2 * np.diff(targets)
    ramp_ends = np.stack([midpoints - half_widths, midpoints + half_widths], axis=1).ravel()
    return np.concatenate([targets[:1], ramp_ends, targets[-1:]]), levels.repeat(2)


def _create_continuous_knots(targets: Array, values: Array, counts: Array) -> tuple[Array, Array]:
    """Interpolate between distinct values that are evenly spaced in their targets, and extrapolate at both ends."""
    indices = np.unique(np.searchsorted(targets, np.linspace(targets[0], targets[-1], MAX_KNOT_COUNT)))
    indices = np.union1d(indices, [len(targets) - 1])
    lower_output, lower_value = _compute_outer_knot(targets, values, counts[0])
    upper_output, upper_value = _compute_outer_knot(targets[::-1], values[::-1], counts[-1])
    return (
        np.array([lower_output, *targets[indices], upper_output]),
        np.array([lower_value, *values[indices], upper_value]),
    )


def _compute_outer_knot(targets: Array, values: Array, end_count: int) -> tuple[float, float]:
    """Return a knot beyond index 0, on the line from the middle value through it. It does not cross a limit or 0."""
    middle = len(targets) // 2
    slope = (values[0] - values[middle]) / (targets[0] - targets[middle] or MIN_KNOT_DISTANCE)
    distance = np.copysign(EXTRAPOLATION_DISTANCE, targets[0] - targets[-1])
    value = values[0] + slope * distance
    if end_count >= MIN_LABELS_AT_LIMIT or values[0] == 0:
        return targets[0] + distance, values[0]
    if value * values[0] < 0:  # Labels that all have one sign, such as ages, are taken to be limited to it.
        return targets[0] - values[0] / slope, 0.0
    return targets[0] + distance, value

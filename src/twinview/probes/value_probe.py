"""A probe for one value per image: a ridge regression on a transform of the values, with a prediction interval."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from twinview.models.value_mapping import INTERVAL_COVERAGE, ValueMapping
from twinview.probes.bayesian_ridge import fit_bayesian_ridge
from twinview.probes.embedding_layout import EmbeddingLayout
from twinview.probes.linear_probe import LinearProbe
from twinview.probes.value_transforms import create_value_transforms
from twinview.utils.typing import Array, IntArray

# Below 9 labels, the largest error is too small for `INTERVAL_COVERAGE`, so the radius extends toward this multiple.
MAX_ERROR_FACTOR = 2.0


class ValueFit(NamedTuple):
    """A probe for one value.

    Attributes:
        probe: Maps features to one output.
        mapping: Maps that output to a value and its interval.
        held_out_outputs: The output (N,) of each labeled sample, from a regression without its fold.
    """

    probe: LinearProbe
    mapping: ValueMapping
    held_out_outputs: Tensor


def fit_value_probe(
    features: Tensor,
    values: Array,
    cluster_ids: IntArray,
    unlabeled: Tensor,
    layout: EmbeddingLayout | None = None,
    is_testable: Array | None = None,
) -> ValueFit:
    """Regress on each transform of the values, and keep the one with the lowest cross-validated absolute error.

    Args:
        features: Labeled features of shape (N, D).
        values: Finite float64 labels of shape (N,), not all equal.
        cluster_ids: Ids of shape (N,) that are equal for samples that must be held out together.
        unlabeled: Unlabeled features of shape (U, D). U may be 0.
        layout: The parts of the features. By default they are one part.
        is_testable: Mask (N,) of the labels that are independent of the features. Only they determine the interval.

    Returns:
        The fit.
    """
    transforms = create_value_transforms(values)
    targets = torch.from_numpy(np.stack([transform.targets for transform in transforms], axis=1))
    probe, outputs = fit_bayesian_ridge(features, targets, cluster_ids, unlabeled, layout)
    rows = np.arange(len(values)) if is_testable is None or not is_testable.any() else np.flatnonzero(is_testable)
    errors = [
        np.abs(transform.mapping.apply(column).numpy() - values)[rows].mean()
        for transform, column in zip(transforms, outputs.T, strict=True)
    ]
    index = int(np.argmin(errors))
    mapping = transforms[index].mapping
    radius = _select_interval_radius(mapping, outputs[:, index].numpy()[rows], values[rows])
    return ValueFit(
        LinearProbe(probe.weight[[index]], probe.bias[[index]], probe.l2),
        replace(mapping, interval_radius=radius),
        outputs[:, index],
    )


def _select_interval_radius(mapping: ValueMapping, outputs: Array, values: Array) -> float:
    """Select the radius by conformal prediction: a new error is below the k-th of n with probability k / (n + 1)."""
    distances = np.sort(np.abs(outputs - outputs.clip(*mapping.find_output_ranges(values))))
    quantiles = np.append(distances, MAX_ERROR_FACTOR * distances[-1])
    return float(np.interp(INTERVAL_COVERAGE * len(quantiles), np.arange(1, len(quantiles) + 1), quantiles))

"""A probe for several tags per image: a ridge regression on each tag, calibrated by Platt scaling."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from twinview.probes.bayesian_ridge import fit_bayesian_ridge
from twinview.probes.embedding_layout import EmbeddingLayout
from twinview.probes.linear_probe import LinearProbe
from twinview.utils.typing import Array, IntArray

# A few positives determine a tag's slope only roughly. So the logarithm of each slope has a normal prior around a mean
# that all tags share, and that mean has one around this slope.
PRIOR_SLOPE = 3.5
SHARED_SLOPE_LOG_STD = 0.5
TAG_SLOPE_LOG_STD = 0.3
# Each tag gets this many extra positives and negatives, which keeps the logits finite if it lacks either.
PSEUDO_COUNT = 0.5
MAX_CALIBRATION_ITERATIONS = 100


class TagFit(NamedTuple):
    """A calibrated probe for K tags.

    Attributes:
        probe: Maps features to the log-odds of each tag.
        held_out_logits: The log-odds (N, K) of each labeled sample, from a regression without its fold.
    """

    probe: LinearProbe
    held_out_logits: Array


def fit_tag_probe(
    features: Tensor,
    targets: Array,
    cluster_ids: IntArray,
    unlabeled: Tensor,
    layout: EmbeddingLayout | None = None,
    is_testable: Array | None = None,
) -> TagFit:
    """Fit a probe whose sigmoid is the probability of each tag.

    Args:
        features: Labeled features of shape (N, D).
        targets: Tag indicators of shape (N, K). A tag that all or none of the samples have gets a constant probability.
        cluster_ids: Ids of shape (N,) that are equal for samples that must be held out together.
        unlabeled: Unlabeled features of shape (U, D). U may be 0.
        layout: The parts of the features. By default they are one part.
        is_testable: Mask (N,) of the labels that are independent of the features. Only they determine the slopes.

    Returns:
        The fit.
    """
    indicators = torch.tensor(targets, dtype=torch.float64)
    frequencies = indicators.mean(0)
    standardized = ((indicators - frequencies) / (frequencies * (1 - frequencies)).sqrt()).nan_to_num()
    probe, outputs = fit_bayesian_ridge(features, standardized, cluster_ids, unlabeled, layout)
    rows = slice(None) if is_testable is None or not is_testable.any() else is_testable
    slopes, intercepts = _fit_platt_scaling(outputs[rows], indicators[rows])
    weight = slopes.to(features)[:, None] * probe.weight
    bias = slopes.to(features) * probe.bias + intercepts.to(features)
    return TagFit(LinearProbe(weight, bias, probe.l2), (slopes * outputs + intercepts).numpy())


@torch.enable_grad()
def _fit_platt_scaling(outputs: Tensor, indicators: Tensor) -> tuple[Tensor, Tensor]:
    """Find the maximum a posteriori slopes (K,) and intercepts (K,). A positive slope preserves a tag's ranking."""
    shared_deviation = outputs.new_zeros((), requires_grad=True)
    tag_deviations = outputs.new_zeros(outputs.shape[1], requires_grad=True)
    intercepts = ((indicators.sum(0) + PSEUDO_COUNT) / (len(indicators) + 2 * PSEUDO_COUNT)).logit().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [shared_deviation, tag_deviations, intercepts],
        max_iter=MAX_CALIBRATION_ITERATIONS,
        line_search_fn="strong_wolfe",
    )

    def compute_slopes() -> Tensor:
        return (
            math.log(PRIOR_SLOPE) + SHARED_SLOPE_LOG_STD * shared_deviation + TAG_SLOPE_LOG_STD * tag_deviations
        ).exp()

    def compute_negative_log_posterior() -> Tensor:
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(compute_slopes() * outputs + intercepts, indicators, reduction="sum")
        loss = loss + PSEUDO_COUNT * (F.softplus(intercepts) + F.softplus(-intercepts)).sum()
        loss = loss + (shared_deviation.square() + tag_deviations.square().sum()) / 2
        loss.backward()
        return loss

    optimizer.step(compute_negative_log_posterior)
    return compute_slopes().detach(), intercepts.detach()

"""Temperature scaling: one factor on all logits, which changes a classifier's confidence but not its predictions."""

import math

import numpy as np
from torch import Tensor
from torch.nn import functional as F

# A few labels determine the scale only roughly, so a log-normal prior holds it near its expected value. This is the
# standard deviation of the scale's logarithm.
PRIOR_LOG_STD = 0.4
# Both searches are over one variable, so a grid suffices. This one spans a factor of 16 each way in steps of 8%.
RELATIVE_SCALE_GRID = np.logspace(-1.2, 1.2, 73)
CONFIDENCE_SCALE_GRID = np.logspace(-1, 1, 81)  # From 0.1 to 10 in steps of 6%.


def fit_logit_scale(logits: Tensor, targets: Tensor, prior_scale: float) -> float:
    """Find the maximum a posteriori factor for held-out logits.

    Args:
        logits: Shape (N, K), from a classifier that was not trained on these samples.
        targets: Class indices of shape (N,), or class probabilities of shape (N, K).
        prior_scale: The median of the prior.

    Returns:
        The factor, which is the inverse of the temperature.
    """

    def compute_negative_log_posterior(scale: float) -> float:
        prior_penalty = math.log(scale / prior_scale) ** 2 / (2 * PRIOR_LOG_STD**2)
        return float(F.cross_entropy(scale * logits, targets, reduction="sum")) + prior_penalty

    return float(min(prior_scale * RELATIVE_SCALE_GRID, key=compute_negative_log_posterior))


def find_scale_for_confidence(logits: Tensor, confidence: float) -> float:
    """Find the factor that brings the mean confidence of `logits` closest to `confidence`.

    Args:
        logits: Shape (N, K).
        confidence: The target value of `compute_mean_confidence`.

    Returns:
        A factor from 0.1 to 10.
    """
    return float(
        min(CONFIDENCE_SCALE_GRID, key=lambda scale: abs(compute_mean_confidence(scale * logits) - confidence))
    )


def compute_mean_confidence(logits: Tensor) -> float:
    """Average the probability of the predicted class.

    Args:
        logits: Shape (N, K).

    Returns:
        A value from 1 / K to 1. For a calibrated classifier it is the expected accuracy.
    """
    return float(logits.softmax(1).amax(1).mean())

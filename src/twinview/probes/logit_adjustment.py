"""Logit offsets that correct a probe's bias toward the classes with the most labels.

A probe fits the few labels of a rare class more tightly than the many of a common one, so its decision boundary moves
toward the rare class, whatever the sample weights. Each logit therefore gets the offset β * rarity, where the rarity
falls as the class's label count grows, and β is fitted by cross-validation.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from twinview.probes.cross_validation import HeldOutLogits
from twinview.utils.typing import IntArray

# Few held-out labels determine β poorly, so it is shrunk toward a typical value. For softmax regression, 1 is
# standard logit adjustment.
RIDGE_OFFSET_PRIOR = 3.0
SOFTMAX_OFFSET_PRIOR = 1.0
OFFSET_PRIOR_WEIGHT = 0.15  # The weight of that prior in the least-squares fit.
# Balanced accuracy is flat around the fitted β, while a rare class's recall is not. These factors on β keep that recall
# near its value at equal label counts.
RIDGE_OFFSET_FACTOR = 1.3
SOFTMAX_OFFSET_FACTOR = 1.1
# The margin variance of a class with few labels is noisy, so it is shrunk toward the pooled variance of the class pair.
# The pooled variance has the weight of this many labels.
POOLED_VARIANCE_WEIGHT = 2.0
MIN_MARGIN_STD = 1e-6  # Prevents a division by zero where all margins of a class pair are equal.


def compute_rarity(class_counts: Tensor, is_ridge: bool) -> Tensor:
    """Compute how much a probe underestimates each class's logit on new images, up to a common factor and offset.

    Args:
        class_counts: The number of training labels of each class, of shape (..., K).
        is_ridge: Whether the probe is the few-shot ridge regression, as opposed to softmax regression.

    Returns:
        Rarities of shape (..., K). Equal label counts give equal values, which leave the predictions unchanged.
    """
    class_counts = class_counts.clamp(min=1)
    return class_counts.rsqrt() if is_ridge else -class_counts.log()


def fit_offset_coefficient(held_out: HeldOutLogits, targets: IntArray, is_ridge: bool) -> float:
    """Fit the coefficient β of the logit offsets β * `compute_rarity`.

    A weighted least-squares fit to the held-out margins moves the boundary of each class pair to where both classes
    have the same recall.

    Args:
        held_out: The result of `cross_validate`.
        targets: Class indices of all labels, of shape (N,).
        is_ridge: Whether the probe is the few-shot ridge regression, as opposed to softmax regression.

    Returns:
        A non-negative β. It is the prior if fewer than 2 classes have held-out labels.
    """
    prior = RIDGE_OFFSET_PRIOR if is_ridge else SOFTMAX_OFFSET_PRIOR
    # A probe that had no label of some held-out class gives no meaningful margin against that class.
    held_out_classes = np.unique(targets[held_out.indices]).tolist()
    is_usable = (held_out.class_counts[:, held_out_classes] > 0).all(1).cpu()
    classes, class_indices = np.unique(targets[held_out.indices[is_usable.numpy()]], return_inverse=True)
    if len(classes) < 2:
        return prior

    # From here on, M counts the usable samples, and K their classes.
    one_hot = F.one_hot(torch.from_numpy(class_indices)).float()  # (M, K)
    rarities = compute_rarity(held_out.class_counts, is_ridge)
    logit_margins = _compute_margins(held_out.logits.cpu()[is_usable][:, classes.tolist()], one_hot)
    rarity_margins = _compute_margins(rarities.cpu()[is_usable][:, classes.tolist()], one_hot)
    margin_stds = _compute_margin_stds(logit_margins, one_hot)  # (K, K)
    std_fractions = margin_stds.T / (margin_stds + margin_stds.T)
    logit_terms = std_fractions * _average_by_class(logit_margins, one_hot)
    rarity_terms = std_fractions * _average_by_class(rarity_margins, one_hot)

    # A pair's margins are equally many standard deviations from 0 if logit_asymmetry + β * rarity_asymmetry = 0.
    logit_asymmetry = logit_terms - logit_terms.T
    rarity_asymmetry = rarity_terms - rarity_terms.T
    label_counts = one_hot.sum(0)
    pair_weights = 1 / (1 / label_counts[:, None] + 1 / label_counts) / (2 * (len(classes) - 1))  # Inverse variances.
    numerator = OFFSET_PRIOR_WEIGHT * prior - (pair_weights * rarity_asymmetry * logit_asymmetry).sum()
    denominator = OFFSET_PRIOR_WEIGHT + (pair_weights * rarity_asymmetry.square()).sum()
    factor = RIDGE_OFFSET_FACTOR if is_ridge else SOFTMAX_OFFSET_FACTOR
    return max(0.0, float(numerator / denominator)) * factor


def _compute_margins(values: Tensor, one_hot: Tensor) -> Tensor:
    """Subtract each of a sample's values (M, K) from the value of its true class."""
    return (values * one_hot).sum(1, keepdim=True) - values


def _average_by_class(values: Tensor, one_hot: Tensor) -> Tensor:
    """Average values (M, K) over the samples of each true class, giving (K, K)."""
    return one_hot.T @ values / one_hot.sum(0)[:, None]


def _compute_margin_stds(margins: Tensor, one_hot: Tensor) -> Tensor:
    """Estimate the standard deviation (K, K) of each true class's margin against each other class, with shrinkage."""
    label_counts = one_hot.sum(0)
    squared_errors = one_hot.T @ (margins - one_hot @ _average_by_class(margins, one_hot)).square()
    pooled_variances = (squared_errors + squared_errors.T) / (label_counts[:, None] + label_counts - 2).clamp(min=1)
    degrees_of_freedom = label_counts[:, None] - 1 + POOLED_VARIANCE_WEIGHT
    variances = (squared_errors + POOLED_VARIANCE_WEIGHT * pooled_variances) / degrees_of_freedom
    return variances.sqrt().clamp(min=MIN_MARGIN_STD)

"""Importance weights for labels that were selected for their high anomaly scores.

The defects that `pick` selects are the most conspicuous ones. Unweighted, they would overstate the recall on new
images, and give a decision threshold that is too high.
"""

from typing import NamedTuple

import numpy as np

from twinview.utils.typing import Array, IntArray


class SampleDesign(NamedTuple):
    """How N labeled images relate to each other, and to the images that they were selected from.

    Attributes:
        cluster_ids: Ids of shape (N,) that are equal for duplicates and for the images of one group.
        is_testable: Mask (N,) of the labels that are independent of the features.
        importance_weights: Weights (N,) that correct for the selection of the labels, or None for equal weights.
    """

    cluster_ids: IntArray
    is_testable: Array
    importance_weights: Array | None


def compute_importance_weights(labeled_scores: Array, unlabeled_scores: Array) -> Array:
    """Estimate how many images each labeled image represents.

    The probability of being labeled is fitted as a non-decreasing function of the anomaly score. That needs no record
    of how the labels were selected, and gives nearly equal weights to a random sample.

    Args:
        labeled_scores: The anomaly scores of the labeled images, of shape (N,).
        unlabeled_scores: Those of the images that they were selected from and that have no label, of shape (U,).

    Returns:
        The inverse of that probability, of shape (N,). If U is 0, every weight is 1.
    """
    from scipy.optimize import isotonic_regression  # Only a model with an anomaly detector pays for this import.

    scores = np.concatenate([labeled_scores, unlabeled_scores])
    # The images below the lowest labeled score would get the probability 0, so that label represents them.
    _, score_indices = np.unique(scores.clip(min=labeled_scores.min()), return_inverse=True)
    labeled_score_indices = score_indices[: len(labeled_scores)]
    image_counts = np.bincount(score_indices)
    label_counts = np.bincount(labeled_score_indices, minlength=len(image_counts))
    probabilities = isotonic_regression(label_counts / image_counts, weights=image_counts).x
    return np.asarray(1 / probabilities[labeled_score_indices])

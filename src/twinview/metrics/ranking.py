"""Metrics of one class's score at every threshold: AUROC, precision and recall, and the false-positive rate."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from twinview.utils.typing import Array

RECALL_TOLERANCE = 1e-9  # Rounding must not decide whether 19 of 20 images reach a recall of 0.95.


class ThresholdCurve(NamedTuple):
    """The result of predicting the positive class from each of the T distinct scores on, in descending order.

    Attributes:
        thresholds: The scores, of shape (T,).
        precisions: Shape (T,), from 0 to 1, as are the following.
        recalls: Shape (T,). The last is 1.
        false_positive_rates: Shape (T,). The last is 1.
    """

    thresholds: Array
    precisions: Array
    recalls: Array
    false_positive_rates: Array

    @classmethod
    def from_scores(cls, scores: Array, is_positive: Array) -> ThresholdCurve:
        """Count the true and false positives at each threshold.

        Args:
            scores: Shape (N,). A higher score indicates the positive class.
            is_positive: Boolean mask of shape (N,), with at least one True and one False.

        Returns:
            The curve.
        """
        negated_thresholds, threshold_indices = np.unique(-scores, return_inverse=True)
        true_positives = np.bincount(threshold_indices, is_positive).cumsum()
        false_positives = np.bincount(threshold_indices, ~is_positive).cumsum()
        return cls(
            thresholds=-negated_thresholds,
            precisions=true_positives / (true_positives + false_positives),
            recalls=true_positives / true_positives[-1],
            false_positive_rates=false_positives / false_positives[-1],
        )

    def compute_auroc(self) -> float:
        """Compute the probability that a positive has a higher score than a negative. A tie counts as one half."""
        return float(np.trapezoid(np.append(0, self.recalls), np.append(0, self.false_positive_rates)))

    def compute_average_precision(self) -> float:
        """Compute the mean precision over the positives, which is the area under the precision-recall curve."""
        return float(np.diff(self.recalls, prepend=0) @ self.precisions)

    def find_recall_index(self, recall: float) -> int:
        """Find the highest threshold that reaches a recall.

        Args:
            recall: A value from 0 to 1.

        Returns:
            An index into the arrays.
        """
        return int(np.searchsorted(self.recalls, recall - RECALL_TOLERANCE))


def compute_log_odds(logits: Tensor, class_index: int) -> Array:
    """Compute the log-odds of one class against all others. Unlike its probability, they do not round to a tie.

    Args:
        logits: Shape (N, K), with K ≥ 2.
        class_index: The class.

    Returns:
        A float64 array of shape (N,).
    """
    logits = logits.detach().cpu().double()
    other_logits = logits.index_fill(1, torch.tensor(class_index), -torch.inf)
    return (logits[:, class_index] - other_logits.logsumexp(1)).numpy()


def predict_with_threshold(logits: Tensor, class_index: int, probability: float) -> Tensor:
    """Predict one class wherever its probability reaches a threshold, and the most probable other class elsewhere.

    Args:
        logits: Shape (N, K).
        class_index: The positive class.
        probability: The threshold.

    Returns:
        Class indices of shape (N,).
    """
    is_positive_column = torch.arange(logits.shape[1], device=logits.device) == class_index
    other_indices = logits.masked_fill(is_positive_column, -torch.inf).argmax(1)
    return torch.where(logits.softmax(1)[:, class_index] >= probability, class_index, other_indices)

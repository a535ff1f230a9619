"""The anomaly threshold for a false-positive rate, from a log-normal model of the scores of normal images.

An empirical 99th percentile would need thousands of images, and none of them defective. The model is fitted to a
range of quantiles instead. It excludes the lowest, which say little about the upper tail.
"""

import numpy as np

from twinview.utils.typing import Array

DEFAULT_FALSE_POSITIVE_RATE = 0.01
MIN_SCORE_FOR_LOGARITHM = 0.3  # Scores of normal images can be zero or negative.
# The upper end of the fitted range. Defects barely move the quantiles below the first. Reference images have none, so
# their heavy tail is included.
MAX_FITTED_QUANTILE = 0.8
MAX_FITTED_REFERENCE_QUANTILE = 0.99
MIN_FITTED_SCORE_COUNT = 2  # A line needs two points. If the range holds fewer scores, all are used.
# The fraction of defective images in an unlabeled dataset is estimated as the fraction above a provisional threshold,
# which assumes the initial fraction.
INITIAL_CONTAMINATION = 0.05
PROVISIONAL_FALSE_POSITIVE_RATE = 0.01
MAX_CONTAMINATION = 0.15


def estimate_threshold(scores: Array, false_positive_rate: float, *, is_reference: bool, min_quantile: float) -> float:
    """Estimate the score that a new normal image exceeds with a given probability.

    Args:
        scores: Held-out scores of at least two images, of shape (N,).
        false_positive_rate: That probability.
        is_reference: Whether all N images are known to be normal.
        min_quantile: The lower end of the fitted range.

    Returns:
        The threshold.
    """
    log_scores = np.sort(np.log(scores.clip(min=MIN_SCORE_FOR_LOGARITHM)))
    quantile_range = (min_quantile, MAX_FITTED_REFERENCE_QUANTILE if is_reference else MAX_FITTED_QUANTILE)
    contamination = 0.0
    if not is_reference:
        provisional_threshold = _estimate_quantile(
            log_scores, PROVISIONAL_FALSE_POSITIVE_RATE, INITIAL_CONTAMINATION, quantile_range
        )
        contamination = min(float(np.mean(log_scores > provisional_threshold)), MAX_CONTAMINATION)
    return float(np.exp(_estimate_quantile(log_scores, false_positive_rate, contamination, quantile_range)))


def _estimate_quantile(
    sorted_values: Array, tail_probability: float, contamination: float, quantile_range: tuple[float, float]
) -> float:
    """Return a normal prediction bound, given that the highest `contamination` of `sorted_values` are outliers."""
    from scipy import special  # The import is slow, and every command imports this module.

    inlier_count = len(sorted_values) * (1 - contamination)
    probabilities = (np.arange(len(sorted_values)) + 0.5) / inlier_count
    is_fitted = (probabilities >= quantile_range[0]) & (probabilities <= quantile_range[1])
    if is_fitted.sum() < MIN_FITTED_SCORE_COUNT:
        is_fitted = probabilities < 1
    scale, location = np.polyfit(special.ndtri(probabilities[is_fitted]), sorted_values[is_fitted], deg=1)
    # The fit uses a part of the sample, so the t distribution gets half the degrees of freedom.
    t_quantile = special.stdtrit(inlier_count / 2, 1 - tail_probability)
    return float(location + scale * t_quantile * (1 + 1 / inlier_count) ** 0.5)

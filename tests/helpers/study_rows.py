"""Synthetic rows of a study's results."""

import numpy as np

TEST_IMAGE_COUNT = 2000


def create_arm_row(series, correct_counts):
    """Create the row of an arm whose seeds each classify the first `correct_counts[seed]` test images correctly."""
    correct_masks = [np.arange(TEST_IMAGE_COUNT) < count for count in correct_counts]
    accuracies = [100 * mask.mean() for mask in correct_masks]
    return {
        "series": series,
        "top1": np.mean(accuracies),
        "seeds": len(correct_counts),
        "scored_on": TEST_IMAGE_COUNT,
        "spread": {"top1": np.std(accuracies, ddof=1)} if len(correct_counts) > 1 else {},
        "hits": [{"top1": np.packbits(mask).tobytes().hex()} for mask in correct_masks],
    }

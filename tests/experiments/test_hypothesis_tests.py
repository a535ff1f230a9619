from types import SimpleNamespace

import numpy as np
import pytest
from helpers.study_rows import TEST_IMAGE_COUNT, create_arm_row

from twinview.experiments.definitions import Hypothesis, match_arms
from twinview.experiments.hypothesis_tests import evaluate_hypothesis

HYPOTHESIS = Hypothesis("a beats b", match_arms("a"), match_arms("b"))


@pytest.mark.parametrize(
    ("first_counts", "second_counts", "expected_outcome"),
    [
        ([1400], [1200], "held"),
        ([1220], [1200], "within noise"),
        ([1000], [1200], "did not hold"),
        ([1220, 1221, 1219], [1200, 1201, 1199], "held"),  # The arms disagree on few images, and the seeds agree.
        ([1220, 1320, 1120], [1200, 1201, 1199], "within noise"),
    ],
)
def test_evaluate_hypothesis_allows_for_noise(first_counts, second_counts, expected_outcome):
    indices = np.arange(TEST_IMAGE_COUNT)
    split = SimpleNamespace(targets=indices % 2, cluster_ids=indices, test_indices=indices, metric="top1")
    rows = [create_arm_row("a", first_counts), create_arm_row("b", second_counts)]
    assert evaluate_hypothesis(HYPOTHESIS, rows, split)["outcome"] == expected_outcome


def test_evaluate_hypothesis_skips_missing_arm():
    assert evaluate_hypothesis(HYPOTHESIS, [create_arm_row("a", [1400])], split=None) is None

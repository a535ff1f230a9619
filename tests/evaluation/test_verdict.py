import pytest

from twinview.evaluation.verdict import PrimaryScores, create_verdict, select_best_baseline
from twinview.metrics.task_scores import METRIC_FORMATS

PRECISION = METRIC_FORMATS["mean_average_precision"]
ERROR = METRIC_FORMATS["mean_absolute_error"]


def create_scores(linear_score, few_shot_score, is_leaked=False):
    return PrimaryScores("model", is_leaked, linear_score, [(few_shot_score, 2)])


@pytest.mark.parametrize(("metric", "sign"), [(PRECISION, 1), (ERROR, -1)])
@pytest.mark.parametrize(
    ("linear_gain", "few_shot_gain", "expected"),
    [(0, 10, "helped"), (0, -10, "worse"), (5, -10, "mixed"), (0.5, 1, "noise")],
)
def test_create_verdict_includes_the_few_shot_curve(metric, sign, linear_gain, few_shot_gain, expected):
    candidates = [create_scores(80 + sign * linear_gain, 50 + sign * few_shot_gain), create_scores(80, 50)]
    verdict = create_verdict(candidates, metric, sign * linear_gain, margin=1, chance=10, is_above_chance=True)
    assert verdict["outcome"] == expected


def test_select_best_baseline_prefers_lowest_error_that_is_not_leaked():
    candidates = [create_scores(1, 1), create_scores(3, 3), create_scores(2, 2), create_scores(0, 0, is_leaked=True)]
    assert select_best_baseline(candidates, ERROR) == 2

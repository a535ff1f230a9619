import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score

from twinview.metrics.ranking import ThresholdCurve, compute_log_odds, predict_with_threshold


@pytest.mark.parametrize("decimal_count", [0, 8])
def test_threshold_curve_matches_scikit_learn_with_and_without_ties(decimal_count):
    rng = np.random.default_rng(0)
    is_positive = rng.random(200) < 0.2
    scores = (rng.standard_normal(200) + is_positive).round(decimal_count)
    curve = ThresholdCurve.from_scores(scores, is_positive)
    assert curve.compute_auroc() == pytest.approx(roc_auc_score(is_positive, scores))
    assert curve.compute_average_precision() == pytest.approx(average_precision_score(is_positive, scores))


def test_find_recall_index_returns_the_highest_sufficient_threshold():
    scores = np.arange(40.0)
    curve = ThresholdCurve.from_scores(scores, scores % 2 == 0)
    index = curve.find_recall_index(0.95)
    assert curve.thresholds[index] == 2
    assert curve.false_positive_rates[index] == 0.95


def test_compute_log_odds_orders_saturated_probabilities():
    logits = torch.tensor([[50.0, 0.0, -torch.inf], [60.0, 0.0, -torch.inf]])
    assert compute_log_odds(logits, 0).tolist() == [50, 60]


def test_predict_with_threshold_falls_back_to_the_most_probable_other_class():
    logits = torch.tensor([[0.3, 0.6, 0.1], [0.1, 0.2, 0.7], [0.5, 0.2, 0.3]]).log()
    assert predict_with_threshold(logits, 0, 0.25).tolist() == [0, 2, 0]
    assert predict_with_threshold(logits, 0, 0.75).tolist() == [1, 2, 2]

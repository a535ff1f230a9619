import numpy as np
import pytest
import torch
from scipy.special import expit, logit, ndtr

from twinview.probes.recall_threshold import RecallTarget, count_required_labels, select_recall_threshold


def create_logits(scores):
    return torch.tensor(np.stack([np.zeros(len(scores)), scores], axis=1))


def select_threshold(positive_scores, recall, weights=None, unlabeled_scores=()):
    """Select a threshold from the log-odds of positives, without labeled negatives."""
    targets = np.ones(len(positive_scores), int)
    weights = np.ones(len(targets)) if weights is None else weights
    logits, unlabeled_logits = map(create_logits, (positive_scores, unlabeled_scores))
    target = RecallTarget("defect", recall)
    return select_recall_threshold(target, ["good", "defect"], logits, targets, weights, unlabeled_logits)


@pytest.mark.parametrize("label_count", [4, 19, 100])
def test_select_recall_threshold_reaches_the_target_in_expectation(label_count):
    rng = np.random.default_rng(0)
    thresholds = [select_threshold(rng.standard_normal(label_count), 0.9)["probability"] for _ in range(300)]
    assert 0.89 < ndtr(-logit(thresholds)).mean() < 0.95


@pytest.mark.parametrize(("recall", "label_count"), [(0.8, 4), (0.9, 9), (0.95, 19), (0.99, 99)])
def test_select_recall_threshold_is_supported_from_the_required_label_count(recall, label_count):
    assert count_required_labels(recall) == label_count
    assert select_threshold(np.linspace(0, 1, label_count), recall)["is_supported"]
    assert not select_threshold(np.linspace(0, 1, label_count - 1), recall)["is_supported"]


@pytest.mark.parametrize("positive_scores", [[], [40.0], [2.0, 2.0], [-40.0, 3.0]])
@pytest.mark.parametrize("recall", [0.95, 1.0])
def test_select_recall_threshold_extrapolates_to_a_valid_probability(positive_scores, recall):
    estimate = select_threshold(np.array(positive_scores), recall)
    assert 0 < np.float32(estimate["probability"]) < 1
    assert not estimate["is_supported"]


def test_select_recall_threshold_is_lowered_by_a_low_score_with_a_large_weight():
    scores = np.array([-2.0, *np.linspace(3, 4, 19)])
    assert logit(select_threshold(scores, 0.8)["probability"]) > 3
    estimate = select_threshold(scores, 0.8, np.array([20.0] + [1.0] * 19))
    assert logit(estimate["probability"]) < -1.99
    assert estimate["effective_positive_labels"] < 5


def test_select_recall_threshold_extrapolates_to_at_most_even_odds():
    assert select_threshold(np.array([5.0, 5.1, 5.2]), 0.95)["probability"] == 0.5


def test_select_recall_threshold_finds_faint_positives_among_unlabeled_images():
    rng = np.random.default_rng(0)
    unlabeled_scores = rng.normal(-3, 2, 5000)
    is_positive = rng.random(5000) < expit(unlabeled_scores)
    labeled_scores = np.linspace(4, 5, 14)
    labeled_threshold = logit(select_threshold(labeled_scores, 0.95)["probability"])
    assert np.mean(unlabeled_scores[is_positive] >= labeled_threshold) < 0.5
    threshold = logit(select_threshold(labeled_scores, 0.95, unlabeled_scores=unlabeled_scores)["probability"])
    assert np.mean(unlabeled_scores[is_positive] >= threshold) == pytest.approx(0.95, abs=0.02)

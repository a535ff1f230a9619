import numpy as np
import pytest
import torch

from twinview.metrics.per_class import compute_classification_scores


def score_predictions(predictions, targets, classes):
    logits = torch.eye(len(classes))[predictions]
    return compute_classification_scores(logits, np.array(targets), np.arange(len(targets)), classes)


def test_classification_scores_put_a_majority_predictor_at_chance():
    scores = score_predictions([0] * 100, [0] * 90 + [1] * 10, ["good", "defect"])
    assert scores["top1"] == 90
    assert scores["metric"] == "mean_per_class"
    assert not scores["above_chance"]


def test_classification_scores_leave_undefined_ratios_empty():
    scores = score_predictions([0, 0, 2], [0, 0, 1], ["cat", "dog", "fox"])
    assert [entry["precision"] for entry in scores["per_class"]] == [100, None, 0]
    assert [entry["recall"] for entry in scores["per_class"]] == [100, 0, None]


def test_classification_scores_use_uniform_guessing_for_a_single_class():
    scores = score_predictions([0] * 20, [0] * 20, ["cat", "dog", "fox", "owl"])
    assert scores["chance"] == pytest.approx(25)
    assert scores["above_chance"]

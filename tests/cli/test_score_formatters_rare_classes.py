import numpy as np
import torch
from helpers.gaussian_blobs import create_gaussian_blobs

from twinview.cli.formatters.scores import format_agreement, format_estimate
from twinview.metrics.per_class import compute_classification_scores
from twinview.probes.calibrated_probe import fit_calibrated_probe


def test_format_estimate_shows_only_bounds_if_a_recall_is_unknown():
    features, targets = create_gaussian_blobs([30, 1], std=0.3)
    _, estimate = fit_calibrated_probe(features, targets, np.arange(31), ["common", "rare"], features[:0])
    headline, _, first_row, *_ = format_estimate(estimate, False)
    assert headline.startswith("Balanced accuracy is between")
    assert first_row.split() == ["rare", "1", "unknown"]


def test_format_agreement_shows_a_student_that_misses_the_rare_class():
    teacher_classes = np.array([0] * 90 + [1] * 10)
    student_logits = torch.eye(2)[[0] * 100]
    scores = compute_classification_scores(student_logits, teacher_classes, np.arange(100), ["good", "defect"])
    headline, _, first_row, *_ = format_agreement(scores)
    assert headline.startswith("Balanced agreement with the teacher is 50.0%")
    assert first_row.split() == ["defect", "10", "0.0%", "(0.0", "to", "27.8)"]

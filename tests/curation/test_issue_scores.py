import numpy as np
import pytest
import torch
from helpers.gaussian_blobs import create_gaussian_blobs

from twinview.curation.issue_scores import KnnOutlierDetector, compute_label_error_scores, compute_outlier_scores

FLIPPED_COUNT = 15


@pytest.fixture(scope="module")
def flipped_label_result():
    """Score 300 samples, the first `FLIPPED_COUNT` of which have a wrong label."""
    features, true_targets = create_gaussian_blobs([100] * 3, std=1.5)
    noisy_targets = true_targets.copy()
    noisy_targets[:FLIPPED_COUNT] = (true_targets[:FLIPPED_COUNT] + 1) % 3
    scores, alternative_classes = compute_label_error_scores(features, torch.from_numpy(noisy_targets), 3)
    return scores.numpy(), alternative_classes.numpy(), true_targets


def test_label_error_scores_exceed_one_half_for_flipped_labels(flipped_label_result):
    scores, _, _ = flipped_label_result
    assert scores[:FLIPPED_COUNT].min() > 0.5


def test_label_error_scores_stay_below_one_half_for_correct_labels(flipped_label_result):
    scores, _, _ = flipped_label_result
    assert np.mean(scores[FLIPPED_COUNT:] < 0.5) > 0.98


def test_label_error_scores_suggest_the_true_class(flipped_label_result):
    _, alternative_classes, true_targets = flipped_label_result
    assert alternative_classes[:FLIPPED_COUNT].tolist() == true_targets[:FLIPPED_COUNT].tolist()


def test_label_error_scores_do_not_memorize_random_labels():
    # With more dimensions than samples, a classifier that was trained on a label would always confirm it.
    features = torch.randn(90, 400, generator=torch.Generator().manual_seed(0))
    scores, _ = compute_label_error_scores(features, torch.arange(90) % 3, 3)
    assert scores.mean() == pytest.approx(2 / 3, abs=0.1)


def test_outlier_scores_rank_a_tight_group_of_outliers_first():
    inliers, _ = create_gaussian_blobs([250] * 4)
    outliers, _ = create_gaussian_blobs([0] * 7 + [12], std=0.2)
    features = torch.cat([inliers, 1.5 * outliers])
    scores = compute_outlier_scores(KnnOutlierDetector(features).compute_distances(features))
    assert scores[len(inliers) :].min() > scores[: len(inliers)].max()

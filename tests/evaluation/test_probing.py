import torch
from helpers.probe_data import create_correlated_features, create_random_split

from twinview.evaluation.probing import compute_few_shot_curve, compute_linear_probe_logits


def test_linear_probe_is_not_tuned_on_test_images():
    features, targets = create_correlated_features(400)
    split = create_random_split(targets)
    expected = compute_linear_probe_logits(features, split)[0]
    features[split.test_indices[1:]] = 1e3
    split.targets[split.test_indices] = 0
    torch.testing.assert_close(compute_linear_probe_logits(features, split)[0], expected)


def test_few_shot_curve_stops_at_the_median_class_size():
    features, targets = create_correlated_features(200)
    curve = compute_few_shot_curve(features, create_random_split(targets), seed=0)
    assert [point["per_class"] for point in curve] == [1, 10]

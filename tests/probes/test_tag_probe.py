import numpy as np
import torch
from helpers.tag_and_value_data import create_latent_features

from twinview.metrics.tags import compute_mean_average_precision, compute_tag_calibration_error
from twinview.probes.selection_bias import SampleDesign
from twinview.probes.tag_probe import fit_tag_probe
from twinview.probes.task_estimates import estimate_tag_scores

LABEL_COUNT = 60
TAGS = ["common", "frequent", "uncommon", "rare"]
DESIGN = SampleDesign(np.arange(LABEL_COUNT), np.ones(LABEL_COUNT, bool), None)


def fit_and_estimate(features, tags):
    unlabeled = features[LABEL_COUNT:]
    fit = fit_tag_probe(features[:LABEL_COUNT], tags[:LABEL_COUNT], DESIGN.cluster_ids, unlabeled)
    return fit.probe(unlabeled).sigmoid().numpy(), estimate_tag_scores(fit, TAGS, tags[:LABEL_COUNT], DESIGN, unlabeled)


def test_tag_probe_is_calibrated_and_its_estimate_covers_the_true_score():
    calibration_errors = []
    covered_count = 0
    for seed in range(10):
        features, factors = create_latent_features(2000, seed)
        tags = factors > [-0.5, 0, 0.8, 1.4]
        probabilities, estimate = fit_and_estimate(features, tags)
        calibration_errors.append(compute_tag_calibration_error(probabilities, tags[LABEL_COUNT:]))
        lower, upper = estimate["mean_average_precision_interval"]
        covered_count += lower < compute_mean_average_precision(probabilities, tags[LABEL_COUNT:]) < upper
    assert covered_count >= 9
    assert np.mean(calibration_errors) < 0.06


def test_tag_probe_predicts_the_frequency_of_random_tags():
    features, _ = create_latent_features(1000, seed=0)
    probabilities, estimate = fit_and_estimate(features, np.random.default_rng(1).random((1000, 4)) < 0.3)
    assert np.abs(probabilities - 0.3).mean() < 0.12
    assert not estimate["above_chance"]


def test_tag_probe_handles_constant_tags_and_a_single_positive():
    features, factors = create_latent_features(500, seed=0)
    tags = np.zeros((500, 4), bool)
    tags[:, 1] = True
    tags[factors[:LABEL_COUNT, 2].argmax(), 2] = True
    tags[:, 3] = factors[:, 3] > 0
    probabilities, estimate = fit_and_estimate(features, tags)
    np.testing.assert_allclose(probabilities[:, :2], np.tile([0.5 / 61, 60.5 / 61], (440, 1)), atol=1e-3)
    assert np.corrcoef(torch.tensor(probabilities[:, 2]).logit(), factors[LABEL_COUNT:, 2])[0, 1] > 0.3
    assert [entry["average_precision"] is None for entry in estimate["per_tag"]] == [True, True, False, False]

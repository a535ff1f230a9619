import numpy as np
import pytest
import torch
from helpers.encoders import create_encoder
from helpers.tag_and_value_data import create_latent_features
from sklearn.linear_model import Ridge

from twinview.models.config import AnomalyConfig
from twinview.probes import bayesian_ridge
from twinview.probes.bayesian_ridge import fit_bayesian_ridge
from twinview.probes.embedding_layout import EmbeddingLayout


@pytest.mark.parametrize("sample_count", [20, 100], ids=["dual", "primal"])
def test_bayesian_ridge_matches_average_of_scikit_learn_fits(sample_count):
    features, factors = create_latent_features(sample_count, seed=0)
    points = ((features - features.mean(0)) / features.std(0, correction=0)).double().numpy() / features.shape[1] ** 0.5
    targets = factors[:, 0] - factors[:, 0].mean()
    predictions = []
    log_posteriors = []
    for penalty in bayesian_ridge.PENALTY_GRID.tolist():
        covariance = points @ points.T / penalty + np.eye(sample_count)
        squared_norm = targets @ np.linalg.solve(covariance, targets)
        prior_distance = np.log(penalty / bayesian_ridge.PRIOR_PENALTY) / bayesian_ridge.PRIOR_PENALTY_LOG_STD
        log_posteriors.append(
            -(np.linalg.slogdet(covariance)[1] + (sample_count - 1) * np.log(squared_norm) + prior_distance**2) / 2
        )
        predictions.append(Ridge(penalty).fit(points, factors[:, 0]).predict(points))
    expected = torch.tensor(log_posteriors).softmax(0).numpy() @ predictions
    fit = fit_bayesian_ridge(features, torch.from_numpy(factors[:, :1]), np.arange(sample_count), features[:0], None)
    np.testing.assert_allclose(fit.probe(features)[:, 0], expected, atol=1e-3)


def test_bayesian_ridge_holds_out_whole_clusters():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(20, 64, generator=generator).repeat(3, 1)
    targets = torch.randn(20, 1, generator=generator).repeat(3, 1)

    def compute_error(cluster_ids):
        return (fit_bayesian_ridge(features, targets, cluster_ids, features[:0], None).held_out_outputs - targets).std()

    assert compute_error(np.arange(60) % 20) > 0.8 * targets.std() > 2 * compute_error(np.arange(60))


@pytest.mark.parametrize("sample_count", [30, 300])
def test_bayesian_ridge_finds_an_informative_part_behind_a_rotation(sample_count):
    generator = torch.Generator().manual_seed(0)
    parts = torch.randn(sample_count + 200, 402, generator=generator)
    rotation = torch.linalg.qr(torch.randn(402, 402, generator=generator)).Q
    features = parts @ rotation
    targets = parts[:, :1]

    def compute_error(layout):
        fit = fit_bayesian_ridge(features[200:], targets[200:], np.arange(sample_count), features[:200], layout)
        return (fit.probe(features[:200]) - targets[:200]).std()

    assert compute_error(EmbeddingLayout(rotation, [2, 400], [])) < compute_error(None) / 3


def test_embedding_layout_has_a_region_token_only_for_tags_and_values():
    fields = {"has_adapter": True, "anomaly": AnomalyConfig(32, 32, memory_size=0), "classes": ["a", "b"]}
    classifier = create_encoder(**fields)
    tagger = create_encoder(**fields, task="multi-label")
    token_dim = classifier.patch_summary_dim - 1
    assert EmbeddingLayout.from_model(classifier).other_dims == [1, token_dim]
    assert EmbeddingLayout.from_model(tagger).other_dims == [1, token_dim, token_dim]
    assert tagger.encode(torch.rand(2, 3, 32, 32)).shape[1] == sum(EmbeddingLayout.from_model(tagger).part_dims)

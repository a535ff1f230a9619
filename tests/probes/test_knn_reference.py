import numpy as np
from helpers.probe_data import create_correlated_features
from sklearn.neighbors import KNeighborsClassifier

from twinview.probes.knn import compute_knn_votes


def test_knn_votes_match_scikit_learn():
    features, targets = create_correlated_features(500)
    reference = KNeighborsClassifier(15, weights=lambda distance: np.exp(-distance / 0.1), metric="cosine")
    reference.fit(features[:400], targets[:400])
    votes = compute_knn_votes(features[:400], targets[:400], 4, features[400:], k=15)
    np.testing.assert_allclose(votes / votes.sum(1, keepdim=True), reference.predict_proba(features[400:]), atol=1e-4)

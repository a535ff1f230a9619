"""The mean cosine similarity against the full similarity matrix."""

import pytest
import torch
from torch.nn import functional as F

from twinview.ops.cosine import compute_mean_cosine_similarity


def test_compute_mean_cosine_similarity_matches_pairwise_mean():
    features = torch.randn(30, 8, generator=torch.Generator().manual_seed(0)) + 0.5
    expected = F.cosine_similarity(features[:, None], features[None], dim=2).mean().item()
    assert compute_mean_cosine_similarity(features) == pytest.approx(expected, abs=1e-6)

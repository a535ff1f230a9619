import pytest
import torch
from torch.nn import functional as F

from twinview.models.adapter import Adapter

LAYER_DIMS = [8, 10, 20]  # The backbone's output comes first, then its intermediate layers.


@pytest.fixture(scope="module")
def backbone_features():
    return torch.randn(600, sum(LAYER_DIMS), generator=torch.Generator().manual_seed(0)) + 1


@pytest.fixture(scope="module")
def embeddings(backbone_features):
    adapter = Adapter(LAYER_DIMS).eval()
    adapter.init_buffers(backbone_features, seed=0)
    with torch.no_grad():
        return adapter(backbone_features)


def test_adapter_output_linearly_determines_backbone_output(backbone_features, embeddings):
    backbone_output = backbone_features[:, : LAYER_DIMS[0]]
    expected = F.normalize(backbone_output - backbone_output.mean(dim=0))
    reconstruction = embeddings @ torch.linalg.lstsq(embeddings, expected, driver="gelsd").solution
    torch.testing.assert_close(reconstruction, expected, atol=1e-3, rtol=0)


def test_adapter_output_dimensions_have_similar_variance(embeddings):
    std = embeddings.std(dim=0)
    assert std.max() < 3 * std.min()

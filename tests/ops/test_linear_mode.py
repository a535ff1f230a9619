import pytest
import torch
from torch import nn

from twinview.ops.linear_mode import OneDNNLinearMode


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("token_count", [2, 200], ids=["small product", "large product"])
def test_onednn_linear_mode_matches_linear(has_bias, token_count):
    torch.manual_seed(0)
    layer = nn.Linear(128, 256, bias=has_bias)
    inputs = torch.randn(3, token_count, 128)
    with torch.no_grad(), OneDNNLinearMode():
        actual = layer(inputs)
    torch.testing.assert_close(actual, layer(inputs).detach(), atol=1e-5, rtol=1e-4)

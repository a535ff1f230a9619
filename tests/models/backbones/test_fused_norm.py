"""The Triton kernels against eager PyTorch."""

import pytest
import torch
from helpers.processes import create_environment, run_helper_module

pytest.importorskip("triton")

from helpers.fused_norm_check import assert_fused_matches_eager


def test_fused_kernels_match_eager_in_interpreter():
    # Triton reads the variable on import, so the check needs its own process.
    run_helper_module("fused_norm_check", environment=create_environment() | {"TRITON_INTERPRET": "1"})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(("width", "image_count", "image_size"), [(0.1, 3, 8), (1.25, 37, 20), (2, 256, 40)])
def test_fused_kernels_match_eager_on_cuda(width, image_count, image_size):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_fused_matches_eager("cuda", width, image_count, image_size)

"""The default backbone."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from twinview.config.schema import ArchitectureConfig
from twinview.models.backbones.compact import CompactBuilder, CompactNet

BUILDER = CompactBuilder("compact")


def test_init_weights_from_data_whitens_patches():
    backbone = CompactNet(3, BUILDER.create_arguments(ArchitectureConfig(), 16))
    correlated_images = torch.randn(200, 1, 17, 17) + 0.5 * torch.randn(200, 3, 17, 17)
    BUILDER.init_weights_from_data(backbone, correlated_images, seed=0)
    outputs = F.conv2d(correlated_images, backbone.conv_stem.conv.weight[:16], stride=2)
    torch.testing.assert_close(outputs.transpose(0, 1).flatten(1).cov(), torch.eye(16), atol=0.05, rtol=0)


@pytest.mark.parametrize(("width", "depth", "view_size"), [(0.25, 1, 16), (1.5, 4, 21)])
def test_estimate_training_flops_is_three_forward_passes_after_stem(width, depth, view_size):
    backbone = CompactNet(3, BUILDER.create_arguments(ArchitectureConfig(width=width, depth=depth), view_size))
    stem_output = backbone.conv_stem(torch.zeros(1, 3, view_size, view_size))
    with FlopCounterMode(display=False) as counter:
        backbone.blocks(stem_output)
    assert BUILDER.estimate_training_flops(width, depth, view_size) == 3 * counter.get_total_flops()


def test_compact_backbone_embeds_without_importing_timm(pretrained_run_directory, labeled_directory):
    program = "import sys, twinview; twinview.embed(*sys.argv[1:]); print('timm' in sys.modules)"
    command = [sys.executable, "-c", program, pretrained_run_directory, labeled_directory]
    assert subprocess.check_output(command, text=True).strip() == "False"

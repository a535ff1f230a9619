"""Compares the Triton kernels with eager PyTorch. As a script, it runs on the CPU, for Triton's interpreter."""

import copy

import torch
from torch import nn

from twinview.config.schema import ArchitectureConfig
from twinview.models.backbones import fused_norm
from twinview.models.backbones.compact import CompactNet
from twinview.models.backbones.registry import get_backbone_builder


def compute_outputs_and_gradients(network, images):
    """Run one training step, and return the features, the gradients and the running statistics by name."""
    features = network(images)
    loss_weights = torch.arange(features.numel(), device=images.device).cos().view(features.shape)
    (features * loss_weights).sum().backward()
    gradients = {name: weight.grad for name, weight in network.named_parameters() if weight.requires_grad}
    return {"features": features, **gradients, **dict(network.named_buffers())}


def assert_fused_matches_eager(device, width, image_count, image_size):
    """Compare a compact backbone on the fused kernels with an eager float64 copy."""
    torch.manual_seed(0)
    layout = get_backbone_builder("compact").create_arguments(ArchitectureConfig(width=width, depth=2), image_size)
    fused = CompactNet(3, layout).to(device, memory_format=torch.channels_last)
    for module in fused.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.uniform_(module.bias, -0.5, 0.5)
    eager = copy.deepcopy(fused).double()
    images = torch.randn(image_count, 3, image_size, image_size, device=device) + 0.5
    expected_tensors = compute_outputs_and_gradients(eager, images.double())
    with fused.use_fused_kernels():
        actual_tensors = compute_outputs_and_gradients(fused, images.contiguous(memory_format=torch.channels_last))
    for name, expected in expected_tensors.items():
        assert (actual_tensors[name].double() - expected).norm() <= 2e-3 * expected.double().norm(), name


if __name__ == "__main__":
    fused_norm.REDUCTION_PROGRAM_COUNT = 2  # Makes each program loop over several tiles.
    assert_fused_matches_eager("cpu", width=0.04, image_count=5, image_size=14)

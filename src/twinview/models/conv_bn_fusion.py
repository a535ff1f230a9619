"""Fusion of batch norm into the preceding convolution, which saves inference one pass over each feature map."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

# A correct fusion changes the output by float32 rounding only, which stays below this relative error.
MAX_RELATIVE_ERROR = 1e-4


@torch.no_grad()
def fuse_conv_batch_norm(network: nn.Module, images: Tensor) -> nn.Module:
    """Fuse each batch norm layer that directly follows a convolution.

    Args:
        network: A module in eval mode. It is not modified.
        images: A batch of shape (B, C, H, W), on which the layers are traced and the result is verified.

    Returns:
        A fused copy, or `network` itself if it has no batch norm or fusion would change its output.
    """
    if not any(isinstance(module, nn.BatchNorm2d) for module in network.modules()):
        return network
    fused = copy.deepcopy(network)
    conv_by_norm_name, expected = _trace_conv_norm_pairs(fused, images)
    for norm_name, conv in conv_by_norm_name.items():
        norm: Any = fused.get_submodule(norm_name)
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        fused.set_submodule(norm_name, nn.Sequential(*norm.children()))  # timm's norm layers contain their activation.
    # The output changes if another layer also reads the output of a fused convolution.
    is_equivalent = (fused(images) - expected).norm() <= MAX_RELATIVE_ERROR * expected.norm()
    return fused if is_equivalent else network


def _trace_conv_norm_pairs(network: nn.Module, images: Tensor) -> tuple[dict[str, nn.Conv2d], Tensor]:
    """Return the convolution that feeds each batch norm layer, by that layer's name, and the network's output."""
    module_names = {module: name for name, module in network.named_modules()}
    conv_by_norm_name: dict[str, nn.Conv2d] = {}
    last_conv: nn.Conv2d | None = None
    last_conv_output: Tensor | None = None

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        nonlocal last_conv, last_conv_output
        if type(module) is nn.Conv2d:  # A subclass may transform its weights in `forward`.
            last_conv = module
            last_conv_output = output
        elif isinstance(module, nn.BatchNorm2d) and module.track_running_stats and inputs[0] is last_conv_output:
            assert last_conv is not None
            conv_by_norm_name[module_names[module]] = last_conv

    with ExitStack() as hooks:
        for module in module_names:
            hooks.enter_context(module.register_forward_hook(record_call))
        return conv_by_norm_name, network(images)

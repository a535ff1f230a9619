"""A workaround for a crash in oneDNN, the library behind torch's CPU convolutions."""

import torch
from torch import Tensor, nn

AVX2_VECTOR_LENGTH = 8  # The number of float32 values in one 256-bit register.


def guard_strided_pointwise_convolutions(network: nn.Module) -> None:
    """Make strided 1x1 convolutions with few input channels train in the contiguous memory format.

    With AVX2 and fewer input channels than one vector holds, the channels-last backward pass of such a convolution
    writes out of bounds (torch 2.16).

    Args:
        network: A module. Each affected convolution in it gets a forward pre-hook.
    """
    for module in network.modules():
        if not isinstance(module, nn.Conv2d):
            continue
        if module.kernel_size == (1, 1) and max(module.stride) > 1 and module.in_channels < AVX2_VECTOR_LENGTH:
            module.register_forward_pre_hook(_make_operands_contiguous)


def _make_operands_contiguous(conv: nn.Conv2d, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if not (inputs and inputs[0].is_cpu and torch.is_grad_enabled()):
        return inputs
    # torch selects the layout from the strides of either operand. `contiguous` would keep those of size-1 dimensions.
    conv.weight.data = conv.weight.data.flatten().view(conv.weight.shape)
    return inputs[0].clone(memory_format=torch.contiguous_format), *inputs[1:]

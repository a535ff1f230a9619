"""Momentum buffers for optimizers that update a whole parameter group with `torch._foreach` operations."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def get_group_tensors(optimizer: Optimizer, group: dict[str, Any]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """Collect the tensors that one update reads, creating missing momentum buffers as zeros.

    Args:
        optimizer: Holds each buffer in its state under the key "momentum".
        group: One of the optimizer's parameter groups.

    Returns:
        The parameters that have a gradient, their gradients, and their momentum buffers, in the same order.
    """
    parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
    for parameter in parameters:
        if "momentum" not in optimizer.state[parameter]:
            optimizer.state[parameter]["momentum"] = torch.zeros_like(parameter)
    gradients = [parameter.grad for parameter in parameters]
    momentum_buffers = [optimizer.state[parameter]["momentum"] for parameter in parameters]
    return parameters, gradients, momentum_buffers

"""Layer-wise adaptive rate scaling (LARS)."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from twinview.optim.momentum import get_group_tensors


class LARS(Optimizer):
    """LARS as the SimCLR authors implement it.

    Weight decay is added to the gradient before its norm is taken, and the learning rate is applied before momentum.
    A parameter group with `use_trust_ratio=False` gets SGD with momentum.

    Args:
        params: Parameters or parameter groups.
        lr: The learning rate. A captured CUDA graph sees it change only if it is a tensor on the device.
        momentum: Decay factor of the momentum buffer.
        weight_decay: L2 penalty coefficient.
        trust_coefficient: Norm of a layer's update relative to the norm of its weights, at `lr=1`.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor,
        momentum: float = 0.9,
        weight_decay: float = 0,
        trust_coefficient: float = 1e-3,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "trust_coefficient": trust_coefficient,
            "use_trust_ratio": True,
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient.

        Args:
            closure: Not supported.
        """
        for group in self.param_groups:
            parameters, gradients, momentum_buffers = get_group_tensors(self, group)
            if not parameters:
                continue
            updates = torch._foreach_add(gradients, parameters, alpha=group["weight_decay"])
            if group["use_trust_ratio"]:
                parameter_norms = torch.stack(torch._foreach_norm(parameters))
                update_norms = torch.stack(torch._foreach_norm(updates))
                is_defined = (parameter_norms > 0) & (update_norms > 0)
                trust_ratios = torch.where(is_defined, group["trust_coefficient"] * parameter_norms / update_norms, 1)
                torch._foreach_mul_(updates, (trust_ratios * group["lr"]).unbind())
            else:
                torch._foreach_mul_(updates, group["lr"])
            torch._foreach_mul_(momentum_buffers, group["momentum"])
            torch._foreach_add_(momentum_buffers, updates)
            torch._foreach_sub_(parameters, momentum_buffers)

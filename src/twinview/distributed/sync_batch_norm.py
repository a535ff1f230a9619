"""Batch normalization with the statistics of all processes. Unlike `nn.SyncBatchNorm`, it also runs on the CPU."""

from typing import Any, override

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from twinview.distributed.collectives import sum_across_processes
from twinview.ops.linalg import promote_to_float32


class SyncBatchNormMode(TorchFunctionMode):
    """Synchronizes every call of `F.batch_norm` within its context.

    It intercepts the function instead of replacing modules, so it covers timm's fused layers and renames no parameter.
    """

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        implementation = _apply_sync_batch_norm if func is F.batch_norm else func
        return implementation(*args, **(kwargs or {}))


def _apply_sync_batch_norm(
    inputs: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Apply `F.batch_norm`, whose signature this repeats, to the batch that all processes hold together."""
    if not training:
        return F.batch_norm(inputs, running_mean, running_var, weight, bias, False, momentum, eps)
    with torch.no_grad():
        count, mean, variance = _compute_global_statistics(inputs)
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(variance * count / (count - 1), momentum)
    if weight is None:
        weight = torch.ones_like(mean)
    if bias is None:
        bias = torch.zeros_like(mean)
    outputs: Tensor = _SyncBatchNormFunction.apply(inputs, weight, bias, mean, variance, count, eps)
    return outputs


def _compute_global_statistics(inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the element count, mean and biased variance of each channel over all processes, each of shape (C,)."""
    local_variance, local_mean = torch.var_mean(promote_to_float32(inputs), _get_reduced_dims(inputs), correction=0)
    # The squared mean is added here and subtracted below, and float64 avoids catastrophic cancellation.
    moments = torch.stack([torch.ones_like(local_mean), local_mean, local_variance]).double()
    moments[2] += moments[1] ** 2
    local_count = inputs.numel() // inputs.shape[1]
    count, total, sum_of_squares = sum_across_processes(moments * local_count)
    mean = total / count
    variance = (sum_of_squares / count - mean**2).clamp(min=0)
    return count.to(local_mean.dtype), mean.to(local_mean.dtype), variance.to(local_mean.dtype)


def _get_reduced_dims(inputs: Tensor) -> tuple[int, ...]:
    """Return every dimension of (B, C, ...) but the channel dimension."""
    return (0, *range(2, inputs.ndim))


class _SyncBatchNormFunction(torch.autograd.Function):
    """Normalization by global statistics. The input is the only large tensor that it saves for the backward pass."""

    @staticmethod
    @override
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        count: Tensor,
        eps: float,
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight, mean, (variance + eps).rsqrt(), count)
        return F.batch_norm(inputs, mean, variance, weight, bias, False, 0, eps)

    @staticmethod
    @override
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, mean, inverse_std, count = ctx.saved_tensors
        reduced_dims = _get_reduced_dims(inputs)
        channel_shape = (-1,) + (1,) * (inputs.ndim - 2)
        normalized = (inputs - mean.view(channel_shape)).mul_(inverse_std.view(channel_shape))
        weight_gradient = (normalized * output_gradient).sum(reduced_dims)
        bias_gradient = output_gradient.sum(reduced_dims, dtype=normalized.dtype)
        mean_projection, mean_gradient = sum_across_processes(torch.stack([weight_gradient, bias_gradient])) / count
        # The input gradient is computed in the memory of `normalized`.
        input_gradient = normalized.mul_(-mean_projection.view(channel_shape)).add_(output_gradient)
        input_gradient.sub_(mean_gradient.view(channel_shape)).mul_((weight * inverse_std).view(channel_shape))
        # The parameter gradients stay local, since the training step sums those of all parameters.
        return input_gradient.to(inputs.dtype), weight_gradient, bias_gradient, None, None, None, None

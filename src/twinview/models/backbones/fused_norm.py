"""Training-mode batch norm, activation and residual sum in four Triton kernels.

Eager PyTorch makes about twice as many passes over each feature map. By a count of bytes and operations, not a
measurement, those passes take longer on an H100 than the compact encoder's convolutions. `torch.compile` fuses them
too, but its compilation would use much of a short run. These kernels take their shapes at run time, so one compilation
serves every layer and view size.

The kernels read a channels-last map (B, C, H, W) as a matrix of B·H·W rows and C columns. The reductions use no atomic
operations, so results are deterministic.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

# The block of the matrix that one program processes at a time. 64 half-precision channels fill a 128-byte cache line.
TILE_ROWS = tl.constexpr(32)
TILE_CHANNELS = tl.constexpr(64)
# Triton's default number of warps in a thread block.
WARP_COUNT = 4
# Eight thread blocks for each of an H100's 132 multiprocessors. More would only enlarge the partial sums. Not tuned.
REDUCTION_PROGRAM_COUNT = 1056
# Triton would otherwise compile a variant for each of these that equals 1 or is a multiple of 16.
RUN_TIME_ARGUMENTS = ["row_count", "is_silu", "has_residual", "rows_per_gradient"]


@triton.jit
def _load_tile(pointer, rows, channels, channel_count, mask):
    offsets = rows.to(tl.int64)[:, None] * channel_count + channels[None, :]
    return tl.load(pointer + offsets, mask, other=0.0).to(tl.float32)


@triton.jit
def _store_tile(pointer, values, rows, channels, channel_count, mask):
    tl.store(pointer + rows.to(tl.int64)[:, None] * channel_count + channels[None, :], values, mask)


@triton.jit
def _get_tile_indices(row_tile, channel_tile, row_count, channel_count):
    """Return the row indices and the channel indices of a tile, and the mask of its in-bounds elements."""
    rows = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    channels = channel_tile * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    return rows, channels, (rows < row_count)[:, None] & (channels < channel_count)[None, :]


@triton.jit
def _load_channels(pointer, channels, channel_count):
    return tl.load(pointer + channels, channels < channel_count, other=0.0)[None, :]


@triton.jit
def _load_statistics(moments, channels, row_count, channel_count):
    """Compute the mean and the biased variance from `moments`, the sums and sums of squares of shape (2, C)."""
    mean = _load_channels(moments, channels, channel_count) * (1.0 / row_count)
    mean_square = _load_channels(moments + channel_count, channels, channel_count) * (1.0 / row_count)
    return mean, tl.maximum(mean_square - mean * mean, 0.0)


@triton.jit
def _store_partial_sums(partial_sums, first_tile, second_tile, channels, channel_count):
    """Store the column sums of two tiles in this program's slot of `partial_sums`, of shape (programs, 2, C)."""
    pointer = partial_sums + 2 * tl.program_id(1) * channel_count + channels
    tl.store(pointer, tl.sum(first_tile, 0), channels < channel_count)
    tl.store(pointer + channel_count, tl.sum(second_tile, 0), channels < channel_count)


@triton.jit
def _compute_gate(preactivation, is_silu):
    """Compute gate(x). ReLU and SiLU are both x·gate(x), with derivative gate·(1 + x·(1 - gate))."""
    gate = (preactivation > 0).to(tl.float32)
    if is_silu:
        gate = tl.sigmoid(preactivation)
    return gate


@triton.jit
def _backpropagate_activation(gradient, preactivation, is_silu):
    gate = _compute_gate(preactivation, is_silu)
    return gradient * gate * (1 + preactivation * (1 - gate))


@triton.jit(do_not_specialize=RUN_TIME_ARGUMENTS)
def _sum_moments(inputs, partial_sums, row_count, channel_count):
    """Accumulate the partial sums and sums of squares of each channel."""
    channels = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    total = tl.zeros((TILE_ROWS, TILE_CHANNELS), tl.float32)
    total_square = tl.zeros((TILE_ROWS, TILE_CHANNELS), tl.float32)
    tile_count = tl.cdiv(row_count, TILE_ROWS)
    for tile in range(tl.program_id(1), tile_count, tl.num_programs(1)):
        # Last rows first: the previous kernel left those in the L2 cache, and the next one starts at the first rows.
        rows, _, mask = _get_tile_indices(tile_count - 1 - tile, tl.program_id(0), row_count, channel_count)
        values = _load_tile(inputs, rows, channels, channel_count, mask)
        total += values
        total_square += values * values
    _store_partial_sums(partial_sums, total, total_square, channels, channel_count)


@triton.jit(do_not_specialize=RUN_TIME_ARGUMENTS)
def _normalize_and_activate(
    inputs, residual, outputs, moments, weight, bias, running_mean, running_var,
    row_count, channel_count, momentum, eps, is_silu, has_residual,
):  # fmt: skip
    """Compute one tile of the output. The programs of the first row tile also update the running statistics."""
    channel_tile_count = tl.cdiv(channel_count, TILE_CHANNELS)
    row_tile = tl.program_id(0) // channel_tile_count
    channel_tile = tl.program_id(0) % channel_tile_count
    rows, channels, mask = _get_tile_indices(row_tile, channel_tile, row_count, channel_count)
    values = _load_tile(inputs, rows, channels, channel_count, mask)
    shortcut = _load_tile(residual, rows, channels, channel_count, mask & (rows < row_count * has_residual)[:, None])
    mean, variance = _load_statistics(moments, channels, row_count, channel_count)
    scale = _load_channels(weight, channels, channel_count) * tl.rsqrt(variance + eps)
    preactivation = (values - mean) * scale + _load_channels(bias, channels, channel_count)
    activation = preactivation * _compute_gate(preactivation, is_silu)
    _store_tile(outputs, activation + shortcut, rows, channels, channel_count, mask)
    if row_tile == 0:
        is_channel = (channels < channel_count)[None, :]
        unbiased_variance = variance * row_count / (row_count - 1)
        old_mean = _load_channels(running_mean, channels, channel_count)
        old_variance = _load_channels(running_var, channels, channel_count)
        tl.debug_barrier()  # Several warps hold each channel, and all must read it before one writes it.
        tl.store(running_mean + channels[None, :], old_mean + momentum * (mean - old_mean), is_channel)
        new_variance = old_variance + momentum * (unbiased_variance - old_variance)
        tl.store(running_var + channels[None, :], new_variance, is_channel)


@triton.jit(do_not_specialize=RUN_TIME_ARGUMENTS)
def _sum_parameter_gradients(
    inputs, output_gradient, partial_sums, moments, weight, bias,
    row_count, channel_count, eps, is_silu, rows_per_gradient,
):  # fmt: skip
    """Accumulate the partial gradients of the batch norm weight and bias."""
    channels = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    mean, variance = _load_statistics(moments, channels, row_count, channel_count)
    inverse_std = tl.rsqrt(variance + eps)
    scale = _load_channels(weight, channels, channel_count)
    shift = _load_channels(bias, channels, channel_count)
    weight_gradient = tl.zeros((TILE_ROWS, TILE_CHANNELS), tl.float32)
    bias_gradient = tl.zeros((TILE_ROWS, TILE_CHANNELS), tl.float32)
    tile_count = tl.cdiv(row_count, TILE_ROWS)
    for tile in range(tl.program_id(1), tile_count, tl.num_programs(1)):
        rows, _, mask = _get_tile_indices(tile_count - 1 - tile, tl.program_id(0), row_count, channel_count)
        normalized = (_load_tile(inputs, rows, channels, channel_count, mask) - mean) * inverse_std
        gradient = _load_tile(output_gradient, rows // rows_per_gradient, channels, channel_count, mask)
        gradient = _backpropagate_activation(gradient, normalized * scale + shift, is_silu)
        weight_gradient += gradient * normalized
        bias_gradient += gradient
    _store_partial_sums(partial_sums, weight_gradient, bias_gradient, channels, channel_count)


@triton.jit(do_not_specialize=RUN_TIME_ARGUMENTS)
def _compute_input_gradient(
    inputs, output_gradient, input_gradient, parameter_gradients, moments, weight, bias,
    row_count, channel_count, eps, is_silu, rows_per_gradient,
):  # fmt: skip
    """Compute one tile of the input gradient, including the terms through the batch mean and variance."""
    channel_tile_count = tl.cdiv(channel_count, TILE_CHANNELS)
    row_tile = tl.program_id(0) // channel_tile_count
    channel_tile = tl.program_id(0) % channel_tile_count
    rows, channels, mask = _get_tile_indices(row_tile, channel_tile, row_count, channel_count)
    values = _load_tile(inputs, rows, channels, channel_count, mask)
    gradient = _load_tile(output_gradient, rows // rows_per_gradient, channels, channel_count, mask)
    mean, variance = _load_statistics(moments, channels, row_count, channel_count)
    inverse_std = tl.rsqrt(variance + eps)
    scale = _load_channels(weight, channels, channel_count)
    normalized = (values - mean) * inverse_std
    preactivation = normalized * scale + _load_channels(bias, channels, channel_count)
    gradient = _backpropagate_activation(gradient, preactivation, is_silu)
    gradient -= normalized * (_load_channels(parameter_gradients, channels, channel_count) * (1.0 / row_count))
    gradient -= _load_channels(parameter_gradients + channel_count, channels, channel_count) * (1.0 / row_count)
    _store_tile(input_gradient, gradient * (scale * inverse_std), rows, channels, channel_count, mask)


class _Tiling:
    """The launch grids for one feature map (B, C, H, W)."""

    def __init__(self, feature_maps: Tensor) -> None:
        channel_count = feature_maps.shape[1]
        row_count = feature_maps.numel() // channel_count
        channel_tile_count = triton.cdiv(channel_count, TILE_CHANNELS.value)
        row_tile_count = triton.cdiv(row_count, TILE_ROWS.value)
        self.shape = (row_count, channel_count)
        self.elementwise_grid = (row_tile_count * channel_tile_count,)
        programs_per_channel_tile = min(row_tile_count, max(1, REDUCTION_PROGRAM_COUNT // channel_tile_count))
        self.reduction_grid = (channel_tile_count, programs_per_channel_tile)
        self.partial_sums_shape = (programs_per_channel_tile, 2, channel_count)


class _FusedNorm(torch.autograd.Function):
    """Launches the kernels of `apply_fused_norm`. It saves only the input for backward, which recomputes the rest."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        norm: nn.BatchNorm2d,
        is_silu: bool,
        pool: bool,
    ) -> Tensor:
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        shortcut = inputs if residual is None else residual.to(inputs).contiguous(memory_format=torch.channels_last)
        tiling = _Tiling(inputs)
        partial_sums = weight.new_empty(tiling.partial_sums_shape)
        _sum_moments[tiling.reduction_grid](inputs, partial_sums, *tiling.shape, num_warps=WARP_COUNT)
        moments = partial_sums.sum(0)  # (2, C)
        outputs = torch.empty_like(inputs)
        _normalize_and_activate[tiling.elementwise_grid](
            *(inputs, shortcut, outputs, moments, weight, bias, norm.running_mean, norm.running_var),
            *(*tiling.shape, norm.momentum, norm.eps, int(is_silu), int(residual is not None)),
            num_warps=WARP_COUNT,
        )
        ctx.save_for_backward(inputs, moments, weight, bias)
        rows_per_gradient = inputs[0, 0].numel() if pool else 1
        ctx.options = (norm.eps, int(is_silu), rows_per_gradient)
        return outputs.permute(0, 2, 3, 1).mean((1, 2), dtype=torch.float32) if pool else outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, moments, weight, bias = ctx.saved_tensors
        if gradient.ndim == 2:  # The kernels broadcast a pooled gradient over the positions, which saves a map.
            gradient = (gradient / inputs[0, 0].numel()).to(inputs).contiguous()
        else:
            gradient = gradient.contiguous(memory_format=torch.channels_last)
        tiling = _Tiling(inputs)
        arguments = (moments, weight, bias, *tiling.shape, *ctx.options)
        partial_sums = weight.new_empty(tiling.partial_sums_shape)
        _sum_parameter_gradients[tiling.reduction_grid](
            inputs, gradient, partial_sums, *arguments, num_warps=WARP_COUNT
        )
        parameter_gradients = partial_sums.sum(0)  # (2, C)
        input_gradient = torch.empty_like(inputs)
        _compute_input_gradient[tiling.elementwise_grid](
            inputs, gradient, input_gradient, parameter_gradients, *arguments, num_warps=WARP_COUNT
        )
        residual_gradient = gradient if ctx.needs_input_grad[3] else None
        return input_gradient, *parameter_gradients, residual_gradient, None, None, None


def apply_fused_norm(
    inputs: Tensor, norm: nn.BatchNorm2d, is_silu: bool, residual: Tensor | None = None, pool: bool = False
) -> Tensor:
    """Compute `activation(norm(inputs)) + residual` with batch statistics, and update the running statistics.

    Args:
        inputs: Feature maps of shape (B, C, H, W).
        norm: A batch norm layer with float32 parameters.
        is_silu: Apply SiLU if true, and ReLU otherwise.
        residual: Maps of the same shape as `inputs`. It cannot be combined with `pool`.
        pool: Average the result over H and W.

    Returns:
        Maps of the shape and dtype of `inputs` or, with `pool`, float32 features of shape (B, C).
    """
    assert norm.num_batches_tracked is not None
    assert residual is None or not pool
    norm.num_batches_tracked.add_(1)
    outputs: Tensor = _FusedNorm.apply(inputs, norm.weight, norm.bias, residual, norm, is_silu, pool)
    return outputs

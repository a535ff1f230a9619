"""Gradient caching: the gradient of a loss over a whole batch, with the activation memory of one chunk."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from twinview.training.training_module import preserve_buffers


def backpropagate_in_chunks[ResultT](
    module: nn.Module,
    forward_chunk: Callable[[int], Tensor],
    backpropagate_loss: Callable[[Tensor], ResultT],
    chunks: Sequence[Tensor],
) -> ResultT:
    """Accumulate gradients in a module's parameters, one chunk of the batch at a time.

    All outputs are first computed without an autograd graph, and the loss is differentiated with respect to them. Each
    chunk is then run again with a graph, and backpropagated with its part of that gradient.

    Args:
        module: The module that `forward_chunk` runs. Its buffers receive the mean of the chunks' updates, once.
        forward_chunk: Maps a chunk's index to the outputs of its samples. It is called twice for each chunk,
            and must give the same result both times.
        backpropagate_loss: Computes the loss from all outputs, of shape (N, D), and calls `backward` on it.
        chunks: The sample indices of each chunk. Together they are a permutation of the N samples.

    Returns:
        The result of `backpropagate_loss`.
    """
    buffers = list(module.buffers())
    buffer_changes = [torch.zeros_like(buffer, dtype=torch.result_type(buffer, 1.0)) for buffer in buffers]
    chunk_outputs = []
    for chunk_index in range(len(chunks)):
        with torch.no_grad(), preserve_buffers(module) as initial_values:
            chunk_outputs.append(forward_chunk(chunk_index))
            for total_change, buffer, initial_value in zip(buffer_changes, buffers, initial_values, strict=True):
                if buffer.dtype != torch.bool:
                    total_change += buffer - initial_value

    outputs = torch.cat(chunk_outputs)[torch.cat(list(chunks)).argsort()].requires_grad_()
    result = backpropagate_loss(outputs)
    assert outputs.grad is not None

    with preserve_buffers(module):
        for chunk_index, sample_indices in enumerate(chunks):
            forward_chunk(chunk_index).backward(outputs.grad[sample_indices])
    for buffer, total_change in zip(buffers, buffer_changes, strict=True):
        buffer += (total_change / len(chunks)).to(buffer.dtype)
    return result

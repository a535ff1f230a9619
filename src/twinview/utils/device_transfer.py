"""Transfers between the host and a device that overlap the device's computation."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache

import numpy as np
import torch
from torch import Tensor

from twinview.utils.typing import Array


@cache
def get_loader_stream(device: torch.device) -> torch.cuda.Stream:
    """Get the CUDA stream on which inputs are transferred and prepared while the network runs.

    Args:
        device: A CUDA device.

    Returns:
        The same stream at every call for that device.
    """
    return torch.cuda.Stream(device)


def allocate_staging_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate a host tensor for asynchronous copies.

    Args:
        shape: Shape of the tensor.
        dtype: Its element type.
        device: The other end of the copies. For a CUDA device the memory is pinned.

    Returns:
        An uninitialized CPU tensor.
    """
    return torch.empty(tuple(shape), dtype=dtype, pin_memory=device.type == "cuda")


def stage_array(array: Array, device: torch.device) -> Tensor:
    """Prepare an array for an asynchronous copy.

    Args:
        array: The values to transfer.
        device: The destination.

    Returns:
        A CPU tensor: a pinned copy if `device` is a CUDA device, and otherwise a view of `array`.
    """
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor
    pinned = allocate_staging_tensor(tensor.shape, tensor.dtype, device)
    np.copyto(pinned.numpy(), array)  # torch's copy would start a second thread pool in each calling thread.
    return pinned


class HostToDeviceTransfer:
    """An asynchronous copy of host tensors to a device. On CUDA, the copy and `transform` run on the loader stream.

    Args:
        tensors: Tensors from `stage_array` or `allocate_staging_tensor`.
        device: The destination.
        transform: A function from the copied tensors to the ones that `wait` returns.
    """

    def __init__(
        self, tensors: Sequence[Tensor], device: torch.device, transform: Callable[..., Sequence[Tensor]] | None = None
    ) -> None:
        self._device = device
        stream = get_loader_stream(device) if device.type == "cuda" else None
        with ExitStack() as stack:
            if stream:
                # A new thread's current device is 0, and restoring its stream would create a CUDA context there.
                stack.enter_context(torch.cuda.device(device))
                stack.enter_context(torch.cuda.stream(stream))
            copies = [tensor.to(device, non_blocking=stream is not None) for tensor in tensors]
            self._tensors = transform(*copies) if transform else copies
        self._event = stream.record_event() if stream else None

    def wait(self) -> Sequence[Tensor]:
        """Return the tensors for use on the current stream. The host does not block."""
        if self._event:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(self._event)
            for tensor in self._tensors:
                tensor.record_stream(stream)
        return self._tensors


class DeviceToHostTransfer:
    """An asynchronous copy of a tensor to the host. On CUDA, the host can queue more work before it waits.

    Args:
        tensor: The source, on any device.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Array:
        """Block until the copy is complete, and return the values."""
        if self._event is None:
            return self._tensor.numpy()
        self._event.synchronize()
        return self._tensor.numpy().copy()  # Callers keep the result, and pinned memory is scarce.

"""Collective operations on the default process group that report a lost peer as a TwinviewError."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, override

import torch
import torch.distributed as dist
from torch import Tensor

from twinview.errors import TwinviewError

RESUME_ADVICE = "Run the same command again, with any number of processes. It resumes from any checkpoint or parts."


def sum_across_processes(tensor: Tensor) -> Tensor:
    """Replace a tensor by its sum over all processes.

    Args:
        tensor: Has the same shape in every process, and is modified in place.

    Returns:
        `tensor`.

    Raises:
        TwinviewError: If another process has exited.
    """
    with _translate_connection_errors():
        dist.all_reduce(tensor)
    return tensor


def broadcast_from_main_process(value: Any) -> Any:
    """Send a picklable object from rank 0 to all processes, without using the accelerator.

    Args:
        value: The object to send. It is ignored in the other processes.

    Returns:
        The object of rank 0.

    Raises:
        TwinviewError: If another process has exited.
    """
    objects = [value]
    with _translate_connection_errors():
        dist.broadcast_object_list(objects, device=torch.device("cpu"))
    return objects[0]


def gather_on_main_process(value: Any) -> list[Any]:
    """Send a picklable object from every process to rank 0, without using the accelerator.

    Args:
        value: This process's object.

    Returns:
        On rank 0, the objects in rank order. Elsewhere, an empty list.

    Raises:
        TwinviewError: If another process has exited.
    """
    objects: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    with _translate_connection_errors():
        dist.gather_object(value, objects)
    return objects or []


def sum_gradient_bucket(state: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Sum gradients where DistributedDataParallel would average them, since each process holds a part of the loss.

    Args:
        state: Unused. It is part of the signature of a communication hook.
        bucket: The gradients to reduce.

    Returns:
        A future of the flattened sum.
    """
    future: torch.futures.Future[list[Tensor]] = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return future.then(lambda completed: completed.value()[0])


class AllReduceSum(torch.autograd.Function):
    """A differentiable sum over processes. Its backward pass sums the gradients."""

    @staticmethod
    @override
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return sum_across_processes(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    @override
    def backward(ctx: Any, output_gradient: Tensor) -> Tensor:
        return sum_across_processes(output_gradient.clone(memory_format=torch.contiguous_format))


@contextmanager
def _translate_connection_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TwinviewError(f"Another process has exited. {RESUME_ADVICE}") from error

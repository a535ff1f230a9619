"""Data parallelism in which any number of processes computes the batch, loss and gradient that one would."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from twinview.distributed import collectives
from twinview.distributed.sync_batch_norm import SyncBatchNormMode
from twinview.errors import TwinviewError
from twinview.ops.linalg import promote_to_float32
from twinview.utils import hardware

FIRST_FAILED_RANK_KEY = "first_failed_rank"
# Tells the launcher that a process prints the cause of the failure. It has no prefix, since the launcher knows none.
ERROR_REPORTED_KEY = "twinview/error_reported"


@dataclass(frozen=True)
class DistributedContext:
    """This process's position among the processes of a command, and the collective operations between them.

    Every process must call the collective methods in the same order. They raise TwinviewError if another process has
    exited, and need no process group if `world_size` is 1.

    Attributes:
        rank: Index of this process.
        world_size: Number of processes.
    """

    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, which writes all files."""
        return self.rank == 0

    @property
    def node_context(self) -> DistributedContext:
        """The processes on this node, which have one disk cache. Use it to divide work, not for collectives."""
        if self.world_size == 1:
            return self
        return DistributedContext(hardware.get_local_rank(), hardware.get_local_process_count())

    def get_local_slice(self, count: int) -> slice:
        """Select this process's shard of a sequence.

        Args:
            count: Length of the sequence.

        Returns:
            A contiguous slice. The sizes of the shards differ by at most one.
        """
        return slice(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    def all_gather(self, local_outputs: Tensor, batch_size: int) -> Tensor:
        """Concatenate the shards of a batch. The operation is differentiable, and sums gradients over the processes.

        Args:
            local_outputs: This process's shard, of shape (V, B_local, D).
            batch_size: The total B of all shards.

        Returns:
            Tensor of shape (V, B, D), in at least float32 if there are several processes.
        """
        if self.world_size == 1:
            return local_outputs
        local_slice = self.get_local_slice(batch_size)
        padded = F.pad(promote_to_float32(local_outputs), (0, 0, local_slice.start, batch_size - local_slice.stop))
        outputs: Tensor = collectives.AllReduceSum.apply(padded)
        return outputs

    def all_reduce_sum(self, tensors: Iterable[Tensor]) -> None:
        """Sum tensors over the processes, in one collective operation.

        Args:
            tensors: They are modified in place, and must have the same shapes in every process.
        """
        if self.world_size == 1:
            return
        tensors = list(tensors)
        flat_sums = collectives.sum_across_processes(torch.cat([tensor.flatten() for tensor in tensors]))
        for tensor, total in zip(tensors, flat_sums.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape))

    def all_reduce_any(self, flag: bool) -> bool:
        """Combine a condition over the processes, without using the accelerator.

        Args:
            flag: The condition in this process.

        Returns:
            Whether it holds in any process.
        """
        if self.world_size == 1:
            return flag
        return bool(collectives.sum_across_processes(torch.tensor(int(flag))))

    def barrier(self) -> None:
        """Block until every process has called this method."""
        self.all_reduce_any(False)

    def broadcast_object[T](self, value: T) -> T:
        """Send an object from the main process to all others.

        Args:
            value: A picklable object. It is ignored outside the main process.

        Returns:
            The main process's value.
        """
        return self.run_on_main_process(lambda: value)

    def gather_objects[T](self, value: T) -> list[T]:
        """Send an object from every process to the main process.

        Args:
            value: A picklable object.

        Returns:
            In the main process, the objects in rank order. Elsewhere, an empty list.
        """
        return [value] if self.world_size == 1 else collectives.gather_on_main_process(value)

    def run_on_main_process[T](self, function: Callable[[], T]) -> T:
        """Call a function in the main process only, while the others wait.

        Args:
            function: Its result must be picklable.

        Returns:
            The result, in every process.

        Raises:
            TwinviewError: In every process, if `function` raises it.
        """
        if self.world_size == 1:
            return function()
        local_result: T | TwinviewError | None = None
        if self.is_main_process:
            try:
                local_result = function()
            except TwinviewError as error:
                local_result = error
        result: T | TwinviewError = collectives.broadcast_from_main_process(local_result)
        if isinstance(result, TwinviewError):
            raise result
        return result

    def wrap_in_ddp(self, module: nn.Module) -> nn.Module:
        """Overlap the reduction of gradients with the backward pass.

        Args:
            module: A module whose parameters are equal in every process.

        Returns:
            A wrapper whose backward pass sums gradients over the processes, instead of averaging them.
        """
        # The trainer broadcasts the initial weights, and synchronized batch norm keeps the buffers equal.
        ddp = nn.parallel.DistributedDataParallel(module, init_sync=False, forward_sync_buffers=False)
        ddp.register_comm_hook(None, collectives.sum_gradient_bucket)
        return ddp

    def synchronize_batch_norm(self) -> AbstractContextManager[Any]:
        """Return a context in which batch normalization uses the statistics of all processes."""
        return SyncBatchNormMode() if self.world_size > 1 else nullcontext()


SINGLE_PROCESS = DistributedContext()
_process_group_counter = itertools.count()


@contextmanager
def init_distributed(device: torch.device, timeout: timedelta | None = None) -> Iterator[DistributedContext]:
    """Connect to the other processes that the launcher started, if any.

    A process group that the program has already initialized is used and left open. One created here is destroyed on
    exit.

    Args:
        device: This process's device. A CUDA device is the current one within the block.
        timeout: The longest wait in a collective operation. Defaults to torch's.

    Yields:
        The context of this process.
    """
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        if dist.is_available() and dist.is_initialized():
            yield DistributedContext(dist.get_rank(), dist.get_world_size())
        elif int(os.environ.get("WORLD_SIZE", 1)) == 1:
            yield SINGLE_PROCESS
        else:
            with _open_process_group(device, timeout) as distributed:
                yield distributed


@contextmanager
def _open_process_group(device: torch.device, timeout: timedelta | None) -> Iterator[DistributedContext]:
    # Optimizers import this module, whose default arguments would hold a group that exists by then. Such a group
    # outlives destroy_process_group, and its threads can abort the interpreter at exit.
    import_module("torch.distributed.nn")
    root_store, rank, world_size = next(dist.rendezvous("env://"))
    # torchrun's store keeps the keys from before a restart, and from earlier calls in the same program.
    restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    store = dist.PrefixStore(f"twinview/{restart_count}/{next(_process_group_counter)}", root_store)
    # Flags and objects use gloo even when NCCL is available, so that they never make the host wait for the GPU.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    try:
        yield DistributedContext(rank, world_size)
    except Exception as error:
        _elect_error_reporter(error, store, root_store, rank)
        if device.type == "cuda":  # NCCL would wait for collectives that will never complete.
            dist.group.WORLD.abort()  # type: ignore[union-attr]
        raise
    finally:
        dist.destroy_process_group()


def _elect_error_reporter(error: Exception, store: dist.Store, root_store: dist.Store, rank: int) -> None:
    """Let only the first process that fails report its error, since the errors of the others are consequences."""
    is_first_failure = True
    with suppress(RuntimeError):  # The store is gone if the process that hosted it has exited.
        is_first_failure = store.compare_set(FIRST_FAILED_RANK_KEY, "", str(rank)) == str(rank).encode()
        root_store.set(ERROR_REPORTED_KEY, "")
    if isinstance(error, TwinviewError):
        error.should_report = is_first_failure

"""Device selection, and the capabilities and settings of a device."""

import os
import shutil
import subprocess
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, Literal, NamedTuple

import torch

from twinview.errors import TwinviewError, format_parameter
from twinview.utils import cpu
from twinview.utils.logging import logger
from twinview.utils.text import format_count

Device = str | torch.device | None

PRECISION_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Only the CUDA allocator has an exception type for it. The others raise RuntimeError with one of these phrases.
OUT_OF_MEMORY_PHRASES = ("out of memory", "allocate memory", "not enough memory", "ALLOC_FAILED", "Invalid buffer size")
TORCH_INSTALL_ADVICE = "Install the torch build that pytorch.org/get-started lists for this GPU"

# Rough training throughputs, from which recipes are sized and step counts estimated. They come from the hardware and
# not from a timing, so that one command gives one recipe. A time budget is enforced by measurement.
HOPPER_FLOPS_PER_MULTIPROCESSOR = 1.5e12  # Compute capability 9 and later, in half precision.
AMPERE_FLOPS_PER_MULTIPROCESSOR = 5e11  # Compute capability 8.
OLDER_GPU_FLOPS_PER_MULTIPROCESSOR = 2.5e11
GPU_FP32_RELATIVE_SPEED = 0.3
CPU_BF16_FLOPS_PER_THREAD = 2.2e11
CPU_FP32_FLOPS_PER_THREAD = 8e10
CPU_THREAD_SCALING_EXPONENT = 0.85  # Throughput grows less than linearly with the thread count.
OTHER_ACCELERATOR_FLOPS = 2e12

_convolution_precision_lock = threading.RLock()


class ComputeResources(NamedTuple):
    """What a training run executes on.

    Attributes:
        device: The device of this process.
        process_count: Number of training processes on all nodes.
    """

    device: torch.device
    process_count: int = 1


def select_device(name: Device = None) -> torch.device:
    """Resolve a device argument.

    Args:
        name: A device, or None for the accelerator if one is usable and the CPU otherwise.

    Returns:
        The device. An accelerator without an index gets the local rank, so each process uses a different GPU.

    Raises:
        TwinviewError: If `name` is not a valid device, or this machine does not have it.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None and _warn_if_gpu_is_unusable():
        accelerator = None
    try:
        device = torch.device(name or accelerator or "cpu")
    except RuntimeError as error:
        raise TwinviewError(
            f"{format_parameter('device', name)} is not a valid device. Use cpu, cuda, cuda:N or mps."
        ) from error
    if device.type == "cpu":
        return device
    index = get_local_rank() if device.index is None else device.index
    if accelerator and accelerator.type == device.type and index < torch.accelerator.device_count():
        return torch.device(device.type, index)
    sentences = [f"{format_parameter('device', str(device))}: this machine has no device {device.type}:{index}."]
    if device.type == "cuda" and (problem := _diagnose_gpu()):
        sentences.append(problem)
    sentences.append(f"Use {format_parameter('device', 'cpu')}, or omit {format_parameter('device')}.")
    raise TwinviewError(" ".join(sentences))


@cache
def _warn_if_gpu_is_unusable() -> bool:
    """Return whether this machine has an NVIDIA GPU that torch cannot use, and warn about it once."""
    problem = _diagnose_gpu()
    if problem:
        logger.warning(f"Using the CPU. {problem}")
    return problem is not None


def _diagnose_gpu() -> str | None:
    """Return why torch cannot use this machine's NVIDIA GPU and how to fix it, or None if it can or there is none."""
    if torch.cuda.is_available():
        try:
            torch.ones(1, device=f"cuda:{get_local_rank()}").add(1).item()
        except RuntimeError as error:
            if "no kernel image" in str(error):
                return f"torch {torch.__version__} has no kernels for this GPU's architecture. {TORCH_INSTALL_ADVICE}."
        return None
    if "CUDA_VISIBLE_DEVICES" in os.environ:  # The user may have hidden the GPU on purpose.
        return None
    gpu_name = _query_gpu_name()
    if gpu_name is None:
        return None
    if torch.version.cuda is None:
        return f"Found a GPU ({gpu_name}), but torch was built without CUDA. {TORCH_INSTALL_ADVICE}."
    return (
        f"Found a GPU ({gpu_name}), but its driver does not support CUDA {torch.version.cuda}. "
        f"{TORCH_INSTALL_ADVICE}, or update the driver."
    )


def _query_gpu_name() -> str | None:
    executable = shutil.which("nvidia-smi")
    if not executable:
        return None
    command = [executable, "--query-gpu=name", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        return None
    return result.stdout.partition("\n")[0].strip()


def describe_device(device: torch.device) -> str:
    """Describe a device for a log message.

    Args:
        device: A result of `select_device`.

    Returns:
        A phrase such as "the CPU (8 threads)" or "cuda:0 (NVIDIA H100)".
    """
    if device.type == "cpu":
        return f"the CPU ({format_count(torch.get_num_threads(), 'thread')})"
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return str(device)


def is_out_of_memory(error: BaseException) -> bool:
    """Recognize a failed allocation on any device and operating system.

    Args:
        error: A caught exception.

    Returns:
        Whether a retry with less memory could succeed.
    """
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in OUT_OF_MEMORY_PHRASES)


def get_fastest_precision(device: torch.device) -> Literal["fp32", "bf16", "fp16"]:
    """Choose the default precision for training.

    Args:
        device: The training device.

    Returns:
        A half precision that the device supports natively, or else "fp32".
    """
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Without these instructions a CPU emulates bf16, which is slower than fp32.
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return "bf16"
    return "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    """Create a `torch.autocast` context.

    Args:
        device: The device whose operations it affects.
        precision: A key of `PRECISION_DTYPES`.

    Returns:
        The context. With "fp32", it disables any enclosing autocast.
    """
    is_half_precision = precision != "fp32"
    dtype = PRECISION_DTYPES[precision] if is_half_precision else None
    # A CUDA graph would capture stale values from the weight cache, and each weight is cast only once anyway.
    return torch.autocast(device.type, dtype, enabled=is_half_precision, cache_enabled=False)


@contextmanager
def enable_fast_cuda_kernels(device: torch.device, autotune: bool) -> Iterator[None]:
    """Enable TF32 matrix products and cuDNN's autotuner, and restore both settings on exit.

    Matrix products follow the setting for convolutions, where torch enables TF32 by default. A program that disables it
    for convolutions therefore gets no TF32 at all.

    Args:
        device: Nothing changes unless it is a CUDA device.
        autotune: Time cuDNN's kernels for each new shape. That takes seconds, so it is worthwhile only in long jobs.
    """
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    previous_benchmark = cudnn.benchmark
    previous_precision = matmul.fp32_precision
    enable_tf32 = cudnn.conv.fp32_precision == "tf32" and previous_precision != "tf32"
    cudnn.benchmark = previous_benchmark or autotune
    if enable_tf32:
        matmul.allow_tf32 = True  # Unlike `fp32_precision`, this also sets the flag that torch.compile reads.
    try:
        yield
    finally:
        cudnn.benchmark = previous_benchmark
        if enable_tf32:
            matmul.allow_tf32 = False
            matmul.fp32_precision = previous_precision


@contextmanager
def disable_tf32_convolutions() -> Iterator[None]:
    """Run fp32 convolutions on CUDA at full precision, for a check whose tolerance is below TF32's rounding error."""
    cudnn: Any = torch.backends.cudnn
    # The setting is global. Without the lock, one thread could save another's temporary value, and restore it last.
    with _convolution_precision_lock:
        previous_precision = cudnn.conv.fp32_precision
        cudnn.conv.fp32_precision = "ieee"
        try:
            yield
        finally:
            cudnn.conv.fp32_precision = previous_precision


def get_free_memory_bytes(device: torch.device) -> int:
    """Measure the memory that this process can still allocate.

    Args:
        device: For a device other than CUDA, host memory is measured.

    Returns:
        Free GPU memory including torch's cache, or this process's equal part of the node's available memory.
    """
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    return cpu.get_available_memory_bytes() // get_local_process_count()


def get_local_rank() -> int:
    """Return the index of this process among the training processes on this node."""
    return int(os.environ.get("LOCAL_RANK", 0))


def get_local_process_count() -> int:
    """Return the number of training processes that the launcher started on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def estimate_flops_per_second(device: torch.device, precision: str) -> float:
    """Estimate training throughput from hardware properties.

    Args:
        device: The training device.
        precision: A key of `PRECISION_DTYPES`.

    Returns:
        Floating-point operations per second. Nothing is timed, so a recipe based on it does not depend on the load.
    """
    if device.type == "cpu":
        thread_flops = CPU_BF16_FLOPS_PER_THREAD if precision == "bf16" else CPU_FP32_FLOPS_PER_THREAD
        return float(torch.get_num_threads() ** CPU_THREAD_SCALING_EXPONENT * thread_flops)
    if device.type != "cuda":
        return OTHER_ACCELERATOR_FLOPS
    properties = torch.cuda.get_device_properties(device)
    if properties.major >= 9:
        multiprocessor_flops = HOPPER_FLOPS_PER_MULTIPROCESSOR
    elif properties.major == 8:
        multiprocessor_flops = AMPERE_FLOPS_PER_MULTIPROCESSOR
    else:
        multiprocessor_flops = OLDER_GPU_FLOPS_PER_MULTIPROCESSOR
    relative_speed = GPU_FP32_RELATIVE_SPEED if precision == "fp32" else 1
    return float(properties.multi_processor_count * multiprocessor_flops * relative_speed)


def seed_torch(device: torch.device, seed: int) -> None:
    """Seed torch's default generators. Unlike `torch.manual_seed`, it leaves other devices unchanged.

    Args:
        device: Its generator is seeded in addition to that of the CPU.
        seed: A non-negative 64-bit integer.
    """
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def preserve_random_state(device: torch.device) -> AbstractContextManager[Any]:
    """Isolate a block's use of torch's default generators from the caller.

    Args:
        device: Its generator is preserved in addition to that of the CPU.

    Returns:
        A context manager that restores both states on exit.
    """
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)

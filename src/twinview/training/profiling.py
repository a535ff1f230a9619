"""Estimates and measurements of a model's memory use, arithmetic cost and speed."""

import statistics
import time

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from twinview.config.recipe import Recipe
from twinview.config.types import Precision
from twinview.data.statistics import DatasetStatistics
from twinview.errors import TwinviewError
from twinview.models.embedding import embed_batch, select_batch_size
from twinview.models.encoder import Encoder
from twinview.utils import hardware

# The fraction of free memory that a step may use. The rest is a margin for the error of the estimate.
MAX_MEMORY_FRACTION = 0.7
# Peak memory relative to the saved activations. The excess is for activation gradients and workspaces.
BACKWARD_MEMORY_FACTOR = 1.4
# Augmentation holds about three float32 copies of a view.
AUGMENTATION_BYTES_PER_VALUE = 3 * 4
# On a CPU, a larger chunk is slower and deprives other processes of memory. The limit is lifted where it would leave
# fewer than MIN_CPU_CHUNK_SIZE views.
MAX_CPU_CHUNK_BYTES = 2 * 1024**3
MIN_CPU_CHUNK_SIZE = 32
MIN_CHUNK_SIZE = 2  # Batch norm needs more than one sample.

# The backward pass costs about twice as much as the forward pass.
TRAINING_FLOPS_PER_FORWARD_FLOP = 3.0
# The part of a step that does not grow with the arithmetic, such as Python and kernel launches.
CUDA_STEP_OVERHEAD_SECONDS = 0.002
DEFAULT_STEP_OVERHEAD_SECONDS = 0.01
# A linear model of the time to read and decode one image.
DECODING_SECONDS_PER_IMAGE = 6e-4
DECODING_SECONDS_PER_PIXEL = 1.1e-8
# A speed measurement is kept short, because it counts against the user's time budget.
MIN_TIMING_SECONDS = 0.3
MIN_TIMED_BATCHES = 2


def select_chunk_size(model: Encoder, recipe: Recipe, precision: Precision, view_count: int) -> int | None:
    """Choose how many views one forward pass takes, so that a step fits in free memory.

    Args:
        model: The model, on the training device. It is left in eval mode.
        recipe: Supplies the view size and the freeze mode.
        precision: The training precision.
        view_count: The number of views that this process handles in a step.

    Returns:
        A power of two, or None if all views fit at once.
    """
    # The difference between two batch sizes excludes the weights, which are saved for the backward pass too.
    two_view_bytes = _measure_saved_bytes(model, recipe, precision, batch_size=2)
    one_view_bytes = _measure_saved_bytes(model, recipe, precision, batch_size=1)
    activation_bytes = two_view_bytes - one_view_bytes
    input_bytes = AUGMENTATION_BYTES_PER_VALUE * model.spec.bands * recipe.training_size**2
    bytes_per_view = BACKWARD_MEMORY_FACTOR * (activation_bytes + input_bytes)
    available_bytes = MAX_MEMORY_FRACTION * hardware.get_free_memory_bytes(model.device)
    if view_count * bytes_per_view <= available_bytes:
        return None
    if model.device.type == "cpu":
        available_bytes = min(available_bytes, max(MAX_CPU_CHUNK_BYTES, MIN_CPU_CHUNK_SIZE * bytes_per_view))
    max_chunk_size = max(MIN_CHUNK_SIZE, int(available_bytes / bytes_per_view))
    return 1 << (max_chunk_size.bit_length() - 1)


def accepts_size(model: Encoder, size: int) -> bool:
    """Check whether the backbone runs at an input size. Some need a multiple of 32, and unpadded ones a minimum.

    Args:
        model: The model to try.
        size: The height and width of the input, in pixels.

    Returns:
        True if a forward pass succeeds.
    """
    try:
        model.forward_test_image(size)
    except TwinviewError:
        return False
    return True


def has_single_pixel_strided_conv(model: Encoder, size: int) -> bool:
    """Check whether a strided convolution with a kernel above 1x1 receives a feature map of one pixel.

    Args:
        model: The model to trace. It is left in eval mode.
        size: The height and width of the input, in pixels.

    Returns:
        True if there is such a convolution.
    """
    input_widths: list[int] = []

    def record_input_width(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if isinstance(module, nn.Conv2d) and min(module.stride) > 1 and min(module.kernel_size) > 1:
            input_widths.append(inputs[0].shape[-1])

    with torch.no_grad(), nn.modules.module.register_module_forward_pre_hook(record_input_width):
        _run_forward_pass(model, 1, size)
    return 1 in input_widths


def count_forward_flops(model: Encoder, size: int) -> int:
    """Count the floating-point operations of a forward pass on one image.

    Args:
        model: The model to trace. It is left in eval mode.
        size: The height and width of the input, in pixels. A model with an anomaly detector uses its own input shape.

    Returns:
        The count for the convolutions and matrix products of the backbone and the head.
    """
    if (config := model.spec.anomaly) is not None:
        # The graph of all tiles could exceed memory. The detector's few operations are not counted.
        with FlopCounterMode(display=False) as counter:
            model.eval().backbone(torch.zeros(1, model.spec.bands, *config.tile_shape, device=model.device))
        return config.tile_count * int(counter.get_total_flops())
    with FlopCounterMode(display=False) as counter:
        _run_forward_pass(model, 1, size)
    return int(counter.get_total_flops())


def estimate_step_seconds(model: Encoder, recipe: Recipe, view_count: int) -> float:
    """Estimate the duration of a training step from the hardware's specifications, without timing it.

    Args:
        model: The model, on the training device. It is left in eval mode.
        recipe: Supplies the view size and the precision.
        view_count: The number of views that this process handles in a step.

    Returns:
        Seconds, accurate to a factor of two or three.
    """
    flops = TRAINING_FLOPS_PER_FORWARD_FLOP * count_forward_flops(model, recipe.training_size) * view_count
    overhead_seconds = CUDA_STEP_OVERHEAD_SECONDS if model.device.type == "cuda" else DEFAULT_STEP_OVERHEAD_SECONDS
    return flops / hardware.estimate_flops_per_second(model.device, recipe.precision or "fp32") + overhead_seconds


def measure_seconds_per_image(model: Encoder, size: int, precision: Precision | None = None) -> float:
    """Time the backbone's inference on random images. The result depends on the machine's load.

    Args:
        model: The model to time.
        size: The height and width of the input, in pixels. A model with an anomaly detector uses its own input shape.
        precision: The inference precision, or None for the device's fastest.

    Returns:
        The median duration of a batch, divided by the batch size.
    """
    model = model.fuse_batch_norm()
    precision = precision or hardware.get_fastest_precision(model.device)
    input_shape = (size, size) if model.spec.anomaly is None else model.spec.input_shape
    shape = (select_batch_size(model, size), *input_shape, model.spec.bands)
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    embed_batch(model, images, "backbone", precision)  # The first call selects kernels, so it is not timed.
    durations: list[float] = []
    while len(durations) < MIN_TIMED_BATCHES or sum(durations) < MIN_TIMING_SECONDS:
        start_time = time.perf_counter()
        embed_batch(model, images, "backbone", precision)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations) / len(images)


def estimate_decoding_seconds(dataset_statistics: DatasetStatistics) -> float:
    """Estimate the time to read and decode one image.

    Args:
        dataset_statistics: Supplies the size of the median image.

    Returns:
        Seconds per image.
    """
    pixel_count = dataset_statistics.width * dataset_statistics.height
    return DECODING_SECONDS_PER_IMAGE + DECODING_SECONDS_PER_PIXEL * pixel_count


def _measure_saved_bytes(model: Encoder, recipe: Recipe, precision: Precision, batch_size: int) -> int:
    """Measure the memory of the tensors that a forward pass saves for the backward pass."""
    bytes_by_storage: dict[int, int] = {}

    def record_storage(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        bytes_by_storage[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()  # An output that is saved by its own graph would form a cycle and never be freed.

    with (
        torch.set_grad_enabled(recipe.freeze != "backbone"),
        torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor),
        hardware.autocast(model.device, precision),
    ):
        _run_forward_pass(model, batch_size, recipe.training_size)
    return sum(bytes_by_storage.values())


def _run_forward_pass(model: Encoder, batch_size: int, size: int) -> None:
    """Run the backbone and the head on zeros, in eval mode so that no batch norm statistics change."""
    model.eval()
    model.head(model.encode(torch.zeros(batch_size, model.spec.bands, size, size, device=model.device)))

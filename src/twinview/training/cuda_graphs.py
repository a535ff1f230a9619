"""A training step replayed from CUDA graphs, which avoid the Python and launch overhead of a small encoder."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from twinview.training.batch_loader import Batch
from twinview.training.verification import StepFunction, StepResult
from twinview.transforms.parameters import ViewParameters
from twinview.utils.device_transfer import get_loader_stream

# Eager steps before the capture, in which libraries compile, select kernels and allocate workspaces. The step is
# captured only if the last of them does not synchronize with the host.
WARMUP_STEP_COUNT = 3
HIGH_STREAM_PRIORITY = -1  # Lower values mean higher priority, and the default is 0.


class CapturedFunction[T]:
    """A function of tensors that is captured once as a CUDA graph.

    Args:
        function: The function to capture. It must not synchronize with the host.
        inputs: Example arguments. Their copies become the graph's static inputs.
        stream: The stream on which to capture.
    """

    def __init__(self, function: Callable[..., T], inputs: Sequence[Tensor], stream: torch.cuda.Stream) -> None:
        self._inputs = [tensor.clone() for tensor in inputs]
        self._graph = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        generator_state = generator.clone_state()
        current_stream = torch.cuda.current_stream()
        try:
            # The prefetching thread pins memory meanwhile, which a process-wide capture would forbid.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._result = function(*self._inputs)
        except Exception:  # A failed capture leaves its stream current and the generator unusable.
            torch.cuda.set_stream(current_stream)
            generator.graphsafe_set_state(generator_state)
            raise

    def copy_inputs(self, inputs: Sequence[Tensor]) -> None:
        """Set the arguments of the next replay.

        Args:
            inputs: Tensors with the shapes of the example arguments.
        """
        for static_input, tensor in zip(self._inputs, inputs, strict=True):
            static_input.copy_(tensor)

    def replay(self) -> T:
        """Run the graph on the current stream, and return its result, which the next replay overwrites."""
        self._graph.replay()
        return self._result


class CudaGraphStep:
    """Runs a step eagerly for a few calls, then replays its two halves as CUDA graphs.

    Augmentation replays on the loader stream, so it overlaps the previous step's update. A step that synchronizes
    with the host, or whose activations would not fit in memory twice, stays eager.

    Args:
        eager_step: The whole step.
        create_views: Its first half, from pixels (B, H, W, C) and augmentation parameters to views (V, B, C, H, W).
        update_from_views: Its second half, from dataset indices (B,) and those views to the step's result.
    """

    def __init__(
        self,
        eager_step: StepFunction,
        create_views: Callable[[Tensor, ViewParameters], Tensor],
        update_from_views: Callable[[Tensor, Tensor], StepResult],
    ) -> None:
        self._eager_step = eager_step
        self._create_views = create_views
        self._update_from_views = update_from_views
        self._call_count = 0
        self._is_capturable = True
        # With the higher priority for the update, augmentation fills the gaps that its small kernels leave.
        self._capture_stream = torch.cuda.Stream(priority=HIGH_STREAM_PRIORITY)
        self._loader_stream = get_loader_stream(self._capture_stream.device)
        self._views_graph: CapturedFunction[Tensor] | None = None
        self._update_graph: CapturedFunction[StepResult] | None = None

    def __call__(self, batch: Batch) -> StepResult:
        self._call_count += 1
        if self._call_count <= WARMUP_STEP_COUNT:
            return self._run_warmup_step(batch)
        if not self._is_capturable:
            return self._eager_step(batch)
        inputs = [batch.indices, self._replay_views(batch)]
        current_stream = torch.cuda.current_stream()
        current_stream.wait_stream(self._loader_stream)
        if self._update_graph is None:
            self._update_graph = CapturedFunction(self._update_from_views, inputs, self._capture_stream)
        self._update_graph.copy_inputs(inputs)
        self._loader_stream.wait_stream(current_stream)  # From here on, the next step's views may overwrite these.
        return self._update_graph.replay()

    def _replay_views(self, batch: Batch) -> Tensor:
        def create_views(pixels: Tensor, *parameter_values: Tensor) -> Tensor:
            return self._create_views(pixels, dict(zip(batch.augmentation_parameters, parameter_values, strict=True)))

        inputs = [batch.pixels, *batch.augmentation_parameters.values()]
        with torch.cuda.stream(self._loader_stream):
            if self._views_graph is None:
                self._views_graph = CapturedFunction(create_views, inputs, self._loader_stream)
            self._views_graph.copy_inputs(inputs)
            return self._views_graph.replay()

    def _run_warmup_step(self, batch: Batch) -> StepResult:
        """Run the eager step on the capture stream, and determine whether it can be captured."""
        self._capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capture_stream), warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            previous_debug_mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self._eager_step(batch)
            finally:
                torch.cuda.set_sync_debug_mode(previous_debug_mode)
        torch.cuda.synchronize()
        has_synchronized = any("called a synchronizing" in str(warning.message) for warning in caught_warnings)
        # A graph keeps its activations in a private pool, and verification also runs the eager step.
        fits_twice = torch.cuda.mem_get_info()[0] > torch.cuda.memory_reserved()
        self._is_capturable = fits_twice and not has_synchronized
        return result

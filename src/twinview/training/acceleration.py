"""The accelerations of a training step on a GPU: fused kernels, compilation, DDP and CUDA graphs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinview.config.recipe import Recipe
from twinview.distributed.process_group import DistributedContext
from twinview.models.backbones.compact import CompactNet
from twinview.training.batch_loader import PRECOMPUTED_VIEWS_KEY, Batch
from twinview.training.cuda_graphs import WARMUP_STEP_COUNT, CudaGraphStep
from twinview.training.training_module import TrainingModule
from twinview.training.verification import StepContext, StepFunction, StepResult, VerifiedStep
from twinview.transforms.parameters import ViewParameters

# With the eager random number generator, dropout masks match those of the step that verifies the compiled one.
COMPILE_OPTIONS: dict[str, Any] = {"fallback_random": True}


class ForwardFunctions(NamedTuple):
    """An implementation of the path from pixels to network outputs.

    Attributes:
        create_views: Maps pixels (B, H, W, C) and augmentation parameters to views (V, B, C, H, W).
        forward: Maps views (N, C, H, W) to outputs (N, D).
        reduces_gradients: Whether the backward pass sums the network's gradients over the processes.
    """

    create_views: Callable[[Tensor, ViewParameters], Tensor]
    forward: Callable[[Tensor], Tensor]
    reduces_gradients: bool = False


type UpdateFunction = Callable[[ForwardFunctions, Batch], StepResult]


@dataclass(frozen=True)
class AccelerationPlan:
    """The accelerations that apply to one run.

    Attributes:
        use_fused_kernels: Run the compact backbone with its fused kernels.
        compile_network: Apply `torch.compile` to the network.
        compile_views: Apply `torch.compile` to the augmentation.
        use_ddp: Overlap the reduction of gradients with the backward pass.
        use_cuda_graphs: Replay each step from CUDA graphs.
    """

    use_fused_kernels: bool
    compile_network: bool
    compile_views: bool
    use_ddp: bool
    use_cuda_graphs: bool

    @classmethod
    def select(
        cls,
        module: TrainingModule,
        recipe: Recipe,
        distributed: DistributedContext,
        chunk_count: int,
        allow_compile: bool,
    ) -> AccelerationPlan:
        """Select every acceleration that a run supports.

        Args:
            module: The network, on its training device.
            recipe: Gives `freeze` and `growing_views`.
            distributed: The training processes.
            chunk_count: Number of chunks for gradient caching, or 1 without it.
            allow_compile: Whether the run is long enough to recover the cost of `torch.compile`.

        Returns:
            The plan. Each of its accelerations is still verified before it is used.
        """
        is_single_gpu = module.encoder.device.type == "cuda" and distributed.world_size == 1
        is_compact = isinstance(module.encoder.backbone, CompactNet)
        use_fused_kernels = is_single_gpu and is_compact and recipe.freeze == "none"
        should_compile = allow_compile and not recipe.growing_views  # Each view size would be compiled again.
        return cls(
            use_fused_kernels=use_fused_kernels,
            compile_network=should_compile and not use_fused_kernels,
            compile_views=should_compile,
            # Gradient caching has one backward pass for each chunk, and gradients are reduced after the last.
            use_ddp=distributed.world_size > 1 and chunk_count == 1,
            use_cuda_graphs=is_single_gpu and chunk_count == 1,
        )

    @property
    def forward_acceleration_names(self) -> list[str]:
        """The names, for messages, of the accelerations that `build_functions` applies."""
        flags = {"fused kernels": self.use_fused_kernels, "torch.compile": self.compile_views, "DDP": self.use_ddp}
        return [name for name, is_used in flags.items() if is_used]

    def build_functions(
        self, eager_functions: ForwardFunctions, module: TrainingModule, distributed: DistributedContext
    ) -> ForwardFunctions:
        """Apply every acceleration but CUDA graphs.

        Args:
            eager_functions: The functions without acceleration.
            module: The network that `eager_functions.forward` runs.
            distributed: The training processes.

        Returns:
            Functions that are equivalent to `eager_functions` up to rounding.
        """
        create_views = eager_functions.create_views
        forward = eager_functions.forward
        if self.compile_views:
            create_views = torch.compile(create_views, dynamic=False, options=COMPILE_OPTIONS)
        if self.use_fused_kernels:
            forward = partial(_run_with_fused_kernels, module)
        if self.use_ddp:
            forward = distributed.wrap_in_ddp(module)
        if self.compile_network:
            # The compiler splits the graph of a DDP module, so that reductions overlap the backward pass.
            forward = torch.compile(forward, dynamic=False, options=COMPILE_OPTIONS)
        return ForwardFunctions(create_views, forward, reduces_gradients=self.use_ddp)


def _run_with_fused_kernels(module: TrainingModule, views: Tensor) -> Tensor:
    backbone = module.encoder.backbone
    assert isinstance(backbone, CompactNet)
    with backbone.use_fused_kernels():
        outputs: Tensor = module(views)
    return outputs


class _LazyStep:
    """A step whose functions are built on first use, since on some systems even `torch.compile(function)` raises."""

    def __init__(self, update_parameters: UpdateFunction, build_functions: Callable[[], ForwardFunctions]) -> None:
        self._update_parameters = update_parameters
        self._build_functions = build_functions

    @cached_property
    def functions(self) -> ForwardFunctions:
        return self._build_functions()

    def __call__(self, batch: Batch) -> StepResult:
        return self._update_parameters(self.functions, batch)


class AcceleratedStep:
    """A training step with accelerations, each of which is verified first and dropped if it fails.

    Args:
        plan: The accelerations to try.
        update_parameters: Performs one optimizer step with the forward functions that it is passed.
        eager_functions: The forward functions without acceleration.
        module: The network that `eager_functions.forward` runs.
        context: The state that a step modifies.
        get_view_size: Returns the current view size. Each size needs its own CUDA graphs.
    """

    def __init__(
        self,
        plan: AccelerationPlan,
        update_parameters: UpdateFunction,
        eager_functions: ForwardFunctions,
        module: TrainingModule,
        context: StepContext,
        get_view_size: Callable[[], int],
    ) -> None:
        self._use_cuda_graphs = plan.use_cuda_graphs
        self._update_parameters = update_parameters
        self._context = context
        self._get_view_size = get_view_size
        self._step: StepFunction = _LazyStep(update_parameters, lambda: eager_functions)
        if plan.forward_acceleration_names:
            build_functions = partial(plan.build_functions, eager_functions, module, context.distributed)
            description = f"Training with {' and '.join(plan.forward_acceleration_names)}"
            self._step = VerifiedStep(description, _LazyStep(update_parameters, build_functions), self._step, context)
        self._graph_step: VerifiedStep | None = None
        self._graph_view_size: int | None = None

    @property
    def is_warming_up(self) -> bool:
        """Whether the next call compiles, captures or verifies, so that its duration does not predict later ones."""
        if self._needs_new_graphs():
            return True
        return any(isinstance(step, VerifiedStep) and step.is_pending for step in (self._step, self._graph_step))

    def __call__(self, batch: Batch) -> StepResult:
        if self._needs_new_graphs():
            self._graph_view_size = self._get_view_size()
            graph_step = CudaGraphStep(self._step, *_split_step(self._step, self._update_parameters))
            self._graph_step = VerifiedStep(
                "CUDA graph replay", graph_step, self._step, self._context, unverified_call_count=WARMUP_STEP_COUNT
            )
        return (self._graph_step or self._step)(batch)

    def _needs_new_graphs(self) -> bool:
        return self._use_cuda_graphs and self._graph_view_size != self._get_view_size()


def _split_step(
    step: StepFunction, update_parameters: UpdateFunction
) -> tuple[Callable[[Tensor, ViewParameters], Tensor], Callable[[Tensor, Tensor], StepResult]]:
    """Split `step` into augmentation and the rest. Both use the functions that have passed verification by then."""

    def get_functions() -> ForwardFunctions:
        active_step = step.active_step if isinstance(step, VerifiedStep) else step
        assert isinstance(active_step, _LazyStep)
        return active_step.functions

    def create_views(pixels: Tensor, parameters: ViewParameters) -> Tensor:
        return get_functions().create_views(pixels, parameters)

    def update_from_views(indices: Tensor, views: Tensor) -> StepResult:
        functions = get_functions()._replace(create_views=lambda *_: views)
        return update_parameters(functions, Batch(indices, views, {PRECOMPUTED_VIEWS_KEY: views}))

    return create_views, update_from_views

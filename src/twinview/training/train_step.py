"""One optimizer step: augmentation, forward pass, loss and update. It never synchronizes the host with the device."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from twinview.config.recipe import Recipe
from twinview.distributed.process_group import DistributedContext
from twinview.models.state_dict import StateDict
from twinview.optim.factory import LearningRate, build_optimizers
from twinview.training.acceleration import AcceleratedStep, AccelerationPlan, ForwardFunctions
from twinview.training.batch_loader import TORCH_SEED_LIMIT, Batch, BatchLoader, RandomStream
from twinview.training.gradient_cache import backpropagate_in_chunks
from twinview.training.objectives.base import BatchOutputs, Objective
from twinview.training.training_module import TrainingModule
from twinview.training.verification import StepContext, StepFunction, StepResult
from twinview.transforms.parameters import ViewParameters, count_views
from twinview.utils import cpu, hardware
from twinview.utils.logging import logger

# On a CPU, convolutions take nearly all of a step, so compilation does not recover its cost.
ACCELERATED_DEVICE_TYPES = ("cuda",)
# The fp16 loss scale halves at each overflow, and that step is skipped. torch's default of 65536 could skip several.
INITIAL_LOSS_SCALE = 1024
MIN_VIEWS_PER_CHUNK = 2  # Batch normalization needs more than one sample.


class _Chunk(NamedTuple):
    """The views of one forward pass, as rows of their group's outputs and of all outputs of this process."""

    group_index: int
    group_rows: Tensor
    batch_rows: Tensor


class TrainStep:
    """The optimizers of a run, and the function that applies them to one batch.

    Args:
        module: The network to train.
        objective: The loss. Its parameters are trained too.
        loader: Gives the batch size and the augmentation function.
        recipe: Gives the optimizer, precision, chunk size and seed.
        distributed: The processes among which each batch is divided.
        allow_compile: Whether the run is long enough to recover the cost of `torch.compile`.

    Attributes:
        local_slice: This process's shard of each batch.
        chunk_count: Number of chunks for gradient caching, or 1 without it. It doubles when memory runs out.
        eager_functions: The augmentation and the forward pass without any acceleration.
        scaler: The loss scaler, which is enabled only for fp16.
    """

    def __init__(
        self,
        module: TrainingModule,
        objective: Objective,
        loader: BatchLoader,
        recipe: Recipe,
        distributed: DistributedContext,
        allow_compile: bool,
    ) -> None:
        self.module = module
        self.objective = objective
        self.recipe = recipe
        self.distributed = distributed
        self.device = module.encoder.device
        self.precision = recipe.precision or "fp32"
        self.local_slice = distributed.get_local_slice(loader.batch_size)
        self._loader = loader
        self._step = 0

        self._trained_modules = nn.ModuleList([module, objective])
        self._learning_rate = LearningRate(self.device)
        muon_dtype = torch.bfloat16 if self.precision == "bf16" else next(module.parameters()).dtype
        self.optimizers = build_optimizers(self._trained_modules.parameters(), recipe, self._learning_rate, muon_dtype)
        self.scaler = torch.amp.GradScaler(
            self.device.type, init_scale=INITIAL_LOSS_SCALE, enabled=self.precision == "fp16"
        )
        self._create_optimizer_state()

        # The chunk count is the same in every process, because they normalize each chunk together.
        max_shard_size = math.ceil(loader.batch_size / distributed.world_size)
        self._min_shard_size = loader.batch_size // distributed.world_size
        self._max_shard_views = math.ceil(recipe.equivalent_view_count * max_shard_size)
        self._max_chunk_count = self._compute_max_chunk_count(recipe.views)
        requested_chunk_count = math.ceil(self._max_shard_views / (recipe.chunk_size or self._max_shard_views))
        self.chunk_count = min(requested_chunk_count, self._max_chunk_count)

        self.eager_functions = ForwardFunctions(loader.create_views, module)
        self._step_function = self._build_step_function(loader, allow_compile)

    @property
    def is_warming_up(self) -> bool:
        """Whether the next step compiles, captures or verifies an acceleration."""
        return isinstance(self._step_function, AcceleratedStep) and self._step_function.is_warming_up

    @property
    def views_per_chunk(self) -> int:
        """The largest number of views in one forward pass."""
        return math.ceil(self._max_shard_views / self.chunk_count)

    def __call__(self, step: int, batch: Batch, learning_rate: float, progress: float) -> StepResult:
        """Update the parameters. If memory runs out, retry with twice as many chunks.

        Args:
            step: Zero-based step number, which seeds dropout.
            batch: The step's input.
            learning_rate: The scheduled value for this step.
            progress: The completed fraction of the run, which schedules a momentum encoder.

        Returns:
            The loss and the outputs before the update.
        """
        cpu.update_cpu_resources()
        self._step = step
        self._learning_rate.set_value(learning_rate)
        if self.objective.momentum_encoder is not None:
            self.objective.momentum_encoder.set_progress(progress)
        while True:
            self._seed_torch()
            try:
                return self._step_function(batch)
            except (MemoryError, RuntimeError) as error:
                # A retry would leave other processes waiting in a collective operation.
                can_retry = self.distributed.world_size == 1 and self.chunk_count < self._max_chunk_count
                if not (can_retry and hardware.is_out_of_memory(error)):
                    raise
            self.chunk_count = min(2 * self.chunk_count, self._max_chunk_count)
            self.close()
            logger.warning(f"Out of memory at step {step + 1:,}. Retrying in chunks of {self.views_per_chunk:,} views.")

    def close(self) -> None:
        """Release the accelerations, which hold the memory pools of CUDA graphs and the process group of DDP."""
        self._step_function = partial(self._update_parameters, self.eager_functions)

    def get_state(self) -> StateDict:
        """Return the tensors that a checkpoint holds. They are not copies, so writing to them restores a state."""
        prefix = self.objective.state_prefix
        state = self.module.state_dict() | self.objective.state_dict(prefix=prefix)
        objective_parameters = {prefix + name: parameter for name, parameter in self.objective.named_parameters()}
        for name, parameter in (*self.module.named_parameters(), *objective_parameters.items()):
            for optimizer in self.optimizers:
                for key, tensor in optimizer.state.get(parameter, {}).items():
                    state[f"optimizer.{name}.{key}"] = tensor
        return state

    def compute_gradients(self, functions: ForwardFunctions, batch: Batch) -> StepResult:
        """Set each parameter's `grad` to the gradient of the whole batch's loss, in every process.

        Args:
            functions: The augmentation and the forward pass to use.
            batch: The step's input.

        Returns:
            The loss and the outputs of the whole batch.
        """
        self._trained_modules.zero_grad()
        backpropagate = self._backpropagate_in_chunks if self.chunk_count > 1 else self._backpropagate_whole_batch
        result = backpropagate(functions, batch)
        unreduced_modules = self.objective if functions.reduces_gradients else self._trained_modules
        gradients = [parameter.grad for parameter in unreduced_modules.parameters() if parameter.grad is not None]
        self.distributed.all_reduce_sum([result.loss, *gradients])
        return result

    def _build_step_function(self, loader: BatchLoader, allow_compile: bool) -> StepFunction:
        # User code may do something different at every step, so only built-in components are compiled or captured.
        is_built_in = (
            self.objective.is_capturable and loader.is_capturable and self.module.encoder.builder.is_rebuildable
        )
        if not (self.recipe.speedups and is_built_in and self.device.type in ACCELERATED_DEVICE_TYPES):
            return partial(self._update_parameters, self.eager_functions)
        plan = AccelerationPlan.select(self.module, self.recipe, self.distributed, self.chunk_count, allow_compile)
        context = StepContext(
            get_state=self.get_state,
            parameters=list(self._trained_modules.parameters()),
            save_host_state=self._save_host_state,
            # On a GPU, fp32 means TF32, which has the mantissa of fp16.
            epsilon=torch.finfo(torch.bfloat16 if self.precision == "bf16" else torch.float16).eps,
            distributed=self.distributed,
        )
        return AcceleratedStep(
            plan, self._update_parameters, self.eager_functions, self.module, context, lambda: loader.view_size
        )

    def _update_parameters(self, functions: ForwardFunctions, batch: Batch) -> StepResult:
        result = self.compute_gradients(functions, batch)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        with torch.no_grad():
            self.objective.update_state(result.batch)
        if self.objective.momentum_encoder is not None:
            self.objective.momentum_encoder.update_from(self.module.encoder)
        return result

    def _run_network(self, network: Callable[[Tensor], Tensor], views: Tensor) -> Tensor:
        """Map views (V, B_local, ...) to outputs (V * B_local, D)."""
        with hardware.autocast(self.device, self.precision), self.distributed.synchronize_batch_norm():
            return network(views.flatten(0, 1))

    def _backpropagate_loss(self, shard_outputs: Tensor, shard_targets: Tensor | None, batch: Batch) -> StepResult:
        """Differentiate the loss of this process's outputs (V * B_local, D) and its momentum encoder's, if any."""

        def gather_shards(rows: Tensor, groups: Sequence[ViewParameters]) -> Tensor:
            view_count = sum(map(count_views, groups))
            return self.distributed.all_gather(rows.unflatten(0, (view_count, -1)), len(batch.indices))

        outputs = gather_shards(shard_outputs, [batch.augmentation_parameters, *batch.local_view_parameters])
        if shard_targets is None:
            targets = outputs[: count_views(batch.augmentation_parameters)].detach()
        else:
            targets = gather_shards(shard_targets, [batch.augmentation_parameters])
        loss = self.objective.compute_loss(BatchOutputs(outputs, targets, batch.indices), self.local_slice)
        self.scaler.scale(loss).backward()
        return StepResult(loss.detach(), BatchOutputs(outputs.detach(), targets, batch.indices))

    def _backpropagate_whole_batch(self, functions: ForwardFunctions, batch: Batch) -> StepResult:
        views = functions.create_views(batch.pixels, batch.augmentation_parameters)
        teacher = self.objective.momentum_encoder
        # The teacher runs first, so that its activations are freed before the student's are stored.
        targets = None if teacher is None else self._run_network(teacher, views)
        outputs = self._run_network(functions.forward, views)
        for parameters in batch.local_view_parameters:
            local_views = self._loader.create_local_views(batch.pixels, parameters)
            outputs = torch.cat([outputs, self._run_network(functions.forward, local_views)])
        return self._backpropagate_loss(outputs, targets, batch)

    def _backpropagate_in_chunks(self, functions: ForwardFunctions, batch: Batch) -> StepResult:
        image_count = len(batch.pixels)
        groups = [batch.augmentation_parameters, *batch.local_view_parameters]
        chunks = self._split_into_chunks(groups, image_count)
        teacher = self.objective.momentum_encoder
        targets_by_chunk: dict[int, Tensor] = {}

        def forward_chunk(chunk_index: int) -> Tensor:
            group_index, rows, _ = chunks[chunk_index]
            view_indices = rows // image_count
            image_indices = rows % image_count
            self._seed_torch(substream=1 + chunk_index)  # Both passes over a chunk need the same dropout masks.
            parameters = {
                name: values[view_indices, image_indices][None] for name, values in groups[group_index].items()
            }
            create_views = self._loader.create_local_views if group_index else functions.create_views
            views = create_views(batch.pixels[image_indices], parameters)
            outputs = self._run_network(functions.forward, views)
            if teacher is not None and group_index == 0 and chunk_index not in targets_by_chunk:
                targets_by_chunk[chunk_index] = self._run_network(teacher, views)
            return outputs

        def backpropagate_loss(outputs: Tensor) -> StepResult:
            targets = None
            if targets_by_chunk:
                rows = torch.cat([chunks[chunk_index].group_rows for chunk_index in targets_by_chunk])
                targets = torch.cat(list(targets_by_chunk.values()))[rows.argsort()]
            return self._backpropagate_loss(outputs, targets, batch)

        batch_rows = [chunk.batch_rows for chunk in chunks]
        return backpropagate_in_chunks(self.module, forward_chunk, backpropagate_loss, batch_rows)

    def _split_into_chunks(self, groups: Sequence[ViewParameters], image_count: int) -> list[_Chunk]:
        """Divide each group of views into chunks, since a forward pass takes views of one size."""
        rng = self._create_rng()
        chunks = []
        first_row = 0
        for group_index, view_count in enumerate(map(count_views, groups)):
            # Views are shuffled individually. If the views of an image were always in the same chunk, the network
            # could identify positives from the chunk's batch norm statistics.
            permutation = torch.from_numpy(rng.permutation(view_count * image_count)).to(self.device)
            chunk_count = min(self.chunk_count, self._compute_max_chunk_count(view_count))
            chunks += [_Chunk(group_index, rows, first_row + rows) for rows in permutation.tensor_split(chunk_count)]
            first_row += len(permutation)
        return chunks

    def _compute_max_chunk_count(self, view_count: int) -> int:
        return max(1, view_count * self._min_shard_size // MIN_VIEWS_PER_CHUNK)

    def _save_host_state(self) -> Callable[[], None]:
        """Return a function that restores what a step changes outside `get_state`: the seed and the loss scale."""
        scaler_state = self.scaler.state_dict()

        def restore_host_state() -> None:
            self._seed_torch()
            if scaler_state:
                # `update` needs the scale tensor, which the first call of `scale` creates.
                self.scaler.scale(self._learning_rate.primary)
                # This also discards the record of an optimizer step that an error interrupted.
                self.scaler.update(scaler_state["scale"])
                self.scaler.load_state_dict(scaler_state)

        return restore_host_state

    def _create_rng(self, substream: int = 0) -> np.random.Generator:
        entropy = [self.recipe.seed, RandomStream.FORWARD_PASS, self._step, self.distributed.rank, substream]
        return np.random.default_rng(entropy)

    def _seed_torch(self, substream: int = 0) -> None:
        hardware.seed_torch(self.device, int(self._create_rng(substream).integers(TORCH_SEED_LIMIT)))

    @torch.no_grad()
    def _create_optimizer_state(self) -> None:
        """Allocate the state that optimizers create in their first step, so that a checkpoint can be loaded into it."""
        parameters: list[Tensor] = [
            parameter for parameter in self._trained_modules.parameters() if parameter.requires_grad
        ]
        initial_values = [parameter.clone() for parameter in parameters]
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        for optimizer in self.optimizers:
            optimizer.step()
            # A state of all zeros is equivalent to that before the first step.
            for parameter_state in optimizer.state.values():
                for tensor in parameter_state.values():
                    tensor.zero_()
        for parameter, value in zip(parameters, initial_values, strict=True):
            parameter.copy_(value)

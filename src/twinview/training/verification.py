"""Run-time verification of an accelerated training step against the eager step."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from twinview.distributed.process_group import DistributedContext
from twinview.errors import format_parameter
from twinview.training.batch_loader import Batch
from twinview.training.objectives.base import BatchOutputs
from twinview.utils.logging import logger

VERIFIED_STEP_COUNT = 2  # The second step shows that a CUDA graph reads new inputs.
# A correct step differs from the eager one by about the measured noise. This allows for that estimate's variance.
NOISE_MULTIPLE = 3.0
# Relative to the update's norm. It covers values that no parameter affects, whose measured noise is therefore zero.
MIN_RELATIVE_TOLERANCE = 1e-3
MIN_TOLERANCE_DIVISOR = 1e-30  # Prevents division by zero for a tensor that the step does not change.
MAX_ERROR_MESSAGE_LENGTH = 160  # Characters of a compiler's error, which can be pages long, that a warning quotes.


class StepResult(NamedTuple):
    """The detached results of a training step.

    Attributes:
        loss: Scalar loss of the whole batch.
        batch: Network outputs of the whole batch.
    """

    loss: Tensor
    batch: BatchOutputs


type StepFunction = Callable[[Batch], StepResult]


@dataclass(frozen=True)
class StepContext:
    """What is needed to repeat one step from the same state.

    Attributes:
        get_state: Returns every tensor that a step modifies.
        parameters: The parameters among those tensors.
        save_host_state: Returns a function that restores the random seed and the loss scale.
        epsilon: Machine epsilon of the dtype in which the network computes.
        distributed: The training processes, which accept or reject a step together.
    """

    get_state: Callable[[], Mapping[str, Tensor]]
    parameters: Sequence[Tensor]
    save_host_state: Callable[[], Callable[[], None]]
    epsilon: float
    distributed: DistributedContext


class VerifiedStep:
    """An accelerated step that is replaced by the reference step if it fails or gives a different update.

    Rounding noise varies by orders of magnitude between networks, so no fixed tolerance fits. It is measured: the
    reference step runs again from parameters perturbed by one rounding error, which changes every later rounding.

    Args:
        description: What the accelerated step does, as the subject of a warning.
        accelerated_step: The step to verify. It is released on rejection.
        reference_step: The eager step. While steps are compared, its update is the one that is applied.
        context: The state that both steps modify.
        unverified_call_count: Calls that go to `accelerated_step` before verification starts.

    Attributes:
        active_step: The accelerated step or, once that is rejected, the reference step.
    """

    def __init__(
        self,
        description: str,
        accelerated_step: StepFunction,
        reference_step: StepFunction,
        context: StepContext,
        unverified_call_count: int = 0,
    ) -> None:
        self.active_step = accelerated_step
        self._description = description
        self._reference_step = reference_step
        self._context = context
        self._unverified_call_count = unverified_call_count
        self._call_count = 0

    @property
    def is_pending(self) -> bool:
        """Whether the accelerated step has been neither accepted nor rejected yet."""
        is_rejected = self.active_step is self._reference_step
        return not is_rejected and self._call_count < self._unverified_call_count + VERIFIED_STEP_COUNT

    def __call__(self, batch: Batch) -> StepResult:
        should_verify = self.is_pending and self._call_count >= self._unverified_call_count
        self._call_count += 1
        return self._verify_step(batch) if should_verify else self.active_step(batch)

    def _verify_step(self, batch: Batch) -> StepResult:
        distributed = self._context.distributed
        initial_state = _clone_state(self._context.get_state())
        measure_update = partial(self._measure_update, batch, self._context.save_host_state())
        failure = None
        try:
            _, accelerated_update = measure_update(self.active_step, initial_state)
        except Exception as error:  # Compilers and drivers raise many exception types.
            first_line = str(error).strip().partition("\n")[0]
            failure = f"failed ({first_line[:MAX_ERROR_MESSAGE_LENGTH]})"
        if distributed.all_reduce_any(failure is not None):
            self._reject_step(failure or "failed in another process")
            result, _ = measure_update(self._reference_step, initial_state)
            return result

        _, perturbed_update = measure_update(self._reference_step, self._perturb_parameters(initial_state))
        result, reference_update = measure_update(self._reference_step, initial_state)
        name, error_norm, tolerance = _find_largest_error(accelerated_update, reference_update, perturbed_update)
        summary = f"{name} differs by {error_norm:.3g}, with tolerance {tolerance:.3g}"
        logger.debug(f"{self._description}: {summary}.")
        is_within_tolerance = error_norm <= tolerance  # False for NaN.
        if distributed.all_reduce_any(not is_within_tolerance):
            self._reject_step(f"does not match the eager step ({summary})")
        return result

    def _reject_step(self, reason: str) -> None:
        logger.warning(
            f"{self._description} {reason}. Continuing without it. "
            f"Pass {format_parameter('speedups', False)} to skip the attempt."
        )
        self.active_step = self._reference_step

    def _measure_update(
        self,
        batch: Batch,
        restore_host_state: Callable[[], None],
        step: StepFunction,
        initial_state: Mapping[str, Tensor],
    ) -> tuple[StepResult, dict[str, Tensor]]:
        """Run `step` from `initial_state`. Return its result, and its outputs with the change of each state tensor."""
        self._load_state(initial_state)
        restore_host_state()
        result = step(batch)
        state = self._context.get_state()
        update = {name: tensor.detach().float() - initial_state[name].float() for name, tensor in state.items()}
        update["the output"] = result.batch.outputs.to(torch.float32, copy=True)
        return result, update

    @torch.no_grad()
    def _load_state(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self._context.get_state().items():
            tensor.copy_(state[name])

    @torch.no_grad()
    def _perturb_parameters(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return `state` with each parameter scaled by an independent factor within 1 ± epsilon / 2."""
        self._load_state(state)
        generator = torch.Generator(self._context.parameters[0].device).manual_seed(0)
        for parameter in self._context.parameters:
            noise = torch.empty_like(parameter).uniform_(-0.5, 0.5, generator=generator)
            parameter.addcmul_(parameter, noise, value=self._context.epsilon)
        return _clone_state(self._context.get_state())


def _clone_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in state.items()}


def _find_largest_error(
    accelerated: Mapping[str, Tensor], reference: Mapping[str, Tensor], perturbed: Mapping[str, Tensor]
) -> tuple[str, float, float]:
    """Return the name, error norm and tolerance of the update that uses the largest fraction of its tolerance."""
    groups = defaultdict(list)
    for name, update in reference.items():
        # A single vector has too few elements for a stable noise estimate, so vectors of one kind are pooled.
        group_name = name if update.ndim > 1 else f"*.{name.rpartition('.')[2]}"
        groups[group_name].append(name)

    def compute_norms(names: list[str]) -> Tensor:
        actual, expected, noisy = (
            torch.cat([update[name].flatten() for name in names]) for update in (accelerated, reference, perturbed)
        )
        return torch.stack([(actual - expected).norm(), (noisy - expected).norm(), expected.norm()])

    error_norms, noise_norms, update_norms = torch.stack([compute_norms(names) for names in groups.values()]).cpu().T
    tolerances = NOISE_MULTIPLE * noise_norms + MIN_RELATIVE_TOLERANCE * update_norms
    # `argmax` treats NaN as the largest value.
    index = int((error_norms / tolerances.clamp(min=MIN_TOLERANCE_DIVISOR)).argmax())
    return list(groups)[index], float(error_norms[index]), float(tolerances[index])

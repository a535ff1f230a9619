"""User-supplied backbones, augmentations and losses, and the fingerprints that identify them when a run resumes."""

import copy
import math
import random
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from twinview.config.recipe import Recipe
from twinview.errors import TwinviewError, format_parameter
from twinview.models.encoder import Encoder
from twinview.training.objectives.custom import LossFunction
from twinview.training.objectives.self_supervised import SelfSupervisedObjective
from twinview.utils import hardware

# Maps images (B, C, H, W) in [0, 1] to one view of each, or to a list of all their views.
AugmentFunction = Callable[[Tensor], Tensor | Sequence[Tensor]]
Fingerprints = dict[str, float | None]

# The number of random images that an augmentation is fingerprinted on. Saved fingerprints depend on it.
FINGERPRINT_IMAGE_COUNT = 8
# A function's fingerprint is a floating-point result, so it is compared with a tolerance for other hardware's rounding.
FINGERPRINT_RELATIVE_TOLERANCE = 1e-4
FINGERPRINT_ABSOLUTE_TOLERANCE = 1e-6


class CustomComponents(NamedTuple):
    """The user's replacements for built-in components. None selects the built-in one.

    Attributes:
        encoder: A backbone from images (B, C, H, W) to features (B, D).
        augment: A function from images (B, C, H, W) in [0, 1] to one view of each, or to a list of all views.
        loss: A function from one tensor (N, D) per view to a scalar.
        method: A pretraining method.
    """

    encoder: nn.Module | None = None
    augment: AugmentFunction | None = None
    loss: LossFunction | None = None
    method: type[SelfSupervisedObjective] | None = None

    def compute_fingerprints(self, model: Encoder, recipe: Recipe) -> Fingerprints:
        """Compute a number that identifies each custom component.

        A backbone is identified by its module structure, and a function by its output for a fixed input. A function may
        therefore be renamed or wrapped, but not changed. A method is identified by its class name.

        Args:
            model: Supplies the device, the number of channels and the projection dimension.
            recipe: Supplies the image size, the number of views and the batch size.

        Returns:
            The fingerprints by field name. That of a function whose output is not reproducible is None.

        Raises:
            TwinviewError: If `augment` does not return one view of each image.
        """
        fingerprints: Fingerprints = {}
        generator = torch.Generator().manual_seed(0)
        if self.encoder is not None:
            structure = re.sub("0x[0-9a-f]+", "", repr(self.encoder))  # Memory addresses differ between processes.
            fingerprints["encoder"] = zlib.crc32(structure.encode())
        if self.augment is not None:
            shape = (FINGERPRINT_IMAGE_COUNT, model.spec.bands, recipe.image_size, recipe.image_size)
            images = torch.rand(shape, generator=generator).to(model.device)
            fingerprints["augment"] = _compute_function_fingerprint(self.augment, _concatenate_custom_views, images)
        if self.loss is not None:
            projections = torch.randn(
                recipe.total_view_count, recipe.batch_size, model.get_output_dim("z"), generator=generator
            )
            fingerprints["loss"] = _compute_function_fingerprint(
                self.loss, _apply_custom_loss, projections.to(model.device)
            )
        if self.method is not None:
            fingerprints["method"] = zlib.crc32(self.method.__name__.encode())
        return fingerprints


NO_CUSTOM_COMPONENTS = CustomComponents()


def list_component_changes(saved: Fingerprints, current: Fingerprints, is_same_device_type: bool) -> list[str]:
    """List the custom components that were added, removed or changed since a run started.

    Args:
        saved: The fingerprints that the run started with.
        current: The fingerprints of this call.
        is_same_device_type: Whether both were computed on the same type of device. Otherwise the augmentation is not
            compared, because each type has its own random number generator.

    Returns:
        A phrase for each such component.
    """

    def has_changed(name: str) -> bool:
        if name not in saved or name not in current:
            return True
        saved_value = saved[name]
        current_value = current[name]
        if saved_value is None or current_value is None or (name == "augment" and not is_same_device_type):
            return False
        if name in ("encoder", "method"):
            return saved_value != current_value
        return not math.isclose(
            saved_value, current_value, rel_tol=FINGERPRINT_RELATIVE_TOLERANCE, abs_tol=FINGERPRINT_ABSOLUTE_TOLERANCE
        )

    return [f"the custom {format_parameter(name)} has changed" for name in sorted(saved | current) if has_changed(name)]


@contextmanager
def fork_seeded_rng(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and `random`, which user code may use, and restore them on exit.

    Args:
        device: The device whose generator is seeded along with the CPU's.
        seed: A non-negative integer below 2**64.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        hardware.seed_torch(device, seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def apply_custom_augment(augment: AugmentFunction, images: Tensor) -> list[Tensor]:
    """Call the user's augmentation once.

    Args:
        augment: The function. It receives a copy of `images`, so it may work in place.
        images: Images of shape (B, C, H, W) in [0, 1].

    Returns:
        One or more float32 tensors of shape (B, C, H', W'), whose heights and widths may differ.

    Raises:
        TwinviewError: If `augment` returns anything but such a tensor, or a list or tuple of them.
    """
    result = augment(images.clone(memory_format=torch.contiguous_format))
    views: Sequence[Any] = result if isinstance(result, list | tuple) and result else [result]
    for view in views:
        if not isinstance(view, Tensor) or view.ndim != 4 or view.shape[:2] != images.shape[:2]:
            actual = tuple(view.shape) if isinstance(view, Tensor) else type(view).__name__
            raise TwinviewError(
                f"{format_parameter('augment')} must return one view of each image, as a tensor (B, C, H, W), or a "
                f"list of such tensors. For an input of shape {tuple(images.shape)} it returned {actual}."
            )
    return [view.as_subclass(Tensor).float() for view in views]


@torch.no_grad()
def count_custom_views(augment: AugmentFunction, num_channels: int, image_size: int, device: torch.device) -> int:
    """Count the views that one call of the user's augmentation returns.

    Args:
        augment: The function.
        num_channels: The channel count of its input.
        image_size: The height and width of its input.
        device: The training device.

    Returns:
        1 if it returns a tensor, or else the length of its list.

    Raises:
        TwinviewError: If `augment` does not return views.
    """
    if isinstance(augment, nn.Module):
        augment = copy.deepcopy(augment).to(device)
    with fork_seeded_rng(device, 0):
        images = torch.rand(FINGERPRINT_IMAGE_COUNT, num_channels, image_size, image_size, device=device)
        return len(apply_custom_augment(augment, images))


def _concatenate_custom_views(augment: AugmentFunction, images: Tensor) -> Tensor:
    return torch.cat([view.flatten() for view in apply_custom_augment(augment, images)])


def _apply_custom_loss(loss: LossFunction, projections: Tensor) -> Tensor:
    return torch.as_tensor(loss(*projections))


@torch.no_grad()
def _compute_function_fingerprint(
    function: Any, apply: Callable[[Any, Tensor], Tensor], inputs: Tensor
) -> float | None:
    """Reduce `apply(function, inputs)` to one number, or return None if that number is not reproducible."""
    if isinstance(function, nn.Module):
        if any(parameter.requires_grad for parameter in function.parameters()):
            return None  # Trainable weights are random at first, and different after training.
        function = copy.deepcopy(function).to(inputs.device)

    def compute_checksum() -> float:
        with fork_seeded_rng(inputs.device, 0):
            values = apply(function, inputs).flatten().float().cpu()
        position_weights = 1 + torch.arange(len(values)).sin()  # A plain mean would not change under a flip.
        return float((values * position_weights).mean())

    checksum = compute_checksum()
    return checksum if checksum == compute_checksum() else None

"""The conversion and validation of arguments that the public loss functions share."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twinview.errors import TwinviewError
from twinview.ops.linalg import promote_to_float32


def disable_autocast[**P](function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Decorate a loss so that its matrix products keep the precision of their inputs.

    Args:
        function: A loss with at least one tensor argument, which gives the device.

    Returns:
        The function, running outside autocast.
    """

    @wraps(function)
    def run_without_autocast(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        device_types = (value.device.type for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        with torch.autocast(next(device_types, "cpu"), enabled=False):
            return function(*args, **kwargs)

    return run_without_autocast


def stack_views(views: Sequence[Tensor], min_view_count: int = 1) -> Tensor:
    """Stack the embeddings of several views.

    Args:
        views: V tensors of shape (N, D).
        min_view_count: The lowest V that the loss accepts.

    Returns:
        Shape (V, N, D), in at least float32.

    Raises:
        TwinviewError: If the shapes differ or are not two-dimensional, or there are too few views.
    """
    shapes = [tuple(getattr(view, "shape", ())) for view in views]
    if len(set(shapes)) != 1 or len(shapes[0]) != 2:
        raise TwinviewError(
            f"Expected `views` of one shape (N, D), got the shapes {shapes}. Pass all other arguments by keyword."
        )
    if len(views) < min_view_count:
        raise TwinviewError(f"Expected at least {min_view_count} `views`, got {len(views)}.")
    return promote_to_float32(torch.stack(list(views)))


def detach_targets(outputs: Tensor, targets: Tensor) -> Tensor:
    """Stop the gradient of a loss's targets, and check that they match the outputs.

    Args:
        outputs: Shape (N, D).
        targets: Shape (N, D), or (T, N, D) for T targets of each output.

    Returns:
        The targets of shape (T, N, D), in at least float32.

    Raises:
        TwinviewError: If the shapes are inconsistent.
    """
    if outputs.ndim != 2 or targets.ndim > 3 or targets.shape[-2:] != outputs.shape:
        raise TwinviewError(
            "Expected outputs of shape (N, D) and targets of shape (N, D) or (T, N, D), "
            f"got {tuple(outputs.shape)} and {tuple(targets.shape)}."
        )
    return promote_to_float32(targets.detach()).reshape(-1, *outputs.shape)


def encode_ids(values: Tensor | Sequence[Any], device: torch.device) -> Tensor:
    """Convert labels or group names to integers that are equal where they are.

    Args:
        values: N integers in a tensor, or N values of any sortable type.
        device: The device of the result.

    Returns:
        Integers of shape (N,).
    """
    ids = values if isinstance(values, Tensor) else np.unique(np.asarray(values), return_inverse=True)[1]
    return torch.as_tensor(ids, device=device)

"""Temporary eval mode for a module that the caller may be training."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Put a module in eval mode and disable autograd. On exit, restore the mode of each of its layers.

    Args:
        module: The module. Its layers may be in different modes.
    """
    training_layers = _find_training_layers(module)
    if training_layers:
        module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer in training_layers:
            layer.training = True


def _find_training_layers(module: nn.Module) -> list[nn.Module]:
    """Traverse the layers without `modules()`, whose nested generators add to the latency of a single image."""
    layers = [module]
    for layer in layers:
        if layer._modules:
            layers += [child for child in layer._modules.values() if child is not None]
    return [layer for layer in layers if layer.training]

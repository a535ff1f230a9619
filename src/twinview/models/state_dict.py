"""Adaptation of a state dict to a model with another number of input channels."""

from collections.abc import Mapping

from torch import Tensor

from twinview.errors import TwinviewError

StateDict = dict[str, Tensor]


def adapt_input_channels(
    source: Mapping[str, Tensor], target: Mapping[str, Tensor], source_channels: int, target_channels: int
) -> StateDict:
    """Adapt the weights of every convolution that reads the image. A stem with several branches has more than one.

    Args:
        source: The weights to adapt.
        target: The state dict of the destination model. Only its shapes are used.
        source_channels: The number of input channels that `source` was trained on.
        target_channels: The number of input channels of the destination model.

    Returns:
        The tensors of `source`, in the shapes of `target`.

    Raises:
        TwinviewError: If a tensor's shape differs in anything but the input channels of a convolution.
    """
    adapted = dict(source)
    if source_channels == target_channels:
        return adapted

    from timm.models import adapt_input_conv

    for name, weight in source.items():
        if name not in target or weight.shape == target[name].shape:
            continue
        target_shape = target[name].shape
        if weight.ndim != 4 or weight.shape[1] * target_channels != target_shape[1] * source_channels:
            raise TwinviewError(
                f"The weights {name} cannot be adapted from {source_channels} to {target_channels} input channels. "
                "Use another model."
            )
        # A space-to-depth stem has one set of filters for each pixel offset.
        filters = weight.reshape(-1, source_channels, *weight.shape[2:])
        adapted[name] = adapt_input_conv(target_channels, filters, source_channels).reshape(target_shape)
    return adapted

"""The module that a training step runs: an encoder followed by its head, with frozen layers in evaluation mode."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self, override

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from twinview.models.encoder import Encoder


class TrainingModule(nn.Module):
    """Maps views to the outputs that an objective takes. Creating it disables the gradients of frozen parameters.

    Args:
        encoder: The model to train. Its attribute name prefixes the tensor names in checkpoints.
        freeze: "none", "bn" for the backbone's batch norm statistics, or "backbone" for all of the backbone.
        takes_features: Whether inputs are cached backbone features, which go directly to the adapter's head.
    """

    def __init__(self, encoder: Encoder, freeze: str, takes_features: bool = False) -> None:
        super().__init__()
        self.encoder = encoder
        self.takes_features = takes_features
        self._frozen_modules = _find_frozen_backbone_modules(encoder, freeze)
        if encoder.spec.has_adapter and not takes_features:  # An adapter is trained only on cached features.
            encoder.adapter.requires_grad_(False)
            self._frozen_modules.extend(encoder.adapter.modules())
        if freeze == "backbone":
            encoder.backbone.requires_grad_(False)
            encoder.adapter.requires_grad_(takes_features)

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen_modules:
            module.training = False
        return self

    def forward(self, views: Tensor) -> Tensor:
        """Compute the head's outputs.

        Args:
            views: Images of shape (N, C, H, W), or features with one row for each view if `takes_features` is set.

        Returns:
            Projections or logits of shape (N, D).
        """
        head = self.encoder.adapter.get_submodule("head") if self.takes_features else self.encoder.head
        features = views if self.takes_features else self.encoder.encode(views)
        outputs: Tensor = head(features)
        return outputs

    @torch.no_grad()
    def compute_weight_norm(self) -> float:
        """Compute the median RMS filter norm of the trained layers, which grows if the learning rate is too high."""
        weights = [parameter for parameter in self.parameters() if parameter.ndim > 1 and parameter.requires_grad]
        if not weights:
            return 1
        return float(torch.stack([weight.norm() / len(weight) ** 0.5 for weight in weights]).median())

    def recalibrate_batch_norm(self, batches: Iterable[Tensor]) -> None:
        """Recompute the running statistics of every batch norm layer that is not frozen.

        Training computes them on small augmented crops, whose statistics differ from those of whole images.

        Args:
            batches: Images of shape (B, C, H, W), preprocessed as for inference.
        """
        # `update_bn` resets every layer that tracks statistics, even in evaluation mode.
        frozen_norms = [module for module in self._frozen_modules if getattr(module, "track_running_stats", False)]
        for module in frozen_norms:
            module.track_running_stats = False  # type: ignore[assignment]
        update_bn(batches, self)
        for module in frozen_norms:
            module.track_running_stats = True  # type: ignore[assignment]


def _find_frozen_backbone_modules(encoder: Encoder, freeze: str) -> list[nn.Module]:
    modules = list(encoder.backbone.modules())
    if freeze == "backbone":
        return modules
    norms = [module for module in modules if hasattr(module, "running_mean")]
    if freeze == "bn":
        return norms
    if encoder.builder.is_rebuildable:
        return []
    # The user may have frozen a part of a custom backbone.
    return [norm for norm in norms if {parameter.requires_grad for parameter in norm.parameters()} == {False}]


@contextmanager
def preserve_buffers(module: nn.Module) -> Iterator[list[Tensor]]:
    """Undo the changes that the block makes to buffers, such as batch norm statistics.

    Args:
        module: The module whose buffers are restored on exit.

    Yields:
        Copies of the buffers from before the block, in the order of `module.buffers()`.
    """
    initial_values = [buffer.clone() for buffer in module.buffers()]
    try:
        yield initial_values
    finally:
        for buffer, value in zip(module.buffers(), initial_values, strict=True):
            buffer.copy_(value)

"""Temperature scaling that is folded into a classifier's head."""

import torch

from twinview.models.encoder import Encoder


@torch.no_grad()
def scale_logits(classifier: Encoder, factor: float) -> None:
    """Multiply a classifier's logits by a constant, in place. Its confidence changes, and its predictions do not.

    Args:
        classifier: A model whose head is one linear layer.
        factor: The inverse temperature. It must be positive.
    """
    for parameter in classifier.head.parameters():
        parameter.mul_(factor)

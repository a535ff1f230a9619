"""The memory bank of instance discrimination, from which Wang & Liu take their negatives."""

import torch
from torch import Tensor, nn

from twinview.errors import TwinviewError
from twinview.ops.linalg import normalize_rows


class MemoryBank(nn.Module):
    """One unit vector for each image of a dataset: a moving average of its embeddings, initially random.

    Args:
        images: The number of images in the dataset.
        size: The embedding dimension D.
        momentum: The weight of the stored vector in an update. The default is that of Wu et al.'s code for instance
            discrimination.

    Attributes:
        vectors: A buffer of shape (images, D).

    Raises:
        TwinviewError: If `images` is below 2.
    """

    vectors: Tensor

    def __init__(self, images: int, size: int, momentum: float = 0.5) -> None:
        super().__init__()
        if images < 2:
            raise TwinviewError(f"A memory bank needs at least 2 images to have negatives, got images={images}.")
        self.momentum = momentum
        self.register_buffer("vectors", normalize_rows(torch.randn(images, size)))

    @torch.no_grad()
    def update(self, indices: Tensor, *views: Tensor) -> None:
        """Blend the mean of the normalized views into the bank, and normalize again. Call this after the loss.

        Args:
            indices: The bank row of each image, of shape (N,).
            *views: One or more embeddings of shape (N, D).
        """
        batch_vectors = normalize_rows(torch.stack(views)).mean(0).to(self.vectors.dtype)
        stored_vectors = self.vectors[indices]
        updated_vectors = normalize_rows(batch_vectors.lerp(stored_vectors, self.momentum))
        # One half-precision step that overflows must not leave NaN in the bank permanently.
        self.vectors[indices] = torch.where(updated_vectors.isfinite(), updated_vectors, stored_vectors)

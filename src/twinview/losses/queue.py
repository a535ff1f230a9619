"""A first-in, first-out queue of embeddings: MoCo's dictionary and NNCLR's support set."""

import torch
from torch import Tensor, nn

from twinview.ops.linalg import normalize_rows


class Queue(nn.Module):
    """The most recent unit vectors, each with the id of its image. It starts with random vectors of no image.

    Args:
        size: The number K of vectors.
        dim: Their length D.

    Attributes:
        vectors: A buffer of shape (K, D).
        ids: A buffer of shape (K,), with -1 for the initial vectors.
    """

    vectors: Tensor
    ids: Tensor
    position: Tensor

    def __init__(self, size: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("vectors", normalize_rows(torch.randn(size, dim)))
        self.register_buffer("ids", torch.full((size,), -1))
        self.register_buffer("position", torch.tensor(0))

    @torch.no_grad()
    def enqueue(self, vectors: Tensor, ids: Tensor) -> None:
        """Replace the oldest vectors. Call this after the backward pass.

        Args:
            vectors: Embeddings of shape (N, D). If N exceeds K, the last K are kept.
            ids: An integer for each, of shape (N,), such as its image's index.
        """
        size = len(self.vectors)
        new_vectors = normalize_rows(vectors[-size:]).to(self.vectors.dtype)
        rows = (self.position + torch.arange(len(new_vectors), device=self.position.device)) % size
        # One half-precision step that overflows must not make the following losses NaN.
        self.vectors[rows] = torch.where(new_vectors.isfinite(), new_vectors, self.vectors[rows])
        self.ids[rows] = ids[-size:]
        self.position.add_(len(new_vectors)).remainder_(size)

    @torch.no_grad()
    def find_nearest(self, vectors: Tensor) -> Tensor:
        """Look up the queued vector with the highest cosine similarity to each input.

        Args:
            vectors: Shape (..., D).

        Returns:
            Unit vectors of the same shape.
        """
        return self.vectors[(vectors.to(self.vectors.dtype) @ self.vectors.T).argmax(-1)]

"""A bounded memory bank of normal patches, and the distance of a patch from the nearest one.

A Gaussian accepts any blend of normal patches. If the images have several kinds of region, a defect can resemble such a
blend, and still be far from every stored patch.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from twinview.ops.linalg import compute_principal_basis, matmul_transposed

MAX_PROJECTION_DIM = 192
ENTRY_CHUNK_SIZE = 512  # Bounds the matrix of similarities.
# Projected tokens have a mean squared norm of 1. The square root of a smaller distance would magnify rounding errors.
MIN_DISTANCE = 0.02
MIN_TOKEN_NORM = 1e-4  # Keeps the projection finite if all patches are identical.
BASIS_TOKEN_COUNT = 4000
MOMENT_TOKEN_COUNT = 2000
# At most this fraction of the sampled patches is stored, since a stored patch lowers the score of its own image.
MAX_STORED_FRACTION = 1 / 6
# A patch is stored with a probability that grows with this power of its distance from a few random patches. Like a
# greedy coreset, that covers the rare kinds of normal region, but it takes one pass.
COVERAGE_EXPONENT = 6
ANCHOR_COUNT = 512


class PatchMemory(nn.Module):
    """Scores tokens by their distance from the nearest of M entries, in a principal subspace of R dimensions.

    Args:
        entry_count: M.
        token_dim: The length of a token, D.

    Attributes:
        center: The mean token, of shape (D,).
        projection: The scaled basis of the subspace, of shape (R, D).
        entries: Projected tokens of shape (M, R). Those of a small dataset are repeated.
        distance_mean: The mean distance of normal patches from the entries of other images, as a scalar.
        distance_std: Its standard deviation.
    """

    center: Tensor
    projection: Tensor
    entries: Tensor
    distance_mean: Tensor
    distance_std: Tensor

    def __init__(self, entry_count: int, token_dim: int) -> None:
        super().__init__()
        projection_dim = min(token_dim, MAX_PROJECTION_DIM)
        self.register_buffer("center", torch.zeros(token_dim))
        self.register_buffer("projection", torch.zeros(projection_dim, token_dim))
        self.register_buffer("entries", torch.zeros(entry_count, projection_dim))
        self.register_buffer("distance_mean", torch.tensor(MIN_DISTANCE))
        self.register_buffer("distance_std", torch.tensor(1.0))

    def forward(self, tokens: Tensor) -> Tensor:
        """Compute by how many standard deviations each token's distance exceeds the mean.

        Args:
            tokens: Shape (..., D).

        Returns:
            Scores of shape (...). They are at least 0, so that a patch gains little from being an entry itself.
        """
        distances = _compute_nearest_distances(self.project_tokens(tokens), self.entries)
        return ((distances - self.distance_mean) / self.distance_std).clamp(min=0)

    def project_tokens(self, tokens: Tensor) -> Tensor:
        """Map tokens to the subspace of `entries`.

        Args:
            tokens: Shape (..., D).

        Returns:
            Points of shape (..., R).
        """
        return F.linear(tokens - self.center, self.projection)

    def fit_projection(self, tokens: Tensor, generator: torch.Generator) -> None:
        """Fit `center` and `projection`.

        Args:
            tokens: A random sample of normal patches, of shape (S, D).
            generator: CPU generator for the initial basis.
        """
        self.center.copy_(tokens.mean(0))
        residuals = tokens - self.center
        basis = compute_principal_basis(residuals, len(self.projection), generator).T.contiguous()
        token_norm = matmul_transposed(residuals, basis).square().sum(1).mean().sqrt()
        self.projection.copy_(basis / token_norm.clamp(min=MIN_TOKEN_NORM))

    def fit_entries(self, points: Tensor, image_indices: Tensor, generator: torch.Generator) -> None:
        """Select `entries`, and fit the moments of the distance.

        Args:
            points: The result of `project_tokens` for normal patches in random order, of shape (S, R).
            image_indices: The image of each, of shape (S,), on the CPU.
            generator: CPU generator for the selection.
        """
        stored_count = min(len(self.entries), max(1, int(MAX_STORED_FRACTION * len(points))))
        anchor_distances = _compute_nearest_distances(points, points[-min(ANCHOR_COUNT, stored_count) :])
        probabilities = anchor_distances.cpu().double() ** COVERAGE_EXPONENT
        stored_indices = torch.multinomial(probabilities, stored_count, generator=generator)
        self.entries.copy_(points[stored_indices[torch.arange(len(self.entries)) % stored_count]])

        # The patches of a new image have no entry from that image, so such entries are excluded here.
        is_same_image = image_indices[:MOMENT_TOKEN_COUNT, None] == image_indices[stored_indices]
        is_excluded = is_same_image & ~is_same_image.all(1, keepdim=True)
        pairwise_distances = torch.cdist(points[:MOMENT_TOKEN_COUNT], points[stored_indices])
        distances = pairwise_distances.masked_fill_(is_excluded.to(points.device), torch.inf).amin(1)
        self.distance_mean.copy_(distances.mean().clamp(min=MIN_DISTANCE))
        self.distance_std.copy_(distances.std(correction=0).clamp(min=MIN_DISTANCE))


def _compute_nearest_distances(points: Tensor, entries: Tensor) -> Tensor:
    """Return the distance (...) of points (..., R) from the nearest of `entries` (M, R), at least `MIN_DISTANCE`."""
    # |p - e|² = |p|² - 2 (p · e - |e|² / 2)
    chunk_maxima = [
        F.linear(points, chunk, chunk.square().sum(1) / -2).amax(-1) for chunk in entries.split(ENTRY_CHUNK_SIZE)
    ]
    squared_distances = points.square().sum(-1) - 2 * torch.stack(chunk_maxima).amax(0)
    return squared_distances.clamp(min=MIN_DISTANCE**2).sqrt()

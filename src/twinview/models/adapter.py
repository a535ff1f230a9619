"""The module that `adapt` trains on top of a frozen backbone."""

import copy
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from twinview.ops.cosine import compute_mean_cosine_similarity
from twinview.ops.linalg import compute_principal_basis

# The intermediate layers' statistics are reduced to this many principal components, the length of DINOv2-S's own h.
MAX_INTERMEDIATE_DIM = 384
# The head is a small SimCLR projection head, so that it trains on cached features in seconds.
HEAD_HIDDEN_DIM = 512
HEAD_OUTPUT_DIM = 128
HEAD_DROPOUT = 0.1
# The weight of the intermediate layers is the minimum plus the mean cosine similarity of the last layer's features.
# When that similarity is high, the last layer separates the images poorly.
MIN_INTERMEDIATE_WEIGHT = 0.15
MAX_INTERMEDIATE_WEIGHT = 0.6
# In h, the head's output weighs as much as its input, so that no information in the backbone features is lost.
MAX_HEAD_WEIGHT = 0.5
# With fewer images the head is less reliable, and its weight shrinks in proportion.
MIN_IMAGES_FOR_MAX_HEAD_WEIGHT = 500


class Adapter(nn.Module):
    """Maps multi-layer backbone features to a new h: a contrastive head's output, concatenated with its input.

    Args:
        part_dims: Lengths of the parts of the backbone features. The first part is the last layer's output, and the
            others are statistics of intermediate layers.

    Attributes:
        mean: Mean of the backbone features, of shape (sum(part_dims),).
        basis: Principal axes of the intermediate statistics, as columns.
        rotation: A scaled random orthogonal matrix that is applied last.
        mixing_weights: The weight of the intermediate layers in the head's input, and that of the head in h.
        head: The only trainable part.
    """

    mean: Tensor
    basis: Tensor
    rotation: Tensor
    mixing_weights: Tensor

    def __init__(self, part_dims: list[int]) -> None:
        super().__init__()
        self.part_dims = part_dims
        self._is_bypassed = False
        statistics_dim = sum(part_dims[1:])
        intermediate_dim = min(MAX_INTERMEDIATE_DIM, statistics_dim)
        head_input_dim = part_dims[0] + intermediate_dim
        output_dim = head_input_dim + HEAD_OUTPUT_DIM
        self.register_buffer("mean", torch.zeros(sum(part_dims)))
        self.register_buffer("basis", torch.zeros(statistics_dim, intermediate_dim))
        self.register_buffer("rotation", torch.zeros(output_dim, output_dim))
        self.register_buffer("mixing_weights", torch.zeros(2))
        self.head = nn.Sequential(
            nn.Dropout(HEAD_DROPOUT),
            nn.Linear(head_input_dim, HEAD_HIDDEN_DIM, bias=False),
            nn.BatchNorm1d(HEAD_HIDDEN_DIM),
            nn.ReLU(),
            nn.Linear(HEAD_HIDDEN_DIM, HEAD_OUTPUT_DIM, bias=False),
            nn.BatchNorm1d(HEAD_OUTPUT_DIM, affine=False),
        )

    def forward(self, features: Tensor) -> Tensor:
        """Compute the embeddings h.

        Args:
            features: Backbone features of shape (B, sum(part_dims)).

        Returns:
            Embeddings of shape (B, D).
        """
        if self._is_bypassed:
            return features[:, : self.part_dims[0]]
        head_inputs = self.compute_head_inputs(features)
        head_outputs = F.normalize(self.head(head_inputs))
        return _concatenate_weighted(head_inputs, head_outputs, self.mixing_weights[1]) @ self.rotation

    def compute_head_inputs(self, features: Tensor) -> Tensor:
        """Mix the last layer with the intermediate layers. Training takes nearest neighbors here as positive pairs.

        Args:
            features: Backbone features of shape (B, sum(part_dims)).

        Returns:
            Unit vectors of shape (B, D).
        """
        last_layer, intermediate = self._center_and_normalize(features)
        return _concatenate_weighted(last_layer, F.normalize(intermediate @ self.basis), self.mixing_weights[0])

    @torch.no_grad()
    def init_buffers(self, features: Tensor, seed: int) -> None:
        """Fit everything but the head to a sample of the data.

        Args:
            features: Backbone features of shape (N, sum(part_dims)).
            seed: Seed of the randomized PCA and of the rotation.
        """
        intermediate_weight = 0.0
        if self.basis.numel():
            similarity = compute_mean_cosine_similarity(features[:, : self.part_dims[0]])
            intermediate_weight = min(MAX_INTERMEDIATE_WEIGHT, MIN_INTERMEDIATE_WEIGHT + similarity)
        head_weight = MAX_HEAD_WEIGHT * min(1, len(features) / MIN_IMAGES_FOR_MAX_HEAD_WEIGHT)
        self.mixing_weights.copy_(torch.tensor([intermediate_weight, head_weight]))
        self.mean.copy_(features.mean(0))

        generator = torch.Generator().manual_seed(seed)
        _, intermediate = self._center_and_normalize(features)
        self.basis.copy_(compute_principal_basis(intermediate, self.basis.shape[1], generator))
        # After the rotation all components of h have the same scale, so a probe that standardizes them does not undo
        # the mixing weights.
        output_dim = len(self.rotation)
        orthogonal = torch.linalg.qr(torch.randn(output_dim, output_dim, generator=generator)).Q
        self.rotation.copy_(orthogonal * output_dim**0.5)

    def clone_bypassed(self) -> Self:
        """Return a copy that holds the same weights, but outputs the backbone's last layer unchanged."""
        adapter = copy.deepcopy(self)
        adapter._is_bypassed = True
        return adapter

    def _center_and_normalize(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Center and L2-normalize each part. Return the last layer's, and the concatenation of the others."""
        parts = [F.normalize(part) for part in (features.float() - self.mean).split(self.part_dims, dim=1)]
        no_columns = parts[0][:, :0]  # Keeps `torch.cat` valid for a backbone without intermediate parts.
        return parts[0], torch.cat([no_columns, *parts[1:]], dim=1)


def _concatenate_weighted(first: Tensor, second: Tensor, second_weight: Tensor) -> Tensor:
    """Concatenate unit vectors so that `second` contributes `second_weight` to dot products, and `first` the rest."""
    return torch.cat([(1 - second_weight).sqrt() * first, second_weight.sqrt() * second], dim=1)

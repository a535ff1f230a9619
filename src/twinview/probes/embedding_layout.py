"""The parts of an embedding h, which a probe for tags or values weights separately.

The parts suit different labels. The adapter's contrastive head separates clusters, which helps with tags, but it hides
the gradual changes that a value follows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from twinview.models.adapter import HEAD_OUTPUT_DIM, Adapter
from twinview.models.encoder import Encoder
from twinview.ops.linalg import matmul_transposed
from twinview.ops.standardization import MIN_STD, FeatureScaler


class EmbeddingLayout(NamedTuple):
    """How to divide an embedding of D columns into parts.

    Attributes:
        rotation: The orthogonal matrix (R, R) with which an adapter mixed the first R columns. R may be 0.
        mixed_dims: The lengths of the parts that it mixed. They sum to R.
        other_dims: The lengths of the parts that follow. They sum to D - R.
    """

    rotation: Tensor
    mixed_dims: list[int]
    other_dims: list[int]

    @classmethod
    def from_model(cls, model: Encoder) -> EmbeddingLayout:
        """Describe a model's embeddings.

        Args:
            model: Any model.

        Returns:
            The last layer, the intermediate layers and the contrastive head of an adapter, or else the image vector as
            one part. They are followed by any anomaly score, and by each pooled patch token.
        """
        summary_dims = []
        if model.patch_summary_dim:
            token_dim = model.get_anomaly_detector().summary_dim - 1
            summary_dims = [1] + [token_dim] * ((model.patch_summary_dim - 1) // token_dim)
        image_vector_dim = model.embedding_dim - model.patch_summary_dim
        adapter = model.adapter
        if not isinstance(adapter, Adapter) or image_vector_dim != len(adapter.rotation):  # It may be bypassed.
            return cls(torch.empty(0, 0), [], [image_vector_dim, *summary_dims])
        mixed_dims = [dim for dim in (adapter.part_dims[0], adapter.basis.shape[1], HEAD_OUTPUT_DIM) if dim]
        return cls(adapter.rotation / image_vector_dim**0.5, mixed_dims, summary_dims)

    @property
    def part_dims(self) -> list[int]:
        """The length of every part."""
        return self.mixed_dims + self.other_dims

    def separate_parts(self, embeddings: Tensor) -> Tensor:
        """Undo the rotation, so that each part is a range of columns.

        Args:
            embeddings: Shape (N, D).

        Returns:
            A new tensor of shape (N, D).
        """
        mixed, others = embeddings.tensor_split([len(self.rotation)], dim=1)
        return torch.cat([matmul_transposed(mixed, self.rotation.to(mixed)), others], dim=1)

    def mix_parts(self, separated: Tensor) -> Tensor:
        """Invert `separate_parts`. Since the rotation is orthogonal, this also converts the weight of a probe.

        Args:
            separated: Shape (N, D).

        Returns:
            Shape (N, D).
        """
        return self._replace(rotation=self.rotation.T).separate_parts(separated)

    def fit_scaler(self, separated: Tensor) -> FeatureScaler:
        """Fit the scaler that gives the columns of each part a mean variance of 1.

        Args:
            separated: A result of `separate_parts`, of shape (N, D).

        Returns:
            The scaler. The columns of a mixed part share one factor, since some are principal components, and scaling
            them individually would amplify the noise in the weakest.
        """
        mean, std = FeatureScaler.fit(separated)
        *mixed_stds, other_std = std.split([*self.mixed_dims, sum(self.other_dims)])
        shared_stds = [part.square().mean().sqrt().clamp(min=MIN_STD).expand_as(part) for part in mixed_stds]
        return FeatureScaler(mean, torch.cat([*shared_stds, other_std]))

"""Measures how a trained model's embeddings respond to flips and rotations, on a small sample of a dataset."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from twinview.data.decoded_dataset import load_decoded_dataset
from twinview.data.statistics import DatasetStatistics
from twinview.models.embedding import embed_batch
from twinview.models.encoder import Encoder
from twinview.ops.cosine import compute_mean_cosine_similarity
from twinview.utils import hardware
from twinview.utils.typing import Array

SAMPLE_SIZE = 32  # Only means are needed, and the probe counts against the time budget.
# A transform may change an image's class if it lowers the mean cosine similarity of centered embeddings below this.
MIN_INVARIANT_SIMILARITY = 0.7


@dataclass(frozen=True)
class InvarianceProbe:
    """A sample of images with a model's embeddings of them.

    Attributes:
        model: The model under test.
        images: Decoded images of shape (N, H, W, C).
        embeddings: Their embeddings, of shape (N, D).
    """

    model: Encoder
    images: Array
    embeddings: Tensor

    @classmethod
    def from_dataset(cls, model: Encoder, statistics: DatasetStatistics, image_size: int | None = None) -> Self:
        """Decode and embed a deterministic sample of a dataset, skipping unreadable images.

        Args:
            model: The model under test.
            statistics: Supplies the images and their intensity windows.
            image_size: The input size, or None for the model's.

        Returns:
            The probe.
        """
        intensity_windows = statistics.estimate_windows(model.spec.bands)
        preprocessing = model.spec.with_image_size(image_size).create_preprocessing(intensity_windows)
        sample = statistics.images.sample_subset(SAMPLE_SIZE)
        decoded = load_decoded_dataset(sample, preprocessing, use_cache=False, ignore_errors=True)
        images = decoded[np.arange(len(decoded))]
        return cls(model, images, _embed_images(model, images))

    @property
    def mean_cosine_similarity(self) -> float:
        """The mean over pairs of images. It is high if the model separates these images poorly."""
        return compute_mean_cosine_similarity(self.embeddings)

    @property
    def is_rotation_invariant(self) -> bool:
        """Whether a rotation by 90 degrees leaves the embeddings nearly unchanged."""
        return self._is_invariant_to(np.rot90(self.images, axes=(1, 2)))

    @property
    def is_flip_invariant(self) -> bool:
        """Whether a horizontal flip leaves the embeddings nearly unchanged."""
        return self._is_invariant_to(self.images[:, :, ::-1])

    def _is_invariant_to(self, transformed_images: Array) -> bool:
        transformed_embeddings = _embed_images(self.model, transformed_images.copy())  # torch needs positive strides.
        mean = self.embeddings.mean(dim=0)
        similarity = F.cosine_similarity(self.embeddings - mean, transformed_embeddings - mean).mean()
        return float(similarity) > MIN_INVARIANT_SIMILARITY


def _embed_images(model: Encoder, images: Array) -> Tensor:
    return torch.from_numpy(embed_batch(model, images, "h", hardware.get_fastest_precision(model.device)))

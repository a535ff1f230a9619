"""Batches of cached features, in which an image's positive is a nearby image instead of an augmented view."""

import math
from typing import override

import numpy as np
import torch
from torch import Tensor

from twinview.config.recipe import Recipe
from twinview.feature_cache import CachedFeatures
from twinview.models.adapter import Adapter
from twinview.ops.nearest_neighbors import find_nearest_neighbors
from twinview.training.batch_loader import PrecomputedViewLoader
from twinview.utils.typing import IntArray

# The number of images from which the adapter's mean and basis are estimated. It bounds the cost of that step.
ADAPTER_INIT_SAMPLE_SIZE = 3000
READ_CHUNK_SIZE = 1024  # Backbone features are larger than the head's inputs, so they are converted in chunks.
# A short walk over few neighbors follows the shape of a class, where a larger neighborhood would cross its boundary.
# The number of neighbors is sqrt(N) / NEIGHBOR_COUNT_DIVISOR within these limits.
MIN_NEIGHBOR_COUNT = 2
MAX_NEIGHBOR_COUNT = 6
NEIGHBOR_COUNT_DIVISOR = 8
# A walk has one step, and one more from each of these dataset sizes, since neighbors are closer in a larger dataset.
MIN_IMAGE_COUNTS_FOR_EXTRA_STEPS = (300, 1500)


class NeighborBatchLoader(PrecomputedViewLoader):
    """Pairs each image with the end points of short random walks on the nearest-neighbor graph.

    Args:
        features: The cached backbone features of the N training images. Their model must have an adapter.
        recipe: The resolved config.
        init_adapter: First estimate the adapter's buffers from `features`, as a new run must.

    Attributes:
        head_inputs: The inputs of the adapter's head, of shape (N, D).
        neighbor_indices: The nearest neighbors of each image, of shape (N, K).
        walk_length: The number of steps of a walk.
    """

    yields_features = True

    def __init__(self, features: CachedFeatures, recipe: Recipe, *, init_adapter: bool) -> None:
        super().__init__(features.decoded, recipe)
        adapter = features.model.adapter
        assert isinstance(adapter, Adapter)

        def read_image_features(indices: IntArray) -> Tensor:
            return features.model.select_image_features(features.read_backbone_features(indices))

        if init_adapter:
            init_indices = np.sort(self.get_sample_indices(ADAPTER_INIT_SAMPLE_SIZE))
            adapter.init_buffers(read_image_features(init_indices), recipe.seed)

        image_count = len(features)
        chunks = np.array_split(np.arange(image_count), math.ceil(image_count / READ_CHUNK_SIZE))
        self.head_inputs = torch.cat([adapter.compute_head_inputs(read_image_features(indices)) for indices in chunks])
        neighbor_count = round(image_count**0.5 / NEIGHBOR_COUNT_DIVISOR)
        neighbor_count = max(MIN_NEIGHBOR_COUNT, min(MAX_NEIGHBOR_COUNT, neighbor_count))
        _, nearest_indices = find_nearest_neighbors(self.head_inputs, self.head_inputs, neighbor_count + 1)
        self.neighbor_indices = nearest_indices[:, 1:].cpu().numpy()  # The nearest is the image itself.
        self.walk_length = 1 + sum(image_count >= min_count for min_count in MIN_IMAGE_COUNTS_FOR_EXTRA_STEPS)

    @override
    def generate_views(
        self, indices: IntArray, view_count: int, rng: np.random.Generator, device: torch.device
    ) -> list[Tensor]:
        positive_indices = np.tile(indices, (view_count - 1, 1))  # (V - 1, B)
        for _ in range(self.walk_length):
            choices = rng.integers(self.neighbor_indices.shape[1], size=positive_indices.shape)
            positive_indices = self.neighbor_indices[positive_indices, choices]
        view_indices = np.concatenate([indices[None], positive_indices])  # (V, B)
        return [self.head_inputs[torch.from_numpy(view_indices).to(device)]]

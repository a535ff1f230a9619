"""Anomaly scores for a whole dataset, with the maps of only the most anomalous images in memory."""

import heapq
from collections.abc import Iterator

import numpy as np

from twinview.data.decoded_dataset import DecodedDataset
from twinview.feature_cache import compute_cached_fraction, extract_features, stream_anomaly_maps
from twinview.models.encoder import Encoder
from twinview.utils.typing import FloatArray, IntArray


class AnomalyScorer:
    """Scores N images, by either `compute_scores` or `iterate_maps`. Neither runs the backbone more than N times.

    Args:
        model: A model with an anomaly detector.
        decoded: The images, with the model's preprocessing.
        retained_map_count: The number of highest scores whose maps are kept.

    Attributes:
        scores: The anomaly scores, of shape (N,), once the images have been scored.
    """

    def __init__(self, model: Encoder, decoded: DecodedDataset, retained_map_count: int) -> None:
        self.model = model
        self.decoded = decoded
        self.retained_map_count = retained_map_count
        self.scores: FloatArray = np.zeros(len(decoded), np.float32)
        self._maps_by_index: dict[int, FloatArray] = {}

    def iterate_maps(self) -> Iterator[tuple[int, FloatArray]]:
        """Score every image, and yield its index and its map of shape (h, w)."""
        retained_ranks: list[tuple[float, int]] = []  # A min-heap. Of equal scores, the later image is dropped first.
        for indices, scores, anomaly_maps in stream_anomaly_maps(self.model, self.decoded):
            self.scores[indices] = scores
            for index, score, anomaly_map in zip(indices.tolist(), scores.tolist(), anomaly_maps, strict=True):
                self._maps_by_index[index] = anomaly_map.copy()  # A view would keep its whole batch in memory.
                heapq.heappush(retained_ranks, (score, -index))
                if len(retained_ranks) > self.retained_map_count:
                    _, negated_index = heapq.heappop(retained_ranks)
                    del self._maps_by_index[-negated_index]
                yield index, anomaly_map

    def compute_scores(self) -> None:
        """Score every image. The feature cache holds scores but no maps, so it is used if that saves forward passes."""
        cached_count = compute_cached_fraction(self.model, self.decoded) * len(self.decoded)
        if cached_count < self.retained_map_count:
            for _ in self.iterate_maps():
                pass
            return
        self.scores = extract_features(self.model, self.decoded).read_anomaly_scores()
        highest_indices = self.find_highest_indices(self.retained_map_count)
        if len(highest_indices):
            highest_images = self.decoded.select_subset(highest_indices)
            for indices, _, anomaly_maps in stream_anomaly_maps(self.model, highest_images):
                self._maps_by_index.update(zip(highest_indices[indices].tolist(), anomaly_maps, strict=True))

    def find_highest_indices(self, count: int) -> IntArray:
        """Find the most anomalous images.

        Args:
            count: The maximum number of images.

        Returns:
            Their indices, in descending order of score.
        """
        return np.argsort(-self.scores, kind="stable")[:count]

    def get_highest_maps(self) -> dict[int, FloatArray]:
        """Return the retained maps by image index, in descending order of score."""
        indices = self.find_highest_indices(self.retained_map_count).tolist()
        return {index: self._maps_by_index[index] for index in indices}

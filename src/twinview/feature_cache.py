"""Backbone features on disk, computed once for each combination of weights, preprocessing and image content."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from twinview.checkpoint.serialization import compute_tensor_digest
from twinview.config.types import Precision
from twinview.data.decoded_dataset import DecodedDataset, build_decoded_dataset, load_decoded_dataset, open_hash_index
from twinview.data.image_dataset import ImageDataset
from twinview.data.parallel_decoder import ParallelDecoder
from twinview.data.preprocessing import Preprocessing
from twinview.distributed.process_group import DistributedContext
from twinview.models.embedding import (
    FeatureBatch,
    decode_dataset,
    embed_dataset,
    resolve_precision,
    resolve_preprocessing,
    stream_decoded_features,
    stream_file_features,
)
from twinview.models.encoder import Encoder
from twinview.models.input_batches import should_stream
from twinview.utils import cpu, disk_cache
from twinview.utils.array_store import BLOCK_BYTES, KEY_ONLY_DTYPE, ArrayStore, ConcatenatedArrayView
from twinview.utils.typing import Array, FloatArray, HashArray, IntArray

FEATURE_DTYPE = np.dtype(np.float32)


class AnomalyBatch(NamedTuple):
    """The anomaly detector's result for consecutive images of a dataset.

    Attributes:
        indices: The images' indices, of shape (B,).
        scores: Their anomaly scores, of shape (B,).
        maps: Their anomaly maps, of shape (B, h, w).
    """

    indices: IntArray
    scores: FloatArray
    maps: FloatArray


@dataclass(frozen=True)
class CachedFeatures:
    """A model's features for the readable images of a dataset. They stay on disk until a method reads them.

    Only the backbone features are stored. The adapter and the head are applied on reading.

    Attributes:
        model: The model.
        decoded: The images, one for each row.
    """

    model: Encoder
    decoded: DecodedDataset
    _backbone_features: ConcatenatedArrayView

    def __len__(self) -> int:
        return len(self.decoded)

    @property
    def images(self) -> ImageDataset:
        """The paths and labels of the rows."""
        return self.decoded.images

    def select_subset(self, indices: IntArray) -> CachedFeatures:
        """Select rows without reading them.

        Args:
            indices: Row indices of shape (N,).

        Returns:
            The features of those images, in that order.
        """
        return CachedFeatures(
            self.model, self.decoded.select_subset(indices), self._backbone_features.select_subset(indices)
        )

    def to_numpy(self, indices: IntArray | None = None) -> FloatArray:
        """Read the embeddings h into host memory.

        Args:
            indices: The rows to read. Defaults to all.

        Returns:
            Embeddings of shape (N, D).
        """
        if not self.model.spec.transforms_backbone_features:
            return self._backbone_features[slice(None) if indices is None else indices]
        subset = self if indices is None else self.select_subset(indices)
        return np.concatenate([embeddings for _, embeddings in subset.iterate_batches()])

    def to_tensor(self, indices: IntArray | None = None) -> Tensor:
        """Read the embeddings h onto the model's device.

        Args:
            indices: The rows to read. Defaults to all.

        Returns:
            Embeddings of shape (N, D).
        """
        return torch.from_numpy(self.to_numpy(indices)).to(self.model.device)

    def read_backbone_features(self, indices: IntArray) -> Tensor:
        """Read the features before any adapter onto the model's device.

        Args:
            indices: The rows to read, of shape (N,).

        Returns:
            Features of shape (N, backbone_dim).
        """
        return torch.from_numpy(self._backbone_features[indices]).to(self.model.device)

    def read_anomaly_scores(self) -> FloatArray:
        """Read the anomaly scores, of shape (N,).

        Raises:
            TwinviewError: If the model has no anomaly detector.
        """
        self.model.get_anomaly_detector()
        scores = np.empty(len(self), FEATURE_DTYPE)
        for block in self._iterate_blocks():
            scores[block] = self._backbone_features[block][:, self.model.image_feature_dim]
        return scores

    def iterate_batches(self) -> Iterator[tuple[slice, FloatArray]]:
        """Yield consecutive slices of the rows, each with its embeddings h, in bounded memory."""
        for block, features in self.iterate_backbone_batches():
            yield block, self.model.apply_adapter(features)

    def iterate_backbone_batches(self) -> Iterator[tuple[slice, FloatArray]]:
        """Yield consecutive slices of the rows, each with its features before any adapter, in bounded memory."""
        for block in self._iterate_blocks():
            yield block, self._backbone_features[block]

    def compute_head_outputs(self) -> FloatArray:
        """Return the projections z of shape (N, D) or, for a classifier, logits of shape (N, K)."""
        return np.concatenate([self.model.apply_head(embeddings) for _, embeddings in self.iterate_batches()])

    def detect_ood(self) -> Array:
        """Return a boolean mask of shape (N,) of the images that a classifier finds out-of-distribution."""
        masks = [self.model.detect_ood(self._backbone_features[block]) for block in self._iterate_blocks()]
        return np.concatenate(masks)

    def _iterate_blocks(self) -> Iterator[slice]:
        block_size = max(1, BLOCK_BYTES // (FEATURE_DTYPE.itemsize * self.model.backbone_dim))
        return (slice(start, start + block_size) for start in range(0, len(self), block_size))


def extract_features(
    model: Encoder, images: ImageDataset | DecodedDataset, precision: Precision | None = None
) -> CachedFeatures:
    """Get a model's features, running the backbone only on images whose content is not in the cache.

    If the disk has no space for the new features, all are computed and held in memory.

    Args:
        model: The model.
        images: The dataset. If it is already decoded, it must have the model's preprocessing.
        precision: Defaults to the model's. Each precision has its own cache entry.

    Returns:
        The features of the readable images.

    Raises:
        TwinviewError: If `precision` is invalid, the images do not suit the model, or the cache is not writable.
    """
    decoded = images if isinstance(images, DecodedDataset) else decode_dataset(model, images)
    precision = resolve_precision(model, precision)
    keys = _compute_image_keys(decoded)
    with _open_store(model, decoded.preprocessing, precision) as store:
        missing_indices = _find_missing_indices(store, keys)
        if len(missing_indices):
            if not disk_cache.try_free_space(store.directory, len(missing_indices) * store.row_bytes):
                features = embed_dataset(model, decoded, "backbone", precision)
                return CachedFeatures(model, decoded, ConcatenatedArrayView.from_array(features))
            _append_features(store, keys, stream_decoded_features(model, decoded, missing_indices, precision))
        return CachedFeatures(model, decoded, store.get_rows(store.find_indices(keys)))


def extract_features_streaming(
    model: Encoder, dataset: ImageDataset, precision: Precision | None = None
) -> CachedFeatures:
    """Like `extract_features`, for callers that need no pixels. On a GPU, decoded files bypass the image cache.

    Args:
        model: The model.
        dataset: The dataset.
        precision: Defaults to the model's.

    Returns:
        The features of the readable images. After streaming, `decoded` has their hashes, but it lacks the sizes of the
        images whose features were already cached.

    Raises:
        TwinviewError: If `precision` is invalid, the images do not suit the model, or the cache is not writable.
    """
    preprocessing = resolve_preprocessing(model, dataset)
    precision = resolve_precision(model, precision)
    if should_stream(dataset, preprocessing, model.device):
        features = _stream_into_cache(model, dataset, preprocessing, precision)
        if features is not None:
            return features
    return extract_features(model, load_decoded_dataset(dataset, preprocessing), precision)


def extract_features_distributed(
    model: Encoder, decoded: DecodedDataset, distributed: DistributedContext
) -> CachedFeatures:
    """Like `extract_features`, with the work divided among the processes of each node, which share its cache.

    Args:
        model: The model.
        decoded: The same images on every rank, with the model's preprocessing.
        distributed: The process group. Every rank must call this function.

    Returns:
        The features of all images, on every rank.
    """
    node = distributed.node_context
    if node.world_size > 1:
        precision = model.default_precision
        keys = _compute_image_keys(decoded)
        local_indices = np.arange(len(decoded))[node.get_local_slice(len(decoded))]
        with _open_store(model, decoded.preprocessing, precision) as store:
            missing_indices = local_indices[_find_missing_indices(store, keys[local_indices])]
        # The store is unlocked during the forward passes, so that the processes run concurrently.
        batches = list(stream_decoded_features(model, decoded, missing_indices, precision))
        with _open_store(model, decoded.preprocessing, precision) as store:
            _append_features(store, keys, batches)
    distributed.barrier()
    return extract_features(model, decoded)


def stream_anomaly_maps(model: Encoder, decoded: DecodedDataset) -> Iterator[AnomalyBatch]:
    """Compute anomaly scores and maps, and cache the features of the same pass. Maps are not cached.

    Args:
        model: A model with an anomaly detector, at its default precision.
        decoded: Images with the model's preprocessing.

    Yields:
        The results of all images, in order.

    Raises:
        TwinviewError: If the model has no anomaly detector.
    """
    map_shape = model.get_anomaly_detector().map_shape
    all_indices = np.arange(len(decoded))
    # Features are stored a block at a time, so that the cache entry is not locked while the caller runs.
    pending_batches: list[FeatureBatch] = []
    for indices, rows in stream_decoded_features(
        model, decoded, all_indices, model.default_precision, forward_with_maps
    ):
        features = rows[:, : model.backbone_dim].copy()
        pending_batches.append((indices, features))
        if len(pending_batches) * features.nbytes >= BLOCK_BYTES or indices[-1] == all_indices[-1]:
            pending_indices, pending_features = map(np.concatenate, zip(*pending_batches, strict=True))
            store_features(model, decoded.select_subset(pending_indices), pending_features)
            pending_batches.clear()
        maps = rows[:, model.backbone_dim :].reshape(-1, *map_shape).copy()
        yield AnomalyBatch(indices, features[:, model.image_feature_dim].copy(), maps)


def forward_with_maps(model: Encoder, standardized_images: Tensor) -> Tensor:
    """Compute each image's backbone features, followed by its flattened anomaly map.

    Args:
        model: A model with an anomaly detector.
        standardized_images: The output of `standardize`, of shape (B, C, H, W).

    Returns:
        Rows of shape (B, backbone_dim + h * w).
    """
    features, output = model.forward_with_anomalies(standardized_images)
    return torch.cat([features, output.maps.flatten(1)], dim=1)


def store_features(model: Encoder, decoded: DecodedDataset, features: FloatArray) -> None:
    """Add features that were computed elsewhere to the cache, unless it has them or the disk has no space.

    Args:
        model: The model that computed them, at its default precision.
        decoded: The N images, with the model's preprocessing.
        features: Their backbone features, of shape (N, backbone_dim).
    """
    keys = _compute_image_keys(decoded)
    with _open_store(model, decoded.preprocessing, model.default_precision) as store:
        missing_indices = _find_missing_indices(store, keys)
        if len(missing_indices) and disk_cache.try_free_space(store.directory, len(missing_indices) * store.row_bytes):
            _append_features(store, keys, [(missing_indices, features[missing_indices])])


def compute_cached_fraction(model: Encoder, decoded: DecodedDataset) -> float:
    """Measure how much of `extract_features`' work is already done.

    Args:
        model: The model, at its default precision.
        decoded: Images with the model's preprocessing.

    Returns:
        The fraction of the images whose features are in the cache.
    """
    with _open_store(model, decoded.preprocessing, model.default_precision) as store:
        return float(np.mean(store.find_indices(_compute_image_keys(decoded)) >= 0))


def _stream_into_cache(
    model: Encoder, dataset: ImageDataset, preprocessing: Preprocessing, precision: Precision
) -> CachedFeatures | None:
    """Embed the uncached files while they are decoded. Return None if the disk has no space for their features."""
    decoder = ParallelDecoder(dataset, preprocessing, cpu.get_core_count())
    hashes = decoder.metadata["key"]  # A view, which the hash index and the decoder fill in.
    with open_hash_index(decoder), _open_store(model, preprocessing, precision) as store:
        missing_indices = np.flatnonzero(store.find_indices(hashes) < 0)
        if not disk_cache.try_free_space(store.directory, len(missing_indices) * store.row_bytes):
            return None
        if len(missing_indices):
            batches = stream_file_features(model, decoder, missing_indices, precision, store.metadata["key"])
            _append_features(store, hashes, batches)
        decoded = build_decoded_dataset(decoder, decoder.metadata)
        return CachedFeatures(model, decoded, store.get_rows(store.find_indices(decoded.hashes)))


@contextmanager
def _open_store(model: Encoder, preprocessing: Preprocessing, precision: Precision) -> Iterator[ArrayStore]:
    """Open and lock the cache entry of a model's features."""
    cache_key = (_compute_backbone_digest(model), preprocessing, precision, model.device.type)
    with disk_cache.open_cache_entry("embeddings", model.name, cache_key) as directory:
        yield ArrayStore(directory, (model.backbone_dim,), FEATURE_DTYPE)


def _append_features(store: ArrayStore, keys: HashArray, batches: Iterable[FeatureBatch]) -> None:
    store.append((keys[indices].view(KEY_ONLY_DTYPE), features) for indices, features in batches)


def _compute_image_keys(decoded: DecodedDataset) -> HashArray:
    if not decoded.images.is_in_memory:
        return decoded.hashes
    # The hash of an in-memory array covers its values but not its shape, so the key adds the shape.
    metadata = decoded.metadata
    return np.asarray(decoded.hashes + metadata["width"] * np.uint64(1 << 32) + metadata["num_channels"])


def _find_missing_indices(store: ArrayStore, keys: HashArray) -> IntArray:
    """Return the index of the first occurrence of each key that `store` lacks, in ascending order."""
    missing_indices = np.flatnonzero(store.find_indices(keys) < 0)
    _, first_occurrences = np.unique(keys[missing_indices], return_index=True)
    return np.sort(missing_indices[first_occurrences])


def _compute_backbone_digest(model: Encoder) -> str:
    """Hash all that the backbone features depend on. A classifier on a frozen encoder thus shares its features."""
    spec = model.spec
    architecture = {name: value for name, value in asdict(spec.architecture).items() if not name.startswith("head")}
    description = (architecture, spec.backbone_arguments, spec.has_adapter, spec.orientations, spec.mean, spec.std)
    tensors = list(model.backbone.state_dict().values())
    if not model.builder.is_rebuildable:
        # The code of a custom backbone can change while its weights do not, so one of its outputs is hashed too.
        tensors += model.forward_test_image()
    if model.anomaly_detector is not None:
        return compute_tensor_digest((description, spec.anomaly), tensors + model.anomaly_detector.scoring_tensors)
    return compute_tensor_digest(description, tensors)

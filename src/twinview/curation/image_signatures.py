"""Recognize a labeled image after it was re-encoded, resized or passed in memory, without its original file."""

import hashlib
import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from twinview.curation.deduplication import (
    CHROMA_SIZE,
    LUMA_DIM,
    THUMBNAIL_SIZE,
    compute_thumbnail_features,
    find_duplicate_ids,
)
from twinview.data.decoded_dataset import DecodedDataset, load_decoded_dataset
from twinview.data.image_dataset import ImageDataset
from twinview.data.preprocessing import Preprocessing
from twinview.models.config import ModelConfig
from twinview.models.provenance import SIGNATURE_DIM, SignatureTable
from twinview.ops.nearest_neighbors import find_approximate_neighbors, find_nearest_neighbors
from twinview.utils.typing import Array, IntArray

CHROMA_DIM = 3 * CHROMA_SIZE**2
MIN_CONTRAST = 2.0  # In 8-bit levels. It keeps rounding noise from dominating the signature of a uniform image.
NEIGHBOR_COUNT = 8  # The nearest different image is sought among this many, since the nearest ones may be duplicates.
# A duplicate's distance, in units of the image's contrast, is at most DISTANCE_LIMIT_PIXELS divided by the image's
# size, clipped to this range. A thumbnail averages out less of the compression noise of a small image.
DISTANCE_LIMIT_PIXELS = 10.0
MIN_DISTANCE_LIMIT = 0.07
MAX_DISTANCE_LIMIT = 0.35
# It is also at most this fraction of the distance to the nearest different labeled image. That separates images that
# are similar but distinct, such as the frames of a fixed camera.
MAX_NEIGHBOR_RATIO = 0.3


def decode_signature_thumbnails(dataset: ImageDataset, spec: ModelConfig) -> DecodedDataset:
    """Decode thumbnails in the input format of a model, so that they are comparable with its stored signatures.

    Args:
        dataset: The images. Unreadable ones are skipped silently.
        spec: Supplies the channel count and the intensity windows.

    Returns:
        The thumbnails of the readable images.
    """
    preprocessing = Preprocessing(THUMBNAIL_SIZE, THUMBNAIL_SIZE, spec.bands, windows=spec.intensity_windows)
    return load_decoded_dataset(dataset, preprocessing, ignore_errors=True)


def compute_signatures(thumbnails: DecodedDataset) -> Tensor:
    """Project contrast-normalized thumbnails to short vectors.

    Saved models hold these values, so any change requires a new format version.

    Args:
        thumbnails: N images from `decode_signature_thumbnails`.

    Returns:
        Shape (N, SIGNATURE_DIM). The distance between two rows approximates the RMS difference of their thumbnails,
        relative to their contrast.
    """
    features = compute_thumbnail_features(thumbnails)
    luma = features[:, :LUMA_DIM] - features[:, :LUMA_DIM].mean(1, keepdim=True)
    has_chroma = thumbnails.preprocessing.num_channels == 3
    chroma = features[:, LUMA_DIM:] if has_chroma else features.new_zeros(len(features), CHROMA_DIM)
    contrast = luma.square().mean(1, keepdim=True).sqrt().clamp(min=MIN_CONTRAST)
    return (torch.cat([luma, chroma], dim=1) / contrast) @ _create_projection()


def create_signature_table(dataset: ImageDataset, spec: ModelConfig) -> SignatureTable:
    """Compute the signatures that a model stores for its labeled images.

    Args:
        dataset: The labeled images.
        spec: The model's configuration.

    Returns:
        For each readable image, its content hash, its signature and its distance to the nearest different image.
    """
    thumbnails = decode_signature_thumbnails(dataset, spec)
    signatures = compute_signatures(thumbnails)
    neighbor_distances = np.full(len(thumbnails), np.inf, np.float32)
    if len(thumbnails) > 1:
        duplicate_ids = find_duplicate_ids(dataset)[thumbnails.source_indices]
        squared_distances, neighbors = find_approximate_neighbors(signatures, NEIGHBOR_COUNT)
        is_duplicate = duplicate_ids[neighbors.numpy()] == duplicate_ids[:, None]
        neighbor_distances = np.where(is_duplicate, np.inf, squared_distances.sqrt().numpy()).min(1)
    # Model files must be finite, and a distance above this bound does not affect a match.
    neighbor_distances = neighbor_distances.clip(max=MAX_DISTANCE_LIMIT / MAX_NEIGHBOR_RATIO)
    return SignatureTable(thumbnails.hashes, signatures.half().numpy(), neighbor_distances)


def match_signatures(table: SignatureTable, thumbnails: DecodedDataset) -> tuple[IntArray, Array]:
    """Find the nearest stored signature of each thumbnail.

    Args:
        table: At least one stored signature.
        thumbnails: N images from `decode_signature_thumbnails`.

    Returns:
        Indices into `table` and relative distances, each of shape (N,). A duplicate has a distance of at most 1.
    """
    queries = compute_signatures(thumbnails).half().float()
    keys = torch.from_numpy(table.vectors).float()
    # The largest value of q·k - |k|²/2 belongs to the smallest Euclidean distance.
    biased_keys = torch.cat([keys, -keys.square().sum(1, keepdim=True) / 2], dim=1)
    _, neighbors = find_nearest_neighbors(F.pad(queries, (0, 1), value=1.0), biased_keys, 1)
    indices = neighbors[:, 0]
    distances = (queries - keys[indices]).norm(dim=1).numpy()
    size_limits = (DISTANCE_LIMIT_PIXELS / np.sqrt(thumbnails.areas)).clip(MIN_DISTANCE_LIMIT, MAX_DISTANCE_LIMIT)
    limits = np.minimum(size_limits, MAX_NEIGHBOR_RATIO * table.neighbor_distances[indices.numpy()])
    return indices.numpy(), np.divide(distances, limits, out=np.full(len(limits), np.inf), where=limits > 0)


@cache
def _create_projection() -> Tensor:
    """Create a fixed random sign matrix. It comes from a hash, because library generators change between releases."""
    input_dim = LUMA_DIM + CHROMA_DIM
    random_bytes = hashlib.shake_128(b"twinview signature").digest(input_dim * SIGNATURE_DIM)
    signs = torch.tensor(list(random_bytes)).remainder(2).mul(2).sub(1).view(input_dim, SIGNATURE_DIM)
    return signs.float() / math.sqrt(LUMA_DIM * SIGNATURE_DIM)

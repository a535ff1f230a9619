"""Find the images of a dataset that are most similar to query images."""

from typing import NamedTuple

import torch
from torch import Tensor

from twinview.data.decoded_dataset import DecodedDataset, load_decoded_dataset
from twinview.data.image_dataset import ImageDataset
from twinview.feature_cache import extract_features
from twinview.models.encoder import Encoder
from twinview.ops.nearest_neighbors import find_cosine_neighbors


class SearchHits(NamedTuple):
    """The K nearest images of each of N queries, nearest first.

    Attributes:
        database: The readable images that were searched.
        queries: The N readable query images.
        similarities: Cosine similarities of shape (N, K).
        indices: Indices into `database`, of shape (N, K).
    """

    database: DecodedDataset
    queries: DecodedDataset
    similarities: Tensor
    indices: Tensor


def find_similar_images(model: Encoder, dataset: ImageDataset, query_dataset: ImageDataset, k: int) -> SearchHits:
    """Run an exact search by the cosine similarity of embeddings.

    Args:
        model: The encoder that embeds both sets.
        dataset: The images to search. Their embeddings are read in batches, so they need not fit in memory.
        query_dataset: The query images.
        k: The maximum number of hits per query.

    Returns:
        The hits of each readable query.
    """
    database = extract_features(model, dataset)
    # Queries go through the dataset's preprocessing, so that both are scaled by the same intensity windows.
    queries = extract_features(model, load_decoded_dataset(query_dataset, database.decoded.preprocessing))
    key_batches = (torch.from_numpy(embeddings) for _, embeddings in database.iterate_batches())
    similarities, indices = find_cosine_neighbors(torch.from_numpy(queries.to_numpy()), key_batches, k)
    return SearchHits(database.decoded, queries.decoded, similarities, indices)

"""The label-free metrics with which self-supervised objectives monitor an encoder."""

import torch
from torch import Tensor

from twinview import metrics
from twinview.checkpoint.metadata import MetricsRecord
from twinview.models.encoder import Encoder


def compute_embedding_metrics(encoder: Encoder, views: Tensor, temperature: float | None) -> MetricsRecord:
    """Measure how an encoder distributes two views of some images.

    Args:
        encoder: The model, in whichever mode and autocast context the caller has set.
        views: Shape (2, N, C, H, W).
        temperature: The loss's temperature, which "penalty_entropy" requires. None omits that metric.

    Returns:
        Values by metric name, or an empty record if the embeddings are not finite.
    """
    embeddings = encoder(views.flatten(0, 1))
    anchors, positives = encoder.head(embeddings).float().chunk(2)
    if not (anchors.isfinite().all() and embeddings.isfinite().all()):
        return {}
    image_count = len(anchors)
    with torch.autocast(embeddings.device.type, enabled=False):
        record = {
            "alignment": metrics.alignment(anchors, positives),
            "uniformity": metrics.uniformity(anchors),
            "effective_rank": metrics.effective_rank(embeddings[:image_count].float()),
            "effective_rank_z": metrics.effective_rank(anchors),
        }
        if temperature:
            record["penalty_entropy"] = metrics.penalty_entropy(anchors, positives, temperature=temperature)
        similarities = metrics.nearest_similarities(anchors, positives, k=1)
    record["positive_similarity"] = similarities["positive"]
    record["nearest_negative"] = similarities["negatives"][0]
    record["sample"] = image_count
    return record

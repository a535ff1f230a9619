"""Metrics of an embedding, computed in memory linear in the number of vectors.

The inputs are tensors or arrays of shape (N, D), with N ≥ 2. They are detached and, except where noted, normalized to
unit length. With V views, row i of each view comes from image i. Every row of every view is an anchor. Its positive is
its image in the next view, and its negatives are all views of all other images.

The docstrings cite these papers:

- SimCLR: Chen et al., "A Simple Framework for Contrastive Learning of Visual Representations", arXiv:2002.05709.
- Wang & Liu: "Understanding the Behaviour of Contrastive Loss", arXiv:2012.09740.
"""

from twinview.metrics.embedding import (
    alignment,
    chance_loss,
    effective_rank,
    nearest_similarities,
    orthogonal_loss,
    penalty_entropy,
    positive_rank,
    relative_penalty,
    singular_values,
    tolerance,
    uniformity,
)

__all__ = [
    "alignment",
    "chance_loss",
    "effective_rank",
    "nearest_similarities",
    "orthogonal_loss",
    "penalty_entropy",
    "positive_rank",
    "relative_penalty",
    "singular_values",
    "tolerance",
    "uniformity",
]

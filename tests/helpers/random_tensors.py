"""Seeded random tensors."""

import torch


def create_random_views(count, height=20, width=20, seed=0):
    """Create uniform noise in [0, 1], of shape (count, 3, height, width)."""
    return torch.rand(count, 3, height, width, generator=torch.Generator().manual_seed(seed))


def create_random_embeddings(*shape, seed=0, dtype=torch.float64):
    """Create standard normal values."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)

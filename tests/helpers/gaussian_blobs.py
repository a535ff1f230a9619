"""Synthetic feature vectors with known classes."""

import numpy as np
import torch

CENTER_SEED = 99


def create_gaussian_blobs(class_sizes, seed=0, std=1.0, dim=48):
    """Sample shuffled features (N, dim) around one center per class, and return them with their targets (N,).

    The centers do not depend on `seed`, so two seeds give a training set and a test set of one distribution.
    """
    centers = torch.randn(len(class_sizes), dim, generator=torch.Generator().manual_seed(CENTER_SEED))
    targets = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
    noise = torch.randn(len(targets), dim, generator=torch.Generator().manual_seed(seed))
    return centers[targets] + std * noise, targets

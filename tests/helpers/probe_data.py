"""Labeled features and image-free datasets for the tests of probes and splits."""

import numpy as np
import torch

from twinview.data.image_dataset import ImageDataset
from twinview.evaluation.splits import split_dataset


def create_correlated_features(count, dim=20, class_count=4, seed=0):
    """Sample overlapping classes with correlated, uncentered features (N, dim), and return them with their targets."""
    generator = torch.Generator().manual_seed(seed)
    targets = torch.arange(count) % class_count
    centers = 0.5 * torch.randn(class_count, dim, generator=generator)
    points = centers[targets] + torch.randn(count, dim, generator=generator)
    return points @ torch.randn(dim, dim, generator=generator) + 3, targets


def create_label_only_dataset(labels, groups=None, splits=None):
    """Create a dataset whose paths name no file, so that any attempt to read an image fails."""
    paths = [str(index) for index in range(len(labels))]
    unset = [None] * len(labels)
    return ImageDataset("test", paths, labels, splits or unset, groups or unset)


def create_random_split(targets):
    """Split samples that have no duplicates and no groups."""
    dataset = create_label_only_dataset([str(int(target)) for target in targets])
    return split_dataset(dataset, seed=0, duplicate_ids=np.arange(len(targets)))


def compute_recalls(probe, features, targets):
    """Compute the recall of each class in `targets`."""
    predictions = probe(features).argmax(1).numpy()
    return np.array([np.mean(predictions[targets == target] == target) for target in np.unique(targets)])

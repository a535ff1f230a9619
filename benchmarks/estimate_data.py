"""Cached features of the datasets on which estimates.py measures `finetune`'s accuracy estimate."""

import csv
from dataclasses import dataclass

import numpy as np
import torch
from dinov2_baseline import IMAGE_SIZE, SPLIT_SEED, load_labeled_dataset
from harness import SCRATCH_DIRECTORY, unpack_dataset, use_cache

import twinview
from twinview.data.factory import load_dataset
from twinview.feature_cache import extract_features
from twinview.utils.sampling import sample_indices

DATASET_NAMES = ("trashnet", "elpv-10%", "kolektor-10%", "elpv", "eurosat", "imagenette", "cifar10", "coffee")
# In a dataset with this suffix, the defect class is subsampled to this fraction of the images.
IMBALANCED_SUFFIX = "-10%"
DEFECT_FRACTION = 0.1
# These limits keep the thousands of probe fits short.
MAX_POOL_SIZE = 1000
MAX_TEST_SIZE = 1000
# Long enough for `adapt` to use every image of the pool, so that the features do not depend on the machine's speed.
ADAPTATION_BUDGET = "1h"


@dataclass(frozen=True)
class FeatureSet:
    """Features (N, D) and class indices (N,) of a pool to label from and of a disjoint test set.

    Images with the same value in `pool_groups` show the same object, and so are not independent.
    """

    pool_features: torch.Tensor
    pool_targets: np.ndarray
    pool_groups: np.ndarray
    test_features: torch.Tensor
    test_targets: np.ndarray


def list_coffee_samples():
    """Return the paths, classes and groups of the coffee leaves, whose class is the severity of their disease."""
    directory = unpack_dataset("coffee")
    with (directory / "labels.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    paths = np.array([str(directory / row["path"]) for row in rows])
    targets = np.array([int(row["severity"]) for row in rows])
    return paths, targets, np.arange(len(rows))


def list_samples(name):
    """Return the path, class index and group index of each image of the dataset `name`."""
    if name == "coffee":
        return list_coffee_samples()
    dataset = load_labeled_dataset(name.removesuffix(IMBALANCED_SUFFIX))
    indices = np.arange(len(dataset))
    paths = np.array([dataset.get_location(index) for index in indices])
    targets = dataset.encode_labels(dataset.classes)
    groups = dataset.encode_groups() if any(dataset.groups) else indices
    if name.endswith(IMBALANCED_SUFFIX):
        is_defect = targets == np.bincount(targets).argmin()
        defect_count = round((~is_defect).sum() * DEFECT_FRACTION / (1 - DEFECT_FRACTION))
        defect_indices = indices[is_defect][sample_indices(is_defect.sum(), defect_count)]
        indices = np.union1d(indices[~is_defect], defect_indices)
    return paths[indices], targets[indices], groups[indices]


def split_by_group(groups):
    """Return the indices of the pool and of the test set: random halves that share no group."""
    group_ranks = sample_indices(groups.max() + 1, seed=SPLIT_SEED)[groups]
    order = np.argsort(group_ranks, kind="stable")
    is_in_pool = group_ranks[order] < np.median(group_ranks)
    return order[is_in_pool][:MAX_POOL_SIZE], order[~is_in_pool][:MAX_TEST_SIZE]


def compute_feature_arrays(name, run_directory):
    """Run `adapt` on a dataset's pool, and return both parts' targets and their adapted and frozen features."""
    use_cache(SCRATCH_DIRECTORY / "estimates-cache")
    paths, targets, groups = list_samples(name)
    pool_indices, test_indices = split_by_group(groups)
    adapted = twinview.adapt(
        paths[pool_indices].tolist(), run_directory, image_size=IMAGE_SIZE, time=ADAPTATION_BUDGET, patches=False
    )
    models = {"adapted": adapted, "frozen": adapted.clone_with_bypassed_adapter()}
    arrays = {"pool_groups": groups[pool_indices]}
    for part, indices in (("pool", pool_indices), ("test", test_indices)):
        arrays[f"{part}_targets"] = targets[indices]
        dataset = load_dataset(paths[indices].tolist())
        for variant, model in models.items():
            arrays[f"{part}_{variant}"] = extract_features(model, dataset).to_numpy()
    return arrays


def load_feature_set(name, variant="adapted"):
    """Return the `FeatureSet` of a dataset, computing it on first use.

    Args:
        name: One of `DATASET_NAMES`.
        variant: "adapted" for the features of `adapt`'s model, or "frozen" for those of its backbone.
    """
    directory = SCRATCH_DIRECTORY / f"estimates-{name}"
    features_path = directory / "features.npz"
    if not features_path.exists():
        np.savez(features_path, **compute_feature_arrays(name, directory / "adapted"))
    arrays = np.load(features_path)
    return FeatureSet(
        pool_features=torch.from_numpy(arrays[f"pool_{variant}"]),
        pool_targets=arrays["pool_targets"],
        pool_groups=arrays["pool_groups"],
        test_features=torch.from_numpy(arrays[f"test_{variant}"]),
        test_targets=arrays["test_targets"],
    )

"""The few-label tasks and their baseline: a frozen DINOv2-S in a plain timm loop, with scikit-learn's classifier.

The baseline runs in its own process, in the same precision as twinview.
"""

import json
import multiprocessing
import shutil
import time
import warnings
from functools import cached_property
from pathlib import Path

import numpy as np
import timm
import torch
from harness import (
    SCRATCH_DIRECTORY,
    call_in_subprocess,
    get_cpu_precision,
    unpack_dataset,
    use_cache,
    write_manifest,
)
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader

import twinview
from twinview.checkpoint.run_directory import RunDirectory
from twinview.data.factory import load_dataset
from twinview.utils.sampling import sample_indices

MODEL_NAME = "vit_small_patch14_dinov2.lvd142m"
IMAGE_SIZE = 112
BATCH_SIZE = 64
DATASET_NAMES = ("trashnet", "elpv", "imagenette", "eurosat", "cifar10")
# These limits keep the baseline's pass to about a minute on two cores.
MAX_POOL_SIZE = 10_000
MAX_TEST_SIZE = 1000
# A dataset without a test or validation split is divided at random.
POOL_FRACTION = 0.8
SPLIT_SEED = 1
# Accuracy from a few labels varies widely with the choice of labels, so it is averaged over this many draws.
DRAW_COUNT = 20


class FewLabelTask:
    """A pool of images to learn from, and test images that no model learns from.

    The baseline's features and the adapted run stay in the scratch directory, for the benchmarks that build on them.

    Attributes:
        name: One of `DATASET_NAMES`.
        directory: Where the task's features, run and cache are stored.
        pool_paths: The files of the pool.
        test_paths: The test files.
        pool_targets: The class index of each image of the pool.
        test_targets: The class index of each test image.
        class_count: Number of classes.
    """

    def __init__(self, name):
        dataset = load_labeled_dataset(name)
        indices = sample_indices(len(dataset), seed=SPLIT_SEED)
        is_test = np.array([dataset.splits[index] in ("val", "test") for index in indices])
        if not is_test.any():
            is_test = np.arange(len(indices)) >= POOL_FRACTION * len(indices)
        pool_indices = indices[~is_test][:MAX_POOL_SIZE]
        test_indices = indices[is_test][:MAX_TEST_SIZE]
        targets = dataset.encode_labels(dataset.classes)

        self.name = name
        self.directory = SCRATCH_DIRECTORY / f"task-{name}"
        self.pool_paths = [dataset.get_location(index) for index in pool_indices]
        self.test_paths = [dataset.get_location(index) for index in test_indices]
        self.pool_targets = targets[pool_indices]
        self.test_targets = targets[test_indices]
        self.class_count = len(dataset.classes)
        self.directory.mkdir(exist_ok=True)
        self._baseline_path = self.directory / "baseline.npz"
        self._adapted_run = RunDirectory(self.directory / "adapted")
        self._cache_directory = self.directory / "cache"

    @property
    def baseline_seconds(self):
        """The time that the baseline took to load its model and embed the pool."""
        return float(self._read_baseline()["seconds"])

    @property
    def baseline_features(self):
        """The baseline's features of the pool and of the test images."""
        arrays = self._read_baseline()
        return arrays["pool"], arrays["test"]

    @cached_property
    def adapted_model(self):
        """The result of `adapt` on the pool, which is trained if no earlier benchmark has saved it."""
        if self._adapted_run.model_path.exists():
            return twinview.load(self._adapted_run.path)
        return self.run_adapt()

    def use_cache(self):
        """Switch to the task's persistent cache."""
        use_cache(self._cache_directory)

    def run_baseline(self):
        """Time the baseline and save its features, replacing earlier ones."""
        listing_path = self.directory / "paths.json"  # The paths are too many for a command line.
        listing_path.write_text(json.dumps([self.pool_paths, self.test_paths]))
        call_in_subprocess(
            "dinov2_baseline", "save_baseline_features", listing_path=listing_path, output_path=self._baseline_path
        )

    def run_adapt(self):
        """Run `adapt` on the pool from an empty cache, with the baseline's time as its budget."""
        for directory in (self._cache_directory, self._adapted_run.path):
            shutil.rmtree(directory, ignore_errors=True)
        self.use_cache()
        return twinview.adapt(self.pool_paths, self._adapted_run.path, time=self.baseline_seconds, patches=False)

    def embed_images(self, model):
        """Return a twinview model's features of the pool and of the test images."""
        return [twinview.embed(model, paths)["embeddings"] for paths in (self.pool_paths, self.test_paths)]

    def sample_per_class(self, count, seed):
        """Return random pool indices: `count` of each class, or all if it is None."""
        rng = np.random.default_rng(seed)
        class_indices = (np.flatnonzero(self.pool_targets == target) for target in range(self.class_count))
        return np.concatenate([rng.permutation(indices)[:count] for indices in class_indices])

    def compute_balanced_accuracy(self, predictions):
        """Return the mean recall, in percent, of one predicted class index for each test image."""
        is_correct = np.asarray(predictions, int) == self.test_targets
        recalls = [is_correct[self.test_targets == target].mean() for target in range(self.class_count)]
        return 100 * float(np.mean(recalls))

    def score_probe(self, features, indices):
        """Return the balanced accuracy of scikit-learn's logistic regression, fitted to `indices` of the pool.

        Args:
            features: The features of the pool and of the test images.
            indices: The images of the pool that have labels.
        """
        pool_features, test_features = features
        predictions = predict_with_logistic_regression(
            pool_features[indices], self.pool_targets[indices], test_features
        )
        return self.compute_balanced_accuracy(predictions)

    def score_random_labels(self, features, labels_per_class):
        """Return the mean of `score_probe` over the draws of `labels_per_class` labels, or its value for all labels."""
        seeds = range(DRAW_COUNT if labels_per_class else 1)
        draws = (self.sample_per_class(labels_per_class, seed) for seed in seeds)
        return float(np.mean([self.score_probe(features, indices) for indices in draws]))

    def pick_and_label(self, count, manifest_path, seed=0):
        """Choose `count` images with `pick`, and write their true labels to `manifest_path`, which is returned."""
        paths = twinview.pick(self.adapted_model, self.pool_paths, count=count, seed=seed)["paths"]
        target_by_path = dict(zip(self.pool_paths, self.pool_targets, strict=True))
        return write_manifest(manifest_path, paths, [target_by_path[path] for path in paths])

    def _read_baseline(self):
        if not self._baseline_path.exists():
            self.run_baseline()
        return np.load(self._baseline_path)


def load_labeled_dataset(name):
    """Load a dataset with the labels of its manifest if it has one, and otherwise with those of its directories."""
    directory = unpack_dataset(name)
    manifest_path = directory / "labels.csv"
    return load_dataset(manifest_path if manifest_path.exists() else directory)


def predict_with_logistic_regression(train_features, train_targets, test_features):
    """Return the predictions of scikit-learn's default logistic regression, or the only class that has labels."""
    if len(set(train_targets)) == 1:
        return np.full(len(test_features), train_targets[0])
    with warnings.catch_warnings(action="ignore"):  # The default iteration limit often ends in a ConvergenceWarning.
        return LogisticRegression().fit(train_features, train_targets).predict(test_features)


def save_baseline_features(listing_path, output_path):
    """Embed a task's images with the frozen model. The saved time covers loading the model and embedding the pool."""
    multiprocessing.set_start_method("fork")  # The fastest way to start the loader's worker.
    pool_paths, test_paths = json.loads(Path(listing_path).read_text())
    uses_bf16 = get_cpu_precision() == "bf16"

    start_time = time.perf_counter()
    model = timm.create_model(MODEL_NAME, pretrained=True, num_classes=0, img_size=IMAGE_SIZE).eval()
    data_config = timm.data.resolve_model_data_config(model) | {"input_size": (3, IMAGE_SIZE, IMAGE_SIZE)}
    transform = timm.data.create_transform(**data_config)

    def load_batch(paths):
        return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])

    @torch.inference_mode()
    @torch.autocast("cpu", torch.bfloat16, enabled=uses_bf16)
    def embed_files(paths):
        loader = DataLoader(paths, BATCH_SIZE, collate_fn=load_batch, num_workers=1)
        return torch.cat([model(batch) for batch in loader]).float().numpy()

    pool_features = embed_files(pool_paths)
    seconds = time.perf_counter() - start_time
    np.savez(output_path, pool=pool_features, test=embed_files(test_paths), seconds=seconds)

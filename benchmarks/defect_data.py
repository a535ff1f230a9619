"""The splits of anomalies.py: for each dataset, an unlabeled pool with 10% defects and test images of other parts."""

import csv
import shutil
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import SCRATCH_DIRECTORY, time_call, unpack_dataset, use_cache

import twinview
from twinview.checkpoint.run_directory import RunDirectory

DATASET_NAMES = ("kolektor", "elpv")
GOOD_LABEL = "good"
DEFECT_LABEL = "defective"
DEFECT_FRACTION = 0.1
SPLIT_SEED = 0
# Kolektor has few defects, so a large fraction of its physical parts goes to the test set.
KOLEKTOR_TEST_FRACTION = 0.4
# ELPV records no physical parts. These sizes keep anomalib's runs to minutes.
ELPV_TEST_COUNT = 600
ELPV_GOOD_POOL_COUNT = 540


class Sample(NamedTuple):
    """An image with its label, and the physical part that it shows."""

    path: str
    label: str
    group: str


class DefectTask:
    """A pool of images to fit on, and test images that no model is fitted on.

    The adapted run and its cache stay in the scratch directory, so that all parts of the benchmark share them.

    Attributes:
        name: One of `DATASET_NAMES`.
        directory: Where the task's run and cache are stored.
        pool: The samples of the pool.
        test: The test samples.
    """

    def __init__(self, name):
        self.name = name
        self.directory = SCRATCH_DIRECTORY / f"defects-{name}"
        self.pool, self.test = map(sorted, SPLIT_FUNCTIONS[name](read_shuffled_samples(name)))
        self.directory.mkdir(exist_ok=True)
        self._adapted_run = RunDirectory(self.directory / "adapted")
        self._adapt_seconds_path = self.directory / "adapt_seconds.txt"

    @cached_property
    def adapted_model(self):
        """The result of `adapt` on the pool with default settings. It is trained unless an earlier part saved it."""
        if not self._adapt_seconds_path.exists():
            self._run_adapt()
        return twinview.load(self._adapted_run.path)

    @property
    def adapt_seconds(self):
        """The time that `adapt` took for `adapted_model`, from an empty cache."""
        return float(self._adapt_seconds_path.read_text())

    def use_cache(self):
        """Switch to the task's persistent cache."""
        use_cache(self.directory / "cache")

    def _run_adapt(self):
        for directory in (self.directory / "cache", self._adapted_run.path):
            shutil.rmtree(directory, ignore_errors=True)
        self.use_cache()
        _, seconds = time_call(twinview.adapt, get_paths(self.pool), self._adapted_run.path)
        self._adapt_seconds_path.write_text(str(seconds))


def get_paths(samples):
    return [sample.path for sample in samples]


def get_defect_mask(samples):
    return np.array([sample.label == DEFECT_LABEL for sample in samples])


def select_by_label(samples, label):
    return [sample for sample in samples if sample.label == label]


def read_shuffled_samples(name):
    """Return a dataset's samples in a seeded random order. Without a `group` column, each image is its own group."""
    directory = unpack_dataset(name)
    with (directory / "labels.csv").open(newline="") as file:
        samples = [
            Sample(
                path=str(directory / row["path"]),
                label=DEFECT_LABEL if row["label"] == DEFECT_LABEL else GOOD_LABEL,
                group=row.get("group", Path(row["path"]).stem),
            )
            for row in csv.DictReader(file)
        ]
    return [samples[index] for index in np.random.default_rng(SPLIT_SEED).permutation(len(samples))]


def select_pool(samples, max_good_count=None):
    """Return the first good samples, and as many of the first defective ones as give `DEFECT_FRACTION`."""
    good_samples = select_by_label(samples, GOOD_LABEL)[:max_good_count]
    defect_count = round(len(good_samples) * DEFECT_FRACTION / (1 - DEFECT_FRACTION))
    return good_samples + select_by_label(samples, DEFECT_LABEL)[:defect_count]


def split_kolektor(samples):
    """Return the pool and the test samples, which share no physical part."""
    groups = np.random.default_rng(SPLIT_SEED).permutation(sorted({sample.group for sample in samples}))
    test_groups = set(groups[: round(KOLEKTOR_TEST_FRACTION * len(groups))])
    pool = select_pool([sample for sample in samples if sample.group not in test_groups])
    return pool, [sample for sample in samples if sample.group in test_groups]


def split_elpv(samples):
    """Return the pool and the test samples."""
    return select_pool(samples[ELPV_TEST_COUNT:], ELPV_GOOD_POOL_COUNT), samples[:ELPV_TEST_COUNT]


SPLIT_FUNCTIONS = {"kolektor": split_kolektor, "elpv": split_elpv}

"""Compare sizes of the default encoder at equal training time on a GPU: python benchmarks/tiers.py [PART ...]

A tier of `SIZE_TIERS` has the right `min_flops` if, at that budget, it scores as well as the tier below it, and no
wider or deeper variant scores better. Every score is from CIFAR-10's training split alone. By calculation, each part
takes under 5 minutes on an H100.
"""

import numpy as np
import torch
from harness import run_parts, unpack_dataset
from torch.nn import functional as F

from twinview.config.recipe import RECIPE_FIELDS
from twinview.config.user_config import read_user_config
from twinview.data.decoded_dataset import load_decoded_dataset
from twinview.data.factory import load_dataset
from twinview.data.statistics import compute_dataset_statistics
from twinview.methods.network_selection import SIZE_TIERS, select_image_size
from twinview.methods.pretraining.simclr import SimCLRPretraining
from twinview.ops.standardization import FeatureScaler
from twinview.probes.logistic_regression import LogisticRegressionSolver
from twinview.training.batch_loader import BatchLoader
from twinview.training.builder import plan_run
from twinview.training.model_setup import init_weights_from_data
from twinview.training.objectives.contrastive import ContrastiveObjective
from twinview.training.trainer import Trainer
from twinview.utils import hardware

# One fixed penalty and a loose tolerance, so that scoring takes about a second.
PROBE_L2 = 3e-3
PROBE_TOLERANCE = 1e-2
EMBEDDING_BATCH_SIZE = 2000
# The smaller tiers can be tuned on a CPU.
FIRST_SWEPT_TIER_INDEX = 4
# The variants that each tier is compared with.
WIDTH_FACTOR = 1.5
EXTRA_DEPTH = 3
# A first run loads and compiles the kernels, so that the first candidate's budget does not pay for it.
WARMUP_STEP_COUNT = 8


class RecipeSweep:
    """Trains and scores many recipes on one decoded copy of the images, without run directories."""

    def __init__(self, images=None):
        self.device = hardware.select_device()
        self.precision = hardware.get_fastest_precision(self.device)
        self.images = images or load_dataset(unpack_dataset("cifar10") / "train")
        self.statistics = compute_dataset_statistics(self.images)
        self.targets = torch.from_numpy(self.images.encode_labels(self.images.classes)).to(self.device)
        self.decoded = None

    def create_trainer(self, preset=None, **settings):
        """Return the trainer that `pretrain` would build for these settings."""
        method = SimCLRPretraining(read_user_config(settings, preset=preset))
        metadata, model = plan_run(method, self.statistics, hardware.ComputeResources(self.device))
        recipe = metadata.recipe
        if self.decoded is None:
            self.decoded = load_decoded_dataset(self.images, metadata.preprocessing)
        init_weights_from_data(model, self.decoded, recipe)
        objective = ContrastiveObjective.from_recipe(recipe, model, self.images)
        return Trainer(model, objective, BatchLoader(self.decoded, recipe), recipe)

    @torch.no_grad()
    def extract_features(self, model, image_size):
        """Return the features (N, D) of all images, resized on the device to `image_size`."""
        pixels = torch.from_numpy(self.decoded[np.arange(len(self.images))]).to(self.device)
        features = []
        for batch in pixels.split(EMBEDDING_BATCH_SIZE):
            images = F.interpolate(batch.permute(0, 3, 1, 2) / 255, image_size, mode="bilinear")
            with hardware.autocast(self.device, self.precision):
                features.append(model(images).float())
        return torch.cat(features)

    def score_features(self, features):
        """Return the linear top-1 of two-fold cross-validation, which scores every image and so has little noise."""
        is_in_first_fold = torch.arange(len(features), device=self.device) % 2 == 0
        scaler = FeatureScaler.fit(features)
        class_count = len(self.images.classes)
        eigenbasis = None  # The second fold reuses the first one's preconditioner.
        correct_count = 0
        for is_training in (is_in_first_fold, ~is_in_first_fold):
            solver = LogisticRegressionSolver(
                features[is_training], self.targets[is_training], class_count, scaler, eigenbasis
            )
            eigenbasis = (solver.eigenvalues, solver.eigenvectors)
            predictions = solver.fit(PROBE_L2, PROBE_TOLERANCE)(features[~is_training]).argmax(1)
            correct_count += int((predictions == self.targets[~is_training]).sum())
        return 100 * correct_count / len(features)

    def evaluate_recipe(self, **settings):
        """Train with these settings, and return the step count, the training seconds and the top-1."""
        trainer = self.create_trainer(**settings)
        model = trainer.fit()
        seconds = trainer.get_elapsed_seconds()
        top1 = self.score_features(self.extract_features(model, model.spec.image_size))
        return {"steps": trainer.step, "seconds": seconds, "top1": top1}


def compare_tiers(results, sweep, flops, tiers):
    """Train each of `tiers` for the time that `flops` operations take on this device."""
    seconds = flops / hardware.estimate_flops_per_second(sweep.device, sweep.precision)
    for tier in tiers:
        settings = {name: value for name, value in tier._asdict().items() if name in RECIPE_FIELDS}
        settings["view_size"] = tier.small_image_view_size
        settings["image_size"] = select_image_size(tier.small_image_view_size, sweep.statistics.short_edge)
        results.add_row(flops=flops, **settings, **sweep.evaluate_recipe(time=seconds, **settings))


def compare_short_budgets(results):
    """Compare each swept tier but the last with the tier below it, and with a wider and a deeper variant."""
    sweep = RecipeSweep()
    sweep.evaluate_recipe(steps=WARMUP_STEP_COUNT)
    for index in range(FIRST_SWEPT_TIER_INDEX, len(SIZE_TIERS) - 1):
        tier = SIZE_TIERS[index]
        wider_tier = tier._replace(width=WIDTH_FACTOR * tier.width)
        deeper_tier = tier._replace(depth=tier.depth + EXTRA_DEPTH)
        compare_tiers(results, sweep, tier.min_flops, [SIZE_TIERS[index - 1], tier, wider_tier, deeper_tier])


def measure_top_tier(results):
    compare_tiers(results, RecipeSweep(), SIZE_TIERS[-1].min_flops, [SIZE_TIERS[-1]])


def measure_second_tier(results):
    """Train the tier below the top one with the top one's budget."""
    compare_tiers(results, RecipeSweep(), SIZE_TIERS[-1].min_flops, [SIZE_TIERS[-2]])


PARTS = {"short_budgets": compare_short_budgets, "top_tier": measure_top_tier, "below_top_tier": measure_second_tier}

if __name__ == "__main__":
    run_parts("tiers", PARTS)

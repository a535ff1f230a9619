"""Train and measure the arms of a sweep. Each is the run that `pretrain` gives with its settings."""

import shutil
from dataclasses import replace
from pathlib import Path

import torch

from twinview.checkpoint.run_directory import RunDirectory
from twinview.config.layers import ConfigLayer, merge_layers
from twinview.config.method_fields import METHOD_SPECIFIC_FIELDS
from twinview.config.recipe import LENGTH_FIELDS, RECIPE_FIELDS
from twinview.config.user_config import UserConfig
from twinview.data.image_dataset import ImageDataset
from twinview.data.statistics import compute_dataset_statistics
from twinview.errors import DivergenceError, TwinviewError
from twinview.evaluation.leakage import find_labels_leaked_into_features
from twinview.experiments.definitions import Arm, ResultRow
from twinview.experiments.grid import Grid, SweepArm, create_arms
from twinview.experiments.measurement import EvaluationSet
from twinview.experiments.metadata import get_budget_seconds
from twinview.experiments.saved_runs import (
    compute_data_fingerprint,
    get_run_path,
    measure_run,
    read_saved_row,
    save_row,
)
from twinview.experiments.summary_table import VIEWS_PER_UNIT
from twinview.methods.pretraining.factory import create_pretraining_method
from twinview.models.encoder import Encoder
from twinview.training.builder import plan_run
from twinview.training.session import run_training
from twinview.utils.hardware import ComputeResources
from twinview.utils.logging import logger, suppress_info_logs
from twinview.utils.text import format_count

# Fields whose differences between arms need no notice: a method brings its own hyperparameters.
UNREPORTED_FIELDS = METHOD_SPECIFIC_FIELDS | {"chunk_size"}


class SweepRunner:
    """Runs every combination of a grid on one dataset. Creating it validates all arms, and writes nothing.

    Args:
        grid: The values by setting.
        user_config: The other settings. Its `time` is divided equally among the runs, unless the grid sets a length.
        dataset: The training images.
        seed_count: Number of runs per arm.
        device: The device to train on.

    Attributes:
        arms: The combinations.
        recipes: The resolved config of each.
        evaluation_set: The images that every arm is measured on.
        diverged_arm_names: The arms whose loss was not finite for some seed. They have no results.

    Raises:
        TwinviewError: If an arm's settings are invalid.
    """

    def __init__(
        self, grid: Grid, user_config: UserConfig, dataset: ImageDataset, seed_count: int, device: torch.device
    ) -> None:
        self._grid = grid
        self._seed_count = seed_count
        self._device = device
        self.arms = create_arms(grid, user_config)
        budget_seconds = get_budget_seconds(user_config.overrides)
        if budget_seconds and grid.keys().isdisjoint(LENGTH_FIELDS):
            run_length = ConfigLayer(time=budget_seconds / (seed_count * len(self.arms)))
            self.arms = [_override_fields(arm, run_length) for arm in self.arms]

        statistics = compute_dataset_statistics(dataset)
        self.recipes = []
        self._initial_models: dict[str, Encoder] = {}
        for arm in self.arms:
            try:
                with suppress_info_logs():
                    plan = plan_run(create_pretraining_method(arm.user_config), statistics, ComputeResources(device))
            except TwinviewError as error:
                raise TwinviewError(f"In the arm {arm.name}: {error}") from error
            self.recipes.append(plan.metadata.recipe)
            if init := plan.metadata.recipe.init:
                self._initial_models[init] = plan.model
        self.evaluation_set = EvaluationSet.from_dataset(dataset, plan.model)
        self._dataset = self.evaluation_set.keep_probe_labels(dataset)
        self._data_fingerprint = compute_data_fingerprint(dataset, plan.metadata)
        self.diverged_arm_names: list[str] = []

    def run_arms(self, output_directory: Path) -> list[ResultRow]:
        """Train and measure every arm with every seed, skipping the runs that are already measured.

        Args:
            output_directory: The study's directory.

        Returns:
            One row per run of the arms that did not diverge.

        Raises:
            TwinviewError: If every arm diverges, or an existing run was trained on other images.
        """
        logger.info(f"{format_count(len(self.arms), 'arm')}, {format_count(self._seed_count, 'seed')}.")
        rows = []
        for seed in range(self._seed_count):
            for arm_index, arm in enumerate(self.arms):
                if arm.name in self.diverged_arm_names:
                    continue
                try:
                    rows.append(self._run_arm(arm, seed, get_run_path(output_directory, arm_index, seed)))
                except DivergenceError:
                    self.diverged_arm_names.append(arm.name)
                logger.info(f"Finished seed {seed + 1} of {self._seed_count}: {arm.name}")
        if len(self.diverged_arm_names) == len(self.arms):
            raise TwinviewError("Every arm of the sweep diverged. Try lower learning rates.")
        return [row for row in rows if row["series"] not in self.diverged_arm_names]

    def describe_caveats(self) -> list[str]:
        """Return sentences on the arms that diverged, and on leaks and defaults that confound the comparison."""
        sentences = [f"{name} diverged, and has no results." for name in self.diverged_arm_names]
        if split := self.evaluation_set.split:
            sentences += [
                f"{name} was trained on labels of the scored images, so an arm that starts from it scores too high."
                for name, model in self._initial_models.items()
                if find_labels_leaked_into_features(self.evaluation_set.decoded, model)[split.test_indices].any()
            ]
        differing_fields = [
            name
            for name in RECIPE_FIELDS
            if name not in self._grid
            and name not in UNREPORTED_FIELDS
            and len({getattr(recipe, name) for recipe in self.recipes}) > 1
        ]
        if differing_fields and "preset" not in self._grid:
            sentences.append(f"These defaults differ between the arms too: {', '.join(differing_fields)}.")
        return sentences

    def _run_arm(self, arm: SweepArm, seed: int, run_path: Path) -> ResultRow:
        if saved_row := read_saved_row(run_path, self._data_fingerprint):
            return saved_row
        seed_layer = ConfigLayer(seed=arm.user_config.overrides.get("seed", 0) + seed)
        method = create_pretraining_method(_override_fields(arm, seed_layer).user_config)
        if method.uses_labels and RunDirectory(run_path).model_path.exists():  # Its labels may have changed.
            shutil.rmtree(run_path)
        with suppress_info_logs():
            model = run_training(method, self._dataset, run_path, self._device).model
        row = measure_run(run_path, model, Arm(arm.name, "", {}), seed, self.evaluation_set.decode_for(model))
        metadata = RunDirectory(run_path).read_metadata()
        row |= {
            "settings": arm.values,
            "seconds": metadata.training_seconds,
            "million_views": metadata.trained_view_count / VIEWS_PER_UNIT,
        }
        save_row(run_path, row, self._data_fingerprint)
        return row


def _override_fields(arm: SweepArm, layer: ConfigLayer) -> SweepArm:
    overrides = merge_layers(arm.user_config.overrides, layer)
    return arm._replace(user_config=replace(arm.user_config, overrides=overrides))

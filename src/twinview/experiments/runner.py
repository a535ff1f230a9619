"""Train and measure the arms of an experiment. Each finished run is saved, so an interrupted study resumes."""

import shutil
import tempfile
import time
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from twinview.checkpoint.run_directory import RunDirectory
from twinview.config.layers import ConfigLayer, merge_layers, parse_layer
from twinview.config.user_config import UserConfig
from twinview.data.image_dataset import ImageDataset
from twinview.data.statistics import compute_dataset_statistics
from twinview.errors import TwinviewError, format_parameter
from twinview.experiments.definitions import Arm, Experiment, ResultRow
from twinview.experiments.measurement import EvaluationSet
from twinview.experiments.saved_runs import (
    compute_data_fingerprint,
    get_run_path,
    measure_run,
    read_saved_row,
    save_row,
)
from twinview.methods.finetuning.supervised import train_from_scratch
from twinview.methods.pretraining.factory import create_pretraining_method
from twinview.methods.pretraining.method import PretrainingMethod
from twinview.models.backbones.registry import get_backbone_builder
from twinview.models.encoder import Encoder
from twinview.training.builder import plan_run
from twinview.training.session import run_training
from twinview.utils.hardware import ComputeResources
from twinview.utils.logging import logger, suppress_info_logs
from twinview.utils.text import format_count

PILOT_ARM = Arm("pilot", "", {})
# The length of the run that measures the speed: long enough to outlast the slow first steps, and short beside a study.
PILOT_STEP_COUNT = 24
# A budget that gives each arm fewer steps is rejected, because the arms would hardly differ from their initialization.
MIN_STEP_COUNT = 10
# The suggested budget exceeds the measured minimum by this factor, so that it is accepted despite timing noise.
SUGGESTED_BUDGET_FACTOR = 1.2
# About this fraction of a step's time does not grow with the number of views.
FIXED_STEP_COST_FRACTION = 1 / 3
# The settings that a supervised arm takes from the base recipe. Fine-tuning selects the others.
SUPERVISED_ARM_FIELDS = ("views", "view_size", "batch_size", "crop_min", "lr", "flip")


class ExperimentRunner:
    """Runs the arms of one experiment on one dataset.

    Args:
        experiment: The experiment.
        dataset: The training images.
        base_config: The settings that every arm starts from, without a length.
        device: The device to train on.

    Attributes:
        arms: The arms that apply to this dataset and encoder.
    """

    def __init__(
        self, experiment: Experiment, dataset: ImageDataset, base_config: ConfigLayer, device: torch.device
    ) -> None:
        self.experiment = experiment
        self.dataset = dataset
        self.base_config = base_config
        self.device = device
        self.arms = [arm for arm in experiment.arms if self._is_applicable(arm)]
        # An untrained model gives the supervised arms their architecture, and the evaluation set its preprocessing.
        method = self._create_pretraining_method(ConfigLayer(steps=1))
        metadata, self._template_model = plan_run(method, compute_dataset_statistics(dataset), ComputeResources(device))
        self._data_fingerprint = compute_data_fingerprint(dataset, metadata)

    @cached_property
    def evaluation_set(self) -> EvaluationSet:
        """The images that every arm is measured on."""
        return EvaluationSet.from_dataset(self.dataset, self._template_model)

    def estimate_step_count(self, budget_seconds: float, seed_count: int) -> int:
        """Convert a time budget into the length of an arm, by timing a short pilot run.

        Args:
            budget_seconds: The time for the whole study, including the pilot.
            seed_count: Number of runs per arm.

        Returns:
            The number of steps at the base batch size.

        Raises:
            TwinviewError: If the budget allows fewer than `MIN_STEP_COUNT` steps.
        """
        start_time = time.perf_counter()
        with tempfile.TemporaryDirectory() as temporary_directory:
            # The first run decodes the images and imports libraries, which later runs do not repeat.
            self._run_arm(PILOT_ARM, 1, 0, Path(temporary_directory) / "warmup")
            pilot_start_time = time.perf_counter()
            pilot_row = self._run_arm(PILOT_ARM, PILOT_STEP_COUNT, 0, Path(temporary_directory) / "pilot")
        end_time = time.perf_counter()

        step_seconds = self.base_config["views"] * self.base_config["batch_size"] / pilot_row["views_per_second"]
        run_overhead_seconds = max(0, end_time - pilot_start_time - PILOT_STEP_COUNT * step_seconds)
        fixed_seconds = end_time - start_time + seed_count * len(self.arms) * run_overhead_seconds
        step_seconds_for_all_runs = seed_count * step_seconds * sum(map(self._estimate_relative_cost, self.arms))
        min_seconds = fixed_seconds + MIN_STEP_COUNT * step_seconds_for_all_runs
        if budget_seconds < min_seconds:
            raise TwinviewError(
                f"{format_parameter('time', f'{budget_seconds:g}s')} is too short for this study. "
                f"On this machine it needs at least {SUGGESTED_BUDGET_FACTOR * min_seconds:.0f}s."
            )
        return int((budget_seconds - fixed_seconds) / step_seconds_for_all_runs)

    def run_arms(self, output_directory: Path, step_count: int, seed_count: int) -> list[ResultRow]:
        """Train and measure every arm with every seed, skipping the runs that are already measured.

        Args:
            output_directory: The study's directory.
            step_count: The length of an arm, at the base batch size.
            seed_count: Number of runs per arm.

        Returns:
            One row per run.

        Raises:
            TwinviewError: If an existing run is corrupt or was trained on other images.
        """
        logger.info(
            f"{format_count(len(self.arms), 'arm')}, {format_count(seed_count, 'seed')}, "
            f"{format_count(step_count, 'step')} per run."
        )
        rows = []
        for seed in range(seed_count):
            for arm_index, arm in enumerate(self.arms):
                run_directory = get_run_path(output_directory, arm_index, seed)
                rows.append(self._run_arm(arm, step_count, seed, run_directory))
                logger.info(f"Finished run {len(rows)} of {seed_count * len(self.arms)}: {arm.name}")
        return rows

    def _is_applicable(self, arm: Arm) -> bool:
        builder = get_backbone_builder(self.base_config["encoder"])
        if arm.is_supervised and len(self.dataset.classes) < 2:
            return False
        if "width" in arm.overrides and not builder.has_width:
            return False
        return "depth" not in arm.overrides or builder.has_depth

    def _run_arm(self, arm: Arm, step_count: int, seed: int, run_directory: Path) -> ResultRow:
        """Return a run's saved measurements if they are for these images and labels, or else train and measure it."""
        if saved_row := read_saved_row(run_directory, self._data_fingerprint):
            return saved_row
        if arm.is_supervised and RunDirectory(run_directory).model_path.exists():  # Its labels may have changed.
            shutil.rmtree(run_directory)
        model = self._train_arm(arm, step_count, seed, run_directory)
        should_probe_z = "top1_z" in self.experiment.plotted_metrics
        row = measure_run(run_directory, model, arm, seed, self.evaluation_set, should_probe_z)
        save_row(run_directory, row, self._data_fingerprint)
        return row

    def _train_arm(self, arm: Arm, step_count: int, seed: int, run_directory: Path) -> Encoder:
        """Train for as many steps as give the arm its number of samples, whatever its batch size."""
        batch_size = min((self.base_config | arm.overrides)["batch_size"], len(self.dataset))
        sample_count = step_count * arm.relative_length * self.base_config["batch_size"]
        overrides = arm.overrides | ConfigLayer(
            steps=max(1, round(sample_count / batch_size)), seed=self.base_config["seed"] + seed
        )
        with suppress_info_logs():
            if arm.is_supervised:
                return self._train_supervised_arm(overrides, run_directory)
            method = self._create_pretraining_method(overrides)
            return run_training(method, self.dataset, run_directory, self.device).model

    def _train_supervised_arm(self, overrides: ConfigLayer, run_directory: Path) -> Encoder:
        split = self.evaluation_set.split
        assert split
        inherited = parse_layer({name: self.base_config.get(name) for name in SUPERVISED_ARM_FIELDS})
        training_set = self.evaluation_set.decoded.images.select_subset(np.sort(split.train_indices))
        return train_from_scratch(
            self._template_model, training_set, run_directory, classes=split.classes, overrides=inherited | overrides
        )

    def _create_pretraining_method(self, overrides: ConfigLayer) -> PretrainingMethod:
        return create_pretraining_method(UserConfig(merge_layers(self.base_config, overrides)))

    def _estimate_relative_cost(self, arm: Arm) -> float:
        """Estimate the arm's training time, as a multiple of that of the base recipe."""
        base_config = self.base_config
        arm_config = base_config | arm.overrides
        flops_ratio = _estimate_view_flops(arm_config) / _estimate_view_flops(base_config)
        view_ratio = arm_config["views"] / base_config["views"]
        step_ratio = base_config["batch_size"] / arm_config["batch_size"]
        cost_ratio = (1 - FIXED_STEP_COST_FRACTION) * view_ratio + FIXED_STEP_COST_FRACTION * step_ratio
        return arm.relative_length * flops_ratio * cost_ratio


def _estimate_view_flops(config: ConfigLayer) -> float:
    builder = get_backbone_builder(config["encoder"])
    view_size = config.get("view_size") or config["image_size"]
    return builder.estimate_training_flops(config["width"], config["depth"], view_size)

"""Train a classifier on labeled images with cross-entropy, as a preset or the default recipe specifies."""

import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import override

from torch import nn

from twinview.checkpoint.metadata import RunMetadata
from twinview.checkpoint.run_directory import RunDirectory
from twinview.config.layers import ConfigLayer, parse_layer
from twinview.config.presets import AUTO_PRESET, FINETUNING_PRESETS
from twinview.config.recipe import Recipe
from twinview.config.user_config import UserConfig
from twinview.data.image_dataset import ImageDataset
from twinview.data.preprocessing import can_convert_channels
from twinview.data.statistics import DatasetStatistics
from twinview.errors import TwinviewError, format_parameter
from twinview.methods.finetuning.auto_config import select_scratch_config, select_tuning_config
from twinview.methods.finetuning.task import FinetuningTask
from twinview.models.config import ModelConfig
from twinview.models.encoder import Encoder
from twinview.training.method import ConfigSelection, PlanningContext, TrainingMethod, TrainingSession
from twinview.training.model_setup import INFERENCE_FIELDS, derive_model_config, matches_initial_weights
from twinview.training.objectives.base import Objective
from twinview.training.objectives.classification import ClassificationObjective
from twinview.training.session import run_training
from twinview.utils.hardware import ComputeResources
from twinview.utils.logging import logger
from twinview.utils.typing import PathLike


class SupervisedTraining(TrainingMethod):
    """Supervised training of a backbone and a linear head, with no calibration and no out-of-distribution detector.

    That suffices for a classifier that is only scored. `FinetuningMethod` extends it to one for prediction.

    Attributes:
        task: The source model, the classes and the user's config.
    """

    name = "finetune"
    uses_labels = True

    def __init__(self, task: FinetuningTask) -> None:
        """Store the task.

        Args:
            task: The source model, the classes and the user's config.
        """
        super().__init__(task.user_config)
        self.task = task

    @override
    def get_request_fields(self) -> dict[str, str | bool | None]:
        target = self.task.recall_target
        # The order of the keys is part of the digest that names the directory of an interrupted grid search.
        return {
            "model": None if self.task.from_scratch else self.task.source.name,
            "labels": self.task.label_budget,
            "unlabeled": self.task.unlabeled_fingerprint,
            "scratch": self.task.from_scratch,
            "positive_class": target.positive_class if target else None,
            "target_recall": str(target.recall) if target else None,
            "task": None if self.task.name == "single-label" else self.task.name,
        }

    @override
    def load_source(self, statistics: DatasetStatistics, resources: ComputeResources) -> Encoder:
        if init := self.user_config.overrides.get("init"):
            raise TwinviewError(
                f"Fine-tuning starts from {format_parameter('model')}, so {format_parameter('init', init)} cannot be "
                "used. Remove it."
            )
        return self.task.source

    @override
    def load_source_for_resume(self) -> Encoder:
        return self.task.source

    @override
    def has_same_initial_weights(self, run: RunDirectory, metadata: RunMetadata, source: Encoder) -> bool:
        if self.task.from_scratch:
            return True
        # Other methods discard the source's adapter. This one keeps it, so it must be the same too.
        run_config = metadata.model_config
        return (
            run_config.has_adapter == source.spec.has_adapter
            and run_config.projection_dim == source.spec.projection_dim
            and run_config.orientations == source.spec.orientations
            and matches_initial_weights(run, {"backbone.": source.backbone, "adapter.": source.adapter})
        )

    @override
    def select_config(self, context: PlanningContext) -> ConfigSelection:
        base_layer, reasons = self._select_base_layer(context)
        source = self.task.source
        layers = [
            _get_model_layer(source.spec),
            base_layer,
            _read_invariance_layer(source),
            self.task.default_layer,
            context.explicit_layer,
        ]
        return ConfigSelection(layers, reasons)

    @override
    def build_model_config(self, recipe: Recipe, context: PlanningContext) -> ModelConfig:
        source_config = self.task.source.spec
        keep_channels = can_convert_channels(context.statistics.num_channels, source_config.bands)
        return replace(
            derive_model_config(source_config, recipe, context.statistics, keep_channels=keep_channels),
            classes=self.task.classes,
            task=self.task.name,
            has_adapter=source_config.has_adapter and not self.task.from_scratch,
            projection_dim=source_config.projection_dim,
            anomaly=source_config.anomaly if self._can_keep_anomaly_detector(recipe) else None,
        )

    @override
    def build_model(self, recipe: Recipe, context: PlanningContext) -> Encoder:
        config = self.build_model_config(recipe, context)
        if self.task.from_scratch:
            return self.task.source.clone_with_random_weights(config, recipe.seed)
        return self.task.source.clone_with_config(config, recipe.seed)

    @override
    def starts_from_random_weights(self, recipe: Recipe) -> bool:
        return self.task.from_scratch

    @override
    def on_train_start(self, session: TrainingSession) -> None:
        has_lost_detector = self.task.source.anomaly_detector is not None and session.model.anomaly_detector is None
        if session.is_new and has_lost_detector and not self.task.from_scratch:
            logger.warning(
                f"The classifier does not use the anomaly model of {self.task.source.name}, which is valid only for "
                "the frozen backbone and its input size. To detect small defects, use the default settings."
            )
        # The gradient from a random head would distort pretrained features. The trainer broadcasts the weights.
        if session.is_new and session.distributed.is_main_process and not self.task.from_scratch:
            for parameter in session.model.head.parameters():
                nn.init.zeros_(parameter)

    @override
    def build_objective(self, session: TrainingSession) -> Objective:
        classes = session.model.classes
        # The probe treats all classes as equally important, and logit adjustment preserves that during training.
        is_balanced = self.task.starts_from_probe and session.metadata.uses_balanced_loss
        targets = session.decoded.images.encode_labels(classes)
        return ClassificationObjective(targets, len(classes) if is_balanced else None)

    def _can_keep_anomaly_detector(self, recipe: Recipe) -> bool:
        """Check whether the patch tokens stay those that the source's anomaly detector was fitted to."""
        source_config = self.task.source.spec
        is_frozen = recipe.steps == 0 or recipe.freeze == "backbone"
        has_same_input = all(
            getattr(recipe, name) == getattr(source_config, name) for name in ("image_size", *INFERENCE_FIELDS)
        )
        return is_frozen and has_same_input and not self.task.from_scratch

    def _select_base_layer(self, context: PlanningContext) -> tuple[ConfigLayer, list[str]]:
        """Return the preset's values, or else the automatic defaults with the reasons for them."""
        task = self.task
        if self.user_config.preset != AUTO_PRESET:
            # The papers evaluate on a center crop, whichever resize mode the source model has.
            return ConfigLayer(fit="crop") | FINETUNING_PRESETS[self.user_config.preset], []
        label_count = len(context.statistics.images)
        if task.from_scratch:
            layer, reason = select_scratch_config(task.source, label_count, context.explicit_layer)
        else:
            layer, reason = select_tuning_config(
                task.source,
                label_count,
                len(task.classes),
                context.explicit_layer,
                task.recall_target is not None,
                task.name,
            )
        return layer, [reason]


def train_classifier(task: FinetuningTask, dataset: ImageDataset, output_directory: PathLike) -> Encoder:
    """Train or resume a classifier that is only going to be scored.

    Args:
        task: The source model, the classes and the config.
        dataset: The labeled training images.
        output_directory: The run directory.

    Returns:
        The classifier, on the device of the source model.
    """
    return run_training(SupervisedTraining(task), dataset, output_directory, task.source.device).model


def train_from_scratch(
    template: Encoder, dataset: ImageDataset, output_directory: PathLike, *, classes: list[str], overrides: ConfigLayer
) -> Encoder:
    """Train or resume a supervised baseline from random weights.

    Args:
        template: A model with the architecture to train. Its weights are not used.
        dataset: The labeled training images.
        output_directory: The run directory.
        classes: The classes of the head.
        overrides: Values that override the default recipe.

    Returns:
        The classifier.
    """
    task = FinetuningTask(UserConfig(overrides), template, from_scratch=True, classes=classes)
    return train_classifier(task, dataset, output_directory)


def train_sgd_probe(
    encoder: Encoder, dataset: ImageDataset, *, classes: list[str], preset: str, epochs: float | None, seed: int
) -> Encoder:
    """Train a linear head on augmented images through a frozen encoder, in a temporary run directory.

    Args:
        encoder: The model under test. It is not modified.
        dataset: The labeled training images.
        classes: The classes of the head.
        preset: A fine-tuning preset that freezes the backbone.
        epochs: The length of training, or None for the preset's.
        seed: The seed of the run.

    Returns:
        A classifier with the features of `encoder`.
    """
    # The head is applied to the encoder's cached features, so it is trained with the encoder's resize mode.
    overrides = ConfigLayer(seed=seed, fit=encoder.spec.fit)
    if epochs:
        overrides["epochs"] = epochs
    task = FinetuningTask(UserConfig(overrides, preset), encoder, classes=classes)
    with tempfile.TemporaryDirectory() as temporary_directory:
        return train_classifier(task, dataset, Path(temporary_directory) / "probe")


def _get_model_layer(config: ModelConfig) -> ConfigLayer:
    """Return the architecture and the inference preprocessing of a model as recipe values."""
    inference_values = {name: getattr(config, name) for name in ("image_size", *INFERENCE_FIELDS)}
    return parse_layer(asdict(config.architecture) | inference_values)


def _read_invariance_layer(source: Encoder) -> ConfigLayer:
    """Read the flips and rotations of the source's run. They hold with labels too: digits, say, must not be flipped."""
    run_directory = source.provenance.run_directory
    if not (run_directory and run_directory.exists()):
        return ConfigLayer()
    recipe = RunDirectory(run_directory).read_metadata().recipe
    return ConfigLayer(flip=recipe.flip, turn=recipe.turn, tilt=recipe.tilt)

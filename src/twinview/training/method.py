"""`TrainingMethod`: the interface through which a training session obtains everything that differs between methods."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from twinview.checkpoint.loading import load
from twinview.checkpoint.metadata import MetricsRecord, RunMetadata
from twinview.checkpoint.run_directory import RunDirectory
from twinview.config.layers import ConfigLayer
from twinview.config.recipe import Recipe
from twinview.config.user_config import UserConfig
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.statistics import DatasetStatistics
from twinview.distributed.process_group import DistributedContext
from twinview.errors import TwinviewError
from twinview.models.config import ModelConfig
from twinview.models.encoder import Encoder
from twinview.training.batch_loader import BatchLoader, create_batch_loader
from twinview.training.custom_components import NO_CUSTOM_COMPONENTS, CustomComponents
from twinview.training.model_setup import (
    compute_cached_image_shape,
    create_model_config,
    derive_model_config,
    matches_initial_weights,
)
from twinview.training.objectives.base import Objective
from twinview.training.training_module import TrainingModule
from twinview.utils.hardware import ComputeResources


@dataclass(frozen=True)
class PlanningContext:
    """The inputs from which a method plans a new run.

    Attributes:
        statistics: Statistics of the training images, which are `statistics.images`.
        resources: The device and the number of processes.
        source: The model that `TrainingMethod.load_source` returned.
        explicit_layer: The fields that a method must not choose: the user's, the backbone architecture of `source`,
            and the precision, which is the device's fastest unless the user set it.
    """

    statistics: DatasetStatistics
    resources: ComputeResources
    source: Encoder | None
    explicit_layer: ConfigLayer


class ConfigSelection(NamedTuple):
    """A method's choice of config.

    Attributes:
        layers: All layers of the config, in order of increasing precedence.
        reasons: Sentences that explain the automatic choices. They are logged, and saved with the run.
    """

    layers: list[ConfigLayer]
    reasons: list[str]


@dataclass(frozen=True)
class TrainingSession:
    """One start of a run, as a method's hooks see it.

    Attributes:
        run: The output directory. Only the main process may access it.
        metadata: The run's metadata, with the resolved config.
        model: The model in training.
        decoded: The decoded training images.
        distributed: The processes that train together.
        is_new: False if the run is resumed.
    """

    run: RunDirectory
    metadata: RunMetadata
    model: Encoder
    decoded: DecodedDataset
    distributed: DistributedContext
    is_new: bool

    @property
    def recipe(self) -> Recipe:
        """The resolved config of the run."""
        return self.metadata.recipe


# Maps the network, a metrics record and whether its step is the last one to further metrics.
Monitor = Callable[[TrainingModule, MetricsRecord, bool], MetricsRecord]


class TrainingMethod(ABC):
    """A way to train an `Encoder`: pretraining, adaptation, fine-tuning or distillation.

    A subclass sets `name` and implements `select_config` and `build_objective`. `run_training` calls the hooks in this
    order:

    1. For a new run, on the main process: `load_source`, `select_config`, `validate_config`, `build_model` and
       `select_cached_image_shape`. For an existing run: `load_source_for_resume` and `has_same_initial_weights`.
    2. Unless the run is finished, on every process: `on_train_start`, `build_objective`, `build_loader`, and after the
       last step `on_train_end`. The main process also calls `build_monitor`.

    Attributes:
        name: The method's identifier in run.json. A run resumes only with the method that started it.
        uses_labels: Whether the labels are part of the training data, so that they are saved and must not change.
        uses_cached_features: Whether the steps take cached backbone features instead of images.
        user_config: The user's choices.
        components: The user's custom backbone, augmentation and loss.
    """

    name: ClassVar[str]
    uses_labels = False
    uses_cached_features: ClassVar[bool] = False

    def __init__(self, user_config: UserConfig, components: CustomComponents = NO_CUSTOM_COMPONENTS) -> None:
        self.user_config = user_config
        self.components = components

    def get_request_fields(self) -> dict[str, str | bool | None]:
        """Return the method's arguments that are not config fields, but must be repeated to resume a run."""
        return {}

    def serialize_request(self) -> dict[str, Any]:
        """Return the user's choices and the method's arguments, as they are saved in run.json."""
        return self.user_config.serialize(self.get_request_fields())

    def load_source_for_resume(self) -> Encoder | None:
        """Load the model that an existing run must have started from.

        Returns:
            None if there is none or it is unavailable. A run resumes without its source, but not with different
            weights under the same name.
        """
        if init := self.user_config.overrides.get("init"):
            with suppress(TwinviewError):
                return load(init)
        return None

    def has_same_initial_weights(self, run: RunDirectory, metadata: RunMetadata, source: Encoder) -> bool:
        """Check whether an existing run started from the weights of `source`.

        Args:
            run: The existing run.
            metadata: Its metadata.
            source: A model with the same backbone architecture.

        Returns:
            True if the backbone weights are equal, or if the run's initial weights were deleted.
        """
        return not run.initial_model_path.exists() or matches_initial_weights(run, {"backbone.": source.backbone})

    def load_source(self, statistics: DatasetStatistics, resources: ComputeResources) -> Encoder | None:
        """Load the model whose weights or architecture a new run starts from.

        Args:
            statistics: Statistics of the training images.
            resources: The device and the number of processes.

        Returns:
            By default the model that `init` names, or None if it is unset.

        Raises:
            TwinviewError: If the model cannot be loaded.
        """
        init = self.user_config.overrides.get("init")
        return None if init is None else load(init, resources.device, encoder=self.components.encoder)

    @abstractmethod
    def select_config(self, context: PlanningContext) -> ConfigSelection:
        """Choose the config of a new run.

        Args:
            context: The data, the hardware, the source model and the fields that are already decided.

        Returns:
            The layers to resolve. They normally end with `context.explicit_layer`.
        """

    def validate_config(self, recipe: Recipe, context: PlanningContext) -> None:  # noqa: B027 (an optional hook)
        """Reject a config that this method cannot train with.

        Args:
            recipe: The resolved config. It has passed the checks that apply to all methods.
            context: The inputs from which it was planned.

        Raises:
            TwinviewError: If the config is unsuitable.
        """

    def build_model_config(self, recipe: Recipe, context: PlanningContext) -> ModelConfig:
        """Describe the model that `build_model` creates.

        Args:
            recipe: The resolved config.
            context: The inputs from which it was planned.

        Returns:
            By default the config of a model without an adapter or classes.
        """
        if context.source is None:
            return create_model_config(recipe, context.statistics)
        source_config = context.source.spec
        # Grayscale images convert to RGB without loss, so an RGB model needs no new input layer for them.
        keep_channels = context.statistics.num_channels == 1 and source_config.bands == 3
        return derive_model_config(source_config, recipe, context.statistics, keep_channels=keep_channels)

    def build_model(self, recipe: Recipe, context: PlanningContext) -> Encoder:
        """Create the initial model of a new run.

        Args:
            recipe: The resolved config.
            context: The inputs from which it was planned.

        Returns:
            By default a model with the weights of `context.source`, or with random weights if there is none.
        """
        model_config = self.build_model_config(recipe, context)
        source = context.source
        if source is None:
            return Encoder(model_config, self.components.encoder, recipe.seed)
        if source.spec.has_adapter or source.spec.projection_dim:
            # These layers were fitted to the source's own training images, so they are not transferred.
            source = source.clone_with_config(replace(source.spec, has_adapter=False, projection_dim=0, anomaly=None))
        return source.clone_with_config(model_config, recipe.seed)

    def select_cached_image_shape(self, recipe: Recipe, statistics: DatasetStatistics) -> tuple[int, int]:
        """Choose the resolution at which the training images are decoded and cached.

        Args:
            recipe: The resolved config.
            statistics: Statistics of the training images.

        Returns:
            The height and width in pixels, by default large enough for random crops.
        """
        return compute_cached_image_shape(recipe, statistics)

    def starts_from_random_weights(self, recipe: Recipe) -> bool:
        """Check whether a new run has no pretrained weights.

        Args:
            recipe: The resolved config.

        Returns:
            True if the backbone is to be initialized from a sample of the training images.
        """
        return not recipe.init

    def runs_backbone(self, recipe: Recipe) -> bool:
        """Check whether any training step runs the backbone.

        Args:
            recipe: The resolved config.

        Returns:
            False if the backbone is used only for inference, so that `precision` and `chunk_size` do not apply to it.
        """
        return not self.uses_cached_features and recipe.steps != 0

    def on_train_start(self, session: TrainingSession) -> None:  # noqa: B027 (an optional hook)
        """Prepare for training, before a new run's initial weights are saved.

        Args:
            session: The session. Change the model's weights only if `session.is_new`.
        """

    @abstractmethod
    def build_objective(self, session: TrainingSession) -> Objective:
        """Create the loss to minimize.

        Args:
            session: The session.

        Returns:
            The objective. Its parameters are trained, and its state is checkpointed, along with the model's.
        """

    def build_loader(self, session: TrainingSession) -> BatchLoader:
        """Create the source of training batches.

        Args:
            session: The session.

        Returns:
            By default a loader of augmented views of `session.decoded`.
        """
        return create_batch_loader(session.decoded, session.recipe, self.components.augment)

    def build_monitor(self, session: TrainingSession) -> Monitor | None:
        """Create a function that adds metrics to the records. It must leave the network's state unchanged.

        Args:
            session: The session, in the main process.

        Returns:
            By default None.
        """
        return None

    def on_train_end(self, session: TrainingSession) -> None:  # noqa: B027 (an optional hook)
        """Post-process the trained model, before it is saved.

        Args:
            session: The session. `session.model` may be changed in place.
        """

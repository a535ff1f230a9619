"""`AdaptationMethod`: the training method of `adapt`."""

from dataclasses import replace
from typing import override

from twinview.checkpoint.loading import load
from twinview.config.layers import ConfigLayer
from twinview.config.recipe import Recipe
from twinview.config.user_config import UserConfig
from twinview.data.statistics import DatasetStatistics
from twinview.feature_cache import extract_features_distributed
from twinview.methods.adaptation.auto_config import (
    select_adaptation_config,
    select_patch_adaptation_config,
    should_fit_anomaly_model,
    should_use_larger_backbone,
)
from twinview.methods.adaptation.neighbor_loader import NeighborBatchLoader
from twinview.methods.anomaly_model import fit_anomaly_detector
from twinview.methods.contrastive import validate_contrastive_config
from twinview.models import pretrained
from twinview.models.config import AnomalyConfig, ModelConfig
from twinview.models.encoder import Encoder
from twinview.training.batch_loader import BatchLoader
from twinview.training.method import ConfigSelection, PlanningContext, TrainingMethod, TrainingSession
from twinview.training.objectives.base import Objective
from twinview.training.objectives.contrastive import ContrastiveObjective
from twinview.utils.hardware import ComputeResources


class AdaptationMethod(TrainingMethod):
    """Trains an adapter on a frozen backbone with the contrastive loss, using nearest neighbors as positives.

    The backbone runs once per image, and its features stay in the cache for later commands.

    Args:
        user_config: The user's choices.
        patches: Whether to also fit a patch-level anomaly model. If None, the data decides.
    """

    name = "adapt"
    uses_cached_features = True

    def __init__(self, user_config: UserConfig, patches: bool | None = None) -> None:
        super().__init__(user_config)
        self._patches = patches
        self._anomaly_config: AnomalyConfig | None = None  # `select_config` sets it for a new run.

    @override
    def get_request_fields(self) -> dict[str, str | bool | None]:
        # A field that is False would not be saved, and could not be told from an unset one.
        return {"patches": None if self._patches is None else str(self._patches).lower()}

    @override
    def load_source(self, statistics: DatasetStatistics, resources: ComputeResources) -> Encoder:
        if (source := super().load_source(statistics, resources)) is not None:
            return (
                source if source.spec.anomaly is None else source.clone_with_config(source.spec.without_fitted_layers())
            )
        small_model = load(pretrained.DINOV2_SMALL, resources.device)
        if (
            not self._patches
            and pretrained.are_weights_available(pretrained.DINOV2_BASE)
            and should_use_larger_backbone(statistics, small_model, self.user_config.explicit_layer)
        ):
            return load(pretrained.DINOV2_BASE, resources.device)
        return small_model

    @override
    def select_config(self, context: PlanningContext) -> ConfigSelection:
        assert context.source is not None
        reasons = []
        uses_patches = self._patches
        if uses_patches is None:
            uses_patches, reason = should_fit_anomaly_model(context.statistics, context.source)
            reasons.append(reason)
        arguments = (context.statistics, context.source, context.explicit_layer)
        if uses_patches:
            default_layer, self._anomaly_config, reason = select_patch_adaptation_config(*arguments)
        else:
            default_layer, reason = select_adaptation_config(*arguments)
        # The time budget and the precision apply to the backbone's pass. The recipe describes the adapter's steps.
        explicit_layer = context.explicit_layer.copy()
        explicit_layer.pop("time", None)
        explicit_layer.pop("precision", None)
        if uses_patches:
            explicit_layer.pop("image_size", None)  # It has set the area of the input. The recipe has that of a tile.
        layers = [default_layer, ConfigLayer(init=context.source.name), explicit_layer]
        return ConfigSelection(layers, [reason, *reasons])

    @override
    def validate_config(self, recipe: Recipe, context: PlanningContext) -> None:
        validate_contrastive_config(recipe, context.statistics.images)

    @override
    def build_model_config(self, recipe: Recipe, context: PlanningContext) -> ModelConfig:
        return replace(super().build_model_config(recipe, context), has_adapter=True, anomaly=self._anomaly_config)

    @override
    def select_cached_image_shape(self, recipe: Recipe, statistics: DatasetStatistics) -> tuple[int, int]:
        if self._anomaly_config is not None:
            return self._anomaly_config.height, self._anomaly_config.width
        return recipe.image_size, recipe.image_size  # There are no random crops.

    @override
    def on_train_start(self, session: TrainingSession) -> None:
        if session.is_new and session.model.anomaly_detector is not None:
            fit_anomaly_detector(
                session.model,
                session.decoded,
                is_reference=False,
                seed=session.recipe.seed,
                distributed=session.distributed,
            )

    @override
    def build_objective(self, session: TrainingSession) -> Objective:
        return ContrastiveObjective.from_recipe(session.recipe, session.model, session.decoded.images)

    @override
    def build_loader(self, session: TrainingSession) -> BatchLoader:
        features = extract_features_distributed(session.model, session.decoded, session.distributed)
        return NeighborBatchLoader(features, session.recipe, init_adapter=session.is_new)

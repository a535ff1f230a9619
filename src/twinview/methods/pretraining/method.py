"""`PretrainingMethod`: the part of self-supervised pretraining that does not depend on the objective."""

from typing import override

from twinview.checkpoint.loading import load
from twinview.config.layers import ConfigLayer, merge_layers, resolve_config
from twinview.config.presets import AUTO_PRESET, PRETRAINING_PRESETS
from twinview.config.recipe import Recipe
from twinview.config.user_config import UserConfig
from twinview.data.image_dataset import ImageDataset
from twinview.data.statistics import DatasetStatistics
from twinview.errors import TwinviewError, format_parameter
from twinview.methods.network_selection import Workload, select_pretrained_image_size
from twinview.methods.pretraining.auto_config import select_pretraining_config
from twinview.methods.pretraining.knn_monitor import KnnMonitor
from twinview.models.encoder import Encoder
from twinview.training.custom_components import NO_CUSTOM_COMPONENTS, CustomComponents, count_custom_views
from twinview.training.method import ConfigSelection, Monitor, PlanningContext, TrainingMethod, TrainingSession
from twinview.utils.hardware import ComputeResources


class PretrainingMethod(TrainingMethod):
    """Trains a backbone and its projection head on augmented views of unlabeled images.

    Attributes:
        objective_defaults: Fields that take precedence over the preset, but not over the user's choices.
        scratch_defaults: Further such fields, for the automatic recipe from random weights with Muon only.
        evaluation_data: Labeled images on which kNN accuracy is logged, or None.
    """

    name = "pretrain"

    def __init__(self, user_config: UserConfig, components: CustomComponents = NO_CUSTOM_COMPONENTS) -> None:
        super().__init__(user_config, components)
        self.objective_defaults = ConfigLayer()
        self.scratch_defaults = ConfigLayer()
        self.evaluation_data: ImageDataset | None = None

    @override
    def load_source(self, statistics: DatasetStatistics, resources: ComputeResources) -> Encoder | None:
        source = super().load_source(statistics, resources)
        # An anomaly model cannot be loaded at another size. Only its backbone is used, which is resized later.
        if source is None or not source.spec.has_position_embeddings or source.spec.anomaly is not None:
            return source
        # Loading again at the training size resamples the position embeddings once instead of twice.
        preset_layer = PRETRAINING_PRESETS.get(self.user_config.preset, ConfigLayer())
        requested_size = (preset_layer | self.user_config.overrides).get("image_size")
        try:
            return load(source.name, image_size=requested_size or select_pretrained_image_size(statistics.short_edge))
        except TwinviewError:
            if requested_size:
                raise
            return source  # These weights support only their native size.

    @override
    def select_config(self, context: PlanningContext) -> ConfigSelection:
        has_custom_augment = self.components.augment is not None
        if self.user_config.preset == AUTO_PRESET:
            preset_layer, reasons = select_pretraining_config(
                Workload.from_context(context),
                self.objective_defaults | context.explicit_layer,
                context.source.spec if context.source else None,
                has_custom_augment,
                self.scratch_defaults,
            )
        else:
            preset_layer = PRETRAINING_PRESETS[self.user_config.preset]
            reasons = []
        layers = [preset_layer, self.objective_defaults, context.explicit_layer]
        if has_custom_augment:  # The function receives whole images, and decides the size of its views.
            layers.append(ConfigLayer(view_size=None, growing_views=False))
            layers.append(self._select_custom_view_count(merge_layers(*layers), context))
        return ConfigSelection(layers, reasons)

    @override
    def validate_config(self, recipe: Recipe, context: PlanningContext) -> None:
        if recipe.freeze == "backbone" and not recipe.head_layers:
            raise TwinviewError(
                f"With {format_parameter('freeze', 'backbone')} and {format_parameter('head_layers', 0)}, there is "
                "nothing to train."
            )
        if recipe.local_views and self.components.augment is not None:
            raise TwinviewError(
                f"{format_parameter('local_views', recipe.local_views)} needs the built-in augmentation. Remove it, "
                f"and return a list of global and local views from {format_parameter('augment')}."
            )
        if recipe.local_crop_min > recipe.local_crop_max:
            raise TwinviewError(
                f"{format_parameter('local_crop_min', recipe.local_crop_min)} exceeds "
                f"{format_parameter('local_crop_max', recipe.local_crop_max)}."
            )

    @override
    def select_cached_image_shape(self, recipe: Recipe, statistics: DatasetStatistics) -> tuple[int, int]:
        if self.components.augment is not None:
            return recipe.image_size, recipe.image_size
        return super().select_cached_image_shape(recipe, statistics)

    @override
    def build_monitor(self, session: TrainingSession) -> Monitor | None:
        return None if self.evaluation_data is None else KnnMonitor(session, self.evaluation_data, self.uses_labels)

    def _select_custom_view_count(self, layer: ConfigLayer, context: PlanningContext) -> ConfigLayer:
        """Set `views` if the user's augmentation returns all views of an image in one call."""
        assert self.components.augment is not None
        num_channels = self.build_model_config(resolve_config([layer]), context).bands
        view_count = count_custom_views(
            self.components.augment, num_channels, layer["image_size"], context.resources.device
        )
        if view_count == 1:
            return ConfigLayer()
        if context.explicit_layer.get("views", view_count) != view_count:
            raise TwinviewError(
                f"{format_parameter('augment')} returns {view_count} views, which conflicts with "
                f"{format_parameter('views', context.explicit_layer['views'])}. Omit {format_parameter('views')}."
            )
        return ConfigLayer(views=view_count)

"""Planning of a new run: from a training method, the data and the hardware to a recipe and an initial model."""

import math
from dataclasses import replace
from typing import NamedTuple

from twinview.checkpoint.metadata import RunMetadata
from twinview.config.layers import ConfigLayer, merge_layers, resolve_config
from twinview.config.recipe import Recipe
from twinview.data.statistics import DatasetStatistics
from twinview.errors import TwinviewError, format_parameter
from twinview.models.backbones.registry import get_backbone_builder
from twinview.models.encoder import Encoder
from twinview.training import profiling
from twinview.training.method import PlanningContext, TrainingMethod
from twinview.utils import hardware
from twinview.utils.hardware import ComputeResources
from twinview.utils.logging import logger
from twinview.utils.text import format_count

MIN_BATCH_SIZE = 2  # Batch norm and contrastive losses both need a second image.


class RunPlan(NamedTuple):
    """Everything that a run needs in order to start or resume, except for the images.

    Attributes:
        metadata: The run's metadata, with the resolved config.
        model: The model, on the training device.
    """

    metadata: RunMetadata
    model: Encoder


def plan_run(method: TrainingMethod, statistics: DatasetStatistics, resources: ComputeResources) -> RunPlan:
    """Resolve the config of a new run and build its initial model. Nothing is written to the run directory.

    Args:
        method: The training method, with the user's choices.
        statistics: Statistics of the training images.
        resources: The device and the number of processes.

    Returns:
        The metadata and the model. Data-dependent initialization is left to `init_weights_from_data`.

    Raises:
        TwinviewError: If the config is invalid, or the source model cannot be loaded.
    """
    context = _create_planning_context(method, statistics, resources)
    layers, reasons = method.select_config(context)
    recipe = resolve_config([*layers, _compute_constraints(merge_layers(*layers), context)])
    _validate_common_config(recipe, resources)
    method.validate_config(recipe, context)

    model = method.build_model(recipe, context).to(resources.device)
    cached_image_shape = method.select_cached_image_shape(recipe, statistics)
    if method.runs_backbone(recipe):
        recipe = adjust_config_for_device(recipe, model, resources)
    metadata = RunMetadata(
        method=method.name,
        overrides=method.serialize_request(),
        recipe=recipe,
        config_reasons=reasons,
        model_config=model.spec,
        decoded_size=cached_image_shape,
        device=str(resources.device),
        process_count=resources.process_count,
        component_fingerprints=method.components.compute_fingerprints(model, recipe),
    )
    return RunPlan(metadata, model)


def adjust_config_for_device(recipe: Recipe, model: Encoder, resources: ComputeResources) -> Recipe:
    """Adapt the way that a step is computed to the hardware. A resumed run repeats this, since it may have moved.

    Args:
        recipe: The resolved config.
        model: The model, on the training device.
        resources: The device and the number of processes.

    Returns:
        `recipe` with a precision that gives correct gradients, and a chunk size if a batch does not fit in memory.

    Raises:
        TwinviewError: If the backbone does not accept the view size.
    """
    view_sizes = {recipe.training_size, recipe.get_view_size(0)}
    if recipe.local_views:
        view_sizes.add(recipe.local_size)
    for view_size in view_sizes:
        model.forward_test_image(view_size)

    precision = recipe.precision
    is_half_precision_on_cpu = resources.device.type == "cpu" and precision != "fp32"
    # For a strided convolution over a 1x1 input, oneDNN leaves part of the half-precision gradient uninitialized.
    if is_half_precision_on_cpu and profiling.has_single_pixel_strided_conv(model, min(view_sizes)):
        logger.warning(
            f"Using fp32 instead of {precision}: the backbone reduces views of {min(view_sizes)} px to one pixel, "
            "where half-precision gradients are incorrect on a CPU."
        )
        precision = "fp32"

    chunk_size = recipe.chunk_size
    if chunk_size is None:
        view_count = math.ceil(recipe.equivalent_view_count * math.ceil(recipe.batch_size / resources.process_count))
        chunk_size = profiling.select_chunk_size(model, recipe, precision or "fp32", view_count)
        if chunk_size is not None:
            logger.info(f"{view_count:,} views do not fit in memory at once. Using chunks of {chunk_size:,}.")
    return replace(recipe, precision=precision, chunk_size=chunk_size)


def _create_planning_context(
    method: TrainingMethod, statistics: DatasetStatistics, resources: ComputeResources
) -> PlanningContext:
    source = method.load_source(statistics, resources)
    explicit_layer = ConfigLayer(precision=hardware.get_fastest_precision(resources.device))
    explicit_layer.update(method.user_config.explicit_layer)
    if source is not None:
        explicit_layer.update(_inherit_backbone_fields(source, explicit_layer))
    return PlanningContext(statistics, resources, source, explicit_layer)


def _inherit_backbone_fields(source: Encoder, explicit_layer: ConfigLayer) -> ConfigLayer:
    """Return the fields that the weights of `source` determine, or raise an error if the user contradicts one."""
    architecture = source.spec.architecture
    inherited_layer = ConfigLayer(
        encoder=architecture.encoder,
        width=architecture.width,
        depth=architecture.depth,
        small_stem=architecture.small_stem,
    )
    for name, inherited_value in inherited_layer.items():
        value = explicit_layer.get(name, inherited_value)
        if value == inherited_value:
            continue
        # Several encoder names, such as those of different pretrained weights, can denote one architecture.
        if name == "encoder" and get_backbone_builder(str(value)).architecture == source.builder.architecture:
            continue
        raise TwinviewError(
            f"{format_parameter(name, value)} conflicts with the starting model {source.name}, whose {name} is "
            f"{inherited_value}. Omit {format_parameter(name)}."
        )
    return inherited_layer


def _compute_constraints(selected_layer: ConfigLayer, context: PlanningContext) -> ConfigLayer:
    """Return the corrections that make `selected_layer` feasible for the dataset and the source model."""
    image_count = len(context.statistics.images)
    constraints = ConfigLayer(batch_size=max(MIN_BATCH_SIZE, min(selected_layer["batch_size"], image_count)))
    source = context.source
    view_size = selected_layer.get("view_size")
    if source is None or view_size is None or "view_size" in context.explicit_layer:
        return constraints
    # Position embeddings are resampled for the new model, so a trial with the source's would prove nothing.
    if not source.spec.has_position_embeddings and not profiling.accepts_size(source, view_size):
        constraints["view_size"] = None
    return constraints


def _validate_common_config(recipe: Recipe, resources: ComputeResources) -> None:
    """Reject the combinations of fields that no training method supports."""
    builder = get_backbone_builder(recipe.encoder)
    if recipe.batch_size < resources.process_count:
        raise TwinviewError(
            f"{format_parameter('batch_size', recipe.batch_size)} is too small for "
            f"{format_count(resources.process_count, 'process')}: each needs at least one image."
        )
    if recipe.small_stem and not builder.has_classic_stem:
        raise TwinviewError(
            f"{format_parameter('small_stem')} applies only to ResNets, and the encoder is {recipe.encoder}. "
            f"Pass {format_parameter('small_stem', False)}."
        )
    if recipe.width != 1 and not builder.has_width:
        raise TwinviewError(
            f"{format_parameter('width', recipe.width)} applies only to the compact and simclr encoders, and the "
            f"encoder is {recipe.encoder}."
        )
    if recipe.optimizer == "muon" and not builder.has_batch_norm:
        raise TwinviewError(
            f"The Muon optimizer needs batch norm after every layer, which the encoder {recipe.encoder} may lack. "
            f"Pass {format_parameter('optimizer', 'adamw')}."
        )

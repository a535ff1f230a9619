"""The `auto` preset of pretraining: the config that reaches a good encoder soonest on the given data and hardware.

The constants were tuned on validation images. docs/explanation/recipe.md gives the reasons.
"""

from twinview.config.layers import ConfigLayer, has_length
from twinview.config.method_fields import find_unused_fields
from twinview.config.presets import OPTIMIZER_DEFAULTS
from twinview.errors import format_parameter
from twinview.methods.network_selection import (
    COMPACT_VIEW_COUNT,
    Workload,
    align_with_explicit_fields,
    select_network_config,
    select_pretrained_image_size,
)
from twinview.models.backbones.registry import get_backbone_builder
from twinview.models.config import ModelConfig
from twinview.training.builder import MIN_BATCH_SIZE
from twinview.utils.text import format_count

COMMON_DEFAULTS = ConfigLayer(
    temperature=0.18,
    color_strength=0.4,
    grey=0.1,
    blur=0.0,
    standardize="data",
    schedule="trapezoid",
    warmup_share=0.05,
    fit="whole",
    center_crop=1.0,
    head_width=512,
    refit_bn=True,
)
# Without a length, a run gets this much arithmetic per image, within limits that suit an interactive first run.
DEFAULT_FLOPS_PER_IMAGE = 2e10
MIN_DEFAULT_SECONDS = 60
MAX_DEFAULT_SECONDS = 600
MIN_IMAGE_SIZE = 4  # The lower limit of `Recipe.image_size`.

# Continued pretraining uses low learning rates, so that the pretrained features are preserved.
COMPACT_CONTINUATION_DEFAULTS = ConfigLayer(lr=0.015, views=COMPACT_VIEW_COUNT, batch_size=96, crop_min=0.16)
PRETRAINED_CONTINUATION_DEFAULTS = ConfigLayer(
    lr=1e-3, weight_decay=1e-4, views=2, crop_min=0.2, warmup_share=0.1, head_layers=2
)
# The first gradients of a new head, or a low temperature, would break up the classes that a transformer separates.
TRANSFORMER_CONTINUATION_DEFAULTS = ConfigLayer(lr=3e-6, temperature=0.5, head_layers=0)
# Views are smaller than the whole image by this factor, which matches the typical scale of a crop.
COMPACT_IMAGE_SIZE_PER_VIEW_SIZE = 1.5
# Other backbones get views of half the image size, but not below this size unless the image is smaller.
MIN_HALVED_VIEW_SIZE = 48


def select_pretraining_config(
    workload: Workload,
    explicit_layer: ConfigLayer,
    source_config: ModelConfig | None = None,
    has_custom_augment: bool = False,
    scratch_defaults: ConfigLayer | None = None,
) -> tuple[ConfigLayer, list[str]]:
    """Choose defaults for self-supervised pretraining.

    Args:
        workload: The data and the hardware.
        explicit_layer: The fields that are already decided, including `precision`. They steer the other choices, and
            the caller merges them over the result.
        source_config: The config of the model that `init` names, or None to train from random weights.
        has_custom_augment: Whether the user's function generates the views.
        scratch_defaults: The method's fields for training from random weights with Muon.

    Returns:
        The defaults, and sentences that explain them.
    """
    layer = COMMON_DEFAULTS.copy()
    reasons = []
    if not has_length(explicit_layer):
        minutes = _select_default_minutes(workload)
        layer["time"] = 60 * minutes
        reasons.append(
            f"No length given: training for {format_count(minutes, 'minute')}. "
            f"A larger {format_parameter('time')} gives a better encoder."
        )

    if has_custom_augment:
        reasons.append("Views come from the custom augmentation function.")
    elif rotation_reason := _find_reason_to_rotate(workload, explicit_layer, source_config):
        layer["turn"] = 1.0
        reasons.append(rotation_reason)

    if source_config is None:
        network_layer, network_reason = select_network_config(workload, layer | explicit_layer)
    else:
        network_layer = _select_continuation_config(workload, source_config)
        network_reason = f"Starting from {explicit_layer['init']}, with a low learning rate to preserve its features."
    layer.update(network_layer)
    reasons.append(network_reason)

    if has_custom_augment:
        if source_config is None:  # The function was most likely written for the images' native size.
            layer["image_size"] = max(MIN_IMAGE_SIZE, min(workload.short_edge, workload.max_image_size))
        layer["view_size"] = layer["image_size"]
    layer = align_with_explicit_fields(layer, explicit_layer)
    if scratch_defaults and source_config is None and layer["optimizer"] == "muon":
        layer.update(scratch_defaults)
    layer["batch_size"] = max(MIN_BATCH_SIZE, min(layer["batch_size"], workload.image_count))
    reasons.append(_format_step_summary(layer | explicit_layer))
    return layer, reasons


def _select_default_minutes(workload: Workload) -> int:
    seconds = workload.image_count * DEFAULT_FLOPS_PER_IMAGE / workload.flops_per_second
    return round(min(max(MIN_DEFAULT_SECONDS, seconds), MAX_DEFAULT_SECONDS) / 60)


def _find_reason_to_rotate(
    workload: Workload, explicit_layer: ConfigLayer, source_config: ModelConfig | None
) -> str | None:
    """Return the reason to augment with 90-degree rotations, or None if there is none."""
    if "flip" in explicit_layer:  # The user has already said which orientations are equivalent.
        return None
    if workload.num_channels not in (1, 3):
        return (
            f"Views are rotated by multiples of 90 degrees, because images with {workload.num_channels} channels "
            "seldom have a canonical orientation."
        )
    if workload.is_orientation_invariant and source_config is None and "turn" not in explicit_layer:
        return (
            "Views are rotated by multiples of 90 degrees, because these images appear to have no canonical "
            f"orientation. {format_parameter('turn', 0)} disables this."
        )
    return None


def _select_continuation_config(workload: Workload, source_config: ModelConfig) -> ConfigLayer:
    """Choose the input size, the head and the optimizer for training that starts from pretrained weights."""
    architecture = source_config.architecture
    if get_backbone_builder(architecture.encoder).is_sized_by_budget:
        return {
            **OPTIMIZER_DEFAULTS["muon"],
            **COMPACT_CONTINUATION_DEFAULTS,
            "image_size": source_config.image_size,
            "view_size": round(source_config.image_size / COMPACT_IMAGE_SIZE_PER_VIEW_SIZE),
            "head_layers": architecture.head_layers or 1,
            "head_width": architecture.head_width,
        }

    layer = OPTIMIZER_DEFAULTS["adamw"] | PRETRAINED_CONTINUATION_DEFAULTS
    if source_config.is_transformer:
        layer.update(TRANSFORMER_CONTINUATION_DEFAULTS)
    image_size = source_config.image_size
    if not source_config.has_position_embeddings:
        image_size = min(image_size, select_pretrained_image_size(workload.short_edge))
    view_size = image_size
    if source_config.accepts_any_size:
        view_size = max(image_size // 2, min(image_size, MIN_HALVED_VIEW_SIZE))
    return layer | ConfigLayer(image_size=image_size, view_size=view_size, batch_size=workload.default_batch_size)


def _format_step_summary(layer: ConfigLayer) -> str:
    view_size = f"{layer['view_size']} px"
    if layer.get("growing_views"):
        view_size = f"up to {view_size}"
    views = f"{layer['views']} views of {view_size}"
    if local_view_count := layer.get("local_views"):
        views += f" and {format_count(local_view_count, 'local view')}"
    temperature = "" if "temperature" in find_unused_fields(layer) else f", temperature {layer['temperature']:g}"
    return (
        f"Each step: {views} from {layer['batch_size']} images, {layer['optimizer']} with learning rate "
        f"{layer['lr']:g}{temperature}, in {layer['precision']}. "
        f"The trained encoder's input size is {layer['image_size']} px."
    )

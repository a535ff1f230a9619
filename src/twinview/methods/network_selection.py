"""Automatic choice of the backbone, its input size and its optimizer, for training from random weights.

The constants were tuned on validation images. docs/explanation/recipe.md gives the reasons.
"""

from typing import NamedTuple, Self

from twinview.config.layers import ConfigLayer
from twinview.config.presets import OPTIMIZER_DEFAULTS
from twinview.models.backbones.base import BackboneBuilder
from twinview.models.backbones.registry import DEFAULT_BACKBONE, get_backbone_builder
from twinview.training.method import PlanningContext
from twinview.utils.hardware import estimate_flops_per_second
from twinview.utils.text import format_count

# The number of views of each image for the compact backbone. Each is contrasted with all the others, so several small
# views give a step more training signal than two large ones.
COMPACT_VIEW_COUNT = 4
# The budget counts only up to this much arithmetic per image. Beyond it, a larger backbone would memorize the images.
MAX_FLOPS_PER_IMAGE = 6e11
# Images up to this short edge count as small: they get smaller views, and blur would erase their content.
SMALL_IMAGE_SIZE = 64
# Up to this input size, a ResNet gets the small stem, because the standard one would discard most of the resolution.
MAX_SIZE_FOR_SMALL_STEM = 32
# The largest automatic input sizes: the ImageNet size on an accelerator, and one that a CPU can train in minutes.
MAX_ACCELERATOR_IMAGE_SIZE = 224
MAX_CPU_IMAGE_SIZE = 96
# Lower limits on automatic view sizes, so that the backbone's downsampling leaves a usable feature map.
MIN_TIER_VIEW_SIZE = 16
MIN_RESCALED_VIEW_SIZE = 8
# The input sizes for pretrained backbones: multiples of a common patch size, up to the size that most were trained at.
MIN_PRETRAINED_IMAGE_SIZE = 64
MAX_PRETRAINED_IMAGE_SIZE = 224
PRETRAINED_IMAGE_SIZE_MULTIPLE = 16


class Workload(NamedTuple):
    """The properties of the data and the hardware that an automatic config depends on.

    Attributes:
        image_count: The number of training images.
        short_edge: The short edge of the median image, in pixels.
        num_channels: The number of channels of most images.
        flops_per_second: The nominal training throughput, summed over all devices.
        is_accelerated: Whether the device is not a CPU.
        is_orientation_invariant: Whether the images have no canonical orientation or center, like aerial images.
    """

    image_count: int
    short_edge: int
    num_channels: int
    flops_per_second: float
    is_accelerated: bool
    is_orientation_invariant: bool = False

    @classmethod
    def from_context(cls, context: PlanningContext) -> Self:
        """Summarize the inputs of a new run.

        Args:
            context: Supplies the dataset statistics, the hardware and the precision.

        Returns:
            A workload that does not depend on the machine's current load.
        """
        statistics = context.statistics
        device = context.resources.device
        device_flops = estimate_flops_per_second(device, context.explicit_layer.get("precision") or "fp32")
        return cls(
            image_count=len(statistics.images),
            short_edge=statistics.short_edge,
            num_channels=statistics.num_channels,
            flops_per_second=context.resources.process_count * device_flops,
            is_accelerated=device.type != "cpu",
            is_orientation_invariant=statistics.is_orientation_invariant,
        )

    @property
    def max_image_size(self) -> int:
        """The largest input size that is chosen automatically on this device."""
        return MAX_ACCELERATOR_IMAGE_SIZE if self.is_accelerated else MAX_CPU_IMAGE_SIZE

    @property
    def default_batch_size(self) -> int:
        """The batch size outside the size tiers. An accelerator needs a larger one to be fully utilized."""
        return 256 if self.is_accelerated else 64


class SizeTier(NamedTuple):
    """A size of the compact backbone, with the hyperparameters that suit it.

    Attributes:
        min_flops: The tier applies to runs with at least this much arithmetic.
        small_image_view_size: The view size for images up to `SMALL_IMAGE_SIZE`.
        large_image_view_size: The view size for larger images.

    The other attributes are the fields of `Recipe` with the same names.
    """

    min_flops: float
    width: float
    depth: int
    small_image_view_size: int
    large_image_view_size: int
    batch_size: int
    lr: float
    crop_min: float
    color_strength: float
    head_layers: int

    def select_view_size(self, short_edge: int) -> int:
        """Choose the view size for a dataset.

        Args:
            short_edge: The short edge of the median image, in pixels.

        Returns:
            The size in pixels. The stem halves the resolution, so small images gain from upsampling by up to 2.
        """
        tier_size = self.large_image_view_size if short_edge > SMALL_IMAGE_SIZE else self.small_image_view_size
        return min(tier_size, max(MIN_TIER_VIEW_SIZE, 2 * short_edge))


# In a short run, many steps of a small network beat few steps of a large one. benchmarks/tiers.py compares the tiers.
SIZE_TIERS = (
    SizeTier(0, 1.0, 2, 24, 32, 64, 0.06, 0.35, 0.4, 1),
    SizeTier(1.5e13, 1.0, 2, 28, 40, 96, 0.05, 0.25, 0.4, 1),
    SizeTier(6e13, 1.25, 3, 32, 40, 96, 0.04, 0.2, 0.4, 1),
    SizeTier(2e14, 1.5, 4, 32, 48, 96, 0.035, 0.2, 0.4, 1),
    SizeTier(6e14, 1.5, 4, 40, 56, 112, 0.03, 0.16, 0.5, 1),
    SizeTier(2e15, 2.0, 5, 40, 64, 128, 0.025, 0.16, 0.5, 2),
    SizeTier(8e15, 2.5, 5, 48, 80, 256, 0.025, 0.12, 0.5, 2),
    SizeTier(3e16, 3.5, 6, 48, 112, 256, 0.02, 0.12, 0.5, 2),
)


def select_network_config(workload: Workload, explicit_layer: ConfigLayer) -> tuple[ConfigLayer, str]:
    """Choose the backbone's size, the views and the optimizer for self-supervised training from random weights.

    Args:
        workload: The data and the hardware.
        explicit_layer: The fields that are already decided. It must include a length.

    Returns:
        The chosen fields, and a sentence that explains them.
    """
    builder = get_backbone_builder(explicit_layer.get("encoder", DEFAULT_BACKBONE))
    if builder.is_sized_by_budget:
        return _select_tier_config(workload, explicit_layer, builder)
    return _select_fixed_backbone_config(workload, explicit_layer, builder)


def align_with_explicit_fields(default_layer: ConfigLayer, explicit_layer: ConfigLayer) -> ConfigLayer:
    """Adjust the defaults that depend on an image size or an optimizer that the user has replaced.

    Args:
        default_layer: Automatic choices, including `image_size`, `view_size` and `optimizer`.
        explicit_layer: The user's fields.

    Returns:
        A copy of `default_layer` with a proportional view size, and with the defaults of the user's optimizer.
    """
    layer = default_layer.copy()
    if "image_size" in explicit_layer:
        image_size = explicit_layer["image_size"]
        default_view_size = layer["view_size"] or layer["image_size"]
        view_size = round(image_size * default_view_size / layer["image_size"])
        layer["view_size"] = max(view_size, min(image_size, MIN_RESCALED_VIEW_SIZE))
    return layer | get_explicit_optimizer_defaults(layer, explicit_layer)


def get_explicit_optimizer_defaults(default_layer: ConfigLayer, explicit_layer: ConfigLayer) -> ConfigLayer:
    """Get the defaults of the user's optimizer, if it is not the one that was chosen automatically.

    Args:
        default_layer: Automatic choices, including `optimizer`.
        explicit_layer: The user's fields.

    Returns:
        The learning rate and related fields, or an empty layer.
    """
    optimizer = explicit_layer.get("optimizer", default_layer["optimizer"])
    return ConfigLayer() if optimizer == default_layer["optimizer"] else OPTIMIZER_DEFAULTS[optimizer]


def select_image_size(view_size: int, short_edge: int) -> int:
    """Choose the inference size of the compact backbone.

    A view shows a part of an image, so objects have their training scale if the whole image is larger than a view.

    Args:
        view_size: The size of the training views, in pixels.
        short_edge: The short edge of the median image, in pixels.

    Returns:
        A size from 1.5 to 2 times `view_size`.
    """
    if short_edge > SMALL_IMAGE_SIZE:
        return 2 * view_size
    return min(2 * view_size, max(SMALL_IMAGE_SIZE, view_size * 3 // 2))


def select_pretrained_image_size(short_edge: int) -> int:
    """Choose the input size of a pretrained backbone. It was trained on large images, so small ones are upsampled.

    Args:
        short_edge: The short edge of the median image, in pixels.

    Returns:
        About twice `short_edge`, within the limits for pretrained backbones.
    """
    upsampled_size = 2 * short_edge // PRETRAINED_IMAGE_SIZE_MULTIPLE * PRETRAINED_IMAGE_SIZE_MULTIPLE
    return min(MAX_PRETRAINED_IMAGE_SIZE, max(MIN_PRETRAINED_IMAGE_SIZE, upsampled_size))


def _select_tier_config(
    workload: Workload, explicit_layer: ConfigLayer, builder: BackboneBuilder
) -> tuple[ConfigLayer, str]:
    """Configure the largest size tier that the run's budget and the dataset's size justify."""
    tier = SIZE_TIERS[0]
    for candidate in SIZE_TIERS[1:]:
        run_flops = _estimate_run_flops(workload, explicit_layer, candidate, builder)
        if min(run_flops, MAX_FLOPS_PER_IMAGE * workload.image_count) >= candidate.min_flops:
            tier = candidate
    view_size = tier.select_view_size(workload.short_edge)
    layer = OPTIMIZER_DEFAULTS["muon"] | ConfigLayer(
        encoder=builder.name,
        width=tier.width,
        depth=tier.depth,
        head_layers=tier.head_layers,
        batch_size=tier.batch_size,
        lr=tier.lr,
        views=COMPACT_VIEW_COUNT,
        view_size=view_size,
        image_size=select_image_size(view_size, workload.short_edge),
        crop_min=tier.crop_min,
        color_strength=tier.color_strength,
        # Faster early steps gain nothing if the number of steps is fixed. On a GPU the gain has not been measured.
        growing_views="time" in explicit_layer and not workload.is_accelerated,
    )
    if workload.is_orientation_invariant:  # Any part of such an image is representative of the whole.
        layer["crop_min"] /= 2
    effective_layer = layer | explicit_layer
    reason = (
        f"Encoder: {builder.name}, width {effective_layer['width']:g}, depth {effective_layer['depth']}, sized for "
        f"{format_count(workload.image_count, 'image')} of {workload.short_edge} px and this training length on this "
        "device. Views are small and not blurred, because more steps improve the encoder more than more pixels do."
    )
    return layer, reason


def _estimate_run_flops(
    workload: Workload, explicit_layer: ConfigLayer, tier: SizeTier, builder: BackboneBuilder
) -> float:
    """Estimate the arithmetic of the whole run, if it used `tier`."""
    steps = explicit_layer.get("steps")
    epochs = explicit_layer.get("epochs")
    if steps is not None:
        sample_count: float = steps * explicit_layer.get("batch_size", min(tier.batch_size, workload.image_count))
    elif epochs is not None:
        sample_count = epochs * workload.image_count
    else:
        seconds = explicit_layer["time"]
        assert seconds is not None
        return seconds * workload.flops_per_second
    view_flops = builder.estimate_training_flops(tier.width, tier.depth, tier.select_view_size(workload.short_edge))
    return sample_count * COMPACT_VIEW_COUNT * view_flops


def _select_fixed_backbone_config(
    workload: Workload, explicit_layer: ConfigLayer, builder: BackboneBuilder
) -> tuple[ConfigLayer, str]:
    """Configure a backbone whose size is fixed by its name, with two views at the images' resolution."""
    default_size = min(builder.select_image_size(workload.short_edge), workload.max_image_size)
    image_size = explicit_layer.get("image_size", default_size)
    uses_blur = image_size > SMALL_IMAGE_SIZE
    layer = OPTIMIZER_DEFAULTS["muon" if builder.has_batch_norm else "adamw"] | ConfigLayer(
        views=2,
        crop_min=0.2,
        temperature=0.2,
        image_size=image_size,
        view_size=image_size,
        small_stem=builder.has_classic_stem and image_size <= MAX_SIZE_FOR_SMALL_STEM,
        blur=0.5 if uses_blur else 0.0,
        batch_size=workload.default_batch_size,
    )
    reason = f"Images are {workload.short_edge} px: training at {image_size} px, "
    reason += "with blur." if uses_blur else "without blur."
    if (layer | explicit_layer)["small_stem"]:
        reason += " The backbone gets a 3x3 stem without pooling, to preserve the resolution."
    return layer, reason

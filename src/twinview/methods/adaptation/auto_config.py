"""The config of `adapt`. The backbone's one pass over the images takes most of the time, so the budget sizes that pass.

docs/explanation/adapt.md gives the reasons for these choices.
"""

from typing import NamedTuple

from twinview.config.layers import ConfigLayer
from twinview.data.preprocessing import can_convert_channels
from twinview.data.statistics import DatasetStatistics
from twinview.errors import format_parameter
from twinview.methods.anomaly_input import format_anomaly_input, plan_anomaly_input
from twinview.methods.invariance import InvarianceProbe
from twinview.models import pretrained
from twinview.models.config import AnomalyConfig
from twinview.models.encoder import Encoder
from twinview.training import profiling
from twinview.utils import hardware
from twinview.utils.text import format_count

# The adapter's head is small and takes cached features, so a fixed, short schedule is enough.
ADAPTER_DEFAULTS = ConfigLayer(
    steps=250,
    batch_size=256,
    views=2,
    temperature=0.5,
    precision="fp32",
    head_layers=0,
    optimizer="adamw",
    lr=2e-3,
    weight_decay=0.01,
    schedule="trapezoid",
    warmup_share=0.04,
    freeze="backbone",
    fit="whole",
    interpolation="bicubic",
    center_crop=1.0,
)
# The candidate input sizes, which are multiples of DINOv2's patch size.
IMAGE_SIZES = range(112, 225, 14)
# The backbone is timed once, near the middle of that range, and the result is scaled by the number of pixels.
TIMING_IMAGE_SIZE = 154
# The timing is short and a machine's speed drifts, so the measured time is multiplied by this factor.
TIMING_SAFETY_FACTOR = 1.08
# The default budget aims at this size. Rotations and the larger backbone are used only from this size up.
TARGET_IMAGE_SIZE = 168
ORIENTATION_COUNTS = (2, 4)  # The numbers of 90-degree rotations that an embedding can be averaged over.
# The cost of DINOv2-B relative to DINOv2-S.
LARGER_BACKBONE_COST_FACTOR = 3.6
# The larger backbone is better on images like its training data, and worse on those that it separates poorly. The mean
# cosine similarity of the smaller one's embeddings tells these cases apart.
MAX_MEAN_COSINE_FOR_LARGER_BACKBONE = 0.3
# Images that differ in a few patches have a high mean cosine similarity at 112 px. With DINOv2-S it is 0.71 to 0.90 on
# four inspection and microscopy datasets, and 0.06 to 0.39 on four datasets of photos and satellite tiles.
MIN_MEAN_COSINE_FOR_PATCHES = 0.55
MIN_SHORT_EDGE_FOR_PATCHES = 100  # A smaller image has too few patches for one vector to average a defect away.
# The adapter's short schedule gains nothing from more images than the maximum, and learns little from fewer than the
# minimum, which therefore holds even if it exceeds the budget.
MIN_IMAGE_COUNT = 500
MAX_IMAGE_COUNT = 30_000
# The limits of the budget if `time` is unset, which suit an interactive first run.
MIN_DEFAULT_SECONDS = 60
MAX_DEFAULT_SECONDS = 600
OVERHEAD_SECONDS = 8  # Loading the model, training the adapter and saving.


class InferenceMode(NamedTuple):
    """A way to run the backbone on each image.

    Attributes:
        image_size: The input size in pixels.
        orientations: The number of 90-degree rotations that the features are averaged over.
    """

    image_size: int
    orientations: int = 1


def select_adaptation_config(
    statistics: DatasetStatistics, source: Encoder, explicit_layer: ConfigLayer
) -> tuple[ConfigLayer, str]:
    """Choose the most thorough pass over the images that fits the time budget. The backbone is timed to find it.

    Args:
        statistics: Statistics of the training images.
        source: The pretrained model.
        explicit_layer: The user's fields. `time` is the budget of the whole command.

    Returns:
        The defaults, and a sentence that explains them.
    """
    is_size_free = _is_image_size_free(source, explicit_layer)
    if is_size_free:
        modes = _list_inference_modes(statistics, source)
    else:
        modes = [InferenceMode(explicit_layer.get("image_size", source.spec.image_size))]
    seconds_per_pixel = _measure_seconds_per_pixel(
        source, TIMING_IMAGE_SIZE if is_size_free else source.spec.image_size
    )
    decoding_seconds = profiling.estimate_decoding_seconds(statistics)

    def estimate_seconds_per_image(mode: InferenceMode) -> float:
        return seconds_per_pixel * mode.image_size**2 * mode.orientations + decoding_seconds

    max_sample_size = min(len(statistics.images), MAX_IMAGE_COUNT)
    target_seconds = max_sample_size * estimate_seconds_per_image(InferenceMode(TARGET_IMAGE_SIZE)) + OVERHEAD_SECONDS
    budget_seconds = explicit_layer.get("time") or min(max(MIN_DEFAULT_SECONDS, target_seconds), MAX_DEFAULT_SECONDS)
    pass_seconds = budget_seconds - OVERHEAD_SECONDS
    affordable_modes = [mode for mode in modes if max_sample_size * estimate_seconds_per_image(mode) <= pass_seconds]
    selected_mode = affordable_modes[-1] if affordable_modes else modes[0]
    seconds_per_image = estimate_seconds_per_image(selected_mode)
    sample_size = min(max_sample_size, max(MIN_IMAGE_COUNT, int(pass_seconds / seconds_per_image)))

    reason = (
        f"Embedding {_format_sample(sample_size, len(statistics.images))} with {source.name} at "
        f"{selected_mode.image_size} px, in about {sample_size * seconds_per_image:.0f} s."
    )
    if selected_mode.orientations > 1:
        reason += (
            f" The features are averaged over {selected_mode.orientations} rotations, because these images appear to "
            "have no canonical orientation."
        )
    if selected_mode != modes[-1]:
        reason += f" A larger {format_parameter('time')} raises the resolution, up to {modes[-1].image_size} px"
        reason += ", and the number of rotations." if modes[-1].orientations > 1 else "."
    layer = ADAPTER_DEFAULTS | ConfigLayer(
        image_size=selected_mode.image_size, orientations=selected_mode.orientations, sample=sample_size
    )
    return layer, reason


def select_patch_adaptation_config(
    statistics: DatasetStatistics, source: Encoder, explicit_layer: ConfigLayer
) -> tuple[ConfigLayer, AnomalyConfig, str]:
    """Like `select_adaptation_config`, for a model with an anomaly detector. The budget goes to resolution first.

    Args:
        statistics: Statistics of the training images.
        source: The pretrained model.
        explicit_layer: The user's fields. `time` is the budget of the whole command.

    Returns:
        The defaults, the input shape, and a sentence that explains them.
    """
    plan = plan_anomaly_input(statistics, source, explicit_layer.get("time"), explicit_layer.get("image_size"))
    sample_size = min(plan.image_count, MAX_IMAGE_COUNT)
    reason = (
        f"Embedding {_format_sample(sample_size, len(statistics.images))} with {source.name} at "
        f"{format_anomaly_input(plan.config)}, in about {sample_size * plan.seconds_per_image:.0f} s."
    )
    if plan.max_config != plan.config:
        reason += (
            f" A larger {format_parameter('time')} raises the resolution, up to {plan.max_config.width} x "
            f"{plan.max_config.height} px."
        )
    return ADAPTER_DEFAULTS | ConfigLayer(image_size=plan.image_size, sample=sample_size), plan.config, reason


def should_fit_anomaly_model(statistics: DatasetStatistics, source: Encoder) -> tuple[bool, str]:
    """Decide whether a dataset calls for a patch-level anomaly model.

    Args:
        statistics: Statistics of the training images.
        source: The pretrained model.

    Returns:
        The decision, and a sentence that explains it.
    """
    advice = f"Pass {format_parameter('patches', True)} to fit one."
    if source.name not in (pretrained.DINOV2_SMALL, pretrained.DINOV2_BASE) or not can_convert_channels(
        statistics.num_channels, source.spec.bands
    ):
        return False, f"Fitting no anomaly model: that is automatic only for DINOv2 on 1 or 3 channels. {advice}"
    if statistics.short_edge < MIN_SHORT_EDGE_FOR_PATCHES:
        return False, f"Fitting no anomaly model: the images are smaller than {MIN_SHORT_EDGE_FOR_PATCHES} px. {advice}"
    similarity = InvarianceProbe.from_dataset(source, statistics, IMAGE_SIZES[0]).mean_cosine_similarity
    comparison = f"mean cosine similarity {similarity:.2f}, threshold {MIN_MEAN_COSINE_FOR_PATCHES}"
    if similarity < MIN_MEAN_COSINE_FOR_PATCHES:
        return False, f"Fitting no anomaly model: the images differ as a whole ({comparison}). {advice}"
    return True, (
        f"Fitting a patch-level anomaly model, because the images look alike ({comparison}). "
        f"Pass {format_parameter('patches', False)} to skip it."
    )


def should_use_larger_backbone(
    statistics: DatasetStatistics, small_model: Encoder, explicit_layer: ConfigLayer
) -> bool:
    """Check whether the time budget allows the larger pretrained backbone, and the images suit it.

    Args:
        statistics: Statistics of the training images.
        small_model: The default pretrained model, which is timed and probed in place of the larger one.
        explicit_layer: The user's fields.

    Returns:
        True to use the larger backbone. On a CPU, that requires an explicit `time`.
    """
    budget_seconds = explicit_layer.get("time")
    if budget_seconds is None:
        if small_model.device.type == "cpu":
            return False
        budget_seconds = MIN_DEFAULT_SECONDS
    if statistics.is_orientation_invariant or not can_convert_channels(statistics.num_channels, small_model.spec.bands):
        return False
    image_size = explicit_layer.get("image_size", TARGET_IMAGE_SIZE)
    pixel_count = min(len(statistics.images), MAX_IMAGE_COUNT) * image_size**2
    small_model_seconds = pixel_count * _measure_seconds_per_pixel(small_model, TIMING_IMAGE_SIZE) + OVERHEAD_SECONDS
    if LARGER_BACKBONE_COST_FACTOR * small_model_seconds > budget_seconds:
        return False
    probe = InvarianceProbe.from_dataset(small_model, statistics, IMAGE_SIZES[0])
    return probe.mean_cosine_similarity < MAX_MEAN_COSINE_FOR_LARGER_BACKBONE


def _is_image_size_free(source: Encoder, explicit_layer: ConfigLayer) -> bool:
    """Check whether the budget may choose the input size.

    A twinview run was trained for its size. A published model improves with resolution, even on small images.
    """
    return (
        "image_size" not in explicit_layer
        and source.provenance.run_directory is None
        and source.spec.accepts_any_size
        and profiling.accepts_size(source, TIMING_IMAGE_SIZE)
    )


def _list_inference_modes(statistics: DatasetStatistics, source: Encoder) -> list[InferenceMode]:
    """List the candidate modes from the least to the most preferred."""
    modes = [InferenceMode(image_size) for image_size in IMAGE_SIZES]
    if (
        statistics.is_orientation_invariant
        and can_convert_channels(statistics.num_channels, source.spec.bands)
        and InvarianceProbe.from_dataset(source, statistics, IMAGE_SIZES[0]).is_rotation_invariant
    ):
        large_sizes = [image_size for image_size in IMAGE_SIZES if image_size >= TARGET_IMAGE_SIZE]
        modes += [InferenceMode(image_size, count) for count in ORIENTATION_COUNTS for image_size in large_sizes]
    return modes


def _measure_seconds_per_pixel(model: Encoder, image_size: int) -> float:
    """Measure the wall-clock time per input pixel, given that the processes on this machine share the pass."""
    seconds_per_image = TIMING_SAFETY_FACTOR * profiling.measure_seconds_per_image(model, image_size)
    return seconds_per_image / image_size**2 / hardware.get_local_process_count()


def _format_sample(sample_size: int, image_count: int) -> str:
    if sample_size < image_count:
        return f"{sample_size:,} of the {image_count:,} images"
    return f"all {format_count(image_count, 'image')}"

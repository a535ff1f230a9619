"""The config of `distill`: the student, its input size, its optimizer and its augmentations."""

from typing import NamedTuple

import torch

from twinview.checkpoint.loading import load
from twinview.config.layers import ConfigLayer, parse_layer
from twinview.config.presets import OPTIMIZER_DEFAULTS
from twinview.data.statistics import DatasetStatistics
from twinview.methods.invariance import InvarianceProbe
from twinview.methods.network_selection import (
    Workload,
    align_with_explicit_fields,
    get_explicit_optimizer_defaults,
    select_network_config,
    select_pretrained_image_size,
)
from twinview.models import pretrained
from twinview.models.backbones.registry import DEFAULT_BACKBONE, get_backbone_builder
from twinview.models.encoder import Encoder
from twinview.training import profiling

COMMON_DEFAULTS = ConfigLayer(
    # The target is the teacher's embedding of the whole image, so a view must stay close to that.
    views=1,
    crop_min=0.5,
    color_strength=0.2,
    grey=0.0,
    blur=0.0,
    head_layers=0,
    schedule="trapezoid",
    warmup_share=0.05,
    fit="whole",
    center_crop=1.0,
    standardize="data",
    refit_bn=True,
)
# A smaller crop would often exclude the defect on which the target of a teacher with an anomaly detector depends.
ANOMALY_TEACHER_CROP_MIN = 0.95
# A student with random weights takes these fields from the config that pretraining would choose.
FIELDS_FROM_PRETRAINING = (
    "encoder",
    "width",
    "depth",
    "small_stem",
    "image_size",
    "view_size",
    "optimizer",
    "lr",
    "momentum",
    "weight_decay",
)
# A pretrained student gets a low learning rate to preserve its features, and a transformer a lower one still.
PRETRAINED_STUDENT_DEFAULTS = ConfigLayer(lr=5e-4, weight_decay=1e-4)
TRANSFORMER_LR_DIVISOR = 5
# The candidate input sizes of a pretrained student, from the most to the least preferred.
STUDENT_IMAGE_SIZES = (224, 192, 160, 128, 96, 64)
# The student is to be ten times as fast as its teacher. The excess is a margin for the error of the measurement.
MIN_SPEEDUP = 12
# Without a time budget, arithmetic is compared instead. On a CPU, MobileNetV4-S takes up to 1.5 times as long per
# operation as DINOv2-S (measured at 96 to 224 px), so the ratio is larger by that factor.
MIN_FLOP_RATIO = 1.5 * MIN_SPEEDUP


class PretrainedStudent(NamedTuple):
    """A published model that the student starts from.

    Attributes:
        model: The model with its pretrained weights.
        image_size: The input size to train it at, or None for the default.
    """

    model: Encoder
    image_size: int | None


def select_pretrained_student(
    teacher: Encoder, statistics: DatasetStatistics, overrides: ConfigLayer, *, measure_speed: bool
) -> PretrainedStudent | None:
    """Load pretrained weights for the student, if there are any and they are fast enough.

    Args:
        teacher: The model to distill.
        statistics: Statistics of the whole dataset.
        overrides: The user's fields. If `encoder` is set, its weights are used at any speed.
        measure_speed: Time both models. Otherwise their arithmetic is compared, which gives a reproducible choice.

    Returns:
        None if the student is to start from random weights.
    """
    is_requested = "encoder" in overrides
    name = overrides.get("encoder", pretrained.MOBILENETV4_SMALL)
    # The default weights were trained on photos. On orientation-invariant imagery the compact backbone is as accurate,
    # and several times faster.
    if (statistics.is_orientation_invariant and not is_requested) or not pretrained.has_pretrained_weights(name):
        return None
    student = load(name, teacher.device)
    image_size = overrides.get("image_size") or _find_fast_image_size(student, teacher, statistics, measure_speed)
    if image_size is None and not is_requested:
        return None
    return PretrainedStudent(student, image_size)


def select_invariant_augmentations(teacher: Encoder, statistics: DatasetStatistics) -> ConfigLayer:
    """Enable flips and rotations only if they leave the teacher's embeddings, which are the targets, unchanged.

    Args:
        teacher: The model to distill.
        statistics: Statistics of the whole dataset.

    Returns:
        A layer with `flip` and `turn`. With an anomaly detector, both are 0, and it also has a larger `crop_min`.
    """
    if teacher.anomaly_detector is not None:
        # Its scores depend on a patch's position, and the probe's single batch of tiled images could exhaust memory.
        return ConfigLayer(flip=0.0, turn=0.0, crop_min=ANOMALY_TEACHER_CROP_MIN)
    probe = InvarianceProbe.from_dataset(teacher, statistics)
    uses_rotations = statistics.is_orientation_invariant and probe.is_rotation_invariant
    return ConfigLayer(flip=0.5 if probe.is_flip_invariant else 0.0, turn=1.0 if uses_rotations else 0.0)


def select_distillation_config(
    workload: Workload, explicit_layer: ConfigLayer, source: Encoder | None
) -> tuple[ConfigLayer, str]:
    """Choose the student's defaults.

    Args:
        workload: The data and the hardware.
        explicit_layer: The fields that are already decided. It must include a length.
        source: The model that the student starts from, or None for random weights.

    Returns:
        The defaults, and a sentence that explains them.
    """
    layer = COMMON_DEFAULTS | ConfigLayer(batch_size=workload.default_batch_size)
    if source is None:
        network_layer, _ = select_network_config(workload, explicit_layer)
        network_layer = align_with_explicit_fields(network_layer, explicit_layer)
        layer.update(parse_layer({name: network_layer.get(name) for name in FIELDS_FROM_PRETRAINING}))
        backbone_name = get_backbone_builder(explicit_layer.get("encoder", DEFAULT_BACKBONE)).name
        origin = f"The student is {backbone_name}, from random weights"
    else:
        layer.update(_select_pretrained_student_config(workload, source))
        layer.update(get_explicit_optimizer_defaults(layer, explicit_layer))
        origin = f"The student starts from {source.name}"
    return layer, f"{origin}, at {(layer | explicit_layer)['image_size']} px."


def _select_pretrained_student_config(workload: Workload, source: Encoder) -> ConfigLayer:
    layer = OPTIMIZER_DEFAULTS["adamw"] | PRETRAINED_STUDENT_DEFAULTS
    if source.spec.is_transformer:
        layer["lr"] /= TRANSFORMER_LR_DIVISOR
    layer["image_size"] = source.spec.image_size
    if not source.spec.has_position_embeddings:
        layer["image_size"] = min(source.spec.image_size, select_pretrained_image_size(workload.short_edge))
    return layer


def _find_fast_image_size(
    student: Encoder, teacher: Encoder, statistics: DatasetStatistics, measure_speed: bool
) -> int | None:
    """Return the largest useful input size at which the student is fast enough, or None if there is none."""
    if student.spec.has_position_embeddings:  # It keeps the size that they were trained for.
        return None
    compute_cost = profiling.measure_seconds_per_image if measure_speed else _count_inference_flops
    max_cost = compute_cost(teacher, teacher.spec.image_size) / (MIN_SPEEDUP if measure_speed else MIN_FLOP_RATIO)
    max_useful_size = select_pretrained_image_size(statistics.short_edge)
    for image_size in STUDENT_IMAGE_SIZES:
        if image_size <= max_useful_size and compute_cost(student, image_size) <= max_cost:
            return image_size
    return None


def _count_inference_flops(model: Encoder, image_size: int) -> float:
    # The teacher may be the caller's own model, whose training mode must survive. The counter needs autograd.
    with model.use_eval_mode(), torch.enable_grad():
        return profiling.count_forward_flops(model, image_size)

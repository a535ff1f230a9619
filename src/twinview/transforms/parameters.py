"""Samples the random parameters of a batch of views. Given these, the transforms are deterministic."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from twinview.config.schema import AugmentationConfig
from twinview.utils.typing import Array

# Maps a parameter's name to float32 values of shape (V, N, ...).
type ViewParameters = dict[str, Tensor]

# The attempt count and the aspect ratio range are those of torchvision's `RandomResizedCrop`.
MAX_CROP_ATTEMPTS = 10
MAX_CROP_ASPECT_RATIO = 4 / 3
# With `one_branch`, the crop that all views share covers at least this fraction of the area. The value is a choice
# of this implementation.
MIN_SHARED_CROP_AREA = 0.35
# SimCLR's values (Appendix A): at strength s, the jitter factors are 1 ± 0.8s and the hue shift is ±0.2s.
JITTER_RANGE_PER_STRENGTH = 0.8
HUE_RANGE_PER_STRENGTH = 0.2
# A shift of half the hue circle in either direction reaches every hue.
MAX_HUE_SHIFT = 0.5
# Outside RGB, the channels mostly brighten together. This fraction of the jitter range is per channel, which is the
# ratio of the hue range to the jitter range in RGB.
PER_CHANNEL_JITTER_FRACTION = 0.25
# SimCLR's range of the Gaussian blur's standard deviation, in pixels (Appendix A).
BLUR_SIGMA_RANGE = (0.1, 2.0)
# Neither SimCLR's paper nor its code gives these two. The noise is relative to the range [0, 1], and the cutout square
# covers a quarter of the view.
NOISE_STD = 0.1
CUTOUT_SIZE = 0.5


def sample_view_parameters(
    policy: AugmentationConfig, aspect_ratios: Array, num_channels: int, rng: np.random.Generator, crop_max: float = 1.0
) -> ViewParameters:
    """Sample the augmentation parameters for `policy.views` views of each of N images.

    Args:
        policy: The probabilities and strengths of the transforms.
        aspect_ratios: The width divided by the height of each source image, of shape (N,).
        num_channels: The channel count of the images. Only 3 channels get hue, saturation and grayscale transforms.
        rng: The source of all randomness. The order of its draws determines the views of a seeded run.
        crop_max: The maximum area of a random crop, as a fraction of the image's area.

    Returns:
        CPU tensors of shape (V, N, ...). A transform that the policy disables has no entry, and one that a view skips
        has identity values.
    """
    shape = (policy.views, len(aspect_ratios))
    is_augmented = np.ones((policy.views, 1), bool)
    if policy.one_branch:
        is_augmented[0] = False

    def sample_mask(probability: float) -> NDArray[np.bool]:
        return np.asarray((rng.random(shape) < probability) & is_augmented)

    parameters = _sample_crop_parameters(policy, aspect_ratios, rng, crop_max)
    parameters["flip"] = sample_mask(policy.flip)
    if policy.reverse_order:
        parameters["reverse_order"] = np.ones(shape)
    if policy.turn:
        parameters["quarter_turns"] = rng.integers(0, 4, shape) * sample_mask(policy.turn)
    if policy.tilt:
        parameters["rotation_degrees"] = rng.uniform(-policy.tilt, policy.tilt, shape) * is_augmented
    if policy.jitter and (policy.color_strength or policy.hue):
        parameters |= _sample_jitter_parameters(policy, num_channels, sample_mask(policy.jitter), rng)
    if policy.grey and num_channels == 3:
        parameters["grayscale"] = sample_mask(policy.grey)
    if policy.blur:
        parameters["blur_sigma"] = rng.uniform(*BLUR_SIGMA_RANGE, shape) * sample_mask(policy.blur)
    if policy.sobel:
        parameters["sobel"] = sample_mask(policy.sobel)
    if policy.noise:
        parameters["noise_std"] = NOISE_STD * sample_mask(policy.noise)
        parameters["noise_offset"] = rng.random(shape)
    if policy.cutout:
        parameters["cutout_size"] = CUTOUT_SIZE * sample_mask(policy.cutout)
        parameters["cutout_corner"] = rng.uniform(0, 1 - CUTOUT_SIZE, (*shape, 2))
    return {name: torch.from_numpy(values.astype(np.float32)) for name, values in parameters.items()}


def count_views(parameters: ViewParameters) -> int:
    """Count the views of each image.

    Args:
        parameters: Tensors of shape (V, N, ...).

    Returns:
        V.
    """
    return len(next(iter(parameters.values())))


def create_crop_parameters(boxes: Array) -> ViewParameters:
    """Create the parameters of one view of each image, which is cropped but not augmented.

    Args:
        boxes: The top, left, height and width of each crop as fractions of its image, as float32 of shape (N, 4).

    Returns:
        CPU tensors of shape (1, N, ...).
    """
    return {"box": torch.from_numpy(boxes)[None], "flip": torch.zeros(1, len(boxes))}


def _sample_crop_parameters(
    policy: AugmentationConfig, aspect_ratios: Array, rng: np.random.Generator, crop_max: float
) -> dict[str, Array]:
    if not policy.one_branch:
        return {"box": _sample_crop_boxes(policy.crop_min, aspect_ratios, policy.views, rng, crop_max)}
    shared_boxes = _sample_crop_boxes(MIN_SHARED_CROP_AREA, aspect_ratios, 1, rng)
    parameters = {"box": shared_boxes.repeat(policy.views, axis=0)}
    if policy.crop_min < 1:
        # The crop under study is a crop of the shared one, and is ordered among the other transforms.
        second_boxes = _sample_crop_boxes(policy.crop_min, np.ones_like(aspect_ratios), policy.views, rng)
        second_boxes[0] = (0, 0, 1, 1)
        parameters["second_box"] = second_boxes
    return parameters


def _sample_crop_boxes(
    min_area: float, aspect_ratios: Array, view_count: int, rng: np.random.Generator, max_area: float = 1.0
) -> Array:
    """Sample the top, left, height and width (V, N, 4) of crops, as fractions of the image.

    The area is uniform, and the aspect ratio in source pixels is log-uniform.
    """
    image_count = len(aspect_ratios)
    # The fallback, if no attempt fits in the image, is the largest central box with an allowed aspect ratio.
    allowed_ratios = np.clip(aspect_ratios, 1 / MAX_CROP_ASPECT_RATIO, MAX_CROP_ASPECT_RATIO)
    relative_ratios = np.tile(allowed_ratios / aspect_ratios, view_count)
    extents = np.minimum(np.stack([1 / relative_ratios, relative_ratios], axis=-1), 1)  # (V * N, 2)
    corners = (1 - extents) / 2
    pending_indices = np.arange(len(extents))
    for _ in range(MAX_CROP_ATTEMPTS):
        areas = rng.uniform(min_area, max_area, len(pending_indices))
        crop_ratios = MAX_CROP_ASPECT_RATIO ** rng.uniform(-1, 1, len(pending_indices))
        relative_ratios = crop_ratios / aspect_ratios[pending_indices % image_count]
        candidate_extents = np.sqrt(np.stack([areas / relative_ratios, areas * relative_ratios], axis=-1))
        is_accepted = (candidate_extents <= 1).all(axis=-1)
        accepted_indices = pending_indices[is_accepted]
        extents[accepted_indices] = candidate_extents[is_accepted]
        corners[accepted_indices] = rng.random((len(accepted_indices), 2)) * (1 - candidate_extents[is_accepted])
        pending_indices = pending_indices[~is_accepted]
        if not len(pending_indices):
            break
    return np.concatenate([corners, extents], axis=-1).reshape(view_count, image_count, 4)


def _sample_jitter_parameters(
    policy: AugmentationConfig, num_channels: int, is_jittered: NDArray[np.bool], rng: np.random.Generator
) -> dict[str, Array]:
    """Sample color jitter parameters, with identity values where `is_jittered` (V, N) is false."""
    factor_range = JITTER_RANGE_PER_STRENGTH * policy.color_strength

    def sample_factors(*trailing_shape: int) -> Array:
        factors = rng.uniform(max(0, 1 - factor_range), 1 + factor_range, (*is_jittered.shape, *trailing_shape))
        factors[~is_jittered] = 1
        return factors

    if num_channels != 3:
        shared_factors = sample_factors(2, 1)
        per_channel_factors = (
            1 - PER_CHANNEL_JITTER_FRACTION + PER_CHANNEL_JITTER_FRACTION * sample_factors(2, num_channels)
        )
        return {"channel_factors": shared_factors * per_channel_factors}
    hue_range = HUE_RANGE_PER_STRENGTH * policy.color_strength if policy.hue is None else policy.hue
    hue_range = min(MAX_HUE_SHIFT, hue_range)
    return {
        "color_factors": sample_factors(3),
        "hue_shift": rng.uniform(-hue_range, hue_range, is_jittered.shape) * is_jittered,
        "color_order": rng.random((*is_jittered.shape, 4)).argsort(),
    }

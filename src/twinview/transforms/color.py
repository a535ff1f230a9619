"""Color transforms with torchvision's semantics, for views of shape (B, C, H, W) with values in [0, 1].

Each view has separate parameters. The transforms overwrite their input where that saves an allocation.
"""

import torch
from torch import Tensor

# Indices of the color jitter operations, as in torchvision's `ColorJitter`.
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
# The operations other than the hue shift are linear blends.
BLEND_COUNT = 3
# The weights of torchvision's and TensorFlow's `rgb_to_grayscale`, so that augmentations match the papers' code. Image
# decoding uses 0.299 for red, as Pillow does.
AUGMENTATION_LUMA_WEIGHTS = (0.2989, 0.587, 0.114)
# Avoids a division by zero for gray pixels, whose hue is undefined.
MIN_CHROMA = 1e-12


def compute_luma(views: Tensor) -> Tensor:
    """Compute the weighted sum of the color channels.

    Args:
        views: RGB views of shape (B, 3, H, W).

    Returns:
        A new tensor of shape (B, 1, H, W).
    """
    red, green, blue = views.chunk(3, dim=1)
    red_weight, green_weight, blue_weight = AUGMENTATION_LUMA_WEIGHTS
    return (red * red_weight).add_(green, alpha=green_weight).add_(blue, alpha=blue_weight)


def convert_to_grayscale(views: Tensor, mask: Tensor) -> Tensor:
    """Replace all channels of the selected views by their luma, in place.

    Args:
        views: RGB views of shape (B, 3, H, W).
        mask: Floats of shape (B,): 1 converts a view, and 0 leaves it unchanged.

    Returns:
        `views`.
    """
    mask = mask[:, None, None, None]
    luma = compute_luma(views).mul_(mask)
    return views.mul_(1 - mask).add_(luma)


def jitter_colors(views: Tensor, factors: Tensor, hue_shift: Tensor, order: Tensor, should_clip: bool) -> Tensor:
    """Adjust brightness, contrast, saturation and hue, in a separate order for each view.

    The first three operations all have the form `a * x + b * luma + c * mean(luma)`. The batch therefore needs three
    such blends, one hue shift and three more blends, each the identity for the views that do not use it. Running every
    operation at every position would take sixteen passes.

    Args:
        views: RGB views of shape (B, 3, H, W). They are overwritten.
        factors: The brightness, contrast and saturation factors, of shape (B, 3).
        hue_shift: Fractions of the hue circle, of shape (B,).
        order: A permutation of the four operation indices for each view, of shape (B, 4).
        should_clip: Whether to clip to [0, 1] after each operation.

    Returns:
        Views of shape (B, 3, H, W).
    """
    hue_position = (order == HUE).int().argmax(dim=1, keepdim=True)
    positions = torch.arange(BLEND_COUNT, device=views.device)
    is_active = torch.cat([positions < hue_position, positions >= hue_position], dim=1)  # (B, 6)
    operations = torch.cat([order[:, :BLEND_COUNT], order[:, 1:]], dim=1).long()
    blend_factors = torch.where(is_active, factors.gather(1, operations.clamp(max=SATURATION)), 1.0)
    luma_weights = (1 - blend_factors) * (operations == SATURATION)
    mean_weights = (1 - blend_factors) * (operations == CONTRAST)
    blends = torch.stack([blend_factors, luma_weights, mean_weights]).permute(2, 0, 1)  # (6, 3, B)
    for blend_index, (view_weight, luma_weight, mean_weight) in enumerate(blends[..., None, None, None]):
        if blend_index == BLEND_COUNT:
            views = _shift_hue(views, hue_shift)
        luma = compute_luma(views)
        mean_luma = luma.mean(dim=(2, 3), keepdim=True)
        torch.addcmul(luma.mul_(luma_weight).add_(mean_luma * mean_weight), views, view_weight, out=views)
        if should_clip:
            views.clamp_(0, 1)
    return views


def _shift_hue(views: Tensor, hue_shift: Tensor) -> Tensor:
    """Rotate the hue by `hue_shift` (B,) without branches, keeping each pixel's minimum and maximum."""
    red, green, blue = views.chunk(3, dim=1)
    minimum = torch.minimum(torch.minimum(red, green), blue)
    maximum = torch.maximum(torch.maximum(red, green), blue)
    chroma = maximum - minimum
    # Each of the 6 edges of the hue hexagon changes one channel by the chroma, so this sum is the distance from red.
    path_length = maximum.sub_(red).add_(green).add_(blue).sub_(minimum, alpha=2)
    hue = path_length.div_(chroma.clamp(min=MIN_CHROMA).mul_(6)).copysign_(green - blue)
    primary_hues = torch.arange(3, device=views.device)[:, None, None] / 3
    distance = hue + (hue_shift[:, None, None, None] - primary_hues)
    distance.sub_(distance.round()).abs_()
    # A channel is at the maximum within 1/6 of the circle from its primary hue, and at the minimum beyond 1/3.
    return torch.addcmul(minimum, distance.mul_(-6).add_(2).clamp_(0, 1), chroma)


def jitter_channels(views: Tensor, factors: Tensor, should_clip: bool) -> Tensor:
    """Adjust the brightness and then the contrast of each channel separately, in place. For data other than RGB.

    Args:
        views: Views of shape (B, C, H, W).
        factors: The brightness and contrast factors, of shape (B, 2, C).
        should_clip: Whether to clip to [0, 1] after each operation.

    Returns:
        `views`.
    """
    brightness, contrast = factors[..., None, None].unbind(1)
    views.mul_(brightness)
    if should_clip:
        views.clamp_(0, 1)
    channel_means = views.mean(dim=(2, 3), keepdim=True)
    views.mul_(contrast).add_(channel_means * (1 - contrast))
    if should_clip:
        views.clamp_(0, 1)
    return views

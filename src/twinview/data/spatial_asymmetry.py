"""Tests whether images share an orientation and a center, as photos do and the tiles of a map or a slide do not."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from twinview.utils.typing import Array

ASYMMETRY_MEASURE_COUNT = 4
# An image is subsampled to between this and twice this many pixels per edge, which bounds the cost.
GRID_SIZE = 32
# A smaller image has too few pixels to compare its regions, and counts as symmetric.
MIN_IMAGE_SIZE = 8
# The mean over this many images has a standard error of 0.07 standard deviations, well below the threshold.
MIN_IMAGES_FOR_INVARIANCE = 200
# The threshold on the mean asymmetry, in standard deviations over the images. Photos reach 0.6 or more.
MAX_INVARIANT_EFFECT_SIZE = 0.3
# Avoids a division by zero for a constant image.
EPSILON = 1e-30


def compute_spatial_asymmetry(pixels: Array) -> NDArray[np.float64]:
    """Measure how the brightness and the gradient magnitude vary over the central square of an image.

    Args:
        pixels: An image of shape (H, W, C), on any scale. Non-finite values count as 0.

    Returns:
        Four contrasts `(a - b) / (a + b)` in [-1, 1]: the brightness of the top half against the bottom half, the
        gradient magnitude of the top half against the bottom half, the gradient magnitude of the center against the
        whole square, and the horizontal gradient against the vertical gradient.
    """
    height, width = pixels.shape[:2]
    size = min(height, width)
    if size < MIN_IMAGE_SIZE:
        return np.zeros(ASYMMETRY_MEASURE_COUNT)
    top = (height - size) // 2
    left = (width - size) // 2
    stride = max(1, size // GRID_SIZE)  # With a fractional stride, the longer steps would count as larger gradients.
    square = pixels[top : top + size : stride, left : left + size : stride]
    brightness = np.nan_to_num(square.astype(float), posinf=0, neginf=0).mean(-1)
    gradient_x = np.abs(np.diff(brightness, axis=1))[1:]
    gradient_y = np.abs(np.diff(brightness, axis=0))[:, 1:]
    gradient = gradient_x + gradient_y
    brightness = brightness - brightness.min()
    half_size = len(brightness) // 2
    border_size = len(brightness) // 4
    region_pairs = (
        (brightness[:half_size], brightness[-half_size:]),
        (gradient[:half_size], gradient[-half_size:]),
        (gradient[border_size:-border_size, border_size:-border_size], gradient),
        (gradient_x, gradient_y),
    )
    first_means, second_means = np.array([[region.mean() for region in pair] for pair in region_pairs]).T
    return np.asarray((first_means - second_means) / (first_means + second_means + EPSILON))


def is_orientation_invariant(asymmetries: Sequence[NDArray[np.float64]]) -> bool:
    """Test whether a sample of images has no preferred orientation or center.

    Args:
        asymmetries: The result of `compute_spatial_asymmetry` for each image.

    Returns:
        Whether the mean of every measure is small relative to its standard deviation. False if the sample is too
        small to tell.
    """
    if len(asymmetries) < MIN_IMAGES_FOR_INVARIANCE:
        return False
    means = np.mean(asymmetries, axis=0)
    stds = np.std(asymmetries, axis=0)
    return bool((np.abs(means) < MAX_INVARIANT_EFFECT_SIZE * stds).all())

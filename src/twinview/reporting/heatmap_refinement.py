"""Refinement of a heat map within its patches, guided by the image.

A map has one value per patch, so its interpolated peak often lies beside a crack that is thinner than a patch.
"""

import numpy as np
from PIL import Image

from twinview.utils.typing import Array

# A gray level is lowered by at most this fraction. A larger one pulls the peak to the normal edges near a defect.
MAX_ATTENUATION = 0.1
# The standard deviations of two Gaussian filters, in patches.
BACKGROUND_SIGMA = 0.5
CONTRAST_SIGMA = 0.2
CONTRAST_EPSILON = 1e-6  # Leaves the heat map of a uniform region unchanged.


def refine_heatmap(heatmap: Image.Image, pixels: Array, map_shape: tuple[int, ...]) -> Image.Image:
    """Darken a heat map slightly where the image has less contrast than it has within a patch's distance.

    Args:
        heatmap: An 8-bit grayscale image of any size.
        pixels: The image that it covers, of shape (H, W, C).
        map_shape: The height and width of the anomaly map, in patches.

    Returns:
        An image of the same size and mode.
    """
    from scipy import ndimage

    patch_shape = np.divide(pixels.shape[:2], map_shape)
    values = pixels.astype(np.float32)
    background = ndimage.gaussian_filter(values, BACKGROUND_SIGMA * patch_shape, axes=(0, 1))
    contrast = ndimage.gaussian_filter(np.abs(values - background).mean(2), CONTRAST_SIGMA * patch_shape)
    radius = np.ceil(patch_shape).astype(int)
    local_maximum = ndimage.uniform_filter(ndimage.maximum_filter(contrast, 2 * radius + 1), radius | 1)
    relative_contrast = ((contrast + CONTRAST_EPSILON) / (local_maximum + CONTRAST_EPSILON)).clip(0, 1)
    factors = Image.fromarray(1 - MAX_ATTENUATION * (1 - relative_contrast))
    levels = np.asarray(heatmap) * np.asarray(factors.resize(heatmap.size, Image.Resampling.BILINEAR))
    return Image.fromarray(levels.round().astype(np.uint8))

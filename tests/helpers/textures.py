"""Random textures, which have no preferred orientation until a test adds one."""

import numpy as np
from scipy.ndimage import gaussian_filter

TEXTURE_HEIGHT = 40
# From -1 in the top row to 1 in the bottom row, of shape (H, 1, 1).
VERTICAL_RAMP = np.linspace(-1, 1, TEXTURE_HEIGHT)[:, None, None]


def create_textures(count=256, sigmas=(1, 1), width=40, seed=0):
    """Create smoothed noise around 128, of shape (count, H, width, 3), with vertical and horizontal `sigmas`."""
    noise = np.random.default_rng(seed).normal(size=(count, TEXTURE_HEIGHT, width, 3))
    # With reflect padding, the borders would be smoother than the center.
    return 128 + 150 * gaussian_filter(noise, (0, *sigmas, 0), mode="wrap")

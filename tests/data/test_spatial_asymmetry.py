import numpy as np
import pytest
from helpers.textures import VERTICAL_RAMP, create_textures

from twinview.data.spatial_asymmetry import (
    MIN_IMAGES_FOR_INVARIANCE,
    compute_spatial_asymmetry,
    is_orientation_invariant,
)


def compute_asymmetries(images):
    return [compute_spatial_asymmetry(image) for image in images]


@pytest.mark.parametrize("width", [40, 70])
@pytest.mark.parametrize("seed", range(3))
def test_orientation_invariance_holds_for_textures(seed, width):
    assert is_orientation_invariant(compute_asymmetries(create_textures(width=width, seed=seed)))


@pytest.mark.parametrize(
    "create_images",
    [
        pytest.param(lambda: create_textures() - 5 * VERTICAL_RAMP, id="bright-top"),
        pytest.param(lambda: 128 + (create_textures() - 128) * (1 + 0.2 * VERTICAL_RAMP), id="detailed-bottom"),
        pytest.param(lambda: 128 + (create_textures() - 128) * (1 - 0.3 * VERTICAL_RAMP**2), id="detailed-center"),
        pytest.param(lambda: create_textures(sigmas=(1, 1.3)), id="horizontal-lines"),
    ],
)
def test_orientation_invariance_fails_for_shared_asymmetry(create_images):
    assert not is_orientation_invariant(compute_asymmetries(create_images()))


def test_orientation_invariance_fails_for_small_sample():
    assert not is_orientation_invariant(compute_asymmetries(create_textures(MIN_IMAGES_FOR_INVARIANCE - 1)))


def test_orientation_invariance_fails_for_tiny_images():
    assert not is_orientation_invariant(compute_asymmetries(np.zeros((256, 1, 1, 1), np.uint8)))


def test_spatial_asymmetry_is_finite_for_missing_values():
    [image] = create_textures(1)
    image[3, 3] = np.nan
    image[5, 5] = np.inf
    assert np.isfinite(compute_spatial_asymmetry(image)).all()

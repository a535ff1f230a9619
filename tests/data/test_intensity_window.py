import numpy as np
import pytest

from twinview import TwinviewError
from twinview.data.intensity_window import IntensityWindow, estimate_dataset_window, sample_pixel_values

MISSING_VALUES = [np.nan, -9999, -3.4e38, 65535]


def estimate_window_with_missing_values(missing_value):
    """Estimate the window of two channels that span 300 to 900 and 2000 to 2100, with 18% of the pixels missing."""
    pixels = np.random.default_rng(0).uniform([300, 2000], [900, 2100], (50, 80, 2)).astype(np.float32)
    pixels[:9] = missing_value
    return estimate_dataset_window(sample_pixel_values(pixels), "float")


@pytest.mark.parametrize("missing_value", MISSING_VALUES)
def test_estimate_dataset_window_ignores_missing_values(missing_value):
    window = estimate_window_with_missing_values(missing_value)
    assert [*window.low, *window.high] == pytest.approx([300, 2000, 900, 2100], abs=5)


@pytest.mark.parametrize(("should_stretch", "expected_high"), [(True, 0.1), (False, 1)])
def test_estimate_dataset_window_stretches_dim_data_on_request(should_stretch, expected_high):
    values = np.linspace(0, 0.1, 1000, dtype=np.float32)[:, None]
    assert estimate_dataset_window(values, "float", should_stretch).high == pytest.approx([expected_high], rel=0.01)


@pytest.mark.parametrize("missing_value", MISSING_VALUES)
def test_scale_pixels_maps_missing_values_to_zero(missing_value):
    window = estimate_window_with_missing_values(missing_value)
    assert window.scale_pixels(np.float32([[[missing_value, missing_value]]])).ravel().tolist() == [0, 0]


def test_scale_pixels_does_not_clip_to_window():
    window = IntensityWindow([2000], [2100])
    assert window.scale_pixels(np.float32([[[1900], [2300]]])).ravel().tolist() == [-1, 3]


def test_validate_image_tolerates_hot_pixel():
    pixels = np.full((8, 8, 1), 0.5, np.float32)
    pixels[0, 0] = 1e6
    IntensityWindow([0], [1]).validate_image(pixels, sample_pixel_values(pixels))


@pytest.mark.parametrize(("value", "relation"), [(300, "outside"), (0.5, "below")])
def test_validate_image_names_window_of_rejected_image(value, relation):
    pixels = np.full((8, 8, 1), value, np.float32)
    with pytest.raises(TwinviewError, match=f"far {relation} the model's intensity window, 0 to 100"):
        IntensityWindow([0], [100]).validate_image(pixels, sample_pixel_values(pixels))

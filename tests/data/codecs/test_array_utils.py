import numpy as np
import pytest
from helpers.synthetic_data import create_smooth_image
from PIL import Image

from twinview import TwinviewError
from twinview.data.codecs.array_utils import apply_exif_orientation, convert_to_channels_last, validate_image_size
from twinview.data.codecs.pillow import EXIF_TRANSPOSES


@pytest.mark.parametrize(
    ("shape", "expected_shape"),
    [((13, 20, 30), (20, 30, 13)), ((9, 9, 40), (9, 9, 40)), ((40, 9, 9), (9, 9, 40)), ((90, 70, 20), (90, 70, 20))],
)
def test_convert_to_channels_last_finds_channel_axis(shape, expected_shape):
    assert convert_to_channels_last(np.zeros(shape)).shape == expected_shape


@pytest.mark.parametrize("shape", [(20, 24, 40), (8, 8, 8), (3, 32, 3)])
def test_convert_to_channels_last_rejects_ambiguous_shape(shape):
    with pytest.raises(TwinviewError, match=r"channel axis.*ambiguous"):
        convert_to_channels_last(np.zeros(shape))


@pytest.mark.parametrize("array", [np.zeros(5), np.zeros((2, 8, 8, 3)), np.zeros((0, 8)), np.zeros((8, 8), complex)])
def test_convert_to_channels_last_rejects_non_image(array):
    with pytest.raises(TwinviewError, match="not a single image"):
        convert_to_channels_last(array)


@pytest.mark.parametrize(("orientation", "transpose"), EXIF_TRANSPOSES.items())
def test_apply_exif_orientation_matches_pillow(orientation, transpose):
    pixels = create_smooth_image()
    expected = Image.fromarray(pixels).transpose(transpose)
    np.testing.assert_array_equal(apply_exif_orientation(pixels, orientation), expected)


def test_validate_image_size_limits_values_of_many_channels():
    with pytest.raises(TwinviewError, match="21 channels exceeds the limit of 2,000,000,000 values"):
        validate_image_size(10_000, 10_000, num_channels=21)

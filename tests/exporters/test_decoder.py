import numpy as np
import pytest
from helpers.exports import create_noise_image, create_onnx_preprocessor, write_geotiff
from helpers.synthetic_data import create_smooth_image, write_image

from twinview.data.factory import load_dataset
from twinview.data.intensity_window import IntensityWindow
from twinview.data.preprocessing import Preprocessing
from twinview.exporters.decoder import read_pixels


@pytest.mark.parametrize("center_crop", [None, 0.8])
@pytest.mark.parametrize("graph_dtype", ["uint16", "float32"])
def test_read_pixels_converts_other_bit_depths_and_no_data_values(tmp_path, graph_dtype, center_crop):
    windows = {"16-bit": IntensityWindow([1000] * 3, [4000] * 3), "float": IntensityWindow([0.0] * 3, [0.5] * 3)}
    preprocessing = Preprocessing(16, 16, 3, center_crop, "bilinear", windows)
    preprocess = create_onnx_preprocessor(preprocessing, graph_dtype)
    paths = [
        write_geotiff(tmp_path / "16-bit.tif", 1000 + create_smooth_image(0) * np.uint16(10), no_data=7),
        write_geotiff(tmp_path / "float.tif", create_smooth_image(1) / np.float32(600), no_data=9),
        write_image(tmp_path / "8-bit.png", create_smooth_image(2)),
    ]
    for path in paths:
        actual = preprocess(read_pixels(path, preprocessing, graph_dtype))
        expected = preprocessing(load_dataset(path).read_image(0))
        np.testing.assert_allclose(actual, expected, atol=0.005, err_msg=path.name)


@pytest.mark.parametrize("center_crop", [1.0, 0.9, 0.875, 0.8])
def test_read_pixels_is_exact_for_cropping_model_without_window(tmp_path, center_crop):
    preprocessing = Preprocessing(16, 16, 3, center_crop, "bilinear")
    path = write_image(tmp_path / "12-bit.png", create_noise_image(33, 40)[..., 0] * np.uint16(15))
    actual = create_onnx_preprocessor(preprocessing, np.uint8)(read_pixels(path, preprocessing, "uint8"))
    np.testing.assert_allclose(255 * actual, preprocessing(load_dataset(path).read_image(0)), atol=0.01)

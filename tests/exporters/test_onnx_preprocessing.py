"""The ONNX graph, timm's transform and `Preprocessing` implement the same evaluation resize."""

from dataclasses import replace

import numpy as np
import pytest
import timm.data
from helpers.exports import create_noise_image, create_onnx_preprocessor
from helpers.synthetic_data import create_smooth_image
from PIL import Image

import twinview
from twinview.data.codecs.registry import convert_in_memory_image
from twinview.data.preprocessing import Preprocessing
from twinview.exporters import timm_exporter

IMAGE_SHAPES = [(7, 12), (12, 7), (20, 20), (53, 101), (90, 31), (60, 45)]


@pytest.fixture(params=[("whole", False), ("crop", False), ("crop", True)], ids=["whole", "crop", "squash-crop"])
def model_config(request, pretrained_run_directory):
    fit, uses_squash_crop = request.param
    config = twinview.load(pretrained_run_directory).spec
    return replace(config, fit=fit, uses_squash_crop=uses_squash_crop, center_crop=0.8)


def assert_same_8_bit_image(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1.01)
    assert abs(actual - expected).mean() < 0.1  # Only ties may round differently.


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_preprocessing_graph_matches_preprocessing(model_config, interpolation):
    preprocessing = replace(model_config, interpolation=interpolation).create_preprocessing({})
    preprocess = create_onnx_preprocessor(preprocessing, np.uint8)
    for shape in IMAGE_SHAPES:
        pixels = create_noise_image(*shape)
        assert_same_8_bit_image(255 * preprocess(pixels[None]), preprocessing(convert_in_memory_image(pixels)))


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_timm_transform_matches_preprocessing(model_config, interpolation):
    config = replace(model_config, interpolation=interpolation, mean=[0.0] * 3, std=[1.0] * 3)
    transform = timm.data.create_transform(**timm_exporter._create_data_config(config))
    preprocessing = config.create_preprocessing({})
    for shape in IMAGE_SHAPES:
        pixels = create_noise_image(*shape)
        actual = 255 * transform(Image.fromarray(pixels)).permute(1, 2, 0).numpy()
        assert_same_8_bit_image(actual, preprocessing(convert_in_memory_image(pixels)))


@pytest.mark.parametrize("model_channels", [1, 3])
@pytest.mark.parametrize("input_channels", [1, 3])
def test_preprocessing_graph_converts_between_grayscale_and_rgb(model_channels, input_channels):
    preprocessing = Preprocessing(16, 16, model_channels)
    pixels = create_smooth_image()[..., :input_channels].copy()
    actual = create_onnx_preprocessor(preprocessing, np.uint8)(pixels[None])
    assert actual.shape == (16, 16, model_channels)
    np.testing.assert_allclose(255 * actual, preprocessing(convert_in_memory_image(pixels)), atol=1.01)


@pytest.mark.parametrize("model_channels", [1, 3])
@pytest.mark.parametrize("input_channels", [2, 4])
def test_preprocessing_graph_rejects_other_channel_counts(model_channels, input_channels):
    preprocess = create_onnx_preprocessor(Preprocessing(16, 16, model_channels), np.uint8)
    with pytest.raises(Exception, match="Non-zero status code"):
        preprocess(np.zeros((1, 24, 32, input_channels), np.uint8))

import numpy as np
import pytest
import torch
from helpers.image_encoding import decode_bytes, encode_dicom
from helpers.synthetic_data import create_smooth_image
from PIL import Image
from torchvision.transforms.v2 import functional as TF

from twinview import TwinviewError
from twinview.data.codecs.registry import convert_in_memory_image
from twinview.data.intensity_window import IntensityWindow
from twinview.data.preprocessing import (
    Preprocessing,
    compute_crop_box,
    compute_relative_crop_boxes,
    compute_resize_size,
    convert_channels,
)
from twinview.transforms.spatial import is_resized_height_first, resize_like_pillow

RAMP = np.linspace(0, 1, 64).reshape(8, 8, 1)
IMAGE_SHAPES = [(90, 161), (161, 90), (64, 64), (20, 27)]


@pytest.mark.parametrize(("center_crop", "expected"), [(0.875, 256), (0.9, 248), (1, 224), (None, 224)])
def test_compute_resize_size_rounds_down(center_crop, expected):
    assert compute_resize_size(224, center_crop) == expected


@pytest.mark.parametrize(("height", "width"), IMAGE_SHAPES)
@pytest.mark.parametrize(("uses_squash_crop", "resize_size"), [(False, [32]), (True, [32, 32])])
def test_preprocessing_matches_torchvision_resize_and_crop(height, width, uses_squash_crop, resize_size):
    image = Image.fromarray(create_smooth_image(0, height, width))
    preprocessing = Preprocessing(28, 28, 3, center_crop=0.875, uses_squash_crop=uses_squash_crop)
    expected = TF.center_crop(TF.resize(image, resize_size, TF.InterpolationMode.BICUBIC), [28, 28])
    np.testing.assert_allclose(preprocessing(convert_in_memory_image(image)), np.asarray(expected, int), atol=2)


@pytest.mark.parametrize(("height", "width"), IMAGE_SHAPES)
@pytest.mark.parametrize("center_crop", [None, 0.875])
def test_prepare_resize_with_device_resize_matches_preprocessing(height, width, center_crop):
    decoded = convert_in_memory_image(create_smooth_image(0, height, width))
    preprocessing = Preprocessing(28, 28, 3, center_crop)
    pixels, box = preprocessing.prepare_resize(decoded, max_size=1024)
    sizes = torch.tensor([[height, width]], dtype=torch.float32)
    boxes = torch.tensor([box], dtype=torch.float32)
    is_height_first = is_resized_height_first(height, width, 28)
    [resized] = resize_like_pillow(torch.tensor(pixels)[None], sizes, boxes, 28, "bicubic", is_height_first)
    np.testing.assert_allclose(resized.int(), preprocessing(decoded), atol=1)


@pytest.mark.parametrize(("height", "width"), IMAGE_SHAPES)
def test_relative_crop_box_matches_crop_box_within_rounding(height, width):
    left, top, right, bottom = compute_crop_box(width, height, 224, 0.875, uses_squash_crop=False)
    expected = [top / height, left / width, (bottom - top) / height, (right - left) / width]
    [box] = compute_relative_crop_boxes(np.array([width / height]), 0.875)
    np.testing.assert_allclose(box, expected, atol=1 / 256)


def test_preprocessing_uses_modality_values_for_float_window():
    stored_values = (RAMP * 4095).round().astype(np.uint16)
    decoded = decode_bytes(encode_dicom(stored_values, Modality="DX", WindowCenter=500, WindowWidth=100))
    preprocessing = Preprocessing(8, 8, 1, windows={"float": IntensityWindow([0], [8190])}, validates_intensity=True)
    np.testing.assert_allclose(preprocessing(decoded), RAMP / 2, atol=1e-3)


@pytest.mark.parametrize(("scale", "offset"), [(3000, -1000), (2, -1), (1.05, 0), (1e-4, 0)])
def test_preprocessing_without_window_keeps_contrast(scale, offset):
    pixels = Preprocessing(8, 8, 1)(convert_in_memory_image(RAMP * scale + offset))
    np.testing.assert_allclose(pixels / 255, RAMP, atol=0.05)


def test_preprocessing_without_window_rejects_image_of_nan():
    with pytest.raises(TwinviewError, match="no values"):
        Preprocessing(8, 8, 1)(convert_in_memory_image(RAMP * np.nan))


def test_convert_channels_matches_pillow_grayscale():
    pixels = create_smooth_image()
    expected = np.asarray(Image.fromarray(pixels).convert("L"), int)
    assert np.abs(convert_channels(pixels, 1)[..., 0] - expected).mean() < 0.01


def test_convert_channels_rejects_other_counts():
    with pytest.raises(TwinviewError, match="has 5 channels, but the encoder expects 3"):
        convert_channels(np.zeros((8, 8, 5)), 3)

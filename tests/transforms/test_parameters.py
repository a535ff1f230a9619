import math
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.transforms import RandomResizedCrop

from twinview.config.schema import AugmentationConfig
from twinview.transforms.parameters import sample_view_parameters

MIN_P_VALUE = 1e-3
CROP_COUNT = 1500
IMAGE_HEIGHT = 6000
ASPECT_RATIOS = [1.0, 2.5, 1 / 6]


def sample_parameters(image_count, aspect_ratio=1.0, **config_fields):
    config = AugmentationConfig(**config_fields)
    parameters = sample_view_parameters(config, np.full(image_count, aspect_ratio), 3, np.random.default_rng(0))
    return {name: values.numpy() for name, values in parameters.items()}


def sample_pixel_boxes(height, width):
    return (sample_parameters(CROP_COUNT, width / height)["box"][0] * [height, width, height, width]).round()


def is_uniform(values, low, high):
    return stats.kstest(values.ravel(), "uniform", (low, high - low)).pvalue > MIN_P_VALUE


@pytest.fixture(scope="module")
def parameters():
    return sample_parameters(20_000, color_strength=0.5, turn=1.0, cutout=0.3, noise=0.4, sobel=0.6)


@pytest.mark.parametrize("aspect_ratio", ASPECT_RATIOS)
def test_crop_boxes_match_torchvision_distribution(aspect_ratio):
    torch.manual_seed(0)
    width = round(IMAGE_HEIGHT * aspect_ratio)
    image = torch.empty(1, 1, 1).expand(1, IMAGE_HEIGHT, width)
    expected = np.array([RandomResizedCrop.get_params(image, [0.08, 1], [3 / 4, 4 / 3]) for _ in range(CROP_COUNT)])
    p_values = stats.ks_2samp(sample_pixel_boxes(IMAGE_HEIGHT, width), expected, axis=0).pvalue
    assert p_values.min() > MIN_P_VALUE


@pytest.mark.parametrize("aspect_ratio", ASPECT_RATIOS)
def test_crop_boxes_limit_aspect_ratio_in_source_pixels(aspect_ratio):
    boxes = sample_pixel_boxes(IMAGE_HEIGHT, round(IMAGE_HEIGHT * aspect_ratio))
    assert np.abs(np.log(boxes[:, 3] / boxes[:, 2])).max() < math.log(4 / 3) + 0.01


def test_crop_boxes_are_independent_between_views(parameters):
    assert abs(np.corrcoef(parameters["box"][:, :, 2])[0, 1]) < 0.03


@pytest.mark.parametrize(
    ("name", "probability"),
    [
        ("hue_shift", 0.8),
        ("flip", 0.5),
        ("grayscale", 0.2),
        ("blur_sigma", 0.5),
        ("cutout_size", 0.3),
        ("noise_std", 0.4),
        ("sobel", 0.6),
    ],
)
def test_transform_has_configured_probability(parameters, name, probability):
    assert (parameters[name] != 0).mean() == pytest.approx(probability, abs=0.01)


def test_jitter_factors_are_uniform(parameters):
    assert is_uniform(parameters["color_factors"][parameters["hue_shift"] != 0], 0.6, 1.4)


def test_jitter_factors_are_identity_for_skipped_views(parameters):
    assert (parameters["color_factors"][parameters["hue_shift"] == 0] == 1).all()


@pytest.mark.parametrize(("name", "low", "high"), [("hue_shift", -0.1, 0.1), ("blur_sigma", 0.1, 2)])
def test_transform_strength_is_uniform(parameters, name, low, high):
    values = parameters[name]
    assert is_uniform(values[values != 0], low, high)


def test_jitter_orders_are_equally_likely(parameters):
    order_counts = Counter(map(tuple, parameters["color_order"][0]))
    assert len(order_counts) == math.factorial(4)
    assert stats.chisquare(list(order_counts.values())).pvalue > MIN_P_VALUE


def test_quarter_turns_are_equally_likely(parameters):
    counts = np.bincount(parameters["quarter_turns"].astype(int).ravel(), minlength=4)
    assert stats.chisquare(counts).pvalue > MIN_P_VALUE

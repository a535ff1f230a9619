import numpy as np
import pytest
import torch
from helpers.random_tensors import create_random_views
from torchvision.transforms.v2 import functional as TF

from twinview.config.schema import AugmentationConfig
from twinview.ops import linalg
from twinview.transforms.multi_view import generate_views
from twinview.transforms.parameters import create_crop_parameters, sample_view_parameters
from twinview.transforms.spatial import apply_sobel_filter

PIXELS = (create_random_views(9) * 255).byte().permute(0, 2, 3, 1)
ONE_BRANCH_WITHOUT_TRANSFORMS = {"one_branch": True, "crop_min": 1, "flip": 0, "jitter": 0, "blur": 0, "grey": 0}
MANY_TRANSFORMS = {"views": 3, "turn": 0.5, "noise": 0.5, "cutout": 0.5}


def sample_parameters(pixels, **config_fields):
    config = AugmentationConfig(**config_fields)
    return sample_view_parameters(config, np.ones(len(pixels)), pixels.shape[-1], np.random.default_rng(0))


def test_generate_views_returns_views_first():
    assert generate_views(PIXELS, sample_parameters(PIXELS, **MANY_TRANSFORMS), 16).shape == (3, 9, 3, 16, 16)


def test_generate_views_clips_8_bit_pixels():
    views = generate_views(PIXELS, sample_parameters(PIXELS, **MANY_TRANSFORMS), 16, "bicubic")
    assert views.min() >= 0
    assert views.max() <= 1


def test_generate_views_is_independent_of_chunk_size(monkeypatch):
    parameters = sample_parameters(PIXELS, **MANY_TRANSFORMS)
    expected = generate_views(PIXELS, parameters, 16, "bicubic")
    monkeypatch.setattr(linalg, "get_block_element_count", lambda device: 1)
    torch.testing.assert_close(generate_views(PIXELS, parameters, 16, "bicubic"), expected)


def test_generate_views_with_crop_parameters_only_crops():
    parameters = create_crop_parameters(np.float32([[0.1, 0.25, 0.5, 0.5]] * len(PIXELS)))
    [views] = generate_views(PIXELS, parameters, 10)
    torch.testing.assert_close(views.permute(0, 2, 3, 1), PIXELS[:, 2:12, 5:15] / 255)


def test_generate_views_with_one_branch_transforms_only_second_view():
    parameters = sample_parameters(PIXELS, **ONE_BRANCH_WITHOUT_TRANSFORMS | {"grey": 1})
    first_views, second_views = generate_views(PIXELS, parameters, 12)
    torch.testing.assert_close(second_views, TF.rgb_to_grayscale(first_views, 3), atol=1e-4, rtol=0)
    assert not torch.allclose(first_views, second_views, atol=0.05)


@pytest.mark.parametrize("reverse_order", [False, True])
def test_generate_views_applies_transforms_in_configured_order(reverse_order):
    config_fields = {"crop_min": 0.2, "sobel": 1, "reverse_order": reverse_order}
    parameters = sample_parameters(PIXELS, **ONE_BRANCH_WITHOUT_TRANSFORMS | config_fields)
    parameters["second_box"][1] = torch.tensor([0.25, 0.5, 0.5, 0.5])
    first_views, second_views = generate_views(PIXELS, parameters, 16)

    def crop_views(views):
        return TF.resized_crop(views, 4, 8, 8, 8, [16, 16], antialias=True)

    def filter_views(views):
        return apply_sobel_filter(views, torch.ones(len(views))).clamp(0, 1)

    expected = crop_views(filter_views(first_views)) if reverse_order else filter_views(crop_views(first_views))
    torch.testing.assert_close(second_views, expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def multispectral_views():
    """Jittered views of float images whose 6 channels all have the value 1.5."""
    pixels = torch.full((50, 8, 8, 6), 1.5, dtype=torch.float16)
    return generate_views(pixels, sample_parameters(pixels, jitter=1, color_strength=0.3), 8)


def test_generate_views_does_not_clip_float_pixels(multispectral_views):
    assert multispectral_views.min() > 1


def test_generate_views_jitters_multispectral_channels_separately(multispectral_views):
    assert multispectral_views[..., 0, 0].std(dim=2).min() > 1e-3

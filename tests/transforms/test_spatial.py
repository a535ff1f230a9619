import numpy as np
import pytest
import torch
from helpers.random_tensors import create_random_views
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as TF

from twinview.transforms import spatial


@given(data=st.data(), interpolation=st.sampled_from(["bilinear", "bicubic"]), should_flip=st.booleans())
def test_crop_and_resize_matches_torchvision(data, interpolation, should_flip):
    height, width, size = (data.draw(st.integers(4, 70)) for _ in range(3))
    crop_height = data.draw(st.integers(1, height))
    crop_width = data.draw(st.integers(1, width))
    top = data.draw(st.integers(0, height - crop_height))
    left = data.draw(st.integers(0, width - crop_width))
    images = create_random_views(2, height, width)
    boxes = torch.tensor([[top / height, left / width, crop_height / height, crop_width / width]])

    crops = spatial.crop_and_resize(
        images.permute(0, 2, 3, 1), torch.tensor([1]), boxes, torch.tensor([float(should_flip)]), size, interpolation
    )

    expected = TF.resized_crop(
        images[1:], top, left, crop_height, crop_width, [size, size], InterpolationMode(interpolation), antialias=True
    )
    torch.testing.assert_close(crops, expected.flip(3) if should_flip else expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("size", "kernel_size"), [(32, 3), (96, 9), (224, 23)])
def test_gaussian_blur_matches_torchvision(size, kernel_size):
    sigmas = [0.1, 0.7, 2.0]
    images = create_random_views(len(sigmas), size, size)
    expected = [
        TF.gaussian_blur(image, [kernel_size] * 2, [sigma] * 2) for image, sigma in zip(images, sigmas, strict=True)
    ]
    torch.testing.assert_close(spatial.apply_gaussian_blur(images, torch.tensor(sigmas)), torch.stack(expected))


def test_gaussian_blur_with_zero_sigma_is_identity():
    images = create_random_views(1, 96, 96)
    assert torch.equal(spatial.apply_gaussian_blur(images, torch.zeros(1)), images)


def test_rotate_quarter_turns_matches_torchvision():
    images = create_random_views(4)
    expected = torch.stack([TF.rotate(image, 90 * quarter_turns) for quarter_turns, image in enumerate(images)])
    assert torch.equal(spatial.rotate_quarter_turns(images, torch.arange(4.0)), expected)


def test_rotate_views_matches_torchvision():
    images = create_random_views(4)
    expected = TF.rotate(images, 17, InterpolationMode.BILINEAR)
    torch.testing.assert_close(spatial.rotate_views(images, torch.full((4,), 17.0)), expected, atol=1e-4, rtol=0)


def test_cutout_matches_torchvision_on_selected_views():
    images = create_random_views(2)
    expected = torch.stack([TF.erase(images[0], 2, 5, 10, 10, torch.tensor(0.5)), images[1]])
    assert torch.equal(spatial.apply_cutout(images, torch.tensor([[0.1, 0.25]] * 2), torch.tensor([0.5, 0])), expected)


def test_sobel_filter_matches_scipy_on_selected_views():
    images = create_random_views(2)
    gradients = [ndimage.sobel(images[0, 0].numpy(), axis, mode="mirror") for axis in (0, 1)]
    views = spatial.apply_sobel_filter(images, torch.tensor([1.0, 0.0]))
    np.testing.assert_allclose(views[0, 0], np.hypot(*gradients) / 4, atol=1e-5)
    assert torch.equal(views[1], images[1])


def create_noise(stds, offsets):
    return spatial.add_gaussian_noise(torch.zeros(len(stds), 3, 20, 20), torch.tensor(stds), torch.tensor(offsets))


def test_gaussian_noise_is_normally_distributed():
    assert stats.kstest(create_noise([0.1], [0.1]).flatten(), stats.norm(0, 0.1).cdf).pvalue > 1e-3


def test_gaussian_noise_with_zero_std_is_identity():
    assert not create_noise([0.0], [0.2]).any()


def test_gaussian_noise_is_determined_by_offset():
    noise, same_offset_noise, other_offset_noise = create_noise([0.1] * 3, [0.1, 0.1, 0.3])
    assert torch.equal(noise, same_offset_noise)
    assert not torch.allclose(noise, other_offset_noise, atol=0.01)

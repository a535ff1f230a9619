import itertools

import torch
from helpers.random_tensors import create_random_views
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.v2 import functional as TF

from twinview.transforms.color import convert_to_grayscale, jitter_channels, jitter_colors

REFERENCE_OPERATIONS = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)


@given(seed=st.integers(0, 99))
def test_jitter_colors_matches_torchvision_in_every_order(seed):
    orders = torch.tensor(list(itertools.permutations(range(4))))
    images = create_random_views(len(orders), 6, 6, seed)
    # The hue has special cases for gray pixels, and for ties between the largest or the smallest channels.
    images[:, :, 0, 0] = 0.5
    images[:, :2, 0, 1] = 1
    images[:, 1:, 0, 2] = 0
    generator = torch.Generator().manual_seed(seed)
    factors = 0.2 + 1.6 * torch.rand(len(orders), 3, generator=generator)
    hue_shifts = torch.rand(len(orders), generator=generator) - 0.5

    views = jitter_colors(images.clone(), factors, hue_shifts, orders.float(), should_clip=True)

    all_amounts = torch.cat([factors, hue_shifts[:, None]], dim=1)
    for expected, view, order, amounts in zip(images, views, orders, all_amounts, strict=True):
        for operation_index in order:
            expected = REFERENCE_OPERATIONS[operation_index](expected, float(amounts[operation_index]))
        torch.testing.assert_close(view, expected, atol=2e-5, rtol=0)


def test_jitter_channels_matches_torchvision_on_each_channel():
    images = create_random_views(1)
    factors = torch.tensor([[[1.4, 0.7, 1.0], [0.5, 1.6, 1.2]]])
    expected = [
        TF.adjust_contrast(TF.adjust_brightness(channel[None], brightness), contrast)
        for channel, brightness, contrast in zip(images[0], *factors[0].tolist(), strict=True)
    ]
    torch.testing.assert_close(jitter_channels(images.clone(), factors, should_clip=True)[0], torch.cat(expected))


def test_convert_to_grayscale_matches_torchvision_on_selected_views():
    images = create_random_views(2)
    expected = torch.stack([TF.rgb_to_grayscale(images[0], 3), images[1]])
    torch.testing.assert_close(convert_to_grayscale(images.clone(), torch.tensor([1.0, 0.0])), expected)

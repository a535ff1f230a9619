"""Map-style torch datasets as input, with the item layouts that are common in user code."""

import numpy as np
import pytest
import torch
from helpers.synthetic_data import create_smooth_image
from PIL import Image

import twinview
from twinview.data.factory import load_dataset

IMAGE_COUNT = 4
UNLABELED_LAYOUTS = {
    "array": lambda image, label: image,
    "image and mask": lambda image, label: (image, image[..., 0]),
    "dict with tensor": lambda image, label: {"scan": torch.tensor(image).permute(2, 0, 1), "name": "x"},
}
LABELED_LAYOUTS = {
    "tuple": lambda image, label: (Image.fromarray(image), label, "extra"),
    "dict": lambda image, label: {"id": 7, "image": Image.fromarray(image), "label": torch.tensor(label)},
}
ITEM_LAYOUTS = UNLABELED_LAYOUTS | LABELED_LAYOUTS


class SyntheticDataset(torch.utils.data.Dataset):
    def __init__(self, layout):
        self.create_item = ITEM_LAYOUTS[layout]

    def __len__(self):
        return IMAGE_COUNT

    def __getitem__(self, index):
        return self.create_item(create_smooth_image(index), index % 2)


@pytest.mark.parametrize("layout", ITEM_LAYOUTS)
def test_embed_finds_image_in_dataset_item(pretrained_run_directory, layout):
    encoder = twinview.load(pretrained_run_directory)
    expected = encoder.embed([create_smooth_image(index) for index in range(IMAGE_COUNT)])
    np.testing.assert_array_equal(encoder.embed(SyntheticDataset(layout)), expected)


@pytest.mark.parametrize("layout", LABELED_LAYOUTS)
def test_load_dataset_finds_label_in_dataset_item(layout):
    assert load_dataset(SyntheticDataset(layout)).labels == ["0", "1", "0", "1"]


@pytest.mark.parametrize("layout", UNLABELED_LAYOUTS)
def test_load_dataset_takes_no_other_value_as_label(layout):
    assert load_dataset(SyntheticDataset(layout)).labels == [None] * IMAGE_COUNT

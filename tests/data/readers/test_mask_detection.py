"""Exclusion of segmentation masks from a directory dataset."""

import numpy as np
import pytest
from helpers.synthetic_data import create_smooth_image, write_image

from twinview.data.readers.directory import read_directory

PAIR_COUNT = 4


def create_mask(seed):
    return np.uint8(255) * (create_smooth_image(seed, 96, 96)[..., 0] > 128)


def write_segmentation_dataset(root, image_template, mask_template):
    for seed in range(PAIR_COUNT):
        write_image(root / image_template.format(seed), create_smooth_image(seed, 96, 96))
        write_image(root / mask_template.format(seed), create_mask(seed), quality=95)
    return root


@pytest.mark.parametrize(
    ("image_template", "mask_template"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("{}_sat.jpg", "{}_mask.jpg"),
        ("train/JPEGImages/{}.jpg", "train/SegmentationClass/{}.png"),
        ("benign ({}).png", "benign ({})_mask_1.png"),
        ("{}.jpg", "{}.png"),
    ],
)
def test_masks_are_excluded(tmp_path, image_template, mask_template):
    images = read_directory(write_segmentation_dataset(tmp_path, image_template, mask_template))
    assert images.paths == [image_template.format(seed) for seed in range(PAIR_COUNT)]


def test_masks_are_reported(tmp_path, caplog):
    read_directory(write_segmentation_dataset(tmp_path, "images/{}.jpg", "masks/{}.png"))
    assert f"{PAIR_COUNT} segmentation masks in {tmp_path}, such as masks/0.png" in caplog.text


def test_masks_do_not_include_photos_in_class_named_mask(tmp_path):
    for class_index, class_name in enumerate(("mask", "no_mask", "bare", "with_mask")):
        for number in range(2):
            write_image(tmp_path / class_name / f"{number}.png", create_smooth_image(4 * number + class_index))
    assert len(read_directory(tmp_path).select_labeled_images()) == 8


def test_masks_do_not_include_drawing_saved_in_two_formats(tmp_path):
    for filename in ("drawing.jpg", "drawing.png"):
        write_image(tmp_path / filename, create_mask(0))
    assert read_directory(tmp_path).paths == ["drawing.jpg", "drawing.png"]

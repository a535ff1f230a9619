"""By default, training and inference cover the whole image, including the ends of a long one."""

import numpy as np
import pytest
from helpers.synthetic_data import QUICK_SETTINGS, create_smooth_image
from PIL import Image

import twinview


@pytest.mark.parametrize(
    ("settings", "expects_ends_visible"),
    [({}, True), ({"center_crop": 1.0}, False), ({"preset": "simclr-cifar10"}, False)],
    ids=str,
)
def test_embedding_depends_on_image_ends_unless_cropped(tmp_path, settings, expects_ends_visible):
    shared_center = create_smooth_image(0, 16, 96)
    ends = [create_smooth_image(seed, 16, 16) for seed in range(16)]
    images = [np.hstack([end, shared_center, end]) for end in ends]
    twinview.pretrain(images, tmp_path, **QUICK_SETTINGS | {"jitter": 0, "grey": 0, "flip": 0} | settings)
    embeddings = twinview.load(tmp_path).embed(images)
    assert (embeddings.std(axis=0).max() > 1e-4) == expects_ends_visible


def test_training_views_include_image_ends(tmp_path):
    images = np.zeros((8, 16, 128, 3), np.uint8)
    images[:, :, -16:] = 255
    twinview.preview(images, tmp_path / "views.png", jitter=0)
    # The grid's cells are 99 px apart. This selects a pixel at the right edge of each view.
    edge_pixels = np.asarray(Image.open(tmp_path / "views.png"))[48::99, 202::99]
    assert 0.1 < (edge_pixels > 200).mean() < 0.9

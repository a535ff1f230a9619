"""The center crop of inference and of the training loader's evaluation views."""

import numpy as np
import pytest
from helpers.synthetic_data import create_smooth_image, write_image
from PIL import Image
from torchvision import transforms

import twinview
from twinview.data.codecs.registry import convert_in_memory_image
from twinview.data.decoded_dataset import load_decoded_dataset
from twinview.data.factory import load_dataset
from twinview.data.preprocessing import Preprocessing
from twinview.training.batch_loader import BatchLoader


@pytest.mark.parametrize(("height", "width"), [(90, 61), (50, 200), (20, 20)])
def test_preprocessing_matches_torchvision_resize_and_center_crop(height, width):
    image = create_smooth_image(0, height, width)
    reference = transforms.Compose([transforms.Resize(32, Image.Resampling.BICUBIC), transforms.CenterCrop(28)])
    actual = Preprocessing(28, 28, 3, center_crop=0.875)(convert_in_memory_image(image))
    assert np.abs(actual.astype(int) - np.asarray(reference(Image.fromarray(image)))).max() <= 1


def test_evaluation_view_preserves_aspect_ratio_of_wide_image(tmp_path):
    y, x = np.mgrid[-30:30, -150:150]
    write_image(tmp_path / "disk.png", np.uint8(255) * (x**2 + y**2 < 20**2))
    decoded = load_decoded_dataset(load_dataset(tmp_path), Preprocessing(128, 128, 1))
    loader = BatchLoader(decoded, twinview.Recipe(center_crop=1.0))
    is_in_disk = loader.create_evaluation_views(np.array([0]), 60)[0, 0] > 0.5
    assert int(is_in_disk.any(0).sum()) == pytest.approx(40, abs=2)
    assert int(is_in_disk.any(1).sum()) == pytest.approx(40, abs=2)

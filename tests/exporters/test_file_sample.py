import numpy as np
from helpers.exports import write_geotiff
from helpers.synthetic_data import create_smooth_image

from twinview.data.factory import load_dataset
from twinview.data.image_dataset import ImageDataset
from twinview.data.preprocessing import Preprocessing
from twinview.exporters.file_sample import create_file_sample, select_diverse_images


def test_create_file_sample_omits_no_data_value_that_another_file_uses(tmp_path):
    pixels = 1000 + create_smooth_image() * np.uint16(10)
    pixels[-1, -1] = 5
    paths = [write_geotiff(tmp_path / f"{value}.tif", pixels, no_data=value) for value in (5, 60000)]
    assert create_file_sample(load_dataset(paths), Preprocessing(8, 8, 3), tmp_path).no_data == {"16-bit": [60000]}


def test_select_diverse_images_includes_rare_extension():
    images = ImageDataset.from_paths("data", [*(f"{index}.jpg" for index in range(1000)), "scan.dcm"])
    selected_paths = select_diverse_images(images, 4).paths
    assert len(selected_paths) == 4
    assert "scan.dcm" in selected_paths

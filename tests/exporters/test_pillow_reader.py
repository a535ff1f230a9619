import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers.synthetic_data import create_smooth_image, write_image

from twinview.data.factory import load_dataset
from twinview.data.preprocessing import convert_channels
from twinview.exporters.pillow_reader import read_image


def test_read_image_matches_decoder(ordinary_image_paths):
    for path in ordinary_image_paths:
        expected = convert_channels(load_dataset(path).read_image(0).pixels, 3)
        np.testing.assert_array_equal(read_image(path), expected, err_msg=path.name)


def test_read_image_rejects_16_bit_file(tmp_path):
    pixels = create_smooth_image() * np.uint16(16)
    write_image(tmp_path / "gray.png", pixels[..., 0])
    (tmp_path / "color.png").write_bytes(imagecodecs.png_encode(pixels))
    tifffile.imwrite(tmp_path / "color.tif", pixels, photometric="rgb")
    tifffile.imwrite(tmp_path / "planar.tif", pixels.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="Expected 8-bit"):
            read_image(path)

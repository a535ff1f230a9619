import numpy as np
import pytest
import torch
from helpers.image_encoding import decode_bytes
from helpers.synthetic_data import create_smooth_image
from PIL import Image

from twinview import TwinviewError
from twinview.data.codecs.registry import (
    convert_in_memory_image,
    decode_image,
    get_suffix,
    has_image_suffix,
)

RGB = create_smooth_image()


def read_pixels(path):
    with path.open("rb") as file:
        return decode_image(file, get_suffix(path.name)).pixels


def test_decode_image_reads_all_sample_files(image_formats_directory):
    # The names of PngSuite's corrupt files start with x.
    paths = [path for path in image_formats_directory.rglob("[!x]*") if has_image_suffix(path.name)]
    assert len(paths) > 200
    for path in paths:
        assert read_pixels(path).shape[2] in (1, 3), path


@pytest.mark.parametrize("layout", ["Landscape", "Portrait"])
def test_decode_image_applies_all_exif_orientations(image_formats_directory, layout):
    directory = image_formats_directory / "exif_orientation"
    expected = read_pixels(directory / f"{layout}_1.jpg").astype(int)
    for orientation in range(2, 9):
        assert np.abs(read_pixels(directory / f"{layout}_{orientation}.jpg") - expected).mean() < 5


@pytest.mark.parametrize("stem", ["tiff_16bit_RGB", "tiff_16bit_RGBa"])
def test_decode_image_keeps_16_bits_of_sample_tiff(image_formats_directory, stem):
    pixels = read_pixels(image_formats_directory / "pillow" / f"{stem}.tiff")
    expected = read_pixels(image_formats_directory / "pillow" / f"{stem}_target.png")
    assert pixels.dtype == np.uint16
    assert np.abs(pixels / 257 - expected).mean() < 1.5


def test_decode_image_reads_planar_sample_tiff_like_interleaved(image_formats_directory):
    directory = image_formats_directory / "pillow"
    expected = read_pixels(directory / "tiff_16bit_RGB.tiff")
    np.testing.assert_array_equal(read_pixels(directory / "tiff_tiled_planar_16bit_RGB.tiff"), expected)


@pytest.mark.parametrize(("content", "message"), [(b"", "empty file"), (b"path,label\n" * 20, "not an image")])
def test_decode_image_rejects_other_content(content, message):
    with pytest.raises(TwinviewError, match=message):
        decode_bytes(content)


@pytest.mark.parametrize(
    "image",
    [RGB, Image.fromarray(RGB), torch.tensor(RGB).permute(2, 0, 1)],
    ids=["array", "pillow", "tensor"],
)
def test_convert_in_memory_image_returns_channels_last(image):
    np.testing.assert_array_equal(convert_in_memory_image(image).pixels, RGB)

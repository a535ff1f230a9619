import io

import numpy as np
import pytest
import tifffile
from helpers.image_encoding import GDAL_NODATA_TAG, decode_bytes, encode_tiff
from helpers.synthetic_data import create_smooth_image
from PIL import Image

from twinview import TwinviewError

RGB = create_smooth_image(0, 32, 48)
CMYK = np.asarray(Image.fromarray(RGB).convert("CMYK"))


def encode_pages(*pages):
    """Return a TIFF file with one series for each pair of pixels and `TiffWriter.write` options."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for pixels, options in pages:
            writer.write(pixels, **options)
    return file.getvalue()


@pytest.mark.parametrize("metadata_format", ["imagej", "ome"])
@pytest.mark.parametrize("num_channels", [2, 5])
def test_decode_tiff_reads_channel_stack(metadata_format, num_channels):
    stack = np.random.default_rng(0).integers(0, 4000, (3, num_channels, 20, 30), dtype=np.uint16)
    content = encode_tiff(stack, **{metadata_format: True}, photometric="minisblack", metadata={"axes": "ZCYX"})
    np.testing.assert_array_equal(decode_bytes(content).pixels, stack[0].transpose(1, 2, 0))


def test_decode_tiff_reads_ome_channel_file_as_grayscale():
    file_references = "".join(
        f'<TiffData FirstC="{channel}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{channel}.ome.tif">urn:uuid:{channel}</UUID></TiffData>'
        for channel in range(2)
    )
    attributes = 'SizeX="48" SizeY="32" SizeC="2" SizeZ="1" SizeT="1" DimensionOrder="XYCZT" Type="uint8"'
    description = (
        f'<?xml version="1.0"?><OME UUID="urn:uuid:1"><Image><Pixels {attributes}>{file_references}</Pixels></Image>'
        "</OME>"
    )
    content = encode_tiff(RGB[..., 1], description=description, metadata=None)
    np.testing.assert_array_equal(decode_bytes(content).pixels, RGB[..., 1:2])


@pytest.mark.parametrize("thumbnail_options", [{}, {"subfiletype": 1}, {"subfiletype": 1, "subifds": 1}])
@pytest.mark.parametrize("page", [(RGB, {}), (CMYK, {"photometric": "separated"})], ids=["rgb", "cmyk"])
def test_decode_tiff_skips_leading_thumbnail(thumbnail_options, page):
    decoded = decode_bytes(encode_pages((RGB[::4, ::4], thumbnail_options), page))
    np.testing.assert_array_equal(decoded.pixels, RGB)
    assert decoded.frame_count == 1


@pytest.mark.parametrize("options", [{}, {"metadata": None}])
def test_decode_tiff_rejects_unmarked_pages(options):
    with pytest.raises(TwinviewError, match=r"3 pages.*'CYX'"):
        decode_bytes(encode_pages(*((channel, options) for channel in RGB.transpose(2, 0, 1))))


def test_decode_tiff_reads_first_slice_of_z_stack():
    decoded = decode_bytes(encode_tiff(RGB.transpose(2, 0, 1), imagej=True, metadata={"axes": "ZYX"}))
    np.testing.assert_array_equal(decoded.pixels, RGB[..., :1])
    assert decoded.frame_count == 3


def test_decode_tiff_masks_no_data_value_with_decimal_comma():
    content = encode_tiff(np.float32([[-1.5, 2]]), extratags=[(GDAL_NODATA_TAG, "s", 0, "-1,5")])
    assert decode_bytes(content).pixels.mask.ravel().tolist() == [True, False]


@pytest.mark.parametrize("shape", [(20, 24, 40), (8, 8, 8), (3, 32, 3)])
@pytest.mark.parametrize(("axes", "permutation"), [("YXC", (0, 1, 2)), ("CYX", (1, 2, 0))])
def test_decode_tiff_resolves_ambiguous_shape_by_axes(shape, axes, permutation):
    array = np.random.default_rng(0).random(shape, np.float32)
    content = encode_tiff(array, metadata={"axes": axes}, photometric="minisblack")
    np.testing.assert_array_equal(decode_bytes(content).pixels, array.transpose(permutation))


def test_decode_tiff_keeps_near_infrared_channel_tagged_as_alpha():
    pixels = np.dstack([RGB, RGB[..., 0]])
    content = encode_tiff(pixels, photometric="rgb", extrasamples=["unassalpha"])
    np.testing.assert_array_equal(decode_bytes(content).pixels, pixels)

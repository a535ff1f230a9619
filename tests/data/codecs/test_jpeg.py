import io
import struct

import numpy as np
import pytest
from helpers.image_encoding import create_exif, decode_bytes, encode_with_pillow
from helpers.synthetic_data import create_smooth_image
from PIL import Image

from twinview import TwinviewError
from twinview.data.codecs.jpeg import decode_simple_jpeg

RGB = create_smooth_image(3, 48, 64)
BASELINE_FRAME_MARKER = b"\xff\xc0"


def insert_bytes_before_frame_header(content):
    return content.replace(BASELINE_FRAME_MARKER, b"\x00junk\xff" + BASELINE_FRAME_MARKER, 1)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_decode_simple_jpeg_matches_pillow(mode):
    content = encode_with_pillow(RGB, "JPEG", mode)
    expected = np.atleast_3d(Image.open(io.BytesIO(content)))
    np.testing.assert_array_equal(decode_simple_jpeg(content, None).pixels, expected)


@pytest.mark.parametrize(
    ("save_options", "min_size"),
    [({"exif": create_exif(6)}, None), ({"mode": "CMYK"}, None), ({}, 24)],
    ids=["exif", "cmyk", "downscaled"],
)
def test_decode_simple_jpeg_defers_to_pillow(save_options, min_size):
    assert decode_simple_jpeg(encode_with_pillow(RGB, "JPEG", **save_options), min_size) is None


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_decode_image_rejects_truncated_jpeg(mode):
    with pytest.raises(OSError, match="truncated"):
        decode_bytes(encode_with_pillow(RGB, "JPEG", mode)[:-60])


def test_decode_image_downscales_large_jpeg():
    decoded = decode_bytes(encode_with_pillow(create_smooth_image(0, 800, 1200), "JPEG"), min_size=100)
    assert decoded.pixels.shape == (100, 150, 3)
    assert (decoded.width, decoded.height) == (1200, 800)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("pixel_limit", [100, 2000], ids=["pillow-raises", "pillow-warns"])
@pytest.mark.parametrize("min_size", [None, 12])
@pytest.mark.parametrize(
    "content",
    [
        encode_with_pillow(RGB, "JPEG", exif=create_exif(6)),
        encode_with_pillow(RGB, "JPEG", "CMYK", progressive=True),
        encode_with_pillow(RGB, "MPO", exif=create_exif(1), save_all=True, append_images=[Image.new("RGB", (8, 8))]),
        insert_bytes_before_frame_header(encode_with_pillow(RGB, "JPEG", exif=create_exif(1))),
    ],
    ids=["rotated", "progressive-cmyk", "multi-picture", "extraneous-bytes"],
)
def test_oversized_jpeg_decodes_like_small_one(monkeypatch, content, min_size, pixel_limit):
    expected = decode_bytes(content, min_size)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pixel_limit)
    decoded = decode_bytes(content, min_size)
    np.testing.assert_array_equal(decoded.pixels, expected.pixels)
    assert (decoded.width, decoded.height) == (expected.width, expected.height)


def test_oversized_jpeg_is_subject_to_twinview_limit():
    content = bytearray(encode_with_pillow(RGB, "JPEG"))
    struct.pack_into(">HH", content, content.index(BASELINE_FRAME_MARKER) + 5, 20_000, 30_000)
    with pytest.raises(TwinviewError, match="30,000 x 20,000 exceeds the limit of 500,000,000 pixels"):
        decode_bytes(content)

import struct
import subprocess
import sys
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
from helpers.image_encoding import (
    ORIENTATION_TAG,
    create_exif,
    decode_bytes,
    encode_heic,
    encode_with_pillow,
)
from helpers.synthetic_data import create_smooth_image
from PIL import Image, PngImagePlugin

from twinview import TwinviewError

RGB = create_smooth_image(3, 48, 64)
GRAY = np.asarray(Image.fromarray(RGB).convert("L"))
RESOLUTION_UNIT_TAG = 296


def get_pillow_state():
    return Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, Image.ID.copy(), list(warnings.filters)


def test_decode_image_ignores_color_of_transparent_pixels():
    alpha = np.zeros_like(GRAY)
    alpha[:, :32] = 255
    expected = RGB.copy()
    expected[:, 32:] = 255
    np.testing.assert_array_equal(decode_bytes(encode_with_pillow(np.dstack([RGB, alpha]), "PNG")).pixels, expected)


@pytest.mark.parametrize(
    ("color", "alpha", "expected"),
    [(255, GRAY, GRAY), (0, GRAY, 255 - GRAY), (GRAY, 0, GRAY)],
    ids=["white-on-black", "black-on-white", "unused-alpha"],
)
def test_decode_image_keeps_content_visible_after_compositing(color, alpha, expected):
    pixels = np.dstack(np.broadcast_arrays(color, color, color, alpha)).astype(np.uint8)
    np.testing.assert_array_equal(decode_bytes(encode_with_pillow(pixels, "PNG")).pixels[..., 1], expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(("chunk_type", "offset"), [(b"iCCP", 33), (b"zTXt", -12)])
def test_decode_image_reads_png_with_large_metadata(dtype, chunk_type, offset):
    content = bytes(imagecodecs.png_encode(RGB.astype(dtype)))
    body = chunk_type + b"name\0\0" + zlib.compress(bytes(2 * PngImagePlugin.MAX_TEXT_CHUNK))
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    np.testing.assert_array_equal(decode_bytes(content[:offset] + chunk + content[offset:]).pixels, RGB)


@pytest.mark.parametrize("orientation_type", [1, 3, 4], ids=["byte", "short", "long"])
def test_decode_image_applies_orientation_despite_mistyped_tags(orientation_type):
    entries = struct.pack("<HHII", ORIENTATION_TAG, orientation_type, 1, 8)
    entries += struct.pack("<HHI4s", RESOLUTION_UNIT_TAG, 2, 4, b"dpi\0")
    exif = b"II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    np.testing.assert_array_equal(decode_bytes(encode_with_pillow(RGB, "PNG", exif=exif)).pixels, np.rot90(RGB))


def test_decode_image_ignores_corrupt_exif():
    content = encode_with_pillow(RGB, "PNG", exif=b"not a TIFF header")
    np.testing.assert_array_equal(decode_bytes(content).pixels, RGB)


@pytest.mark.parametrize("size", [25_000, 100_000])
def test_decode_image_checks_pixel_limit_on_header(size):
    content = bytearray(encode_with_pillow(RGB, "PNG"))
    content[16:24] = struct.pack(">II", size, size)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(TwinviewError, match="limit of 500,000,000 pixels"):
        decode_bytes(content)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("image_format", ["PNG", "BMP", "PPM", "TGA", "JPEG2000"])
def test_decode_image_ignores_pillow_pixel_limit(monkeypatch, image_format):
    content = encode_with_pillow(RGB, image_format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    np.testing.assert_array_equal(decode_bytes(content).pixels, RGB)


def test_decode_image_keeps_pillow_pixel_limit_while_parsing(monkeypatch):
    observed_limits = []
    create_image, accept_prefix = Image.OPEN["PNG"]

    def record_limit(*arguments):
        observed_limits.append(Image.MAX_IMAGE_PIXELS)
        return create_image(*arguments)

    monkeypatch.setitem(Image.OPEN, "PNG", (record_limit, accept_prefix))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    decode_bytes(encode_with_pillow(RGB, "PNG"))
    assert observed_limits == [100]


def test_decode_image_preserves_pillow_state_across_threads():
    contents = [encode_with_pillow(RGB, name, exif=create_exif(6)) for name in ("JPEG", "PNG", "WEBP")]
    contents.append(encode_heic(RGB))
    Image.init()
    expected_state = get_pillow_state()
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(decode_bytes, contents * 10))
    assert get_pillow_state() == expected_state


def test_decoder_import_keeps_pillow_pixel_limit():
    script = (
        "from PIL import Image; limit = Image.MAX_IMAGE_PIXELS; "
        "import twinview.data.codecs.registry; assert Image.MAX_IMAGE_PIXELS == limit"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_decode_image_names_pillow_pixel_limit_where_plugin_enforces_it(monkeypatch):
    content = encode_with_pillow(RGB, "WEBP")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(TwinviewError, match="MAX_IMAGE_PIXELS"):
        decode_bytes(content)

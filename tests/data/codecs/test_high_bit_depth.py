import sys

import imagecodecs
import numpy as np
import pytest
from helpers.image_encoding import decode_bytes, encode_heic
from helpers.synthetic_data import create_smooth_image

from twinview import TwinviewError

RGB = create_smooth_image(3, 48, 64)


def test_decode_heic_names_missing_extra(monkeypatch):
    content = encode_heic(RGB)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(TwinviewError, match=r"pip install .*\[heic\]"):
        decode_bytes(content)


def test_decode_jpeg_2000_keeps_fourth_16_bit_channel():
    pixels = np.dstack([RGB, RGB[..., 0]]).astype(np.uint16) * 257
    content = bytes(imagecodecs.jpeg2k_encode(pixels, reversible=True))
    np.testing.assert_array_equal(decode_bytes(content).pixels, pixels)

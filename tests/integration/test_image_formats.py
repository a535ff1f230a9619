"""One image gives one embedding, however it is stored."""

import io
import tracemalloc

import imagecodecs
import numpy as np
import pytest
from helpers.image_encoding import (
    ORIENTATION_TAG,
    create_exif,
    encode_dicom,
    encode_heic,
    encode_tiff,
    encode_with_pillow,
)
from helpers.synthetic_data import create_smooth_image, write_image
from PIL import Image

import twinview
from twinview.data.factory import load_dataset
from twinview.data.samples import read_samples
from twinview.data.storage import files

RGB = create_smooth_image(3, 48, 64)
RGB_16_BIT = RGB.astype(np.uint16) * 257
GRAY = np.asarray(Image.fromarray(RGB).convert("L"))
GRAY_16_BIT = GRAY.astype(np.uint16) * 257
PALETTE_IMAGE = Image.fromarray(RGB).quantize()


def encode_npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def encode_palette_image(image_format):
    file = io.BytesIO()
    PALETTE_IMAGE.save(file, image_format)
    return file.getvalue()


# Each maps a file name to a function that returns the file's content.
RGB_ENCODERS = {
    "progressive.JPG": lambda: encode_with_pillow(RGB, "JPEG", quality=98, progressive=True),
    "cmyk.jpeg": lambda: encode_with_pillow(RGB, "JPEG", "CMYK", quality=98),
    "rotated.jpg": lambda: encode_with_pillow(np.rot90(RGB), "JPEG", exif=create_exif(6), quality=98),
    "rotated.png": lambda: encode_with_pillow(np.rot90(RGB), "PNG", exif=create_exif(6)),
    "rotated.tif": lambda: encode_tiff(np.rot90(RGB), extratags=[(ORIENTATION_TAG, "H", 1, 6)]),
    "palette.png": lambda: encode_palette_image("PNG"),
    "alpha.png": lambda: encode_with_pillow(RGB, "PNG", "RGBA"),
    "16-bit.png": lambda: imagecodecs.png_encode(RGB_16_BIT),
    "tiled.tif": lambda: encode_tiff(RGB, tile=(16, 16), compression="lzw"),
    "planar.TIFF": lambda: encode_tiff(
        RGB_16_BIT.transpose(2, 0, 1), photometric="rgb", planarconfig="separate", compression="deflate"
    ),
    "12-bit.tif": lambda: encode_tiff(RGB_16_BIT >> 4),
    "float.tif": lambda: encode_tiff(RGB / np.float32(255), photometric="rgb"),
    "signed.tif": lambda: encode_tiff((RGB_16_BIT.astype(int) - 32768).astype(np.int16), photometric="rgb"),
    "cmyk.tif": lambda: encode_with_pillow(RGB, "TIFF", "CMYK"),
    "image.webp": lambda: encode_with_pillow(RGB, "WEBP", quality=98),
    "image.avif": lambda: encode_with_pillow(RGB, "AVIF", quality=98),
    "image.jp2": lambda: encode_with_pillow(RGB, "JPEG2000"),
    "image.jxl": lambda: imagecodecs.jpegxl_encode(RGB),
    "image.tga": lambda: encode_with_pillow(RGB, "TGA"),
    "no-suffix": lambda: encode_with_pillow(RGB, "JPEG", quality=98),
    "palette.tif": lambda: encode_palette_image("TIFF"),
    "8-bit-color-map.tif": lambda: encode_tiff(
        np.asarray(PALETTE_IMAGE), colormap=np.uint16(PALETTE_IMAGE.getpalette()).reshape(256, 3).T
    ),
    "imagej.tif": lambda: encode_tiff(
        RGB.transpose(2, 0, 1), imagej=True, colormap=np.zeros((3, 256), np.uint16), metadata={"axes": "CYX"}
    ),
    "image.bmp": lambda: encode_with_pillow(RGB, "BMP"),
    "image.gif": lambda: encode_with_pillow(RGB, "GIF"),
    "image.heic": lambda: encode_heic(RGB),
    "wrong-suffix.tif": lambda: encode_with_pillow(RGB, "PNG"),
    "channels-last.npy": lambda: encode_npy(RGB),
    "channels-first.npy": lambda: encode_npy(RGB.transpose(2, 0, 1) / 255),
}
GRAY_ENCODERS = {
    "gray-as-rgb.png": lambda: encode_with_pillow(GRAY, "PNG", "RGB"),
    "gray-16-bit.png": lambda: encode_with_pillow(GRAY_16_BIT, "PNG"),
    "white-is-zero.tif": lambda: encode_tiff(255 - GRAY, photometric="miniswhite"),
    "white-is-zero-16-bit.tif": lambda: encode_tiff(~GRAY_16_BIT, photometric="miniswhite"),
    "inverted.dcm": lambda: encode_dicom(255 - GRAY[..., None], 8, PhotometricInterpretation="MONOCHROME1"),
    "rescaled.dcm": lambda: encode_dicom(GRAY[..., None] * np.uint16(2) + 100, RescaleSlope=0.5, RescaleIntercept=-50),
}
ENCODERS = RGB_ENCODERS | GRAY_ENCODERS


@pytest.fixture(scope="module")
def encoder(pretrained_run_directory):
    return twinview.load(pretrained_run_directory)


@pytest.mark.parametrize("filename", ENCODERS)
def test_embed_is_independent_of_file_format(encoder, tmp_path, filename):
    (tmp_path / filename).write_bytes(ENCODERS[filename]())
    pixels = RGB if filename in RGB_ENCODERS else GRAY
    [embedding] = encoder.embed(tmp_path)
    expected, rotated_embedding = encoder.embed([pixels, np.rot90(pixels)])
    assert np.linalg.norm(embedding - expected) < 0.2 * np.linalg.norm(rotated_embedding - expected)


@pytest.mark.parametrize(
    "filename", ["progressive.JPG", "16-bit.png", "tiled.tif", "cmyk.tif", "image.heic", "channels-first.npy"]
)
def test_streamed_file_matches_buffered_file(tmp_path, monkeypatch, filename):
    (tmp_path / filename).write_bytes(ENCODERS[filename]())
    samples = load_dataset(tmp_path).get_samples([0])
    [(expected_hash, expected_image)] = read_samples(samples, None)
    monkeypatch.setattr(files, "MAX_READ_BYTES", 100)
    [(content_hash, image)] = read_samples(samples, None)
    assert content_hash == expected_hash
    np.testing.assert_array_equal(image.pixels, expected_image.pixels)


@pytest.fixture(scope="module", params=["RGBA", "I;16"])
def large_image_result(request, encoder, tmp_path_factory):
    """The pixels of an 18-megapixel PNG file, its embedding, and the peak memory of computing that."""
    ramp = np.add.outer(np.arange(4200, dtype=np.uint16), np.arange(4200, dtype=np.uint16))
    pixels = ramp * np.uint16(7) if request.param == "I;16" else np.dstack([(ramp // 33).astype(np.uint8)] * 4)
    directory = tmp_path_factory.mktemp("large")
    write_image(directory / "large.png", pixels, compress_level=1)
    tracemalloc.start()
    try:
        embedding = encoder.embed(directory)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return pixels, embedding, peak_bytes


def test_embed_makes_no_float_copy_of_large_image(large_image_result):
    pixels, _, peak_bytes = large_image_result
    assert peak_bytes < pixels.nbytes + 60e6


def test_embed_matches_downscaled_copy_of_large_image(encoder, large_image_result):
    pixels, embedding, _ = large_image_result
    np.testing.assert_allclose(embedding, encoder.embed(Image.fromarray(pixels).resize((420, 420))), atol=0.1)

"""Training and inference on data of more than 8 bits."""

import numpy as np
import pytest
import tifffile
from helpers.image_encoding import GDAL_NODATA_TAG
from helpers.synthetic_data import QUICK_SETTINGS, create_smooth_image

import twinview
from twinview import TwinviewError

RGB = create_smooth_image(3, 48, 64)
FLOAT_SCANS = [create_smooth_image(seed) * np.float32(0.2) for seed in range(8)]


@pytest.fixture(scope="module")
def rgb_encoder(pretrained_run_directory):
    return twinview.load(pretrained_run_directory)


@pytest.fixture(scope="module")
def float_encoder(tmp_path_factory):
    return twinview.pretrain(FLOAT_SCANS, tmp_path_factory.mktemp("float") / "run", **QUICK_SETTINGS | {"steps": 1})


@pytest.fixture(scope="module")
def multispectral_directory(tmp_path_factory):
    """GeoTIFF files of 5 int16 channels with different ranges, and with a declared no-data value in the top rows."""
    directory = tmp_path_factory.mktemp("multispectral")
    options = {"photometric": "minisblack", "planarconfig": "contig", "extratags": [(GDAL_NODATA_TAG, "s", 0, "-1")]}
    for seed in range(20):
        channels = np.dstack([create_smooth_image(seed), create_smooth_image(seed + 100)])[..., :5]
        pixels = channels * np.int16([1, 2, 4, 8, 16]) + 500
        pixels[:4] = -1
        tifffile.imwrite(directory / f"{seed:02}.tif", pixels, **options)
    return directory


@pytest.fixture(scope="module")
def multispectral_encoder(multispectral_directory, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("runs") / "run"
    twinview.pretrain(multispectral_directory, run_directory, **QUICK_SETTINGS | {"report": True})
    return twinview.load(run_directory)


def test_embed_does_not_stretch_dim_float_image(rgb_encoder):
    np.testing.assert_allclose(rgb_encoder.embed(RGB // 8 / 255), rgb_encoder.embed(RGB // 8), atol=0.05)


def test_embed_without_window_is_independent_of_other_images(rgb_encoder):
    images = [RGB, RGB * np.uint16(4), RGB * np.uint16(257), RGB / 255, RGB * 9.0 - 1000]
    expected = np.concatenate([rgb_encoder.embed([image]) for image in images])
    np.testing.assert_allclose(rgb_encoder.embed(images), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("scale", "offset", "reason"),
    [(16, 0, "far outside"), (1, -273, "far outside"), (1 / 16, 0, "far below"), (np.nan, 0, "no values")],
)
def test_embed_skips_image_in_other_units(float_encoder, scale, offset, reason):
    result = twinview.embed(float_encoder, [*FLOAT_SCANS, FLOAT_SCANS[0] * scale + offset])
    assert len(result["paths"]) == len(FLOAT_SCANS)
    assert reason in result["skipped"]["8"]


@pytest.mark.parametrize("scale", [1.5, 0])
def test_embed_accepts_brighter_or_black_image(float_encoder, scale):
    result = twinview.embed(float_encoder, [*FLOAT_SCANS, FLOAT_SCANS[0] * scale])
    assert len(result["paths"]) == len(FLOAT_SCANS) + 1


def test_pretrain_estimates_window_per_channel(multispectral_encoder):
    window = multispectral_encoder.spec.intensity_windows["integer"]
    assert window.low == pytest.approx([500] * 5, abs=50)
    assert window.high == pytest.approx([755, 1010, 1520, 2540, 4580], rel=0.03)


def test_embed_uses_stored_window_for_single_file(multispectral_encoder, multispectral_directory):
    expected = multispectral_encoder.embed(multispectral_directory)[7]
    np.testing.assert_allclose(multispectral_encoder.embed(multispectral_directory / "07.tif")[0], expected, atol=1e-4)


def test_embed_rejects_rgb_for_multispectral_encoder(multispectral_encoder):
    with pytest.raises(TwinviewError, match=r"3 channels.* 5"):
        multispectral_encoder.embed([RGB])


def test_embed_rejects_multispectral_data_for_rgb_encoder(rgb_encoder, multispectral_directory):
    with pytest.raises(TwinviewError, match=r"5 channels.* 3"):
        rgb_encoder.embed(multispectral_directory)


def test_pretrain_adapts_rgb_encoder_to_more_channels(pretrained_run_directory, multispectral_directory, tmp_path):
    encoder = twinview.pretrain(multispectral_directory, tmp_path, init=pretrained_run_directory, steps=1, report=False)
    assert encoder.spec.bands == 5

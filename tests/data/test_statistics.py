import numpy as np
import pytest
from helpers.image_encoding import encode_dicom, encode_tiff
from helpers.synthetic_data import create_smooth_image

from twinview import TwinviewError
from twinview.data.factory import load_dataset
from twinview.data.intensity_window import IntensityWindow
from twinview.data.statistics import compute_dataset_statistics

RGB = create_smooth_image(0, 32, 48)


def test_dataset_statistics_report_median_size():
    images = [create_smooth_image(0, height, 2 * height) for height in (10, 20, 90)]
    statistics = compute_dataset_statistics(load_dataset(images))
    assert (statistics.height, statistics.width) == (20, 40)


def test_dataset_statistics_count_grayscale_as_rgb_if_any_image_is_rgb():
    assert compute_dataset_statistics(load_dataset([RGB[..., 0], RGB[..., 1], RGB])).num_channels == 3


def test_dataset_statistics_warn_once_about_unused_frames(tmp_path, caplog):
    (tmp_path / "1.tif").write_bytes(encode_tiff(RGB.transpose(2, 0, 1), imagej=True, metadata={"axes": "ZYX"}))
    for _ in range(2):
        compute_dataset_statistics(load_dataset(tmp_path))
    assert caplog.text.count("up to 3 frames") == 1


def test_dataset_statistics_reject_unreadable_dataset(tmp_path):
    (tmp_path / "1.png").touch()
    with pytest.raises(TwinviewError, match=r"Cannot use 1 of the 1 images.*1\.png: an empty file"):
        compute_dataset_statistics(load_dataset(tmp_path))


@pytest.mark.parametrize(("windows", "expected"), [({}, ["16-bit"]), ({"float": IntensityWindow([0], [8190])}, [])])
def test_find_bit_depths_without_window_accepts_float_window_for_dicom(tmp_path, windows, expected):
    (tmp_path / "1.dcm").write_bytes(encode_dicom(RGB[..., :1].astype(np.uint16), Modality="DX"))
    assert compute_dataset_statistics(load_dataset(tmp_path)).find_bit_depths_without_window(windows) == expected

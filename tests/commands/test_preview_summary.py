import shutil

import pytest
from helpers.synthetic_data import create_smooth_image, write_image, write_smooth_images
from PIL import Image

import twinview


@pytest.fixture(scope="module")
def output_path(tmp_path_factory):
    return tmp_path_factory.mktemp("preview-output") / "views.png"


@pytest.fixture(scope="module")
def preview_result(output_path, tmp_path_factory):
    """Preview four color images, a duplicate, a larger 16-bit grayscale image and a corrupt file."""
    directory = write_smooth_images(tmp_path_factory.mktemp("preview"), 4)
    shutil.copy(directory / "000.png", directory / "duplicate.png")
    write_image(directory / "grayscale.png", create_smooth_image(9, 50, 70)[..., 0].astype("uint16") * 16)
    (directory / "corrupt.jpg").write_text("?")
    return twinview.preview(directory, output_path, policy="aerial")


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("images", 6),
        ("bands", {"3": 5, "1": 1}),
        ("depths", {"8-bit": 5, "16-bit": 1}),
        ("exact_duplicates", [["000.png", "duplicate.png"]]),
    ],
)
def test_preview_summarizes_the_dataset(preview_result, key, expected):
    assert preview_result[key] == expected


def test_preview_lists_unreadable_files(preview_result):
    assert list(preview_result["skipped"]) == ["corrupt.jpg"]


def test_preview_reports_the_largest_image_size(preview_result):
    assert preview_result["sizes"]["largest"] == (70, 50)


@pytest.mark.usefixtures("preview_result")
def test_preview_writes_a_grid_of_views(output_path):
    assert Image.open(output_path).format == "PNG"

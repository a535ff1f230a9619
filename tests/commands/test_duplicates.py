import io
import shutil

import numpy as np
import pytest
from helpers.csv_records import read_csv_records
from helpers.synthetic_data import create_smooth_image, write_image
from PIL import Image, ImageDraw, ImageFont

import twinview


def create_text_page(rng):
    page = Image.new("RGB", (300, 400), "white")
    text = "\n".join("".join(rng.choice(list("abcdefgh ijklmno "), 44)) for _ in range(22))
    ImageDraw.Draw(page).multiline_text((20, 20), text, "black", ImageFont.load_default(12))
    return np.asarray(page)


def create_frame_with_moving_object(rng):
    frame = create_smooth_image(0, 180, 240).copy()
    top, left = rng.integers(0, 170, 2)
    frame[top : top + 8, left : left + 8] = 255 - frame[top, left]
    return frame


def create_frame_with_sensor_noise(rng):
    return (create_smooth_image(0, 90, 120) + rng.normal(0, 4, (90, 120, 1))).clip(0, 255).astype(np.uint8)


def create_product_color_variant(rng):
    image = np.full((90, 90, 3), 255, np.uint8)
    image[20:70, 30:60] = rng.integers(0, 256, 3)
    return image


def create_low_contrast_texture(rng):
    return (130 + rng.normal(0, 3, (40, 40)).repeat(3, axis=0).repeat(3, axis=1)).astype(np.uint8)


def create_banner_with_distinct_edge(rng):
    edge = create_smooth_image(rng.integers(1, 1000), 40, 40)
    return np.hstack([edge, create_smooth_image(0, 40, 200), create_smooth_image(0, 40, 40)])


def recompress_image(image):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=50)
    return Image.open(buffer)


IMAGE_TRANSFORMS = {
    "unchanged": lambda image: image,
    "antialiased_resize": lambda image: image.resize((100, 100)),
    "nearest_resize": lambda image: image.resize((150, 200), Image.Resampling.NEAREST),
    "bilinear_resize": lambda image: image.transform(
        (180, 240), Image.Transform.EXTENT, (0, 0, 300, 400), Image.Resampling.BILINEAR
    ),
    "recompressed": recompress_image,
}


@pytest.fixture(scope="module")
def many_duplicates_directory(tmp_path_factory):
    """One image as z.png, as a symbolic link to it, and as 19 lossy files."""
    directory = tmp_path_factory.mktemp("many-duplicates")
    original = Image.open(write_image(directory / "z.png", create_smooth_image(1, 120, 160)))
    (directory / "a-link.png").symlink_to(directory / "z.png")
    for index in range(18):
        size = (80, 60) if index % 2 else (120, 90)
        original.resize(size).save(directory / f"{index}.jpg", quality=60 + 2 * index)
    original.save(directory / "lossy.webp", quality=60)
    return directory


@pytest.fixture(scope="module")
def many_duplicates_groups(pretrained_run_directory, many_duplicates_directory):
    return twinview.duplicates(pretrained_run_directory, many_duplicates_directory)["groups"]


@pytest.mark.parametrize(
    "create_image",
    [
        create_text_page,
        create_frame_with_moving_object,
        create_frame_with_sensor_noise,
        create_product_color_variant,
        create_low_contrast_texture,
        create_banner_with_distinct_edge,
    ],
)
def test_duplicates_separates_similar_images_from_duplicates(pretrained_run_directory, tmp_path, create_image):
    rng = np.random.default_rng(0)
    images = [Image.open(write_image(tmp_path / f"{index}.png", create_image(rng))) for index in range(8)]
    images[0].resize([size * 3 // 4 for size in images[0].size]).save(tmp_path / "resized.jpg", quality=90)
    images[1].save(tmp_path / "converted.bmp")
    shutil.copy(tmp_path / "2.png", tmp_path / "identical.png")
    assert twinview.duplicates(pretrained_run_directory, tmp_path)["groups"] == [
        ["0.png", "resized.jpg"],
        ["1.png", "converted.bmp"],
        ["2.png", "identical.png"],
    ]


@pytest.mark.parametrize("transform_name", IMAGE_TRANSFORMS)
@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_duplicates_finds_resized_and_recompressed_images(pretrained_run_directory, tmp_path, transform_name, suffix):
    pixels = np.minimum(create_text_page(np.random.default_rng(0)), create_smooth_image(0, 400, 300))
    original = Image.open(write_image(tmp_path / "0.jpg", pixels))
    IMAGE_TRANSFORMS[transform_name](original).save(tmp_path / f"duplicate.{suffix}")
    assert len(twinview.duplicates(pretrained_run_directory, tmp_path)["groups"]) == 1


def test_duplicates_merges_a_group_larger_than_the_candidate_count(many_duplicates_groups):
    assert [len(group) for group in many_duplicates_groups] == [21]


def test_duplicates_lists_a_symbolic_link_after_its_target(many_duplicates_groups):
    (group,) = many_duplicates_groups
    assert group.index("z.png") < group.index("a-link.png")


def test_duplicates_threshold_of_one_groups_only_identical_images(pretrained_run_directory, many_duplicates_directory):
    result = twinview.duplicates(pretrained_run_directory, many_duplicates_directory, threshold=1)
    assert result["groups"] == [["z.png", "a-link.png"]]


def test_duplicates_csv_numbers_groups_from_one(pretrained_run_directory, many_duplicates_directory, tmp_path):
    twinview.duplicates(pretrained_run_directory, many_duplicates_directory, tmp_path / "out.csv", threshold=1)
    rows = [(record["path"], record["group"]) for record in read_csv_records(tmp_path / "out.csv")]
    assert rows == [("z.png", "1"), ("a-link.png", "1")]

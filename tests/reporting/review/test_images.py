import numpy as np
from helpers.encoders import create_encoder
from helpers.review_pages import decode_data_url
from helpers.synthetic_data import create_smooth_image, write_image

from twinview.curation.review_manifest import ReviewManifest
from twinview.data.factory import load_dataset
from twinview.reporting.review import images


def create_images(data):
    model = create_encoder()
    manifest = ReviewManifest.from_dataset(load_dataset(data), model)
    return list(images.create_page_images(manifest, range(len(manifest.rows)), model).values())


def test_create_page_images_stays_within_the_byte_limit_for_noise(monkeypatch):
    monkeypatch.setattr(images, "MAX_TOTAL_BYTES", 12_000)
    page_images = create_images(np.random.default_rng(0).integers(0, 256, (4, 128, 128, 3), np.uint8))
    assert 6000 < sum(len(image["url"]) for image in page_images) <= 12_000


def test_create_page_images_divides_the_pixels_and_keeps_the_aspect_ratio(monkeypatch):
    monkeypatch.setattr(images, "MAX_TOTAL_PIXELS", 4 * 40**2)
    page_images = create_images([create_smooth_image(seed, 60, 120) for seed in range(4)])
    assert {decode_data_url(image["url"]).shape for image in page_images} == {(20, 40, 3)}


def test_create_page_images_links_only_files_that_a_browser_shows_correctly(tmp_path):
    pixels = create_smooth_image()
    write_image(tmp_path / "a #1.png", pixels)
    write_image(tmp_path / "b.png", pixels[..., 0].astype(np.uint16) * 16)
    write_image(tmp_path / "c.tif", pixels)
    assert [image["originalUrl"] for image in create_images(tmp_path)] == [(tmp_path / "a #1.png").as_uri(), "", ""]

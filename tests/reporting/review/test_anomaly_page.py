import html

from helpers.defects import create_part, write_parts
from helpers.review_pages import decode_data_url, list_image_names, read_page_data
from helpers.synthetic_data import write_image

import twinview
from twinview.data.factory import load_dataset
from twinview.reporting import anomaly_outputs
from twinview.reporting.heatmaps import create_heatmap_urls
from twinview.reporting.review import anomaly_page

MARKUP_FILENAME = "<img src=x onerror=alert(1)>.png"


def write_page(model, data, path):
    twinview.anomalies(model, data, path)
    return read_page_data(path)


def test_anomaly_page_shows_heat_maps_of_highest_scores_only(
    anomaly_model, tmp_path, monkeypatch, embedded_image_counts
):
    monkeypatch.setattr(anomaly_outputs, "MAX_HEATMAP_COUNT", 3)
    write_parts(tmp_path / "data", good_count=2, defect_count=4, seed=1)
    pages = [write_page(anomaly_model, tmp_path / "data", tmp_path / "page.html") for _ in range(2)]
    result = twinview.anomalies(anomaly_model, tmp_path / "data")
    anomalous_paths = [image["path"] for image in result["highest"] if image["is_anomalous"]]
    for page_data in pages:
        assert list_image_names(page_data, 0) == anomalous_paths[:3]
        assert all(item["overlayUrl"] for item in page_data["sections"][0]["items"])
        assert list_image_names(page_data, 1) == anomalous_paths[3:]
    assert embedded_image_counts == [6, 3]  # The second page reads the scores from the cache.


def test_anomaly_page_escapes_names_and_lists_skipped_files(anomaly_model, tmp_path):
    write_image(tmp_path / "data" / MARKUP_FILENAME, create_part(0)[0])
    (tmp_path / "data" / "<b>.png").write_bytes(b"not an image")
    assert list_image_names(write_page(anomaly_model, tmp_path / "data", tmp_path / "page.html"), 0) == [
        MARKUP_FILENAME
    ]
    page = (tmp_path / "page.html").read_text("utf-8")
    assert MARKUP_FILENAME not in page
    assert f"<li>{html.escape('<b>.png')}: " in page


def test_anomaly_page_enlarges_peak_of_large_input(anomaly_model, tmp_path, monkeypatch):
    monkeypatch.setattr(anomaly_page, "THUMBNAIL_SIZE", 32)
    page_data = write_page(anomaly_model, [create_part(5, "stain")[0]], tmp_path / "page.html")
    detail = decode_data_url(page_data["sections"][0]["items"][0]["detailUrl"])
    assert detail.shape == (32, 32, 3)
    assert (detail[..., 0] - detail[..., 1] > 100).sum() > 100  # The stain is red, and has 144 pixels.


def test_create_heatmap_urls_colors_defect_and_skips_unreadable_file(anomaly_model, tmp_path):
    pixels, center = create_part(5, "hole")
    (tmp_path / "a.png").write_bytes(b"not an image")
    write_image(tmp_path / "b.png", pixels)
    unreadable_url, url = create_heatmap_urls(load_dataset(tmp_path), anomaly_model, 96)
    assert unreadable_url == ""
    assert decode_data_url(url)[center][0] > pixels[center][0] + 50

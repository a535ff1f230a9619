from helpers.review_pages import read_page_data

import twinview
from twinview.reporting.review import cluster_page


def test_cluster_page_shows_both_ends_of_each_cluster_beyond_its_limit(
    pretrained_run_directory, labeled_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(cluster_page, "MAX_SHOWN_IMAGE_COUNT", 20)
    sizes = twinview.cluster(pretrained_run_directory, labeled_directory, tmp_path / "page.html", count=2)["sizes"]
    page_data = read_page_data(tmp_path / "page.html")
    assert len(page_data["images"]) <= 20
    for section, size in zip(page_data["sections"], sizes, strict=True):
        rows = section["clusterRows"]
        assert len(rows) == size
        assert [section["items"][position]["row"] for position in (0, -1)] == [rows[0], rows[-1]]
        assert f"{size - len(section['items'])} of them are not shown" in (tmp_path / "page.html").read_text("utf-8")

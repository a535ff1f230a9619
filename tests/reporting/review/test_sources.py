"""`pick` and its page on samples that are not loose files."""

import fsspec
import pandas as pd
import pytest
from helpers.archives import create_members, write_archive
from helpers.box_annotations import write_coco
from helpers.image_tables import list_content_hashes
from helpers.review_pages import read_page_data
from helpers.videos import write_video

import twinview
from twinview.data.factory import load_dataset

MEMBERS = create_members(*(f"{index}.png" for index in range(6)))


def create_archive(directory):
    return write_archive(directory / "data.zip", MEMBERS), {}


def create_parquet(directory):
    images = [{"bytes": content, "path": name} for name, content in MEMBERS.items()]
    pd.DataFrame({"image": images}).to_parquet(directory / "data.parquet")
    return directory / "data.parquet", {}


def create_boxes(directory):
    return directory, {"annotations": write_coco(directory)}


def create_video(directory):
    return write_video(directory / "clip.mp4", range(12)), {"fps": 5}


def create_url(directory):
    url = f"memory://{directory.name}"
    fsspec.get_mapper(url).update(MEMBERS)
    return url, {}


@pytest.mark.parametrize("create_source", [create_archive, create_parquet, create_boxes, create_video, create_url])
def test_pick_page_saves_samples_that_read_back(browser, pretrained_run_directory, tmp_path, create_source):
    data, options = create_source(tmp_path)
    paths = twinview.pick(pretrained_run_directory, data, tmp_path / "page.html", count=3, **options)["paths"]
    assert all(image["url"] for image in read_page_data(tmp_path / "page.html")["images"].values())
    browser.open_page(tmp_path / "page.html")
    browser.add_classes("first", "second")
    browser.press_keys("12x")
    saved = load_dataset(browser.save_manifest())
    source = load_dataset(data, **options)
    assert saved.classes == ["first", "second"]
    assert {*list_content_hashes(saved), *list_content_hashes(saved.excluded_images)} == set(
        list_content_hashes(source.select_subset(map(source.paths.index, paths)))
    )
    pool = load_dataset(str(saved.picked_from), annotations=saved.picked_from_annotations, fps=saved.picked_from_fps)
    assert list_content_hashes(pool) == list_content_hashes(source)

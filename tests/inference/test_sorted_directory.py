import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from helpers.predictors import create_predictor
from helpers.servers import FileHandler, run_server
from helpers.simulated_processes import run_on_ranks
from helpers.synthetic_data import create_smooth_image, write_image
from PIL import Image

import twinview
from twinview import TwinviewError
from twinview.data.factory import load_dataset
from twinview.inference.sorted_directory import SortedDirectory


def list_entries(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.glob("*/*"))


def fill_directory(path, data, labels, task="single-label", classes=("cat", "dog")):
    directory = SortedDirectory(path, create_predictor(task, classes).task, load_dataset(data))
    return directory.fill(np.arange(len(labels)), labels)


def test_predict_sort_into_inside_data_changes_no_input_and_adds_none(classifier, image_directory):
    def read_input_states():
        return {path: (path.read_bytes(), path.stat().st_ctime_ns) for path in image_directory.glob("*.png")}

    states = read_input_states()
    first = twinview.predict(classifier, image_directory, sort_into=image_directory / "sorted")
    second = twinview.predict(classifier, image_directory, sort_into=image_directory / "sorted")
    assert second["paths"] == first["paths"]
    expected_entries = sorted(map("{}/{}".format, first["labels"], first["paths"], strict=True))
    assert list_entries(image_directory / "sorted") == expected_entries
    assert load_dataset(image_directory / "sorted").classes == list(first["sorted_images"]) == classifier.classes
    assert read_input_states() == states


def test_predict_sort_into_copies_archive_members_from_resumed_parts(
    classifier, shard_pattern, image_directory, tmp_path
):
    out = f"{tmp_path}/parts/"
    twinview.predict(classifier, shard_pattern, out)
    run_on_ranks(2, lambda rank: twinview.predict(classifier, shard_pattern, out, sort_into=tmp_path / "sorted"))
    expected = twinview.predict(classifier, image_directory)
    assert len(list_entries(tmp_path / "sorted")) == 19
    for path, label in zip(expected["paths"], expected["labels"], strict=True):
        assert (tmp_path / "sorted" / label / path).read_bytes() == (image_directory / path).read_bytes()


def test_sorted_directory_saves_in_memory_images_losslessly(tmp_path):
    fill_directory(tmp_path, [create_smooth_image(0)], ["dog"])
    np.testing.assert_array_equal(Image.open(tmp_path / "dog" / "0.png"), create_smooth_image(0))


def test_sorted_directory_keeps_images_with_equal_names_apart(tmp_path):
    paths = [write_image(tmp_path / "data" / name, create_smooth_image()) for name in ("a/x.png", "b/X.png", "c/x.png")]
    fill_directory(tmp_path / "sorted", tmp_path / "data", ["cat"] * 3)
    entries = list((tmp_path / "sorted" / "cat").iterdir())
    assert sorted(entry.resolve() for entry in entries) == [path.resolve() for path in paths]
    assert len({entry.name.lower() for entry in entries}) == 3


def test_sorted_directory_gives_each_class_a_valid_directory(image_directory, tmp_path):
    classes = ["..", "a/b", "a_b", "A_B", "nul", ".x", "é" * 300, "plain name"]
    counts = fill_directory(tmp_path / "sorted", image_directory, classes, classes=classes)
    assert len({name.lower() for name in counts}) == len(list_entries(tmp_path / "sorted")) == len(classes)
    assert {"__", "_nul", "_x", "plain name"} <= counts.keys()


def test_sorted_directory_links_an_image_for_each_tag(image_directory, tmp_path):
    fill_directory(tmp_path / "sorted", image_directory, ["cat;dog", "(none)"], "multi-label")
    assert list_entries(tmp_path / "sorted") == ["(none)/001.png", "cat/000.png", "dog/000.png"]


@pytest.mark.parametrize("has_links", [True, False])
def test_sorted_directory_rerun_replaces_only_its_own_entries(image_directory, tmp_path, monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr(Path, "symlink_to", Mock(side_effect=OSError))
    directory = tmp_path / "sorted"
    fill_directory(directory, image_directory, ["cat", "cat", "cat", "dog"])
    (directory / "cat" / "001.png").rename(directory / "dog" / "001.png")  # The user corrects a prediction.
    (directory / "dog" / "002.png").write_text("the user's file")
    for _ in range(2):
        fill_directory(directory, image_directory, ["dog", "cat", "dog"])
        assert list_entries(directory) == ["dog/000.png", "dog/001.png", "dog/002.png", "dog/002_.png"]
    assert (directory / "dog" / "002.png").read_text() == "the user's file"
    assert (directory / "dog" / "000.png").is_symlink() == has_links


def test_sorted_directory_rejects_directories_with_inputs_or_other_images(image_directory, tmp_path):
    with pytest.raises(TwinviewError, match="holds images of `data`"):
        fill_directory(tmp_path, image_directory, [])
    with pytest.raises(TwinviewError, match="twinview did not put there"):
        fill_directory(shutil.copytree(image_directory, tmp_path / "other"), image_directory, [])


def test_sorted_directory_rejects_inputs_that_lead_into_it_through_a_link(tmp_path):
    fill_directory(tmp_path / "sorted", [create_smooth_image()], ["cat"])
    (tmp_path / "link").symlink_to(tmp_path / "sorted")
    with pytest.raises(TwinviewError, match="holds images of `data`"):
        fill_directory(tmp_path / "sorted", [tmp_path / "link" / "cat" / "0.png"], ["dog"])


def test_predict_sort_into_rejects_regression(image_directory, tmp_path):
    with pytest.raises(TwinviewError, match="is a regression model"):
        twinview.predict(create_predictor("regression"), image_directory, sort_into=tmp_path / "sorted")


def test_fill_names_copy_without_query_of_its_url(image_directory, tmp_path):
    with run_server(FileHandler, directory=image_directory) as server:
        fill_directory(tmp_path / "sorted", [f"{server.url}/000.png?v=2"], ["cat"])
    assert list_entries(tmp_path / "sorted") == ["cat/000.png"]

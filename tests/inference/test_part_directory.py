"""A rerun keeps exactly the parts that are still valid, and deletes nothing else unasked."""

import copy

import numpy as np
import pandas
import polars
import pyarrow.parquet
import pytest
from helpers.predictors import create_predictor
from helpers.synthetic_data import create_smooth_image, write_image

import twinview
from twinview import TwinviewError
from twinview.data.factory import load_dataset
from twinview.inference.part_directory import lock_part_directory


@pytest.fixture
def out(tmp_path):
    return f"{tmp_path}/parts/"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def assert_parts_match(out, expected):
    table = pyarrow.parquet.read_table(out).to_pydict()
    assert table["path"] == expected["paths"]
    np.testing.assert_allclose(table["embedding"], expected["embeddings"], atol=1e-5)


@pytest.mark.parametrize("read_table", [pandas.read_parquet, polars.read_parquet])
def test_part_directory_is_one_table_even_with_an_empty_part(image_directory, out, read_table):
    for index in range(4):
        (image_directory / f"00{index}.png").write_bytes(b"")
    classifier = create_predictor()
    twinview.predict(classifier, image_directory, out)
    expected = twinview.predict(classifier, image_directory)
    table = read_table(out)
    expected_columns = ["path", "label", "confidence", "unfamiliar", "p(cat)", "p(dog)", "p(fox)", "data_folder"]
    assert list(table.columns) == expected_columns
    assert (list(table["path"]), list(table["label"])) == (expected["paths"], expected["labels"])
    assert list(table["unfamiliar"]) == expected["unfamiliar"] == [None] * 15


def test_part_directory_reads_back_as_data(classifier, image_directory, out):
    twinview.predict(classifier, image_directory, out)
    dataset = load_dataset(out)
    assert dataset.get_location(0) == load_dataset(image_directory).get_location(0)
    assert dataset.labels == twinview.predict(classifier, image_directory)["labels"]


def test_part_directory_rerun_computes_nothing_and_gives_the_same_result(
    classifier, image_directory, out, computed_parts
):
    classifier = copy.deepcopy(classifier)
    classifier.ood_detector.scale /= 3  # Flags some of the images.
    first = twinview.predict(classifier, image_directory, out)
    computed_parts.clear()
    assert twinview.predict(classifier, image_directory, out) == first
    assert (computed_parts, list(first["skipped"])) == ([], ["005.png"])
    assert first["unfamiliar_images"] > 0


@pytest.mark.parametrize(("change", "expected_parts"), [("edit", [1]), ("append", [5]), ("delete", [3, 4])])
def test_part_directory_recomputes_the_parts_of_changed_images(
    classifier, image_directory, out, computed_parts, change, expected_parts
):
    twinview.embed(classifier, image_directory, out)
    computed_parts.clear()
    if change == "delete":
        (image_directory / "013.png").unlink()
    else:
        write_image(image_directory / ("005.png" if change == "edit" else "020.png"), create_smooth_image(99))
    twinview.embed(classifier, image_directory, out)
    assert [shard_index for shard_index, _ in computed_parts] == expected_parts
    assert_parts_match(out, twinview.embed(classifier, image_directory))


def test_part_directory_recomputes_a_changed_shard(classifier, shard_pattern, tmp_path, out, computed_parts):
    twinview.embed(classifier, shard_pattern, out)
    computed_parts.clear()
    (tmp_path / "shards" / "0.tar").write_bytes((tmp_path / "shards" / "2.tar").read_bytes())
    result = twinview.embed(classifier, shard_pattern, out)
    assert (computed_parts, result["skipped"]) == ([(0, 0), (0, 1)], {})
    assert_parts_match(out, twinview.embed(classifier, shard_pattern))


def test_part_directory_recomputes_changed_images_in_memory(classifier, out):
    twinview.embed(classifier, [create_smooth_image(0)], out)
    twinview.embed(classifier, [create_smooth_image(1)], out)
    assert_parts_match(out, twinview.embed(classifier, [create_smooth_image(1)]))


@pytest.mark.parametrize("change", ["weights", "layer", "image_size", "data", "part"])
def test_part_directory_deletes_other_parts_only_with_overwrite(classifier, shard_pattern, tmp_path, out, change):
    twinview.embed(classifier, shard_pattern, out)
    arguments = {"model": classifier, "data": shard_pattern} | {
        "weights": {"model": classifier.clone_with_random_weights(seed=1)},
        "layer": {"layer": "z"},
        "image_size": {"image_size": 24},
        "data": {"data": shard_pattern.replace("*", "{1..2}")},
        "part": {},
    }[change]
    if change == "part":
        path = max((tmp_path / "parts").glob("*.parquet"))
        pyarrow.parquet.write_table(pyarrow.parquet.read_table(path).slice(1), path)
    files = read_files(tmp_path / "parts")
    with pytest.raises(TwinviewError, match="overwrite=True to delete"):
        twinview.embed(**arguments, out=out)
    assert read_files(tmp_path / "parts") == files
    twinview.embed(**arguments, out=out, overwrite=True)
    assert_parts_match(out, twinview.embed(**arguments))


def test_part_directory_never_deletes_files_of_the_user(classifier, image_directory, tmp_path, out, caplog):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "notes.txt").write_text("notes")
    twinview.embed(classifier, image_directory, out, overwrite=True)
    assert "also holds notes.txt" in caplog.text
    (tmp_path / "parts" / "part-0.parquet").write_text("table")
    with pytest.raises(TwinviewError, match="not a part that twinview wrote"):
        twinview.embed(classifier, image_directory, out, overwrite=True)
    assert {b"notes", b"table"} <= set(read_files(tmp_path / "parts").values())


def test_part_directory_rejects_a_second_writer(classifier, image_directory, tmp_path, out):
    with lock_part_directory(tmp_path / "parts"), pytest.raises(TwinviewError, match="Another command is writing"):
        twinview.embed(classifier, image_directory, out)

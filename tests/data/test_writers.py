"""Manifests that twinview writes are read back as the same images."""

import ntpath
import os

import pytest
from helpers.dataset_files import create_files, list_annotations, write_manifest
from hypothesis import given
from hypothesis import strategies as st

from twinview.data.factory import load_dataset
from twinview.data.writers import describe_source, write_result_manifest
from twinview.utils.output_file import OutputFile


def write_results(output_path, images):
    write_result_manifest(OutputFile(output_path), images, ["path"], [[path] for path in images.paths])
    return output_path


@given(stem=st.text("=+-@'\" \t,;\\\na1é#", min_size=1, max_size=5))
def test_write_result_manifest_round_trips_special_characters(tmp_path_factory, stem):
    filename = f"{stem}.png"
    root = create_files(tmp_path_factory.mktemp("names"), filename)
    write_result_manifest(OutputFile(root / "out.csv"), load_dataset(root), ["path", "label"], [[filename, "=1+1"]])
    assert list_annotations(load_dataset(root / "out.csv")) == [(filename, "=1+1", None, None)]


@pytest.mark.parametrize(
    ("output_path", "expected_lines"),
    [("images/out.csv", ["path", "a.png"]), ("results/out.csv", ["path,data_folder", "a.png,../images"])],
)
def test_write_result_manifest_adds_data_directory_only_outside_root(tmp_path, output_path, expected_lines):
    images = load_dataset(create_files(tmp_path / "images", "a.png"))
    assert write_results(tmp_path / output_path, images).read_text().splitlines() == expected_lines


def test_manifest_on_another_drive_has_absolute_paths(tmp_path, monkeypatch):
    images = load_dataset(create_files(tmp_path / "images", "a.png"))
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", lambda path, start: ntpath.relpath(f"D:{path}", f"C:{start}"))
        output_path = write_results(tmp_path / "out.csv", images)
    assert images.root.as_posix() in output_path.read_text()
    assert load_dataset(output_path).get_location(0) == images.get_location(0)


def test_describe_source_passes_on_source_of_labeling_manifest(tmp_path):
    source_path = write_manifest(tmp_path / "scans.csv", ["Scan File"], [["a.png"], ["b.png"]])
    cells = describe_source(load_dataset(source_path, path_column="Scan File"), tmp_path)
    assert cells == {"picked_from": "scans.csv", "picked_from_path_column": "Scan File"}
    picked_path = write_manifest(tmp_path / "picked.csv", ["path", *cells], [["a.png", *cells.values()]])
    assert describe_source(load_dataset(picked_path), tmp_path) == cells

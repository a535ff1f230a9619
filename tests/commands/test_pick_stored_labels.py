"""`pick` carries existing labels into its manifest, and follows their images by content."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers.csv_records import read_csv_records
from helpers.label_projects import FIRST_ROUND_PATHS, create_label_project, read_estimate, write_label_manifest
from helpers.synthetic_data import create_pattern_image, write_image
from PIL import Image

import twinview

FIRST_ROUND_LABELS = {path: Path(path).parent.name for path in FIRST_ROUND_PATHS}


def pick_carried_labels(model, data_directory):
    """Return the labels that `pick` carries over, by their path relative to the parent of `data_directory`."""
    manifest_path = data_directory.parent / "picked.csv"
    twinview.pick(model, data_directory, manifest_path, count=2)
    return {record["path"]: record["label"] for record in read_csv_records(manifest_path) if record["label"]}


@pytest.fixture(scope="module")
def project_template(pretrained_run_directory, tmp_path_factory):
    return create_label_project(pretrained_run_directory, tmp_path_factory.mktemp("pick-template"))


@pytest.fixture
def project(project_template, tmp_path):
    return shutil.copytree(project_template, tmp_path / "project")


def test_model_file_stores_no_image_path(project_template):
    assert b"photos" not in (project_template / "classifier/model.safetensors").read_bytes()


def test_pick_follows_renamed_files_from_a_bare_model_file(project):
    model_path = shutil.copy(project / "classifier/model.safetensors", project / "exported.safetensors")
    (project / "flat").mkdir()
    expected = {}
    for index, path in enumerate(sorted(project.glob("photos/*/*"), reverse=True)):
        path.rename(project / f"flat/{index}.png")
        if path.relative_to(project).as_posix() in FIRST_ROUND_PATHS:
            expected[f"flat/{index}.png"] = path.parent.name
    assert pick_carried_labels(model_path, project / "flat") == expected


def test_pick_follows_a_reencoded_image(project):
    original_path = project / "photos/dots/02.png"
    Image.open(original_path).save(original_path.with_suffix(".jpg"), quality=95)
    original_path.unlink()
    expected = FIRST_ROUND_LABELS | {"photos/dots/02.jpg": "dots"}
    del expected["photos/dots/02.png"]
    assert pick_carried_labels(project / "classifier", project / "photos") == expected


def test_pick_drops_the_label_of_a_replaced_image(project, caplog):
    write_image(project / FIRST_ROUND_PATHS[0], create_pattern_image("dots", np.random.default_rng(1)))
    expected = {path: FIRST_ROUND_LABELS[path] for path in FIRST_ROUND_PATHS[1:]}
    assert pick_carried_labels(project / "classifier", project / "photos") == expected
    assert "(across 1)" in caplog.text


def test_pick_carries_the_labels_of_a_metadata_file(project, pretrained_run_directory):
    write_label_manifest(project / "photos/metadata.csv", [path.removeprefix("photos/") for path in FIRST_ROUND_PATHS])
    assert pick_carried_labels(pretrained_run_directory, project / "photos") == FIRST_ROUND_LABELS


def test_pick_carries_the_labels_of_a_teacher_through_its_student(project):
    settings = {"steps": 1, "width": 0.1, "image_size": 16, "precision": "fp32"}
    twinview.distill(project / "classifier", project / "photos", project / "student", **settings)
    assert pick_carried_labels(project / "student", project / "photos") == FIRST_ROUND_LABELS


def test_pick_passes_the_column_names_of_its_pool_to_finetune(project, pretrained_run_directory):
    paths = [path.relative_to(project).as_posix() for path in project.glob("photos/*/*")]
    rows = [f"{path},{FIRST_ROUND_LABELS.get(path, '')},pattern\n" for path in paths]
    pool_path = project / "pool.csv"
    pool_path.write_text("uri,class,category\n" + "".join(rows))
    manifest_path = project / "picked.csv"
    twinview.pick(pretrained_run_directory, pool_path, manifest_path, count=2, path_column="uri", label_column="class")
    twinview.finetune(pretrained_run_directory, manifest_path, project / "run")
    assert read_estimate(project / "run")["unlabeled"] == 9
    # Naming the same pool explicitly is the same run, and not an update.
    twinview.finetune(pretrained_run_directory, manifest_path, project / "run", unlabeled=pool_path)
    assert not (project / "run/versions").exists()

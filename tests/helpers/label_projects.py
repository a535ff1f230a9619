"""A small labeling project: images, a manifest of some of their labels, and a classifier."""

import json
from pathlib import Path

from helpers.synthetic_data import CLASS_NAMES, write_class_directories

import twinview

FIRST_ROUND_PATHS = [f"photos/{name}/{index:02}.png" for name in CLASS_NAMES for index in range(3)]
SECOND_ROUND_PATHS = ["photos/dots/03.png", "photos/dots/04.png"]


def write_label_manifest(manifest_path, paths, overrides=None):
    """Label each path with its directory's name, unless `overrides` maps it to another label."""
    labels = {path: Path(path).parent.name for path in paths} | (overrides or {})
    manifest_path.write_text("path,label\n" + "".join(f"{path},{label}\n" for path, label in labels.items()))
    return manifest_path


def create_label_project(encoder, directory):
    """Write photos/, first.csv with 9 labels, and their classifier/. Then move the project, and return its new path."""
    write_class_directories(directory / "photos", 6, seed=11)
    manifest_path = write_label_manifest(directory / "first.csv", FIRST_ROUND_PATHS)
    twinview.finetune(encoder, manifest_path, directory / "classifier")
    return directory.rename(directory.with_name(f"moved-{directory.name}"))


def count_stored_labels(model_path):
    return len(twinview.load(model_path).provenance.training_data.labels)


def read_estimate(run_directory):
    """Return the content of estimate.json, or None if the run has none."""
    path = run_directory / "estimate.json"
    return json.loads(path.read_text()) if path.exists() else None

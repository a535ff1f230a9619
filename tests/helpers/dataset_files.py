"""Directory trees and manifests for testing the readers, which list files without decoding them."""

import csv
import json

from twinview.data.factory import load_dataset


def create_files(root, *paths):
    """Create placeholder files with distinct content, and return `root`."""
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(ascii(path))
    return root


def write_manifest(path, header, rows):
    """Write a CSV or JSON Lines manifest, as the suffix of `path` indicates, and return `path`."""
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows)
        else:
            csv.writer(file).writerows([header, *rows])
    return path


def load_manifest_text(directory, text, filename="manifest.csv"):
    """Save `text` as a manifest without translating its line endings, and load it."""
    (directory / filename).write_text(text, encoding="utf-8", newline="")
    return load_dataset(directory / filename)


def load_label_column(directory, labels):
    """Load a manifest that has one row for each of `labels`."""
    rows = [(f"{index}.png", label) for index, label in enumerate(labels)]
    return load_dataset(write_manifest(directory / "labels.csv", ["path", "label"], rows))


def list_annotations(images):
    """List the path, label, split and group of each image."""
    return list(zip(images.paths, images.labels, images.splits, images.groups, strict=True))

"""Two rounds of `pick` and `finetune` that update one classifier."""

import csv
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers.csv_records import read_csv_records
from helpers.label_projects import read_estimate
from helpers.log_recording import record_log_messages
from helpers.synthetic_data import create_pattern_image, write_class_directories, write_image

import twinview
from twinview.checkpoint.run_directory import RunDirectory
from twinview.models import embedding


class Rounds(NamedTuple):
    directory: Path
    first_classifier: twinview.Encoder
    second_round_records: list[dict]
    embedded_image_counts: list[int]
    log_text: str


def fill_in_labels(manifest_path):
    """Label each unlabeled row with the name of its image's directory."""
    records = read_csv_records(manifest_path)
    with manifest_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(record | {"label": record["label"] or Path(record["path"]).parent.name} for record in records)
    return manifest_path


@pytest.fixture(scope="module")
def rounds(pretrained_run_directory, tmp_path_factory):
    """9 labels among 60 images, then one new image, then 6 more labels."""
    directory = tmp_path_factory.mktemp("rounds")
    photos_directory = write_class_directories(directory / "photos", 20, seed=3)
    run_directory = directory / "classifier"
    image_counts = []
    stream_backbone_features = embedding.stream_backbone_features

    def record_image_count(model, batches, image_count, *arguments):
        image_counts.append(image_count)
        return stream_backbone_features(model, batches, image_count, *arguments)

    with pytest.MonkeyPatch.context() as monkeypatch, record_log_messages() as log_stream:
        monkeypatch.setattr(embedding, "stream_backbone_features", record_image_count)
        monkeypatch.setenv("TWINVIEW_CACHE", str(directory / "cache"))  # Other tests embed images of the same seed.
        twinview.pick(pretrained_run_directory, photos_directory, directory / "first.csv", count=9)
        first_manifest_path = fill_in_labels(directory / "first.csv")
        first_classifier = twinview.finetune(pretrained_run_directory, first_manifest_path, run_directory)
        write_image(photos_directory / "dots/new.png", create_pattern_image("dots", np.random.default_rng(7)))
        twinview.pick(run_directory, photos_directory, directory / "second.csv", count=6)
        records = read_csv_records(directory / "second.csv")
        twinview.finetune(pretrained_run_directory, fill_in_labels(directory / "second.csv"), run_directory)
    return Rounds(directory, first_classifier, records, image_counts, log_stream.getvalue())


def test_first_round_uses_the_other_images_as_unlabeled(rounds):
    assert "9 labels of 3 classes, and 51 unlabeled images" in rounds.log_text
    assert len(rounds.first_classifier.provenance.training_data.labeled) == 9


def test_second_pick_appends_new_images_to_the_labeled_ones(rounds):
    assert [bool(record["label"]) for record in rounds.second_round_records] == [True] * 9 + [False] * 6
    assert len({record["path"] for record in rounds.second_round_records}) == 15


def test_rounds_embed_each_image_once(rounds):
    assert rounds.embedded_image_counts == [60, 1]


def test_updated_classifier_equals_one_trained_on_all_labels(rounds, pretrained_run_directory, tmp_path):
    expected = twinview.finetune(pretrained_run_directory, rounds.directory / "second.csv", tmp_path)
    updated = twinview.load(rounds.directory / "classifier")
    torch.testing.assert_close(updated.state_dict(), expected.state_dict())
    assert RunDirectory(rounds.directory / "classifier").read_metadata().image_count == 15
    assert not torch.equal(updated.head.weight, rounds.first_classifier.head.weight)


def test_update_keeps_the_previous_model(rounds):
    previous = twinview.load(rounds.directory / "classifier/model-previous.safetensors")
    torch.testing.assert_close(previous.state_dict(), rounds.first_classifier.state_dict())


def test_update_without_the_unlabeled_pool_retrains_the_probe(rounds, pretrained_run_directory, tmp_path):
    run_directory = shutil.copytree(rounds.directory / "classifier", tmp_path / "classifier")
    twinview.finetune(pretrained_run_directory, rounds.directory / "second.csv", run_directory, unlabeled="none")
    assert read_estimate(run_directory)["unlabeled"] == 0

"""Repeating `finetune` with other labels updates the classifier, and loses neither a label nor a model."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers.interruptions import SimulatedInterruption
from helpers.label_projects import (
    FIRST_ROUND_PATHS,
    SECOND_ROUND_PATHS,
    count_stored_labels,
    create_label_project,
    read_estimate,
    write_label_manifest,
)
from helpers.log_recording import record_log_messages
from helpers.processes import run_ranks
from helpers.synthetic_data import CLASS_NAMES, create_pattern_image

import twinview
from twinview import TwinviewError
from twinview.checkpoint import versioning
from twinview.checkpoint.run_directory import RunDirectory

NODE_SCRIPT = """
import os, sys
os.chdir(sys.argv[1 + int(os.environ["RANK"])])
os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", TWINVIEW_CACHE=os.path.abspath("cache"))
import twinview
twinview.finetune("encoder", "second.csv", "classifier", device="cpu")
twinview.distill("classifier", "photos", "student", encoder="compact", steps=1, width=0.1, image_size=16, device="cpu")
"""


class Update(NamedTuple):
    project: Path
    log_text: str

    @property
    def classifier_directory(self):
        return self.project / "classifier"


def count_labels_per_class(run_directory):
    return np.bincount(twinview.load(run_directory).provenance.training_data.labels.class_indices).tolist()


def list_versions(run_directory):
    return sorted(path.name for path in (run_directory / "versions").iterdir())


@pytest.fixture(scope="module")
def project_template(pretrained_run_directory, tmp_path_factory):
    return create_label_project(pretrained_run_directory, tmp_path_factory.mktemp("update-template"))


@pytest.fixture
def project(project_template, tmp_path):
    return shutil.copytree(project_template, tmp_path / "project")


@pytest.fixture(scope="module")
def merged_update(project_template, pretrained_run_directory, tmp_path_factory):
    """An update that adds 2 labels and changes 1, followed by the same call again."""
    project = shutil.copytree(project_template, tmp_path_factory.mktemp("merged") / "project")
    manifest_path = write_label_manifest(project / "second.csv", SECOND_ROUND_PATHS, {FIRST_ROUND_PATHS[0]: "dots"})
    with record_log_messages() as log_stream:
        for _ in range(2):
            twinview.finetune(pretrained_run_directory, manifest_path, project / "classifier")
    return Update(project, log_stream.getvalue())


@pytest.fixture(scope="module")
def reduced_update(merged_update, pretrained_run_directory, tmp_path_factory):
    """A further update that keeps only the first 6 labels of the first round."""
    project = shutil.copytree(merged_update.project, tmp_path_factory.mktemp("reduced") / "project")
    manifest_path = write_label_manifest(project / "third.csv", FIRST_ROUND_PATHS[:6])
    with record_log_messages() as log_stream:
        twinview.finetune(pretrained_run_directory, manifest_path, project / "classifier", remove_labels="unlisted")
    return Update(project, log_stream.getvalue())


def test_update_merges_new_labels_with_stored_ones(merged_update):
    assert count_labels_per_class(merged_update.classifier_directory) == [2, 6, 3]


def test_update_logs_every_type_of_change(merged_update, reduced_update):
    assert "Added 2 labels: dots 2." in merged_update.log_text
    assert "Changed 1 label: across -> dots 1." in merged_update.log_text
    assert "Kept 8 earlier labels" in merged_update.log_text
    assert "Removed 5 labels: dots 5." in reduced_update.log_text


def test_update_is_not_repeated_for_the_same_labels(merged_update):
    assert list_versions(merged_update.classifier_directory) == ["1"]


def test_update_removes_unlisted_labels_on_request(reduced_update):
    assert twinview.load(reduced_update.classifier_directory).classes == ["across", "down"]


def test_update_writes_its_label_changes(reduced_update):
    changes = json.loads((reduced_update.classifier_directory / "label-changes.json").read_text())
    assert {"path": FIRST_ROUND_PATHS[0], "before": "dots", "after": "across"} in changes


def test_update_keeps_numbered_versions(reduced_update, project_template):
    versions_directory = reduced_update.classifier_directory / "versions"
    original_directory = project_template / "classifier"
    assert [count_stored_labels(versions_directory / number) for number in ("1", "2")] == [9, 11]
    assert torch.equal(
        twinview.load(versions_directory / "1").head.weight, twinview.load(original_directory).head.weight
    )
    assert read_estimate(versions_directory / "1") == read_estimate(original_directory)


@pytest.fixture(scope="module")
def numeric_template(project_template, pretrained_run_directory, tmp_path_factory):
    project = shutil.copytree(project_template, tmp_path_factory.mktemp("numeric") / "project")
    labels = dict(zip(FIRST_ROUND_PATHS[:6], "111222", strict=True))
    manifest_path = write_label_manifest(project / "numeric.csv", [], labels)
    twinview.finetune(pretrained_run_directory, manifest_path, project / "numeric")
    return project


@pytest.fixture
def update_numeric_classifier(numeric_template, pretrained_run_directory, tmp_path):
    """A function that updates a classifier of the classes "1" and "2" with labels by path."""
    project = shutil.copytree(numeric_template, tmp_path / "project")

    def update_classifier(labels):
        manifest_path = write_label_manifest(project / "new.csv", [], labels)
        return twinview.finetune(pretrained_run_directory, manifest_path, project / "numeric")

    return update_classifier


def test_update_adds_a_single_new_class(update_numeric_classifier):
    assert update_numeric_classifier({FIRST_ROUND_PATHS[6]: "10"}).classes == ["1", "2", "10"]


def test_update_parses_labels_like_the_existing_classes(update_numeric_classifier):
    classifier = update_numeric_classifier({"photos/across/03.png": "1.0", "photos/dots/03.png": "-1"})
    assert classifier.classes == ["1", "2"]
    assert count_labels_per_class(classifier.provenance.run_directory) == [4, 3]


@pytest.mark.parametrize("label", ["1 2", "2?"])
def test_update_rejects_an_ambiguous_label(update_numeric_classifier, label):
    with pytest.raises(TwinviewError, match="several labels"):
        update_numeric_classifier({"photos/across/04.png": "1", "photos/down/04.png": label})


def test_evaluate_parses_labels_like_the_classes_of_the_classifier(numeric_template):
    labels = {"photos/across/05.png": "1.0", "photos/down/05.png": "2.0"}
    manifest_path = write_label_manifest(numeric_template / "test.csv", [], labels)
    assert twinview.evaluate(numeric_template / "numeric", manifest_path)["classes"] == ["1", "2"]


@pytest.mark.parametrize("marker_column", ["cluster", "unfamiliar"])
def test_update_does_not_replace_ground_truth_with_inferred_labels(project, pretrained_run_directory, marker_column):
    rows = [f"{path},dots,1\n" for path in FIRST_ROUND_PATHS + SECOND_ROUND_PATHS]
    (project / "inferred.csv").write_text(f"path,label,{marker_column}\n" + "".join(rows))
    for _ in range(2):
        twinview.finetune(pretrained_run_directory, project / "inferred.csv", project / "classifier")
    assert count_labels_per_class(project / "classifier") == [3, 5, 3]
    assert read_estimate(project / "classifier")["held_out_labels"] == 9
    assert list_versions(project / "classifier") == ["1"]


@pytest.fixture
def update_after_moving_a_class(project, pretrained_run_directory):
    """A function that adds 2 labels, after the images of 3 stored labels were moved to elsewhere/."""
    manifest_path = write_label_manifest(project / "second.csv", SECOND_ROUND_PATHS)
    (project / "photos/down").rename(project / "elsewhere")
    return lambda **options: twinview.finetune(
        pretrained_run_directory, manifest_path, project / "classifier", **options
    )


def test_update_rejects_labels_of_missing_images(update_after_moving_a_class):
    with pytest.raises(TwinviewError, match=r"3 labels whose images .* \(down 3\)"):
        update_after_moving_a_class()


def test_update_finds_moved_images_in_the_unlabeled_pool(update_after_moving_a_class, project):
    update_after_moving_a_class(unlabeled=project / "elsewhere")
    assert count_labels_per_class(project / "classifier") == [3, 5, 3]


def test_update_removes_only_the_labels_of_missing_images_on_request(update_after_moving_a_class, project):
    (project / "elsewhere/00.png").unlink()
    update_after_moving_a_class(unlabeled=project / "elsewhere", remove_labels="missing")
    assert count_labels_per_class(project / "classifier") == [3, 5, 2]


def test_update_finds_stored_images_in_a_renamed_directory(project, pretrained_run_directory):
    (project / "photos").rename(project / "pictures")
    manifest_path = write_label_manifest(project / "second.csv", ["pictures/dots/03.png"])
    twinview.finetune(pretrained_run_directory, manifest_path, project / "classifier")
    assert count_stored_labels(project / "classifier") == 10


def test_update_merges_in_memory_images_with_stored_files(project, pretrained_run_directory):
    samples = [(create_pattern_image(name, np.random.default_rng(5)), name) for name in CLASS_NAMES]
    twinview.finetune(pretrained_run_directory, samples, project / "classifier")
    assert count_stored_labels(project / "classifier") == 12


def test_update_rejects_an_unrelated_task(project, pretrained_run_directory):
    labels = dict(zip(SECOND_ROUND_PATHS, ("cat", "dog"), strict=True))
    manifest_path = write_label_manifest(project / "other.csv", [], labels)
    with pytest.raises(TwinviewError, match="none of its classes or images"):
        twinview.finetune(pretrained_run_directory, manifest_path, project / "classifier")


def create_adapted_encoder(run_directory, seed):
    """Give the backbone of a run an adapter that depends on `seed`."""
    encoder = twinview.load(run_directory)
    adapted = encoder.clone_with_random_weights(replace(encoder.spec, has_adapter=True), seed)
    adapted.backbone.load_state_dict(encoder.backbone.state_dict())
    features = torch.randn(20, adapted.backbone_dim, generator=torch.Generator().manual_seed(seed))
    adapted.adapter.init_buffers(features, seed=0)
    return adapted


def test_update_rejects_a_source_that_gained_an_adapter(project, pretrained_run_directory):
    source = create_adapted_encoder(pretrained_run_directory, seed=0)
    with pytest.raises(TwinviewError, match="weights"):
        twinview.finetune(source, project / "first.csv", project / "classifier")


def test_update_rejects_a_source_with_another_adapter(project, pretrained_run_directory):
    first_source, second_source = (create_adapted_encoder(pretrained_run_directory, seed) for seed in range(2))
    twinview.finetune(first_source, project / "first.csv", project / "adapted")
    with pytest.raises(TwinviewError, match="weights"):
        twinview.finetune(second_source, project / "first.csv", project / "adapted")


# Calls 1 to 6 archive the old version, call 7 links model-previous, and the later ones install the new files.
@pytest.mark.parametrize(("interrupted_call", "expected_label_count"), [(3, 9), (7, 9), (8, 9), (10, 11)])
def test_interrupted_update_leaves_a_model_and_completes_when_repeated(
    project, pretrained_run_directory, monkeypatch, interrupted_call, expected_label_count
):
    run_directory = project / "classifier"
    manifest_path = write_label_manifest(project / "second.csv", SECOND_ROUND_PATHS)
    link_or_copy = versioning.link_or_copy
    call_count = 0

    def link_until_interrupted(*paths):
        nonlocal call_count
        call_count += 1
        if call_count == interrupted_call:
            raise SimulatedInterruption
        link_or_copy(*paths)

    with monkeypatch.context() as patch, pytest.raises(SimulatedInterruption):
        patch.setattr(versioning, "link_or_copy", link_until_interrupted)
        twinview.finetune(pretrained_run_directory, manifest_path, run_directory)
    assert count_stored_labels(run_directory) == expected_label_count

    twinview.finetune(pretrained_run_directory, manifest_path, run_directory)
    assert count_stored_labels(run_directory) == RunDirectory(run_directory).read_metadata().image_count == 11
    assert [count_stored_labels(path) for path in (run_directory / "versions").iterdir()] == [9]
    assert count_stored_labels(run_directory / "model-previous.safetensors") == 9


def test_update_and_distill_run_on_nodes_without_a_shared_disk(project, pretrained_run_directory, tmp_path):
    write_label_manifest(project / "second.csv", FIRST_ROUND_PATHS + SECOND_ROUND_PATHS)
    worker_directory = shutil.copytree(project, tmp_path / "worker", ignore=shutil.ignore_patterns("classifier"))
    shutil.copytree(pretrained_run_directory, project / "encoder")
    (tmp_path / "node.py").write_text(NODE_SCRIPT)
    command = [tmp_path / "node.py", project, worker_directory]
    run_ranks(*command)
    assert count_stored_labels(project / "student") == 11
    assert sorted(path.name for path in worker_directory.iterdir() if path.is_dir()) == ["cache", "photos"]

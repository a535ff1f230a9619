"""An accuracy is reported only from labels that are independent of the model's features."""

import shutil

import pytest
from helpers.label_projects import read_estimate
from helpers.synthetic_data import create_smooth_image, write_class_directories, write_image

import twinview
from twinview import TwinviewError
from twinview.checkpoint.run_directory import RunDirectory
from twinview.data.factory import load_dataset
from twinview.reporting.report_data import compute_report_data


def finetune_and_read_estimate(model, data, run_directory, **settings):
    twinview.finetune(model, data, run_directory, **settings)
    return read_estimate(run_directory)


def test_estimate_includes_labels_that_trained_only_a_head(pretrained_run_directory, tmp_path):
    data_directory = write_class_directories(tmp_path / "data", 4, seed=21)
    twinview.finetune(pretrained_run_directory, data_directory, tmp_path / "frozen")
    assert finetune_and_read_estimate(tmp_path / "frozen", data_directory, tmp_path / "run")["held_out_labels"] == 12


@pytest.fixture(scope="module")
def retrained_directory(pretrained_run_directory, tmp_path_factory):
    """Contains data/, tuned/ whose backbone was trained on its labels, and retrained/, a probe on tuned/."""
    directory = tmp_path_factory.mktemp("retrained")
    data_directory = write_class_directories(directory / "data", 4, seed=21)
    twinview.finetune(pretrained_run_directory, data_directory, directory / "tuned", steps=1)
    twinview.finetune(directory / "tuned", data_directory, directory / "retrained")
    return directory


def test_estimate_excludes_labels_that_trained_the_backbone(retrained_directory):
    assert read_estimate(retrained_directory / "retrained") is None


def test_estimate_uses_only_new_labels_in_a_later_generation(retrained_directory, tmp_path):
    data_directory = write_class_directories(tmp_path / "data", 3, seed=22)
    for path in retrained_directory.glob("data/*/*"):
        shutil.copy(path, data_directory / path.parent.name / f"old-{path.name}")
    estimate = finetune_and_read_estimate(retrained_directory / "retrained", data_directory, tmp_path / "run")
    assert estimate["held_out_labels"] == 9


@pytest.fixture(scope="module")
def cluster_project(pretrained_run_directory, tmp_path_factory):
    """Contains 24 images in photos/, clusters.csv with 18 labels from cluster names, and their classifier/."""
    directory = tmp_path_factory.mktemp("clusters")
    photos_directory = write_class_directories(directory / "photos", 8, seed=23)
    rows = [f"{path},{path.parent.name},{path.parent.name}\n" for path in sorted(photos_directory.glob("*/0[0-5].png"))]
    (directory / "clusters.csv").write_text("path,label,cluster\n" + "".join(rows))
    twinview.finetune(pretrained_run_directory, directory / "clusters.csv", directory / "classifier")
    return directory


def test_cluster_labels_give_no_estimate(cluster_project):
    assert read_estimate(cluster_project / "classifier") is None


def test_cluster_labels_give_no_test_score(cluster_project, pretrained_run_directory, tmp_path):
    twinview.finetune(pretrained_run_directory, cluster_project / "clusters.csv", tmp_path, labels="100%")
    assert not (tmp_path / "scores.json").exists()


def test_evaluate_rejects_cluster_labels(cluster_project, pretrained_run_directory):
    with pytest.raises(TwinviewError, match="18 labels inferred from cluster names"):
        twinview.evaluate(pretrained_run_directory, cluster_project / "clusters.csv")


def test_cluster_labels_stay_excluded_in_the_next_round(cluster_project, pretrained_run_directory, tmp_path):
    manifest_path = cluster_project / "second.csv"
    twinview.pick(cluster_project / "classifier", cluster_project / "photos", manifest_path, count=6)
    header, *lines = manifest_path.read_text().splitlines()
    labeled_lines = [line.replace(",,", f",{line.split('/')[1]},", 1) for line in lines]
    manifest_path.write_text("\n".join([header, *labeled_lines]))
    estimate = finetune_and_read_estimate(pretrained_run_directory, manifest_path, tmp_path)
    assert estimate["labels"] == 24
    assert estimate["held_out_labels"] == 6


def test_predicted_labels_give_no_estimate(pretrained_run_directory, labeled_directory, tmp_path):
    assert finetune_and_read_estimate(pretrained_run_directory, labeled_directory / "train", tmp_path / "teacher")
    twinview.predict(tmp_path / "teacher", labeled_directory / "test", tmp_path / "predictions.csv")
    assert finetune_and_read_estimate(pretrained_run_directory, tmp_path / "predictions.csv", tmp_path / "run") is None


@pytest.mark.parametrize("marker_column", ["cluster", "unfamiliar"])
def test_report_measures_no_accuracy_on_inferred_labels(
    pretrained_run_directory, labeled_directory, tmp_path, marker_column
):
    rows = [f"{path},{path.parent.name},1\n" for path in sorted(labeled_directory.glob("train/*/0[0-4].png"))]
    (tmp_path / "labels.csv").write_text(f"path,label,{marker_column}\n" + "".join(rows))
    encoder = twinview.load(pretrained_run_directory)
    metadata = RunDirectory(pretrained_run_directory).read_metadata()
    assert compute_report_data(encoder, metadata, load_dataset(tmp_path / "labels.csv"), None, 15).evaluation is None


def test_distill_holds_out_duplicates_together(pretrained_run_directory, tmp_path):
    for seed in range(40):
        write_image(tmp_path / f"data/{seed}.png", create_smooth_image(seed))
        write_image(tmp_path / f"data/{seed}.jpg", create_smooth_image(seed), quality=95)
    settings = {"steps": 1, "width": 0.1, "image_size": 16, "precision": "fp32"}
    twinview.distill(pretrained_run_directory, tmp_path / "data", tmp_path / "student", **settings)
    train_paths = RunDirectory(tmp_path / "student").read_manifest().paths
    assert len(train_paths) == 76
    assert len({path.split(".")[0] for path in train_paths}) == 38

"""`pick`, `finetune`, `predict` and `evaluate` with an anomaly model and with a decision threshold."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from helpers.csv_records import read_csv_records
from helpers.defects import adapt_with_detector, write_parts
from helpers.label_projects import read_estimate, write_label_manifest

import twinview
from twinview.errors import TwinviewError
from twinview.methods.finetuning.method import FinetuningMethod
from twinview.reporting.heatmaps import HEATMAP_LEGEND

THRESHOLD_OPTIONS = {"positive_class": "defect", "target_recall": 0.9}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A directory with pool/, test/, the adapted run/, picked labels.csv, and classifier/ with a threshold."""
    directory = tmp_path_factory.mktemp("inspection")
    write_parts(directory / "pool", is_labeled=True)
    write_parts(directory / "test", good_count=16, defect_count=4, seed=1, is_labeled=True)
    encoder = adapt_with_detector(directory / "pool", directory)
    paths = [f"pool/{path}" for path in twinview.pick(encoder, directory / "pool", count=14)["paths"]]
    manifest_path = write_label_manifest(directory / "labels.csv", paths)
    twinview.finetune(encoder, manifest_path, directory / "classifier", **THRESHOLD_OPTIONS)
    return directory


def finetune_project(project, output_directory, **options):
    return twinview.finetune(project / "run", project / "labels.csv", output_directory, **options)


def test_pick_selects_rare_defects(project):
    assert (project / "labels.csv").read_text().count(",defect\n") >= 5


def test_pick_with_a_classifier_selects_new_images(project):
    paths = twinview.pick(project / "classifier", project / "pool", count=10)["paths"]
    assert len(paths) == 10
    assert not any(path in (project / "labels.csv").read_text() for path in paths)


def test_finetune_stores_the_threshold_and_keeps_the_detector(project):
    classifier = twinview.load(project / "classifier")
    estimate = read_estimate(project / "classifier")["decision_threshold"]
    assert classifier.anomaly_detector is not None
    assert classifier.spec.decision_threshold.probability == estimate["probability"]
    assert not estimate["is_supported"]


def test_finetune_update_keeps_the_recall_target_until_it_is_changed(project, tmp_path, caplog):
    run_directory = shutil.copytree(project / "classifier", tmp_path / "classifier")
    finetune_project(project, run_directory)
    assert not (run_directory / "versions").exists()

    manifest_path = write_label_manifest(tmp_path / "more.csv", [project / "test/defect/defect_016.png"])
    with caplog.at_level(logging.WARNING):
        classifier = twinview.finetune(project / "run", manifest_path, run_directory, unlabeled=project / "pool")
    assert classifier.spec.decision_threshold.target_recall == 0.9
    assert "too few to support" in caplog.text

    twinview.finetune(project / "run", manifest_path, run_directory, unlabeled=project / "pool", target_recall=0.5)
    assert twinview.load(run_directory).spec.decision_threshold.target_recall == 0.5


def test_finetune_resume_keeps_the_threshold_of_a_trained_backbone(project, tmp_path, monkeypatch, caplog):
    options = {"steps": 2, "checkpoint_every": 0}
    expected = finetune_project(project, tmp_path / "expected", **options, **THRESHOLD_OPTIONS)
    assert expected.anomaly_detector is None
    assert "does not use the anomaly model" in caplog.text

    def interrupt_training(method, session):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FinetuningMethod, "on_train_end", interrupt_training)
        finetune_project(project, tmp_path / "resumed", **options, **THRESHOLD_OPTIONS)
    resumed = finetune_project(project, tmp_path / "resumed", **options)
    assert resumed.spec.decision_threshold == expected.spec.decision_threshold is not None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_recall": 0.9}, "applies to one class"),
        ({"positive_class": "crack"}, "one of: defect, good"),
        ({"positive_class": "defect", "target_recall": 95}, "less than or equal to 1"),
        ({"positive_class": "defect", "scratch": True}, "no out-of-fold predictions"),
    ],
)
def test_finetune_rejects_an_invalid_recall_target(project, tmp_path, options, message):
    with pytest.raises(TwinviewError, match=message):
        finetune_project(project, tmp_path / "classifier", **options)


def test_finetune_rejects_a_recall_target_without_held_out_labels(project, tmp_path):
    paths = [project / "pool/good/good_000.png", project / "pool/defect/defect_054.png"]
    manifest_path = write_label_manifest(tmp_path / "labels.csv", paths)
    with pytest.raises(TwinviewError, match="too few to hold any out"):
        twinview.finetune(project / "run", manifest_path, tmp_path / "classifier", **THRESHOLD_OPTIONS)


def test_finetune_with_one_class_names_the_anomalies_command(project, tmp_path):
    manifest_path = write_label_manifest(tmp_path / "labels.csv", sorted((project / "pool/good").iterdir()))
    with pytest.raises(TwinviewError, match="twinview anomalies"):
        twinview.finetune(project / "run", manifest_path, tmp_path / "classifier")


def test_predict_and_evaluate_apply_the_threshold(project, tmp_path):
    classifier = twinview.load(project / "classifier")
    classifier.spec = replace(
        classifier.spec, decision_threshold=replace(classifier.spec.decision_threshold, probability=0)
    )
    twinview.predict(classifier, project / "test", tmp_path / "predictions.csv")
    for row in read_csv_records(tmp_path / "predictions.csv"):
        assert row["label"] == "defect"
        assert float(row["confidence"]) == pytest.approx(float(row["p(defect)"]))
    result = twinview.evaluate(classifier, project / "test")
    assert result["confusion"] == [[4, 0], [16, 0]]
    assert result["detection"]["stored_threshold"]["false_positive_rate"] == 100


def test_evaluate_reports_detection_scores_and_heat_maps(project, tmp_path):
    result = twinview.evaluate(project / "classifier", project / "test", out=tmp_path / "page.html")
    assert result["detection"]["auroc"] == pytest.approx(100)
    assert result["detection"]["false_positive_rate_at_target_recall"] == 0
    assert result["detection"]["precision_recall_curve"]["recall"] == [25, 50, 75, 100]
    page = Path(result["out"]).read_text()
    assert "Precision-recall curve of defect" in page
    assert "defect_016.png" in page
    assert HEATMAP_LEGEND.partition("'")[0] in page


def test_evaluate_trains_an_sgd_probe_on_an_encoder_with_a_detector(project):
    result = twinview.evaluate(project / "run", project / "pool", probe="sgd", probe_epochs=1, baseline="none")
    assert result["verdict"]

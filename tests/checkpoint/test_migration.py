"""Files that earlier releases saved still load, give the same outputs, and resume. formats/save.py wrote them."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.exports import assert_timm_export_matches
from helpers.safetensors_files import read_safetensors
from helpers.synthetic_data import create_custom_encoder

import twinview
from twinview import TwinviewError
from twinview.checkpoint import migration
from twinview.checkpoint.run_directory import RunDirectory
from twinview.checkpoint.serialization import save_encoder

ARCHIVE_DIRECTORY = Path(__file__).parents[1] / "formats"
FORMAT_VERSIONS = sorted(int(path.name.removesuffix(".tar.xz")) for path in ARCHIVE_DIRECTORY.glob("*.tar.xz"))

# Format 1 had no adapted encoders, updates, students or custom encoders.
since_format_3 = pytest.mark.parametrize("format_version", FORMAT_VERSIONS[1:])
since_format_5 = pytest.mark.parametrize("format_version", [version for version in FORMAT_VERSIONS if version >= 5])
since_format_6 = pytest.mark.parametrize("format_version", [version for version in FORMAT_VERSIONS if version >= 6])
current_format = pytest.mark.parametrize("format_version", [migration.FORMAT_VERSION])


def assert_same_safetensors(actual_path, expected_path):
    actual_tensors, actual_metadata = read_safetensors(actual_path)
    expected_tensors, expected_metadata = read_safetensors(expected_path)
    assert actual_metadata == expected_metadata
    torch.testing.assert_close(actual_tensors, expected_tensors, atol=0, rtol=0)


@pytest.fixture(scope="module")
def extracted_archives(tmp_path_factory):
    directory = tmp_path_factory.mktemp("archives")
    for version in FORMAT_VERSIONS:
        with tarfile.open(ARCHIVE_DIRECTORY / f"{version}.tar.xz") as archive:
            archive.extractall(directory / str(version), filter="data")
    return directory


@pytest.fixture(params=FORMAT_VERSIONS)
def format_version(request):
    return request.param


@pytest.fixture
def archive_directory(format_version, extracted_archives, tmp_path, monkeypatch):
    """A modifiable copy of an archive, which is the working directory."""
    directory = shutil.copytree(extracted_archives / str(format_version), tmp_path / "archive")
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture
def settings(archive_directory):
    """The keywords with which each run was created, by run name."""
    return json.loads((archive_directory / "calls.json").read_text())


@pytest.fixture
def expected(archive_directory):
    """The outputs that the release computed."""
    with np.load(archive_directory / "expected.npz") as arrays:
        return dict(arrays)


@pytest.mark.parametrize("model", ["encoder", "encoder/model.safetensors"])
@pytest.mark.parametrize("layer", ["h", "z"])
def test_load_reproduces_saved_embeddings(expected, model, layer):
    np.testing.assert_allclose(twinview.load(model).embed("images", layer), expected[layer], atol=1e-4)


def test_pretrain_returns_saved_encoder(settings, expected):
    model = twinview.pretrain("images", "encoder", **settings["encoder"])
    np.testing.assert_allclose(model.embed("images"), expected["h"], atol=1e-4)


def test_pretrain_initializes_from_saved_encoder(archive_directory):
    twinview.pretrain("images", "continued", init="encoder", steps=1, report=False)
    initial_weights = twinview.load("continued/start.safetensors").backbone.state_dict()
    torch.testing.assert_close(initial_weights, twinview.load("encoder").backbone.state_dict(), atol=0, rtol=0)


def test_report_describes_saved_run(archive_directory, format_version):
    result = twinview.report("encoder", data="images")
    expected_names = ["at-chance"] if format_version == 1 else ["healthy", "improving"]
    assert [finding["name"] for finding in result["findings"]] == expected_names
    assert "<html" in Path(result["out"]).read_text(encoding="utf-8")


def test_evaluate_recognizes_saved_training_images(archive_directory):
    assert twinview.evaluate("encoder", "images/train")["test_images_seen_in_pretraining"] == 6


def test_export_accepts_saved_encoder(archive_directory):
    twinview.export("encoder", "exported")
    assert_timm_export_matches(twinview.load("encoder"), "exported")


def test_finetune_returns_saved_classifier(settings, expected):
    twinview.finetune("encoder", "images", "classifier", **settings["classifier"])
    probabilities = twinview.predict("classifier", "images")["probabilities"]
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-4)


def test_load_uses_checkpoint_of_killed_run(expected):
    np.testing.assert_allclose(twinview.load("killed").embed("images"), expected["killed"], atol=1e-4)


def test_pretrain_resumes_killed_run(settings, expected, caplog):
    model = twinview.pretrain("images", "killed", **settings["killed"], device="cpu")
    assert "at step 6" in caplog.text
    np.testing.assert_allclose(model.embed("images"), expected["unbroken"], atol=0.02)


def test_study_trains_only_missing_run(settings):
    saved_rows = json.loads(Path("study/results.json").read_text())["rows"]
    finished_model_path = Path("study/runs/00-seed0/model.safetensors")
    saved_weights = finished_model_path.read_bytes()
    shutil.rmtree("study/runs/06-seed0")
    rows = twinview.study("head", "images", "study", **settings["study"], device="cpu")["rows"]
    saved_uniformities = [row["uniformity"] for row in saved_rows[:6]]
    assert [row["uniformity"] for row in rows[:6]] == pytest.approx(saved_uniformities, abs=0.05)
    assert rows[6]["steps"] == saved_rows[6]["steps"]
    assert finished_model_path.read_bytes() == saved_weights


@since_format_3
def test_load_reproduces_adapted_embeddings(expected):
    np.testing.assert_allclose(twinview.load("adapted").embed("images"), expected["adapted_h"], atol=1e-3)


@since_format_6
def test_predict_returns_saved_tags_and_values(expected):
    probabilities = twinview.predict("multi-label", "images")["probabilities"]
    np.testing.assert_allclose(probabilities, expected["tag_probabilities"], atol=1e-3)
    prediction = twinview.predict("regression", "images")
    for name in ("values", "lower", "upper"):
        np.testing.assert_allclose(prediction[name], expected[name], atol=1e-3)


@since_format_6
def test_pretrain_extends_saved_run_with_momentum_encoder(settings, expected):
    np.testing.assert_allclose(twinview.load("dino").embed("images"), expected["dino_h"], atol=1e-3)
    twinview.pretrain("images", "dino", **settings["dino"] | {"steps": 6}, extend=True, device="cpu")
    assert [record["step"] for record in RunDirectory(Path("dino")).read_metrics()] == [1, 2, 3, 4, 5, 6]


@since_format_5
def test_adapt_returns_saved_anomaly_model(settings, expected):
    model = twinview.adapt("images", "patches", **settings["patches"], device="cpu")
    np.testing.assert_allclose(model.embed("images"), expected["patches_h"], atol=1e-2)
    assert model.anomaly_detector.get_threshold(0.01) == pytest.approx(expected["patches_threshold"])


@since_format_3
def test_adapt_returns_saved_encoder(settings, expected):
    model = twinview.adapt("images", "adapted", **settings["adapted"], device="cpu")
    np.testing.assert_allclose(model.embed("images"), expected["adapted_h"], atol=1e-3)


@since_format_3
@pytest.mark.parametrize("name", ["updated", "student"])
def test_predict_reproduces_saved_probabilities_and_ood_flags(expected, name):
    assert expected[f"{name}_noise_unfamiliar"].any()
    assert not expected[f"{name}_images_unfamiliar"].all()
    for data in ("images", "noise"):
        prediction = twinview.predict(name, data, device="cpu")
        np.testing.assert_allclose(prediction["probabilities"], expected[f"{name}_{data}_probabilities"], atol=1e-3)
        assert prediction["unfamiliar"] == expected[f"{name}_{data}_unfamiliar"].tolist()


@since_format_3
def test_load_reads_previous_model_of_updated_classifier(archive_directory):
    assert twinview.load("updated/model-previous.safetensors").classes == twinview.load("updated").classes


@since_format_3
def test_distill_recognizes_saved_teacher_digest(settings):
    saved_weights = Path("student/model.safetensors").read_bytes()
    twinview.distill("updated", "images", "student", **settings["student"], device="cpu")
    assert Path("student/model.safetensors").read_bytes() == saved_weights


@since_format_3
def test_load_reproduces_custom_encoder_embeddings(expected):
    model = twinview.load("custom", encoder=create_custom_encoder())
    np.testing.assert_allclose(model.embed("images"), expected["custom_h"], atol=1e-4)


@since_format_3
def test_pretrain_recognizes_saved_custom_encoder_fingerprint(settings, expected):
    model = twinview.pretrain("images", "custom", encoder=create_custom_encoder(), **settings["custom"], device="cpu")
    np.testing.assert_allclose(model.embed("images"), expected["custom_h"], atol=1e-4)


@since_format_3
def test_finetune_updates_saved_classifier(archive_directory):
    previous_weights = Path("updated/model-previous.safetensors").read_bytes()
    Path("more.csv").write_text("path,label\nimages/train/dots/7.png,dots\n")
    model = twinview.finetune("adapted", "more.csv", "updated", unlabeled="images/train")
    assert len(model.provenance.training_data.labels) == 19
    assert Path("updated/versions/1/model.safetensors").read_bytes() == previous_weights
    assert len(twinview.load("updated/versions/2").provenance.training_data.labels) == 18


@since_format_3
def test_read_estimate_discards_estimate_before_format_4(archive_directory, format_version):
    run = RunDirectory(archive_directory / "updated")
    assert run.estimate_path.exists()
    assert (run.read_estimate() is None) == (format_version < 4)


def test_run_metadata_retains_behavior_of_initial_format(archive_directory, format_version):
    run = RunDirectory(archive_directory / "classifier")
    run.write_metadata(run.read_metadata())
    metadata = run.read_metadata()
    assert metadata.supports_label_updates == (format_version > 1)
    assert metadata.uses_balanced_loss == (format_version >= 4)


@current_format
@pytest.mark.parametrize("name", ["encoder", "classifier", "adapted", "updated", "student", "custom"])
def test_write_metadata_reproduces_saved_file(archive_directory, name):
    run = RunDirectory(archive_directory / name)
    saved_content = json.loads(run.metadata_path.read_text())
    run.write_metadata(run.read_metadata())
    assert json.loads(run.metadata_path.read_text()) == saved_content


@current_format
@pytest.mark.parametrize("name", ["encoder", "updated", "student"])
def test_save_encoder_reproduces_saved_file(archive_directory, name):
    save_encoder(twinview.load(name), archive_directory / "copy.safetensors")
    assert_same_safetensors("copy.safetensors", f"{name}/model.safetensors")


@pytest.mark.parametrize("version", [migration.FORMAT_VERSION + 1, str(migration.FORMAT_VERSION + 1)])
def test_check_format_version_rejects_newer_format(version):
    with pytest.raises(TwinviewError, match="Upgrade twinview"):
        migration.check_format_version(version, Path("run.json"))


@pytest.mark.parametrize("version", [None, "four", 1.5])
def test_check_format_version_rejects_non_integer(version):
    with pytest.raises(TwinviewError, match="expected an integer"):
        migration.check_format_version(version, Path("run.json"))

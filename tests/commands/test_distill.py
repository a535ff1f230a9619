import json
import shutil
from contextlib import redirect_stdout
from io import StringIO

import numpy as np
import pytest
import torch
from helpers.exports import run_usage_code
from helpers.interruptions import interrupt_training
from helpers.local_timm_models import write_local_timm_model
from helpers.processes import run_ranks
from helpers.synthetic_data import write_class_directories
from torch import nn

import twinview
from twinview import TwinviewError
from twinview.checkpoint.run_directory import RunDirectory
from twinview.cli import main
from twinview.data.statistics import DatasetStatistics
from twinview.models import embedding, pretrained
from twinview.training import profiling

STUDENT_SETTINGS = {
    "encoder": "compact",
    "steps": 80,
    "width": 0.5,
    "image_size": 16,
    "batch_size": 32,
    "precision": "fp32",
}
STUDENT_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in STUDENT_SETTINGS.items()]


def create_custom_student():
    return nn.Sequential(nn.Conv2d(3, 24, 5, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1))


@pytest.fixture(scope="module")
def unlabeled_directory(tmp_path_factory):
    """210 images of the same three classes as `labeled_directory`."""
    return write_class_directories(tmp_path_factory.mktemp("unlabeled"), 70, seed=5)


@pytest.fixture(scope="module")
def classifier_run(pretrained_run_directory, labeled_directory, tmp_path_factory):
    """A classifier that was trained on 24 labels."""
    run_directory = tmp_path_factory.mktemp("classifier")
    twinview.finetune(pretrained_run_directory, labeled_directory, run_directory, labels=8)
    return run_directory


@pytest.fixture(scope="module")
def encoder_student(pretrained_run_directory, unlabeled_directory, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("encoder-student")
    return twinview.distill(pretrained_run_directory, unlabeled_directory, run_directory, **STUDENT_SETTINGS)


@pytest.fixture(scope="module")
def encoder_student_run(encoder_student):
    return encoder_student.provenance.run_directory


@pytest.fixture(scope="module")
def finetuned_student(encoder_student_run, labeled_directory, tmp_path_factory):
    return twinview.finetune(encoder_student_run, labeled_directory, tmp_path_factory.mktemp("finetuned"), steps=2)


@pytest.fixture(scope="module")
def cli_distillation(classifier_run, unlabeled_directory, tmp_path_factory):
    """The run directory of the classifier's student, and the command's output."""
    run_directory = tmp_path_factory.mktemp("classifier-student")
    with redirect_stdout(StringIO()) as output:
        main(["distill", str(classifier_run), str(unlabeled_directory), "--out", str(run_directory), *STUDENT_FLAGS])
    return run_directory, output.getvalue()


@pytest.fixture(scope="module")
def classifier_student_run(cli_distillation):
    run_directory, _ = cli_distillation
    return run_directory


@pytest.fixture(scope="module")
def interrupted_run(pretrained_run_directory, unlabeled_directory, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("interrupted")
    with interrupt_training(step=10):
        twinview.distill(
            pretrained_run_directory, unlabeled_directory, run_directory, checkpoint_every=1e-9, **STUDENT_SETTINGS
        )
    return run_directory


def test_distill_approximates_teacher_embeddings(encoder_student_run, pretrained_run_directory, labeled_directory):
    student_embeddings = twinview.load(encoder_student_run).embed(labeled_directory / "test")
    teacher_embeddings = twinview.load(pretrained_run_directory).embed(labeled_directory / "test")
    teacher_variance = np.square(teacher_embeddings - teacher_embeddings.mean(axis=0)).sum()
    assert np.square(student_embeddings - teacher_embeddings).sum() < 0.5 * teacher_variance


def test_distill_preserves_linear_accuracy(encoder_student_run, labeled_directory):
    assert twinview.evaluate(encoder_student_run, labeled_directory)["models"][0]["linear"]["top1"] > 80


def test_distill_omits_rotations_that_change_teacher_embeddings(encoder_student_run):
    # The images have no canonical orientation, but a rotation swaps horizontal and vertical stripes.
    assert RunDirectory(encoder_student_run).read_metadata().recipe.turn == 0


def test_distill_holds_out_five_percent(classifier_student_run):
    assert RunDirectory(classifier_student_run).read_metadata().image_count == 200
    assert json.loads((classifier_student_run / "student.json").read_text())["held_back"] == 10


def test_distill_prints_student_and_holdout_size(cli_distillation):
    _, output = cli_distillation
    assert "Student: compact" in output
    assert " 10 held" in output


def test_distill_approximates_teacher_probabilities(classifier_student_run, classifier_run, labeled_directory):
    student_result = twinview.predict(classifier_student_run, labeled_directory / "test")
    teacher_result = twinview.predict(classifier_run, labeled_directory / "test")
    assert student_result["classes"] == teacher_result["classes"]
    assert np.abs(student_result["probabilities"] - teacher_result["probabilities"]).mean() < 0.15


def test_distill_student_flags_out_of_distribution_image(classifier_student_run):
    magenta_image = np.full((24, 24, 3), (255, 0, 255), np.uint8)
    assert twinview.predict(classifier_student_run, magenta_image)["unfamiliar"] == [True]


def test_distill_student_accepts_in_distribution_images(classifier_student_run, labeled_directory):
    assert sum(twinview.predict(classifier_student_run, labeled_directory / "test")["unfamiliar"]) <= 3


def test_distill_student_is_not_scored_on_labels_of_teacher(classifier_student_run, labeled_directory):
    assert twinview.evaluate(classifier_student_run, labeled_directory / "train")["test_images"] == 60 - 24


def test_distill_resumes_exactly(
    interrupted_run, encoder_student, pretrained_run_directory, unlabeled_directory, tmp_path
):
    run_directory = shutil.copytree(interrupted_run, tmp_path / "run")
    assert RunDirectory(run_directory).read_checkpoint() is not None
    resumed = twinview.distill(pretrained_run_directory, unlabeled_directory, run_directory, **STUDENT_SETTINGS)
    torch.testing.assert_close(resumed.state_dict(), encoder_student.state_dict(), atol=0, rtol=0)


def test_distill_reuses_cached_teacher_features(
    encoder_student_run, pretrained_run_directory, unlabeled_directory, monkeypatch
):
    monkeypatch.setattr(embedding, "stream_backbone_features", lambda *_: pytest.fail("ran the teacher again"))
    twinview.distill(pretrained_run_directory, unlabeled_directory, encoder_student_run, **STUDENT_SETTINGS)


def test_distill_rejects_resume_with_different_teacher(interrupted_run, classifier_run, unlabeled_directory):
    with pytest.raises(TwinviewError, match="teacher was"):
        twinview.distill(classifier_run, unlabeled_directory, interrupted_run, **STUDENT_SETTINGS)


def test_distill_rejects_projection_head(pretrained_run_directory, unlabeled_directory, tmp_path):
    with pytest.raises(TwinviewError, match="no projection head; got head_layers=2"):
        twinview.distill(pretrained_run_directory, unlabeled_directory, tmp_path, **STUDENT_SETTINGS, head_layers=2)


def test_distill_trains_custom_student(pretrained_run_directory, unlabeled_directory, tmp_path):
    student = twinview.distill(
        pretrained_run_directory, unlabeled_directory, tmp_path, encoder=create_custom_student(), steps=5
    )
    loaded = twinview.load(tmp_path, encoder=create_custom_student())
    np.testing.assert_allclose(loaded.embed(unlabeled_directory), student.embed(unlabeled_directory), atol=1e-5)


@pytest.mark.parametrize(
    ("teacher_seconds_per_image", "expected_encoder", "expected_image_count"),
    [(1.0, "test_resnet", 190), (0.001, "compact", 200)],
)
def test_distill_selects_student_and_sample_by_speed(
    pretrained_run_directory,
    unlabeled_directory,
    tmp_path,
    monkeypatch,
    teacher_seconds_per_image,
    expected_encoder,
    expected_image_count,
):
    def get_seconds_per_image(model, *_):
        is_teacher = model.name == str(pretrained_run_directory)
        return teacher_seconds_per_image if is_teacher else 0.001

    monkeypatch.setenv("TWINVIEW_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pretrained, "MOBILENETV4_SMALL", write_local_timm_model(tmp_path / "resnet", "test_resnet"))
    monkeypatch.setattr(pretrained, "has_pretrained_weights", lambda name: True)
    monkeypatch.setattr(DatasetStatistics, "is_orientation_invariant", False)
    monkeypatch.setattr(profiling, "measure_seconds_per_image", get_seconds_per_image)
    student = twinview.distill(pretrained_run_directory, unlabeled_directory, tmp_path / "run", time=3)
    assert student.spec.architecture.encoder == expected_encoder
    assert RunDirectory(tmp_path / "run").read_metadata().image_count == expected_image_count


def test_distill_runs_in_two_processes(classifier_run, unlabeled_directory, tmp_path):
    command = ["twinview", "distill", classifier_run, unlabeled_directory]
    # Each step waits for dozens of collective operations, so this run is shorter than the others.
    flags = [flag for flag in STUDENT_FLAGS if not flag.startswith("--steps")]
    command += ["--out", tmp_path, "--device=cpu", "--steps=20", *flags]
    run_ranks(*command)
    assert RunDirectory(tmp_path).read_metadata().process_count == 2
    assert json.loads((tmp_path / "student.json").read_text())["cosine"] > 0.5


@pytest.mark.parametrize("model_fixture", ["encoder_student", "finetuned_student"])
def test_export_timm_reproduces_student(request, tmp_path, model_fixture):
    student = request.getfixturevalue(model_fixture)
    exported = run_usage_code(twinview.export(student, tmp_path / "export"))["model"]
    images = torch.rand(3, 3, 16, 16)
    with torch.no_grad():
        torch.testing.assert_close(exported(student.standardize(images)), student(images), atol=1e-3, rtol=1e-3)


def test_export_torch_reproduces_finetuned_student(finetuned_student, tmp_path):
    twinview.export(finetuned_student, tmp_path / "student.pt2")
    images = torch.rand(3, 3, 16, 16)
    with torch.no_grad():
        actual = torch.export.load(tmp_path / "student.pt2").module()(images)
        torch.testing.assert_close(actual, finetuned_student(images), atol=1e-3, rtol=1e-3)


def test_pretrain_discards_projection_of_student(encoder_student_run, labeled_directory, tmp_path):
    encoder = twinview.pretrain(labeled_directory, tmp_path, init=encoder_student_run, steps=1, report=False)
    assert encoder.spec.projection_dim == 0

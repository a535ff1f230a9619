import numpy as np
import onnxruntime
import pytest
import torch
from helpers.interruptions import interrupt_training
from helpers.local_timm_models import write_local_timm_model
from helpers.processes import run_ranks
from helpers.synthetic_data import create_smooth_image
from helpers.training_runs import read_losses

import twinview
from twinview import TwinviewError
from twinview.checkpoint.run_directory import RunDirectory
from twinview.data.statistics import DatasetStatistics
from twinview.methods.adaptation import auto_config
from twinview.methods.adaptation import method as adaptation_method
from twinview.methods.invariance import InvarianceProbe
from twinview.models import pretrained
from twinview.training import profiling
from twinview.training.checkpointer import Checkpointer


@pytest.fixture(scope="module")
def vit_name(tmp_path_factory):
    return write_local_timm_model(tmp_path_factory.mktemp("vit"), "test_vit")


@pytest.fixture(scope="module")
def resnet_name(tmp_path_factory):
    return write_local_timm_model(tmp_path_factory.mktemp("resnet"), "test_resnet")


@pytest.fixture(scope="module")
def adapted_encoder(vit_name, labeled_directory, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("adapted")
    return twinview.adapt(labeled_directory, run_directory, init=vit_name, image_size=32, device="cpu")


@pytest.fixture(scope="module")
def adapted_run(adapted_encoder):
    return adapted_encoder.provenance.run_directory


@pytest.fixture
def single_step_schedule(monkeypatch):
    monkeypatch.setitem(auto_config.ADAPTER_DEFAULTS, "steps", 1)


def test_adapt_lowers_loss_below_chance(adapted_run):
    records = RunDirectory(adapted_run).read_metrics()
    assert records[-1]["loss"] < records[0]["loss"] - 0.3
    assert records[-1]["loss"] < records[-1]["chance"] - 0.5


def test_adapt_does_not_collapse_embeddings(adapted_encoder, labeled_directory):
    embeddings = adapted_encoder.embed(labeled_directory / "test")
    variances = np.linalg.svd(embeddings - embeddings.mean(axis=0), compute_uv=False) ** 2
    assert variances[0] < 0.6 * variances.sum()


def test_adapt_leaves_backbone_unchanged(adapted_encoder, vit_name):
    expected_weights = twinview.load(vit_name).backbone.blocks.state_dict()
    torch.testing.assert_close(adapted_encoder.backbone.blocks.state_dict(), expected_weights, atol=0, rtol=0)


def test_adapt_features_are_reused_by_later_commands(
    vit_name, labeled_directory, tmp_path, monkeypatch, single_step_schedule, embedded_image_counts
):
    monkeypatch.setenv("TWINVIEW_CACHE", str(tmp_path / "cache"))
    twinview.adapt(labeled_directory, tmp_path / "adapted", init=vit_name, image_size=32, device="cpu")
    embedded_image_counts.clear()
    twinview.evaluate(tmp_path / "adapted", labeled_directory)
    twinview.finetune(tmp_path / "adapted", labeled_directory, tmp_path / "classifier")
    assert len(twinview.predict(tmp_path / "classifier", labeled_directory)["labels"]) == 90
    assert embedded_image_counts == [30]  # Only the test split is new to the backbone.


def test_adapt_cached_features_equal_module_output(adapted_run):
    image = create_smooth_image(0, 32, 32)
    encoder = twinview.load(adapted_run)
    with torch.no_grad():
        expected = encoder(torch.tensor(image).permute(2, 0, 1)[None] / 255)
    np.testing.assert_allclose(twinview.embed(encoder, image, precision="fp32")["embeddings"], expected, atol=1e-3)


def test_adapt_resumes_exactly(adapted_encoder, adapted_run, vit_name, labeled_directory, tmp_path):
    with pytest.MonkeyPatch.context() as monkeypatch, interrupt_training(step=5):
        monkeypatch.setattr(Checkpointer, "is_due", lambda checkpointer: True)
        twinview.adapt(labeled_directory, tmp_path, init=vit_name, image_size=32, device="cpu")
    assert RunDirectory(tmp_path).read_checkpoint() is not None
    resumed = twinview.adapt(labeled_directory, tmp_path, init=vit_name, image_size=32, device="cpu")
    assert read_losses(tmp_path) == read_losses(adapted_run)
    torch.testing.assert_close(resumed.state_dict(), adapted_encoder.state_dict(), atol=0, rtol=0)


def test_adapt_runs_in_two_processes(vit_name, labeled_directory, tmp_path):
    command = ["twinview", "adapt", labeled_directory, "--out", tmp_path]
    command += ["--init", vit_name, "--image-size=32", "--device=cpu"]
    run_ranks(*command)
    assert RunDirectory(tmp_path).read_metadata().process_count == 2
    assert np.isfinite(twinview.load(tmp_path).embed(labeled_directory)).all()


@pytest.mark.parametrize(
    ("source_fixture", "num_channels", "dtype"),
    [("pretrained_run_directory", 1, np.uint16), ("vit_name", 5, np.float32), ("resnet_name", 3, np.uint8)],
)
def test_adapt_supports_source_and_channel_count(request, tmp_path, source_fixture, num_channels, dtype):
    six_channel_images = [np.dstack([create_smooth_image(seed), create_smooth_image(seed + 50)]) for seed in range(12)]
    images = [image[..., :num_channels].astype(dtype) for image in six_channel_images]
    encoder = twinview.adapt(images, tmp_path, init=request.getfixturevalue(source_fixture), image_size=32)
    embeddings = encoder.embed(images)
    assert np.isfinite(embeddings).all()
    assert len(np.unique(embeddings, axis=0)) == 12


def test_adapt_trains_on_sample_if_budget_is_short(
    vit_name, labeled_directory, tmp_path, monkeypatch, single_step_schedule
):
    monkeypatch.setattr(profiling, "measure_seconds_per_image", lambda model, size: 0.24)
    monkeypatch.setattr(auto_config, "MIN_IMAGE_COUNT", 20)
    twinview.adapt(labeled_directory, tmp_path, init=vit_name, time=9)
    metadata = RunDirectory(tmp_path).read_metadata()
    assert (metadata.recipe.image_size, metadata.image_count) == (112, 20)


def test_adapt_with_four_orientations_gives_rotation_invariant_classifier(
    vit_name, labeled_directory, tmp_path, monkeypatch, single_step_schedule
):
    monkeypatch.setattr(DatasetStatistics, "is_orientation_invariant", True)
    monkeypatch.setattr(InvarianceProbe, "is_rotation_invariant", True)
    monkeypatch.setattr(auto_config, "IMAGE_SIZES", [32])
    monkeypatch.setattr(auto_config, "TARGET_IMAGE_SIZE", 32)
    twinview.adapt(labeled_directory, tmp_path / "adapted", init=vit_name, time=600)
    classifier = twinview.finetune(tmp_path / "adapted", labeled_directory, tmp_path / "classifier")
    image = create_smooth_image(0, 32, 32)
    upright_embedding, rotated_embedding = classifier.embed([image, np.rot90(image)], precision="fp32")
    np.testing.assert_allclose(upright_embedding, rotated_embedding, atol=1e-2)


@pytest.mark.parametrize(
    ("is_available", "is_suitable", "expects_larger"), [(True, True, True), (True, False, False), (False, True, False)]
)
def test_adapt_defaults_to_larger_backbone_if_available_and_suitable(
    vit_name,
    resnet_name,
    labeled_directory,
    tmp_path,
    monkeypatch,
    single_step_schedule,
    is_available,
    is_suitable,
    expects_larger,
):
    monkeypatch.setattr(pretrained, "DINOV2_SMALL", vit_name)
    monkeypatch.setattr(pretrained, "DINOV2_BASE", resnet_name)
    monkeypatch.setattr(pretrained, "are_weights_available", lambda name: is_available)
    monkeypatch.setattr(adaptation_method, "should_use_larger_backbone", lambda *_: is_suitable)
    twinview.adapt(labeled_directory, tmp_path, image_size=32)
    assert RunDirectory(tmp_path).read_metadata().recipe.init == (resnet_name if expects_larger else vit_name)


def test_report_finds_adapted_run_healthy(adapted_run):
    assert twinview.report(adapted_run)["verdict"] == "healthy"


def test_evaluate_compares_adapted_model_only_with_frozen_backbone(adapted_run, vit_name, labeled_directory):
    _, *baselines = twinview.evaluate(adapted_run, labeled_directory)["models"]
    assert [baseline["name"] for baseline in baselines] == [f"starting weights ({vit_name})"]


def test_finetune_keeps_adapter_frozen(adapted_encoder, adapted_run, labeled_directory, tmp_path):
    classifier = twinview.finetune(adapted_run, labeled_directory, tmp_path, steps=2)
    torch.testing.assert_close(classifier.adapter.state_dict(), adapted_encoder.adapter.state_dict(), atol=0, rtol=0)


def test_export_onnx_reproduces_adapted_classifier(adapted_run, labeled_directory, tmp_path):
    classifier = twinview.finetune(adapted_run, labeled_directory, tmp_path / "classifier")
    twinview.export(classifier, tmp_path / "model.onnx", "onnx")
    images = np.stack([create_smooth_image(seed, 32, 32) for seed in range(3)])
    [actual_logits] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], {"images": images})
    with torch.no_grad():
        expected_logits = classifier(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
    np.testing.assert_allclose(actual_logits, expected_logits, atol=1e-3, rtol=1e-3)


def test_export_timm_rejects_adapted_model(adapted_encoder, tmp_path):
    with pytest.raises(TwinviewError, match=r"torch.*onnx"):
        twinview.export(adapted_encoder, tmp_path / "timm", format="timm")


def test_pretrain_discards_adapter_of_init(adapted_run, labeled_directory, tmp_path):
    assert not twinview.pretrain(labeled_directory, tmp_path, init=adapted_run, steps=1, report=False).spec.has_adapter

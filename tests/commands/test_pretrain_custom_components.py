"""`pretrain` with a user's own backbone, augmentation, loss and logging callback."""

import shutil

import numpy as np
import pytest
import torch
from helpers.custom_pretraining import FixedSizeBackbone, compute_barlow_twins_loss, pretrain_with_custom_components
from helpers.interruptions import interrupt_training
from helpers.processes import run_ranks
from helpers.training_runs import read_losses
from torch import nn

import twinview
from twinview import TwinviewError
from twinview.checkpoint.run_directory import RunDirectory


class ScaledLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, first_projections, second_projections):
        return compute_barlow_twins_loss(first_projections * self.scale, second_projections)


@pytest.fixture(scope="module")
def reference_encoder(labeled_directory, tmp_path_factory):
    return pretrain_with_custom_components(labeled_directory, tmp_path_factory.mktemp("reference"), report=True)


@pytest.fixture(scope="module")
def reference_run(reference_encoder):
    return reference_encoder.provenance.run_directory


@pytest.fixture(scope="module")
def interrupted_run(labeled_directory, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("interrupted")
    with interrupt_training(step=4):
        pretrain_with_custom_components(labeled_directory, run_directory, checkpoint_every=1e-9)
    return run_directory


def test_custom_backbone_is_trained_in_place(labeled_directory, tmp_path):
    backbone = FixedSizeBackbone()
    encoder = pretrain_with_custom_components(labeled_directory, tmp_path, encoder=backbone)
    assert encoder.backbone is backbone
    assert not torch.equal(backbone.linear.weight, FixedSizeBackbone().linear.weight)


def test_custom_loss_values_are_logged(labeled_directory, tmp_path):
    returned_losses = []

    def record_loss(*projections):
        returned_losses.append(compute_barlow_twins_loss(*projections))
        return returned_losses[-1]

    pretrain_with_custom_components(labeled_directory, tmp_path, loss=record_loss)
    assert read_losses(tmp_path) == [loss.item() for loss in returned_losses[-8:]]


def test_custom_augment_receives_native_image_size(labeled_directory, tmp_path):
    image_shapes = set()

    def record_shape(images):
        image_shapes.add(images.shape[1:])
        return images

    pretrain_with_custom_components(labeled_directory, tmp_path, augment=record_shape)
    assert image_shapes == {(3, 24, 24)}


def test_on_log_receives_each_metrics_record(labeled_directory, tmp_path):
    records = []
    pretrain_with_custom_components(labeled_directory, tmp_path, on_log=records.append)
    assert records == RunDirectory(tmp_path).read_metrics()


def test_custom_loss_parameters_are_trained_and_saved(labeled_directory, tmp_path):
    loss = ScaledLoss()
    pretrain_with_custom_components(labeled_directory, tmp_path, loss=loss)
    assert loss.scale != 1
    assert RunDirectory(tmp_path).read_checkpoint().tensors["function.scale"] == loss.scale


@pytest.mark.parametrize(
    "settings",
    [{"steps": None, "time": 0.5}, {"chunk_size": 8}, {"encoder": None}, {"loss": "hard"}, {"augment": None}],
    ids=str,
)
def test_custom_components_train_backbone_with_setting(labeled_directory, tmp_path, settings):
    encoder = pretrain_with_custom_components(labeled_directory, tmp_path, weight_decay=0, **settings)
    initial_tensors = RunDirectory(tmp_path).read_initial_model().tensors
    filters = {
        name: parameter
        for name, parameter in encoder.backbone.named_parameters(prefix="backbone")
        if parameter.requires_grad and parameter.ndim > 1
    }
    assert np.isfinite(read_losses(tmp_path)).all()
    assert filters
    # Without weight decay, only a gradient can change a weight.
    assert [name for name, weight in filters.items() if torch.equal(weight, initial_tensors[name])] == []


@pytest.mark.parametrize(
    ("component", "expected_message"),
    [
        ({"augment": lambda images: images[0]}, "`augment` must return one view of each image"),
        ({"augment": "flip"}, "`augment` must be a function"),
        ({"loss": lambda first, second: (first - second).square()}, "`loss` must return a scalar"),
        ({"encoder": nn.Linear(5, 5)}, "24 px"),
    ],
)
def test_invalid_custom_component_is_named(labeled_directory, tmp_path, component, expected_message):
    with pytest.raises(TwinviewError, match=expected_message):
        pretrain_with_custom_components(labeled_directory, tmp_path, **component)


def test_resume_is_exact_with_equivalent_components(
    interrupted_run, reference_encoder, reference_run, labeled_directory, tmp_path
):
    run_directory = shutil.copytree(interrupted_run, tmp_path / "run")
    resumed = pretrain_with_custom_components(
        labeled_directory,
        run_directory,
        encoder=FixedSizeBackbone(seed=1),
        loss=lambda *projections: compute_barlow_twins_loss(*projections),
    )
    assert read_losses(run_directory) == read_losses(reference_run)
    torch.testing.assert_close(resumed.state_dict(), reference_encoder.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "component", "expected_message"),
    [
        ("loss", lambda *projections: compute_barlow_twins_loss(*projections, 0.02), "custom `loss` has changed"),
        ("augment", lambda images: images, "custom `augment` has changed"),
        ("encoder", nn.Sequential(FixedSizeBackbone()), "do not match"),
    ],
)
def test_resume_rejects_changed_component(interrupted_run, labeled_directory, name, component, expected_message):
    with pytest.raises(TwinviewError, match=expected_message):
        pretrain_with_custom_components(labeled_directory, interrupted_run, **{name: component})


def test_two_processes_reproduce_single_process_losses(reference_run, labeled_directory, tmp_path):
    run_ranks("helpers.custom_pretraining", labeled_directory, tmp_path)
    assert read_losses(tmp_path) == pytest.approx(read_losses(reference_run), rel=1e-3)


def test_load_restores_weights_into_custom_backbone(reference_encoder, reference_run, labeled_directory):
    loaded = twinview.load(reference_run, encoder=FixedSizeBackbone(seed=1))
    np.testing.assert_array_equal(loaded.embed(labeled_directory), reference_encoder.embed(labeled_directory))


def test_load_requires_custom_backbone(reference_run):
    with pytest.raises(TwinviewError, match="encoder="):
        twinview.load(reference_run)


def test_load_rejects_different_backbone(reference_run):
    with pytest.raises(TwinviewError, match="do not match"):
        twinview.load(reference_run, encoder=nn.Flatten())


def test_pretrain_writes_report_with_custom_components(reference_run):
    assert (reference_run / "report.html").exists()


def test_report_inspects_loaded_custom_backbone(reference_encoder, tmp_path):
    assert twinview.report(reference_encoder, tmp_path / "report.html")["figures"]


def test_report_reads_run_without_custom_backbone(reference_run, tmp_path):
    twinview.report(reference_run, tmp_path / "report.html")
    assert (tmp_path / "report.html").exists()


def test_evaluate_compares_custom_backbone_with_untrained_copy(reference_encoder, reference_run, labeled_directory):
    result = twinview.evaluate(reference_encoder, labeled_directory)
    assert [model["name"] for model in result["models"]] == [str(reference_run), "untrained"]


def test_finetune_reopens_run_of_custom_backbone(reference_encoder, labeled_directory, tmp_path):
    classifier = twinview.finetune(reference_encoder, labeled_directory, tmp_path, steps=2)
    reopened = twinview.finetune(reference_encoder, labeled_directory, tmp_path, steps=2)
    expected_labels = twinview.predict(classifier, labeled_directory)["labels"]
    assert len(expected_labels) == 90
    assert twinview.predict(reopened, labeled_directory)["labels"] == expected_labels


def test_export_reproduces_custom_backbone(reference_encoder, tmp_path):
    twinview.export(reference_encoder, tmp_path / "model.pt2", "torch")
    images = torch.rand(3, 3, 24, 24)
    with torch.no_grad():
        actual = torch.export.load(tmp_path / "model.pt2").module()(images)
        torch.testing.assert_close(actual, reference_encoder(images), atol=1e-4, rtol=1e-4)

"""The pretraining methods other than SimCLR, multi-crop, `eval_data` and `extend`."""

import itertools
import math
import shutil

import pytest
import torch
from helpers.interruptions import interrupt_training
from helpers.step_cases import METHOD_CASES, create_step_and_batch
from helpers.synthetic_data import QUICK_SETTINGS
from torch.nn import functional as F

import twinview
from twinview import TwinviewError, losses
from twinview.checkpoint.run_directory import RunDirectory
from twinview.methods.pretraining import knn_monitor
from twinview.methods.pretraining.factory import METHODS
from twinview.self_supervised import MomentumEncoder, SelfSupervisedObjective, average_over_view_pairs
from twinview.training.diagnostics import diagnose_run

SETTINGS = QUICK_SETTINGS | {"device": "cpu", "head_width": 16, "head_dim": 16}


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)


def read_metric(run_directory, name):
    return [record[name] for record in RunDirectory(run_directory).read_metrics() if name in record]


@pytest.mark.parametrize("method", METHODS)
def test_method_resumes_exactly_with_multi_crop(labeled_directory, tmp_path, method):
    settings = SETTINGS | {"method": method, "local_views": 2, "checkpoint_every": 1e-9}
    expected = twinview.pretrain(labeled_directory, tmp_path / "whole", **settings)
    with interrupt_training(2):
        twinview.pretrain(labeled_directory, tmp_path / "resumed", **settings)
    assert_same_weights(twinview.pretrain(labeled_directory, tmp_path / "resumed", **settings), expected)
    run = RunDirectory(tmp_path / "resumed")
    assert {"alignment", "uniformity"} <= run.read_metrics()[-1].keys()
    assert diagnose_run(run.read_metrics(), {}, run.read_metadata())


@pytest.mark.parametrize(("method", "progress", "fraction"), [("byol", 0, 1), ("byol", 0.5, 0.5), ("moco", 0.5, 1)])
def test_momentum_encoder_follows_scheduled_average(method, progress, fraction):
    train_step, batch = create_step_and_batch(**METHOD_CASES[method], teacher_momentum=0.9, optimizer="sgd")
    initial_weight = train_step.module.encoder.head[0].weight.detach().clone()
    train_step(0, batch, 0.1, progress)
    expected = initial_weight.lerp(train_step.module.encoder.head[0].weight, 0.1 * fraction)
    assert not torch.equal(expected, initial_weight)
    torch.testing.assert_close(train_step.objective.momentum_encoder.network.encoder.head[0].weight, expected)


def test_local_views_have_requested_count_and_size(labeled_directory, tmp_path):
    sizes = set()
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    network.register_forward_pre_hook(lambda module, inputs: sizes.add(inputs[0].shape) if module.training else None)
    settings = SETTINGS | {"width": 1, "local_views": 3, "local_view_size": 6, "refit_bn": False}
    twinview.pretrain(labeled_directory, tmp_path, encoder=network, **settings)
    assert sizes >= {(2 * 16, 3, 16, 16), (3 * 16, 3, 6, 6)}


def test_preview_shows_local_views(labeled_directory, tmp_path):
    def create_grid(local_crop_max):
        path = tmp_path / f"{local_crop_max}.png"
        twinview.preview(labeled_directory, path, local_views=2, local_crop_max=local_crop_max, image_size=16)
        return path.read_bytes()

    assert create_grid(0.1) != create_grid(0.4)


def augment_into_list(images):
    return [images, images.flip(3), F.interpolate(images, 8)]


def create_alternating_augment():
    sizes = itertools.cycle([16, 8])
    return lambda images: F.interpolate(images, next(sizes))


@pytest.mark.parametrize("chunk_size", [None, 16])
@pytest.mark.parametrize("method", ["simclr", "byol"])
def test_custom_augment_may_return_views_of_two_sizes(labeled_directory, tmp_path, method, chunk_size):
    settings = SETTINGS | {"method": method, "chunk_size": chunk_size, "steps": 2}
    twinview.pretrain(labeled_directory, tmp_path / "calls", augment=create_alternating_augment(), **settings)
    twinview.pretrain(labeled_directory, tmp_path / "list", augment=augment_into_list, **settings | {"views": None})
    assert RunDirectory(tmp_path / "list").read_metadata().recipe.views == 3
    assert all(map(math.isfinite, read_metric(tmp_path / "calls", "loss") + read_metric(tmp_path / "list", "loss")))


class MomentumContrast(SelfSupervisedObjective):
    def __init__(self, encoder, recipe, dataset):
        super().__init__(encoder, recipe, dataset)
        self.momentum_encoder = MomentumEncoder(encoder, recipe)

    def forward(self, batch):
        return average_over_view_pairs(losses.nnclr, batch.outputs, batch.targets)


def test_custom_method_defaults_are_validated(labeled_directory, tmp_path):
    method = type("Misspelled", (MomentumContrast,), {"defaults": {"temprature": 0.1}})
    with pytest.raises(TwinviewError, match="Unknown setting 'temprature'"):
        twinview.pretrain(labeled_directory, tmp_path, method=method, **SETTINGS)


def test_custom_method_is_required_to_resume(labeled_directory, tmp_path):
    class OtherMethod(MomentumContrast):
        pass

    twinview.pretrain(labeled_directory, tmp_path, method=MomentumContrast, **SETTINGS)
    assert RunDirectory(tmp_path).read_metadata().recipe.method == "custom"
    with pytest.raises(TwinviewError, match=r"custom `method` has changed"):
        twinview.pretrain(labeled_directory, tmp_path, method=OtherMethod, **SETTINGS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "swav"}, "must be 'simclr'"),
        ({"method": "custom"}, "subclass of"),
        ({"method": "byol", "views": 1}, "too few"),
        ({"method": "byol", "loss": lambda first, second: first.sum()}, "has its own loss"),
        ({"local_views": 2, "augment": lambda images: images}, "needs the built-in augmentation"),
        ({"local_crop_min": 0.5}, "exceeds"),
        ({"augment": augment_into_list}, "returns 3 views"),
        ({"extend": True}, "needs an existing run"),
    ],
)
def test_pretrain_rejects_conflicting_method_settings(labeled_directory, tmp_path, settings, message):
    with pytest.raises(TwinviewError, match=message):
        twinview.pretrain(labeled_directory, tmp_path / "run", **SETTINGS | settings)
    assert not (tmp_path / "run" / "run.json").exists()


def test_pretrain_warns_of_setting_that_method_ignores(labeled_directory, tmp_path, caplog):
    twinview.pretrain(labeled_directory, tmp_path, method="byol", temperature=0.3, **SETTINGS)
    assert "`temperature` has no effect" in caplog.text


def test_supcon_needs_labels(labeled_directory, tmp_path):
    with pytest.raises(TwinviewError, match="2 or more classes"):
        twinview.pretrain(labeled_directory / "train" / "dots", tmp_path, method="supcon", **SETTINGS)


def test_supcon_records_its_images_as_labeled(labeled_directory, tmp_path):
    twinview.pretrain(labeled_directory, tmp_path, method="supcon", **SETTINGS)
    assert len(twinview.load(tmp_path).provenance.training_data.labeled) == 60


def test_supcon_report_marks_accuracy_on_its_own_labels_as_invalid(labeled_directory, tmp_path):
    twinview.pretrain(labeled_directory, tmp_path, method="supcon", **SETTINGS | {"report": True})
    assert "No valid comparison" in (tmp_path / "report.html").read_text()


def test_eval_data_excludes_groups_whose_labels_trained_the_weights(labeled_directory, tmp_path):
    for split in ("train", "test"):
        paths = enumerate(sorted((labeled_directory / split).glob("*/*")))
        rows = [f"{path},{path.parent.name},patient{index % 4}" for index, path in paths]
        (tmp_path / f"{split}-rows.csv").write_text("\n".join(["path,label,group", *rows]))
    data = tmp_path / "train-rows.csv"
    twinview.pretrain(data, tmp_path / "source", method="supcon", **SETTINGS)
    for settings in ({"method": "supcon"}, {"init": tmp_path / "source"}):
        with pytest.raises(TwinviewError, match="training uses its label"):
            twinview.pretrain(data, tmp_path / "run", eval_data=tmp_path / "test-rows.csv", **SETTINGS | settings)


def test_supcon_rejects_eval_data_that_it_trains_on(labeled_directory, tmp_path):
    data = labeled_directory / "train"
    with pytest.raises(TwinviewError, match="training uses its label"):
        twinview.pretrain(data, tmp_path, method="supcon", eval_data=data, **SETTINGS)


@pytest.mark.parametrize(("time_fraction", "expected_count"), [(0, 1), (1e9, 3)])
def test_eval_data_leaves_weights_unchanged(labeled_directory, tmp_path, monkeypatch, time_fraction, expected_count):
    monkeypatch.setattr(knn_monitor, "MAX_TIME_FRACTION", time_fraction)
    settings = SETTINGS | {"refit_bn": False}
    expected = twinview.pretrain(labeled_directory, tmp_path / "plain", **settings)
    model = twinview.pretrain(labeled_directory, tmp_path / "run", eval_data=labeled_directory, **settings)
    assert_same_weights(model, expected)
    accuracies = read_metric(tmp_path / "run", "knn_top1")
    assert len(accuracies) == expected_count
    evaluation = twinview.evaluate(model, labeled_directory, baseline="none")
    assert accuracies[-1] == pytest.approx(evaluation["models"][0]["knn"]["top1"])


def test_eval_data_restores_batch_norm_statistics(labeled_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(knn_monitor, "MAX_TIME_FRACTION", 1e9)
    twinview.pretrain(labeled_directory, tmp_path / "plain", **SETTINGS)
    twinview.pretrain(labeled_directory, tmp_path / "run", eval_data=labeled_directory, **SETTINGS)
    actual, expected = (RunDirectory(tmp_path / name).read_checkpoint().tensors for name in ("run", "plain"))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.fixture(scope="module")
def finished_run(labeled_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    twinview.pretrain(labeled_directory, directory, method="byol", **SETTINGS)
    return directory


def extend_run(data, directory, **settings):
    return twinview.pretrain(data, directory, method="byol", extend=True, **SETTINGS | {"steps": None} | settings)


def test_report_omits_settings_and_charts_of_other_methods(finished_run, tmp_path):
    twinview.report(finished_run, tmp_path / "page.html", images=False)
    page = (tmp_path / "page.html").read_text()
    assert "teacher_momentum" in page
    assert "Tolerance" in page
    assert "temperature" not in page


def test_extend_rejects_corrupt_checkpoint(labeled_directory, finished_run, tmp_path):
    run = RunDirectory(shutil.copytree(finished_run, tmp_path / "run"))
    run.checkpoint_paths[0].write_bytes(b"truncated")
    with pytest.raises(TwinviewError, match="missing or corrupt"):
        extend_run(labeled_directory, run.path, steps=8)
    assert run.model_path.exists()


def test_extend_follows_schedule_of_longer_run(labeled_directory, finished_run, tmp_path):
    run_directory = shutil.copytree(finished_run, tmp_path / "run")
    extend_run(labeled_directory, run_directory, steps=10)
    twinview.pretrain(labeled_directory, tmp_path / "long", method="byol", **SETTINGS | {"steps": 10})
    assert read_metric(run_directory, "step") == list(range(1, 11))
    assert read_metric(run_directory, "lr")[4:] == read_metric(tmp_path / "long", "lr")[4:]
    assert_same_weights(twinview.load(run_directory / "model-step4.safetensors"), twinview.load(finished_run))


@pytest.mark.parametrize("interrupted_step", [4, 6])
def test_extend_resumes_exactly(labeled_directory, finished_run, tmp_path, interrupted_step):
    expected = extend_run(labeled_directory, shutil.copytree(finished_run, tmp_path / "whole"), steps=8)
    run_directory = shutil.copytree(finished_run, tmp_path / "run")
    with interrupt_training(interrupted_step):
        extend_run(labeled_directory, run_directory, steps=8, checkpoint_every=1e-9)
    assert_same_weights(extend_run(labeled_directory, run_directory, steps=8), expected)


def test_extend_accepts_another_unit(labeled_directory, finished_run, tmp_path):
    run = RunDirectory(shutil.copytree(finished_run, tmp_path / "run"))
    extend_run(labeled_directory, run.path, time=3 * run.read_metadata().training_seconds)
    assert run.read_metadata().total_steps > 4
    assert run.read_metadata().recipe.steps is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"steps": 3}, "must exceed its current 4 steps"), ({}, "new total length"), ({"steps": 9, "lr": 1}, "different")],
)
def test_extend_failure_leaves_run_unchanged(labeled_directory, finished_run, tmp_path, settings, message):
    run_directory = shutil.copytree(finished_run, tmp_path / "run")
    with pytest.raises(TwinviewError, match=message):
        extend_run(labeled_directory, run_directory, **settings)
    for path in finished_run.glob("[!.]*"):
        assert (run_directory / path.name).read_bytes() == path.read_bytes()

from types import SimpleNamespace

import numpy as np
import pytest
from helpers.synthetic_data import QUICK_SETTINGS, create_smooth_image

import twinview
from twinview.checkpoint.run_directory import RunDirectory
from twinview.errors import use_command_line_syntax
from twinview.models.encoder import Encoder
from twinview.training.diagnostics import diagnose_run

RECIPE_SETTINGS = {
    "lr": 1,
    "temperature": 0.14,
    "loss": "nt-xent",
    "normalize": True,
    "batch_size": 96,
    "head_layers": 1,
    "head_dim": 128,
}
HEALTHY_METRICS = {
    "loss": 1.5,
    "mean_rank": 3,
    "chance": 5.9,
    "top1": 0.7,
    "epoch": 50,
    "uniformity": 3.6,
    "penalty_entropy": 4.5,
    "sample": 192,
    "effective_rank_z": 80,
    "colour_kept": 0.9,
    "weight_norm": 1,
}


def diagnose_history(changed_metrics, omitted_metric=None, is_adapted=False, **settings):
    """Diagnose a run that starts with healthy metrics, and has `changed_metrics` from its second record on."""
    history = [HEALTHY_METRICS | {"step": 1}]
    history += [HEALTHY_METRICS | changed_metrics | {"step": step} for step in range(10, 300, 10)]
    for record in history:
        record.pop(omitted_metric, None)
    metadata = SimpleNamespace(image_count=5000, recipe=twinview.Recipe(**RECIPE_SETTINGS | settings))
    return diagnose_run(history, {}, metadata, is_adapted)


def get_names(findings):
    return [finding.name for finding in findings]


@pytest.mark.parametrize(
    ("changed_metrics", "expected_names"),
    [
        ({}, ["healthy"]),
        ({"epoch": 2}, ["healthy", "improving"]),
        ({"uniformity": 0.1}, ["collapsed"]),
        ({"effective_rank_z": 6}, ["few-dimensions"]),
        ({"weight_norm": 20}, ["rate-high"]),
        ({"top1": 0.999}, ["too-easy"]),
        ({"colour_kept": 0.1}, ["too-easy"]),
        ({"penalty_entropy": 0.5}, ["temperature-low"]),
        ({"penalty_entropy": 5.939}, ["temperature-high"]),
        ({"loss": 5.88}, ["at-chance"]),
        ({"loss": 6.2}, ["at-chance"]),
        ({"loss": 5.88, "colour_kept": 0.1}, ["at-chance"]),
        ({"loss": 5.6, "orthogonal": 0.3}, ["at-chance"]),
    ],
)
def test_diagnose_run_names_finding(changed_metrics, expected_names):
    assert get_names(diagnose_history(changed_metrics)) == expected_names


def test_diagnose_run_reports_collapse_alone():
    assert get_names(diagnose_history({"uniformity": 0.1, "loss": 5.9, "effective_rank_z": 1})) == ["collapsed"]


@pytest.mark.parametrize(("top1", "expected_name"), [(1 / 191, "at-chance"), (0.2, "healthy")])
def test_diagnose_run_uses_top1_for_custom_loss(top1, expected_name):
    assert diagnose_history({"top1": top1}, omitted_metric="chance")[0].name == expected_name


@pytest.mark.parametrize("changed_metrics", [{"uniformity": 0.1}, {"loss": 5.9}], ids=["collapse", "chance"])
def test_diagnose_run_advises_adapt_parameters_for_adapted_run(changed_metrics):
    (finding,) = diagnose_history(changed_metrics, is_adapted=True)
    assert "`init`" in finding.advice


@pytest.mark.parametrize(
    ("changed_metrics", "settings", "expected_advice"),
    [
        ({"penalty_entropy": 0.5}, {"temperature": 0.15}, "--temperature 0.3."),
        ({"penalty_entropy": 5.939}, {"temperature": 0.15}, "--temperature 0.075,"),
        ({"colour_kept": 0.1}, {"jitter": 0.8, "color_strength": 0.5, "grey": 0.1}, "with --color-strength 0.75."),
        ({"colour_kept": 0.1}, {"jitter": 0.0, "color_strength": 1.0, "grey": 0.2}, "with --jitter 0.8."),
    ],
)
def test_diagnose_run_advises_values_that_differ_from_recipe(changed_metrics, settings, expected_advice):
    with use_command_line_syntax():
        assert expected_advice in diagnose_history(changed_metrics, **settings)[0].advice


def test_pretrain_warns_about_trivial_task(tmp_path, caplog):
    images = [create_smooth_image(seed, 16, 16) for seed in range(128)]
    no_augmentation = {"crop_min": 1.0, "flip": 0.0, "jitter": 0.0, "grey": 0.0}
    twinview.pretrain(images, tmp_path, **QUICK_SETTINGS | no_augmentation | {"batch_size": 32})
    assert "already matched" in caplog.text


@pytest.fixture
def constant_encoder_settings(monkeypatch):
    """Settings with which training collapses, because the encoder sees the same input for every image."""
    monkeypatch.setattr(Encoder, "standardize", lambda self, images: images * 0)
    return QUICK_SETTINGS | {"head_bn": False}


def test_pretrain_warns_about_collapse(labeled_directory, tmp_path, caplog, constant_encoder_settings):
    twinview.pretrain(labeled_directory, tmp_path, **constant_encoder_settings)
    assert "has collapsed" in caplog.text


def test_report_detects_collapsed_run(labeled_directory, tmp_path, constant_encoder_settings):
    twinview.pretrain(labeled_directory, tmp_path, **constant_encoder_settings)
    assert twinview.report(tmp_path)["verdict"] == "collapsed"


def test_diagnose_run_detects_real_run_that_did_not_learn(tmp_path):
    noise_images = np.random.default_rng(0).integers(256, size=(64, 24, 24, 3), dtype=np.uint8)
    twinview.pretrain(noise_images, tmp_path, **QUICK_SETTINGS | {"batch_size": 64, "lr": 1e-9})
    run = RunDirectory(tmp_path)
    assert get_names(diagnose_run(run.read_metrics(), {}, run.read_metadata())) == ["at-chance"]


@pytest.mark.parametrize(
    ("metrics", "expected_advice"),
    [
        ({"teacher_entropy": 6.9, "prototype_entropy": 6.93}, "teacher_temperature=0.02"),
        ({"teacher_entropy": 0.0, "prototype_entropy": 0.01}, "teacher_temperature=0.08"),
        ({"output_std": 0.05}, "variance_weight=50"),
    ],
)
def test_diagnose_run_detects_collapse_of_method_specific_metrics(metrics, expected_advice):
    (finding,) = diagnose_history(metrics)
    assert finding.name == "collapsed"
    assert expected_advice in finding.advice


def test_diagnose_run_accepts_informative_teacher():
    assert diagnose_history({"teacher_entropy": 2, "prototype_entropy": 5, "output_std": 0.9})[0].name == "healthy"


def test_diagnose_run_accepts_one_cluster_per_class_from_supcon():
    assert diagnose_history({"uniformity": 0.3, "effective_rank_z": 2}, method="supcon")[0].name == "healthy"

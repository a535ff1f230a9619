"""The selection of baselines."""

import pytest
import torch
from helpers.encoders import create_encoder
from helpers.synthetic_data import QUICK_SETTINGS

import twinview
from twinview.data.factory import load_dataset
from twinview.evaluation.baselines import (
    Baseline,
    BaselineKind,
    create_run_baselines,
    load_pretrained_baseline,
    match_input_format,
)
from twinview.feature_cache import extract_features
from twinview.models import pretrained
from twinview.models.embedding import decode_dataset
from twinview.utils import hardware


@pytest.fixture(scope="module")
def adapted_model(pretrained_run_directory, labeled_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("adapted")
    return twinview.adapt(labeled_directory, output_directory, init=pretrained_run_directory, device="cpu")


@pytest.fixture
def fast_bf16(monkeypatch):
    monkeypatch.setattr(hardware, "get_fastest_precision", lambda device: "bf16")


def create_baselines(model, directory):
    return create_run_baselines(model, decode_dataset(model, load_dataset(directory)))


def test_run_baselines_without_run_are_untrained_network(labeled_directory):
    (baseline,) = create_baselines(create_encoder(), labeled_directory)
    assert (baseline.name, baseline.kind) == ("untrained", BaselineKind.UNTRAINED)


def test_run_baselines_from_random_weights_are_untrained_network(pretrained_run_directory, labeled_directory):
    (baseline,) = create_baselines(twinview.load(pretrained_run_directory), labeled_directory)
    assert (baseline.name, baseline.kind) == ("untrained", BaselineKind.UNTRAINED)


def test_run_baselines_with_init_add_initial_weights(pretrained_run_directory, labeled_directory, tmp_path, fast_bf16):
    model = twinview.pretrain(
        labeled_directory, tmp_path, init=pretrained_run_directory, device="cpu", **QUICK_SETTINGS
    )
    baselines = create_baselines(model, labeled_directory)
    assert [(baseline.name, baseline.kind, baseline.precision) for baseline in baselines] == [
        ("untrained", BaselineKind.UNTRAINED, "bf16"),
        (f"starting weights ({pretrained_run_directory})", BaselineKind.INITIAL_WEIGHTS, "fp32"),
    ]


def test_run_baseline_of_adapted_model_is_frozen_backbone(adapted_model, pretrained_run_directory, labeled_directory):
    (baseline,) = create_baselines(adapted_model, labeled_directory)
    images = torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(baseline.model(images), twinview.load(pretrained_run_directory)(images))


def test_run_baseline_of_adapted_model_shares_its_features(adapted_model, labeled_directory, embedded_image_counts):
    (baseline,) = create_baselines(adapted_model, labeled_directory)
    extract_features(adapted_model, load_dataset(labeled_directory))
    embedded_image_counts.clear()
    extract_features(baseline.model, load_dataset(labeled_directory), baseline.precision)
    assert embedded_image_counts == []


def test_evaluate_trains_sgd_probe_on_frozen_backbone_of_adapted_model(adapted_model, labeled_directory):
    result = twinview.evaluate(adapted_model, labeled_directory, probe="sgd", probe_epochs=1)
    assert len(result["models"]) == 2


def test_load_pretrained_baseline_is_none_without_weights():
    assert load_pretrained_baseline(create_encoder()) is None


def test_load_pretrained_baseline_uses_fastest_precision(pretrained_run_directory, monkeypatch, fast_bf16):
    monkeypatch.setattr(pretrained, "are_weights_available", lambda name: True)
    monkeypatch.setattr(pretrained, "DINOV2_SMALL", str(pretrained_run_directory))
    baseline = load_pretrained_baseline(create_encoder())
    assert (baseline.kind, baseline.precision) == (BaselineKind.PRETRAINED, "bf16")
    assert baseline.model.default_precision == "fp32"


def test_load_pretrained_baseline_warns_if_loading_fails(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(pretrained, "are_weights_available", lambda name: True)
    monkeypatch.setattr(pretrained, "DINOV2_SMALL", f"local-dir:{tmp_path}")
    assert load_pretrained_baseline(create_encoder()) is None
    assert "without a pretrained baseline" in caplog.text


def test_baseline_from_model_keeps_name_and_precision(fast_bf16):
    baseline = Baseline.from_model(create_encoder())
    assert (baseline.name, baseline.kind, baseline.precision) == ("compact", BaselineKind.USER_SUPPLIED, "fp32")


def test_match_input_format_keeps_compatible_baseline():
    baseline_model = create_encoder()
    assert match_input_format(baseline_model, create_encoder()) is baseline_model


def test_match_input_format_adds_channels():
    baseline_model = create_encoder()
    multispectral_model = baseline_model.clone_with_random_weights(baseline_model.spec.with_num_channels(6))
    matched_model = match_input_format(baseline_model, multispectral_model)
    grayscale = torch.rand(2, 1, 32, 32)
    expected = baseline_model(grayscale.expand(-1, 3, -1, -1))
    torch.testing.assert_close(matched_model(grayscale.expand(-1, 6, -1, -1)), expected, atol=1e-4, rtol=1e-4)

"""Without a `baseline` argument, `evaluate` compares with a frozen pretrained model if its weights are available."""

import pytest

import twinview
from twinview.evaluation import baselines, evaluator
from twinview.models import pretrained


@pytest.fixture(scope="module", autouse=True)
def offer_pretrained_baseline(pretrained_run_directory):
    """Stand in for DINOv2 with a model that was trained on the synthetic classes."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(pretrained, "are_weights_available", lambda name: True)
        monkeypatch.setattr(pretrained, "DINOV2_SMALL", str(pretrained_run_directory))
        monkeypatch.setattr(baselines, "PRETRAINED_IMAGE_SIZE", 16)
        monkeypatch.setattr(evaluator, "MAX_PRETRAINED_TRAIN_IMAGES", 30)
        yield


@pytest.fixture(scope="module")
def constant_encoder(pretrained_run_directory):
    """An encoder whose output does not depend on its input."""
    encoder = twinview.load(pretrained_run_directory).clone_with_random_weights()
    encoder.backbone.blocks[0][0].conv.weight.data.zero_()
    return encoder


@pytest.fixture(scope="module")
def evaluation(constant_encoder, labeled_directory):
    return twinview.evaluate(constant_encoder, labeled_directory)


def test_evaluate_finds_constant_encoder_worse_than_pretrained_baseline(evaluation):
    assert evaluation["outcome"] == "worse"


def test_evaluate_suggests_adapt_if_pretrained_baseline_wins(evaluation, labeled_directory):
    assert f"twinview adapt {labeled_directory} --out" in evaluation["verdict"]


def test_evaluate_subsamples_only_for_pretrained_baseline(evaluation):
    assert 30 <= evaluation["against_stock"]["train_images"] < 37
    assert evaluation["train_images"] == 60


def test_evaluate_skips_pretrained_baseline_on_request(constant_encoder, labeled_directory):
    assert twinview.evaluate(constant_encoder, labeled_directory, baseline="none")["against_stock"] is None

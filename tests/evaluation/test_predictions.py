from dataclasses import replace

import pytest
import torch

import twinview
from twinview.data.factory import load_dataset
from twinview.evaluation.predictions import predict_labeled_images
from twinview.models.embedding import decode_dataset


@pytest.fixture(scope="module")
def classifier(pretrained_run_directory):
    """An untrained classifier that lacks the class "across"."""
    encoder = twinview.load(pretrained_run_directory)
    return encoder.clone_with_config(replace(encoder.spec, classes=["dots", "down"]))


@pytest.fixture(scope="module")
def decoded(classifier, labeled_directory):
    return decode_dataset(classifier, load_dataset(labeled_directory / "test"))


def test_predictions_count_an_unknown_class_as_errors(classifier, decoded):
    predictions = predict_labeled_images(classifier, decoded)
    scores = predictions.compute_scores(decoded.source_indices)
    assert predictions.classes == ["dots", "down", "across"]
    assert scores["per_class"][2]["recall"] == 0


def test_predictions_are_equal_with_and_without_the_cache(classifier, decoded):
    expected = predict_labeled_images(classifier, decoded).logits
    torch.testing.assert_close(predict_labeled_images(classifier, decoded, use_cache=False).logits, expected)

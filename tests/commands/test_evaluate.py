"""`evaluate` on encoders."""

import json
import shutil

import pytest
import torch

import twinview
from twinview import TwinviewError


@pytest.fixture(scope="module", params=["lbfgs", "tutorial", "sgd", "wang-liu"])
def encoder_and_result(request, pretrained_run_directory, labeled_directory):
    encoder = twinview.load(pretrained_run_directory).train()
    return encoder, twinview.evaluate(encoder, labeled_directory, probe=request.param, probe_epochs=30)


def test_evaluate_probe_learns_the_classes(encoder_and_result):
    _, result = encoder_and_result
    assert result["models"][0]["linear"]["top1"] > 60
    assert result["models"][0]["few_labels"]


def test_evaluate_does_not_modify_the_encoder(encoder_and_result, pretrained_run_directory):
    encoder, _ = encoder_and_result
    expected = twinview.load(pretrained_run_directory).state_dict()
    torch.testing.assert_close(encoder.state_dict(), expected, atol=0, rtol=0)


def test_evaluate_compares_with_the_untrained_network(encoder_and_result, pretrained_run_directory):
    _, result = encoder_and_result
    assert [model["name"] for model in result["models"]] == [str(pretrained_run_directory), "untrained"]
    assert "The only baseline was an untrained network" in result["verdict"]


def test_evaluate_scores_the_whole_test_split_if_it_is_new(encoder_and_result):
    _, result = encoder_and_result
    assert result["test_images"] == 30
    assert result["test_images_seen_in_pretraining"] == 0
    assert "without labels" not in result["verdict"]


def test_evaluate_result_is_json_serializable(encoder_and_result):
    _, result = encoder_and_result
    assert json.loads(json.dumps(result)) == result


@pytest.fixture(scope="module")
def multi_dataset_results(pretrained_run_directory, labeled_directory, tmp_path_factory):
    """Results of a continued run on data with one duplicate in its test split, and on its own training images."""
    directory = tmp_path_factory.mktemp("multi_dataset")
    data_directory = shutil.copytree(labeled_directory, directory / "data")
    shutil.copy(data_directory / "train/dots/00.png", data_directory / "test/dots/renamed.png")
    encoder = twinview.pretrain(
        labeled_directory, directory / "run", init=pretrained_run_directory, steps=1, report=False
    )
    result = twinview.evaluate(encoder, data_directory, labeled_directory / "train", baseline=pretrained_run_directory)
    return result["data_sets"]


def test_evaluate_excludes_a_test_duplicate_of_a_training_image(multi_dataset_results):
    result = multi_dataset_results[0]
    assert result["test_images_copied_in_train"] == 1
    assert result["test_images_seen_in_pretraining"] == 0


def test_evaluate_reports_test_images_that_were_pretrained_on(multi_dataset_results):
    result = multi_dataset_results[1]
    assert result["test_images_seen_in_pretraining"] == result["test_images"] == 12
    assert "was trained on 12 scored images without labels" in result["verdict"]


def test_evaluate_compares_with_the_initial_weights(multi_dataset_results):
    _, untrained, initial, user_baseline = multi_dataset_results[0]["models"]
    assert untrained["name"] == "untrained"
    assert "weights" in initial["name"]
    assert initial["knn"] == user_baseline["knn"]


def test_evaluate_embeds_only_the_sample(pretrained_run_directory, labeled_directory, embedded_image_counts):
    result = twinview.evaluate(pretrained_run_directory, labeled_directory, sample=45, image_size=20)
    assert result["train_images"] + result["test_images"] == 45
    assert embedded_image_counts == [45, 45]


def test_evaluate_requires_two_classes(pretrained_run_directory, labeled_directory):
    with pytest.raises(TwinviewError, match=r"2 (or more )?classes"):
        twinview.evaluate(pretrained_run_directory, labeled_directory / "train" / "dots")


def test_evaluate_rejects_out_for_an_encoder(pretrained_run_directory, labeled_directory, tmp_path):
    with pytest.raises(TwinviewError, match="requires a classifier"):
        twinview.evaluate(pretrained_run_directory, labeled_directory, out=tmp_path / "page.html")

"""All commands share one pass of the backbone through the feature cache."""

import pytest

import twinview


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TWINVIEW_CACHE", str(tmp_path_factory.mktemp("cache")))


def test_commands_reuse_features_of_evaluate(
    pretrained_run_directory, labeled_directory, tmp_path, embedded_image_counts
):
    twinview.evaluate(pretrained_run_directory, labeled_directory)
    assert embedded_image_counts == [90, 90]  # The encoder and the untrained baseline.

    twinview.evaluate(pretrained_run_directory, labeled_directory)
    twinview.report(pretrained_run_directory, tmp_path / "report.html")
    twinview.pick(pretrained_run_directory, labeled_directory, count=3)
    classifier = twinview.finetune(pretrained_run_directory, labeled_directory, tmp_path / "classifier")
    twinview.predict(classifier, labeled_directory / "test")
    twinview.search(pretrained_run_directory, labeled_directory, labeled_directory / "test" / "dots")
    twinview.duplicates(pretrained_run_directory, labeled_directory)
    twinview.embed(pretrained_run_directory, labeled_directory)
    twinview.embed(pretrained_run_directory, labeled_directory, layer="z")
    assert embedded_image_counts == [90, 90]

import pytest
from helpers.local_timm_models import write_local_timm_model

import twinview
from twinview.data.factory import load_dataset
from twinview.data.statistics import DatasetStatistics, compute_dataset_statistics
from twinview.methods.adaptation import auto_config
from twinview.methods.invariance import InvarianceProbe
from twinview.training import profiling


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return twinview.load(write_local_timm_model(tmp_path_factory.mktemp("vit"), "test_vit"))


@pytest.fixture(scope="module")
def statistics(labeled_directory):
    return compute_dataset_statistics(load_dataset(labeled_directory).select_pretraining_images())


@pytest.fixture(autouse=True)
def fix_measurements(monkeypatch):
    monkeypatch.setattr(profiling, "measure_seconds_per_image", lambda model, size: 0.24)
    monkeypatch.setattr(DatasetStatistics, "is_orientation_invariant", False)


@pytest.mark.parametrize(
    ("seconds", "expected_image_size", "expected_sample_size"), [(9, 112, 20), (25, 154, 60), (600, 224, 60)]
)
def test_select_adaptation_config_fits_pass_to_budget(
    vit, statistics, monkeypatch, seconds, expected_image_size, expected_sample_size
):
    monkeypatch.setattr(auto_config, "MIN_IMAGE_COUNT", 20)
    layer, _ = auto_config.select_adaptation_config(statistics, vit, {"time": seconds})
    assert (layer["image_size"], layer["sample"]) == (expected_image_size, expected_sample_size)


def test_select_adaptation_config_keeps_image_size_of_run(pretrained_run_directory, statistics):
    layer, _ = auto_config.select_adaptation_config(statistics, twinview.load(pretrained_run_directory), {"time": 600})
    assert layer["image_size"] == 16


@pytest.mark.parametrize(("is_model_invariant", "expected_orientations"), [(True, 4), (False, 1)])
def test_select_adaptation_config_averages_rotations_only_for_invariant_model(
    vit, statistics, monkeypatch, is_model_invariant, expected_orientations
):
    monkeypatch.setattr(DatasetStatistics, "is_orientation_invariant", True)
    monkeypatch.setattr(InvarianceProbe, "is_rotation_invariant", is_model_invariant)
    layer, _ = auto_config.select_adaptation_config(statistics, vit, {"time": 600})
    assert layer["orientations"] == expected_orientations


@pytest.mark.parametrize(
    ("explicit_layer", "mean_cosine_similarity", "expected"),
    [({"time": 600}, 0.1, True), ({"time": 600}, 0.9, False), ({"time": 20}, 0.1, False), ({}, 0.1, False)],
)
def test_should_use_larger_backbone_needs_time_and_separable_images(
    vit, statistics, monkeypatch, explicit_layer, mean_cosine_similarity, expected
):
    monkeypatch.setattr(InvarianceProbe, "mean_cosine_similarity", mean_cosine_similarity)
    assert auto_config.should_use_larger_backbone(statistics, vit, explicit_layer) == expected

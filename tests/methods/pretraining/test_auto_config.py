import pytest

from twinview.config.layers import resolve_config
from twinview.methods.network_selection import Workload
from twinview.methods.pretraining.auto_config import select_pretraining_config

CPU_WORKLOAD = Workload(image_count=50_000, short_edge=32, num_channels=3, flops_per_second=4e11, is_accelerated=False)
GPU_WORKLOAD = CPU_WORKLOAD._replace(flops_per_second=2e14, is_accelerated=True)
SMALL_DATASET_WORKLOAD = CPU_WORKLOAD._replace(image_count=300)


def select_recipe(workload=CPU_WORKLOAD, **overrides):
    explicit_layer = {"precision": "bf16", **overrides}
    default_layer, _ = select_pretraining_config(workload, explicit_layer)
    return resolve_config([default_layer, explicit_layer])


def select_explanation(**overrides):
    _, reasons = select_pretraining_config(CPU_WORKLOAD, {"precision": "bf16", **overrides})
    return " ".join(reasons)


def compute_network_scale(workload=CPU_WORKLOAD, **overrides):
    recipe = select_recipe(workload, **overrides)
    return recipe.width * recipe.view_size


def test_auto_config_grows_network_with_time():
    assert compute_network_scale(time=10) < compute_network_scale(time=600) < compute_network_scale(time=36_000)


def test_auto_config_grows_network_with_epochs():
    assert compute_network_scale(epochs=1) < compute_network_scale(epochs=1000)


def test_auto_config_grows_network_with_device_throughput():
    assert compute_network_scale(time=300) < compute_network_scale(GPU_WORKLOAD, time=300)


def test_auto_config_limits_network_on_small_dataset():
    assert compute_network_scale(SMALL_DATASET_WORKLOAD, time=36_000) < compute_network_scale(time=36_000)


def test_auto_config_default_time_grows_with_dataset():
    assert select_recipe(SMALL_DATASET_WORKLOAD).time < select_recipe(CPU_WORKLOAD._replace(image_count=1_000_000)).time


def test_auto_config_explains_default_time():
    assert "No length given" in select_explanation()


def test_auto_config_gives_resnet_small_stem_without_blur_on_small_images():
    recipe = select_recipe(encoder="resnet18")
    assert (recipe.small_stem, recipe.blur, recipe.image_size) == (True, 0, 32)


def test_auto_config_explains_small_stem():
    assert "3x3 stem" in select_explanation(encoder="resnet18")


def test_auto_config_gives_resnet_standard_stem_with_blur_on_large_images():
    recipe = select_recipe(GPU_WORKLOAD._replace(short_edge=500), encoder="resnet18")
    assert (recipe.small_stem, recipe.blur, recipe.image_size) == (False, 0.5, 224)


def test_auto_config_takes_learning_rate_of_explicit_optimizer():
    assert select_recipe(optimizer="adamw").lr == 1e-3


def test_auto_config_scales_views_with_explicit_image_size():
    default_recipe = select_recipe(steps=10)
    assert select_recipe(steps=10, image_size=2 * default_recipe.image_size).view_size == 2 * default_recipe.view_size


@pytest.mark.parametrize(
    ("workload_fields", "overrides", "expected_probability"),
    [
        ({}, {}, 0),
        ({"num_channels": 5}, {}, 1),
        ({"is_orientation_invariant": True}, {}, 1),
        ({"is_orientation_invariant": True}, {"flip": 0.0}, 0),
    ],
)
def test_auto_config_rotates_images_without_canonical_orientation(workload_fields, overrides, expected_probability):
    assert select_recipe(CPU_WORKLOAD._replace(**workload_fields), **overrides).turn == expected_probability

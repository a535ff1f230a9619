from typing import get_args

import pytest

from twinview.config.layers import parse_layer, resolve_config
from twinview.config.presets import (
    AUTO_PRESET,
    FINETUNING_PRESETS,
    OPTIMIZER_DEFAULTS,
    PRETRAINING_PRESETS,
    VIEW_POLICIES,
    PolicyName,
    PresetName,
    ProtocolName,
)
from twinview.config.types import OptimizerName

NAMED_LAYERS = PRETRAINING_PRESETS | FINETUNING_PRESETS | VIEW_POLICIES | OPTIMIZER_DEFAULTS
PUBLISHED_FIELDS = (
    "batch_size",
    "epochs",
    "optimizer",
    "lr",
    "lr_scaling",
    "weight_decay",
    "temperature",
    "crop_min",
    "blur",
    "bank",
)


@pytest.mark.parametrize("name", NAMED_LAYERS)
def test_named_layer_is_valid(name):
    assert parse_layer(NAMED_LAYERS[name]) == NAMED_LAYERS[name]


@pytest.mark.parametrize(
    ("literal_type", "expected_names"),
    [
        (PresetName, {AUTO_PRESET, *PRETRAINING_PRESETS}),
        (ProtocolName, {AUTO_PRESET, *FINETUNING_PRESETS}),
        (PolicyName, set(VIEW_POLICIES)),
        (OptimizerName, set(OPTIMIZER_DEFAULTS)),
    ],
)
def test_literal_type_lists_every_named_layer(literal_type, expected_names):
    assert set(get_args(literal_type)) == expected_names


@pytest.mark.parametrize(
    ("preset", "published_values"),
    [
        ("simclr-imagenet", (4096, 100, "lars", 0.3, "linear", 1e-6, 0.1, 0.08, 0.5, False)),
        ("simclr-cifar10", (512, 1000, "lars", 1.0, "linear", 1e-6, 0.5, 0.08, 0, False)),
        ("stl10-tutorial", (256, 500, "adamw", 5e-4, "none", 1e-4, 0.07, 0.08, 1, False)),
        ("wang-liu", (128, 200, "sgd", 0.03, "none", 5e-4, 0.3, 0.2, 0, True)),
    ],
)
def test_pretraining_preset_has_published_hyperparameters(preset, published_values):
    recipe = resolve_config([PRETRAINING_PRESETS[preset]])
    assert tuple(getattr(recipe, name) for name in PUBLISHED_FIELDS) == published_values


@pytest.mark.parametrize(
    ("preset", "published_brightness_range"),
    [("simclr-imagenet", 0.8), ("simclr-cifar10", 0.4), ("stl10-tutorial", 0.5), ("wang-liu", 0.4)],
)
def test_pretraining_preset_has_published_color_jitter(preset, published_brightness_range):
    assert 0.8 * PRETRAINING_PRESETS[preset]["color_strength"] == published_brightness_range

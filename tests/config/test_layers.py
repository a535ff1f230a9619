import re
from pathlib import Path
from typing import get_type_hints

import pytest

from twinview import Recipe, TwinviewError
from twinview.config.layers import ConfigLayer, has_length, merge_layers, parse_duration, parse_layer, resolve_config


def test_config_layer_has_fields_and_types_of_recipe():
    assert get_type_hints(ConfigLayer, include_extras=True) == get_type_hints(Recipe, include_extras=True)


def test_parse_layer_converts_names_and_values():
    layer = parse_layer({"head-dim": "7", "time": "2m", "init": Path("run"), "lr_drops": [0.5]})
    assert layer == {"head_dim": 7, "time": 120, "init": "run", "lr_drops": (0.5,)}


def test_parse_layer_drops_unset_values():
    assert parse_layer({"lr": None, "seed": 0}) == {"seed": 0}


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"temperature": 0}, "`temperature` must be greater than 0; got 0"),
        ({"temperature": float("nan")}, "`temperature` must be a finite number"),
        ({"batch_size": 1}, "`batch_size` must be greater than or equal to 2; got 1"),
        ({"optimizer": "adam"}, "`optimizer` must be 'lars', 'sgd', 'adamw' or 'muon'; got 'adam'"),
        ({"time": "soon"}, "such as 90s, 10m or 2h; got 'soon'"),
        ({"epochs": 2, "steps": 4}, "length can be set only once"),
        ({"temprature": 1}, "Unknown setting 'temprature'. Did you mean temperature"),
    ],
)
def test_parse_layer_rejects_invalid_input(values, expected_message):
    with pytest.raises(TwinviewError, match=re.escape(expected_message)):
        parse_layer(values)


def test_merge_layers_prefers_later_layer():
    assert merge_layers({"lr": 0.1, "seed": 1}, {"lr": 0.2}) == {"lr": 0.2, "seed": 1}


@pytest.mark.parametrize(
    ("earlier_layer", "later_layer"),
    [
        ({"epochs": 100}, {"steps": 5}),
        ({"warmup_epochs": 10}, {"warmup_share": 0.1}),
        ({"hard_count": 8}, {"hard_share": 0.5}),
    ],
)
def test_merge_layers_removes_earlier_alternative(earlier_layer, later_layer):
    assert merge_layers(earlier_layer, later_layer) == later_layer


def test_merge_layers_does_not_modify_its_arguments():
    preset = {"epochs": 100}
    merge_layers(preset, {"steps": 5})
    assert preset == {"epochs": 100}


def test_resolve_config_fills_unset_fields_with_defaults():
    assert resolve_config([{"epochs": 100, "lr": 0.1}, {"steps": 5}]) == Recipe(steps=5, lr=0.1)


@pytest.mark.parametrize(("layer", "expected"), [({"time": 1}, True), ({"steps": 1}, True), ({"lr": 1}, False)])
def test_has_length_detects_length_fields(layer, expected):
    assert has_length(layer) == expected


@pytest.mark.parametrize(
    ("duration", "expected_seconds"),
    [(90, 90), ("90", 90), ("90s", 90), ("1.5 min", 90), ("1h30m", 5400), ("2H", 7200), ("2 hours 5 seconds", 7205)],
)
def test_parse_duration_returns_seconds(duration, expected_seconds):
    assert parse_duration(duration) == expected_seconds

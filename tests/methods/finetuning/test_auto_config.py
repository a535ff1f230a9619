import pytest

import twinview
from twinview.methods.finetuning.auto_config import select_scratch_config, select_tuning_config


@pytest.fixture(scope="module")
def encoder(pretrained_run_directory):
    return twinview.load(pretrained_run_directory)


@pytest.mark.parametrize(
    ("label_count", "explicit_layer", "expected_steps", "expected_freeze"),
    [
        (149, {}, 0, "backbone"),
        (150, {}, 50, "bn"),
        (6400, {}, 2000, "bn"),
        (1_000_000, {}, 5000, "bn"),
        (10, {"lr": 0.01}, 50, "bn"),
        (10, {"epochs": 3}, None, "bn"),
    ],
)
def test_tuning_config_keeps_the_probe_below_50_labels_per_class(
    encoder, label_count, explicit_layer, expected_steps, expected_freeze
):
    layer, _ = select_tuning_config(encoder, label_count, 3, explicit_layer)
    assert layer.get("steps") == expected_steps
    assert layer["freeze"] == expected_freeze


@pytest.mark.parametrize(("label_count", "expected_factor"), [(500, 1), (2000, 2), (1_000_000, 10)])
def test_tuning_config_raises_the_learning_rate_with_the_label_count(encoder, label_count, expected_factor):
    base_layer, _ = select_tuning_config(encoder, 200, 3, {})
    layer, _ = select_tuning_config(encoder, label_count, 3, {})
    assert layer["lr"] == pytest.approx(expected_factor * base_layer["lr"])


def test_scratch_config_trains_even_with_few_labels(encoder):
    layer, _ = select_scratch_config(encoder, 10, {})
    assert layer["steps"] == 1000

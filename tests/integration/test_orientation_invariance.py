"""The automatic configuration rotates views only for data without a preferred orientation."""

import numpy as np
import pytest
from helpers.synthetic_data import QUICK_SETTINGS
from helpers.textures import VERTICAL_RAMP, create_textures

import twinview
from twinview.checkpoint.run_directory import RunDirectory


@pytest.mark.parametrize(
    ("brightness_slope", "settings", "expected_probability"),
    [(0, {}, 1), (20, {}, 0), (0, {"turn": 0}, 0), (0, {"policy": "digits"}, 0)],
    ids=["invariant", "bright-top", "explicit-setting", "explicit-policy"],
)
def test_pretrain_selects_rotation_probability(tmp_path, brightness_slope, settings, expected_probability):
    images = (create_textures() - brightness_slope * VERTICAL_RAMP).clip(0, 255).astype(np.uint8)
    twinview.pretrain(images, tmp_path, **QUICK_SETTINGS | {"steps": 1} | settings)
    metadata = RunDirectory(tmp_path).read_metadata()
    assert metadata.recipe.turn == expected_probability
    assert any("90 degrees" in reason for reason in metadata.config_reasons) == bool(expected_probability)

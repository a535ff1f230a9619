from dataclasses import fields

import pytest

from twinview import Recipe, TwinviewError
from twinview.config.recipe import RECIPE_FIELDS
from twinview.config.schema import LossConfig


def test_recipe_fields_have_help_sentences():
    assert [name for name, field in RECIPE_FIELDS.items() if not field.metadata["help"].endswith(".")] == []


def test_recipe_rejects_two_lengths():
    with pytest.raises(TwinviewError, match=r"only once; got epochs=2\.0 and steps=4"):
        Recipe(epochs=2, steps=4)


def test_get_view_size_grows_in_first_half():
    recipe = Recipe(view_size=48, growing_views=True)
    assert [recipe.get_view_size(progress) for progress in (0, 0.25, 0.5, 1)] == [24, 32, 48, 48]


def test_get_view_size_is_constant_by_default():
    assert Recipe(image_size=48).get_view_size(0) == 48


def test_from_config_extracts_one_group():
    config = LossConfig.from_config(Recipe(temperature=0.7))
    assert config == LossConfig(temperature=0.7)
    assert "lr" not in {field.name for field in fields(config)}

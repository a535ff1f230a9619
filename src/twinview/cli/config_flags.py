"""One flag for each field of `Recipe`, derived from the field's type and help text."""

from dataclasses import dataclass, field, make_dataclass
from typing import TYPE_CHECKING, Annotated, get_type_hints

from cyclopts import Group, Parameter

from twinview.config.recipe import RECIPE_FIELDS, Recipe
from twinview.config.schema import ArchitectureConfig, AugmentationConfig, LossConfig, MethodConfig, OptimizerConfig

# A flag is listed under the first of these classes that has its field. `Recipe` inherits from the others.
HELP_SECTION_TITLES = {
    AugmentationConfig: "Augmentation",
    ArchitectureConfig: "Architecture",
    LossConfig: "Loss",
    MethodConfig: "Method",
    OptimizerConfig: "Optimizer",
    Recipe: "Training",
}


def _create_recipe_flags_class() -> type:
    """Create a dataclass with the fields of `Recipe`. All default to None, so an absent flag overrides nothing."""
    field_types = get_type_hints(Recipe) | {"time": str}  # A duration is typed with its unit, as in 10m.
    sections = {
        config_class: Group(title, sort_key=index)
        for index, (config_class, title) in enumerate(HELP_SECTION_TITLES.items(), start=1)
    }
    flag_fields = []
    for name, recipe_field in RECIPE_FIELDS.items():
        section = next(section for config_class, section in sections.items() if hasattr(config_class, name))
        parameter = Parameter(help=recipe_field.metadata["help"], group=section, consume_multiple=name == "lr_drops")
        flag_fields.append((name, Annotated[field_types[name] | None, parameter], field(default=None)))
    flags_class = make_dataclass("RecipeFlags", flag_fields, frozen=True, kw_only=True, module=__name__)
    return Parameter(name="*")(flags_class)


if TYPE_CHECKING:
    # A type checker cannot see generated fields. The commands only convert the instance to a dict.
    @dataclass(frozen=True)
    class RecipeFlags:
        """The values of the flags, by field name."""

else:
    RecipeFlags = _create_recipe_flags_class()

DEFAULT_RECIPE_FLAGS = RecipeFlags()

"""The grid of a sweep: its parsing, and the arms that its combinations give."""

import json
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import yaml

from twinview.config.layers import merge_layers
from twinview.config.method_fields import find_unused_fields
from twinview.config.user_config import UserConfig, read_user_config
from twinview.errors import TwinviewError, format_parameter

# One or more strings such as "lr=0.01,0.03", or a list of values by name.
GridArgument = str | Sequence[str] | Mapping[str, Sequence[Any]]
Grid = dict[str, list[Any]]

# A larger grid is most likely a mistake, and could not resolve its differences.
MAX_ARM_COUNT = 256


class SweepArm(NamedTuple):
    """One combination of a grid's values.

    Attributes:
        values: The combination, without the settings that its method does not read.
        user_config: The choices with which `pretrain` would train it.
    """

    values: dict[str, Any]
    user_config: UserConfig

    @property
    def name(self) -> str:
        """A name such as "lr=0.01 method=byol"."""
        return " ".join(f"{name}={value}" for name, value in self.values.items())


def parse_grid(argument: GridArgument) -> Grid:
    """Convert the `grid` argument to lists of values. `create_arms` validates the names and the values.

    Args:
        argument: The user's grid.

    Returns:
        The values by setting.

    Raises:
        TwinviewError: If an entry is malformed or empty, or a setting is repeated.
    """
    if isinstance(argument, Mapping):
        entries = list(argument.items())
    else:
        entries = [_parse_entry(text) for text in ([argument] if isinstance(argument, str) else argument)]
    grid: Grid = {}
    for name, values in entries:
        name = name.strip().lstrip("-").replace("-", "_")
        # The grid is saved as JSON, and compared with the saved one when the sweep resumes.
        values = json.loads(json.dumps(values, default=_convert_to_json))
        if not isinstance(values, list) or not values:
            raise TwinviewError(f"{format_parameter('grid')} needs a list of values for {name}; got {values!r}.")
        if name in grid:
            raise TwinviewError(f"{format_parameter('grid')} names {name} twice. List its values once, with commas.")
        grid[name] = values
    if "seed" in grid:
        raise TwinviewError(f"Seeds are repetitions, not arms. Use {format_parameter('seeds', len(grid['seed']))}.")
    return grid


def create_arms(grid: Grid, base_config: UserConfig) -> list[SweepArm]:
    """Combine a grid's values.

    Args:
        grid: Values for fields of `Recipe`, `preset` or `policy`.
        base_config: The user's other choices. The grid takes precedence.

    Returns:
        The distinct arms. A method that does not read a setting gets one arm for all of its values.

    Raises:
        TwinviewError: If a name or a value is invalid, or there are too few or too many arms.
    """
    arms: list[SweepArm] = []
    for combination in product(*grid.values()):
        values = dict(zip(grid, combination, strict=True))
        unused_fields = find_unused_fields(_apply_values(values, base_config).overrides)
        values = {name: value for name, value in values.items() if name not in unused_fields}
        user_config = _apply_values(values, base_config)
        if all(user_config != arm.user_config for arm in arms):
            arms.append(SweepArm(values, user_config))
        if len(arms) > MAX_ARM_COUNT:
            raise TwinviewError(f"{format_parameter('grid')} has more than {MAX_ARM_COUNT} combinations. Remove some.")
    if len(arms) < 2:
        raise TwinviewError(
            f"A sweep needs at least two values of a setting that the method reads, such as "
            f"{format_parameter('grid', 'lr=0.01,0.03')}."
        )
    return arms


def _convert_to_json(value: object) -> object:
    """Convert a NumPy value or a range to numbers, and anything else, such as a path, to text."""
    return np.asarray(value).tolist() if isinstance(value, np.ndarray | np.generic | range) else str(value)


def _parse_entry(text: str) -> tuple[str, Any]:
    name, _, values = text.partition("=")
    try:
        return name, yaml.safe_load(f"[{values}]")  # A YAML list has unquoted words, numbers and nested lists.
    except yaml.YAMLError as error:
        raise TwinviewError(f"{format_parameter('grid', text)} must have the form NAME=VALUE,VALUE.") from error


def _apply_values(values: Mapping[str, Any], base_config: UserConfig) -> UserConfig:
    fields = dict(values)
    preset = fields.pop("preset", base_config.preset)
    policy = fields.pop("policy", base_config.policy)
    config = read_user_config(fields, preset=preset, policy=policy)
    return UserConfig(merge_layers(base_config.overrides, config.overrides), config.preset, config.policy)

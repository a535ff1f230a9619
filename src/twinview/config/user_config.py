"""The part of the config that the user supplies: a preset, a view policy, a TOML file and keywords."""

import json
import tomllib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinview.config.layers import ConfigLayer, merge_layers, parse_layer
from twinview.config.presets import AUTO_PRESET, PRETRAINING_PRESETS, VIEW_POLICIES
from twinview.errors import TwinviewError, format_parameter, format_suggestions
from twinview.utils.typing import PathLike


@dataclass(frozen=True)
class UserConfig:
    """The user's validated choices. A run resumes only if they are repeated.

    Attributes:
        overrides: The fields that the user set, by keyword, flag or TOML file.
        preset: The name of a preset. The training method looks it up.
        policy: The name of a view policy, or None.

    Raises:
        TwinviewError: If a value in `overrides` is invalid.
    """

    overrides: ConfigLayer
    preset: str = AUTO_PRESET
    policy: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "overrides", parse_layer(self.overrides))
        # A recipe may have 0 steps, for a classifier that keeps its probe, but only by an automatic choice.
        if self.overrides.get("steps") == 0:
            raise TwinviewError(f"{format_parameter('steps')} must be at least 1; got 0.")

    @property
    def explicit_layer(self) -> ConfigLayer:
        """The view policy and the overrides, which take precedence over presets and automatic defaults."""
        policy_layer = VIEW_POLICIES[self.policy] if self.policy else ConfigLayer()
        implied_layer = ConfigLayer(fit="crop") if "center_crop" in self.overrides else ConfigLayer()
        return merge_layers(policy_layer, implied_layer, self.overrides)

    def serialize(self, extra_fields: Mapping[str, str | bool | None] | None = None) -> dict[str, Any]:
        """Convert to the flat form that is saved with a run or a study.

        Args:
            extra_fields: Further values that identify the run. Those that are None or False are omitted.

        Returns:
            JSON values, which compare equal to those that are read back from the file.
        """
        identity = {"preset": self.preset, "policy": self.policy, **(extra_fields or {})}
        set_fields = {name: value for name, value in identity.items() if value}
        return dict(json.loads(json.dumps({**set_fields, **self.overrides})))


def read_user_config(
    keywords: Mapping[str, object],
    config_path: PathLike | None = None,
    preset: str | None = None,
    policy: str | None = None,
    *,
    presets: Collection[str] = PRETRAINING_PRESETS,
) -> UserConfig:
    """Combine a command's arguments with its TOML file. The arguments take precedence.

    Args:
        keywords: Values for fields of `Recipe`, where None means unset.
        config_path: A TOML file with fields of `Recipe`, and optionally `preset` and `policy`.
        preset: `"auto"` or one of `presets`, in any letter case.
        policy: The name of a view policy, in any letter case.
        presets: The names of the presets that the command accepts.

    Returns:
        The validated choices.

    Raises:
        TwinviewError: If the file cannot be read, or a name or a value is invalid.
    """
    file_values = {} if config_path is None else _read_toml(Path(config_path))
    file_preset = file_values.pop("preset", AUTO_PRESET)
    file_policy = file_values.pop("policy", None)
    preset = _parse_choice("preset", preset or file_preset, [AUTO_PRESET, *presets])
    policy = policy or file_policy
    if policy:
        policy = _parse_choice("policy", policy, list(VIEW_POLICIES))
    return UserConfig(merge_layers(parse_layer(file_values), parse_layer(keywords)), preset, policy)


def _parse_choice(parameter: str, value: object, choices: Sequence[str]) -> str:
    """Return `value` in lower case, or raise an error that lists `choices`."""
    choice = str(value).lower()
    if choice not in choices:
        raise TwinviewError(
            f"{format_parameter(parameter)} must be one of {', '.join(choices)}; got {value!r}."
            f"{format_suggestions(choice, choices)}"
        )
    return choice


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))  # Windows editors may add a byte order mark.
    except (OSError, ValueError) as error:
        raise TwinviewError(f"Cannot read {format_parameter('config', str(path))} as UTF-8 TOML: {error}") from error

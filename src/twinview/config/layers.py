"""Config layers: partial configs that are merged in order of precedence, and resolved into one `Recipe`."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, cast

from twinview.config.recipe import LENGTH_FIELDS, RECIPE_FIELDS, Recipe
from twinview.config.types import (
    FreezeMode,
    GroupRole,
    IntAtLeastTwo,
    Interpolation,
    LossName,
    LRScaling,
    MethodName,
    Momentum,
    NonNegativeFloat,
    NonNegativeInt,
    OptimizerName,
    OrientationCount,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    Precision,
    ResizeMode,
    ScheduleName,
    SideLength,
    Standardization,
    UnitInterval,
)
from twinview.errors import TwinviewError, format_parameter, format_suggestions

# The fields of each tuple express one quantity in different units, so at most one of them may reach the recipe.
ALTERNATIVE_FIELDS = (LENGTH_FIELDS, ("warmup_epochs", "warmup_share"), ("hard_share", "hard_count"))
DURATION_TERM_PATTERN = r"\s*(\d*\.?\d+)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?|rs?)?)\s*"
SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600}


class ConfigLayer(TypedDict, total=False):
    """Values for some of the fields of `Recipe`, with the same names and types.

    The type checker verifies layers that are written in code. `parse_layer` validates those that come from the user.
    """

    # AugmentationConfig
    views: PositiveInt
    crop_min: PositiveFraction
    fit: ResizeMode
    interpolation: Interpolation
    flip: UnitInterval
    turn: UnitInterval
    tilt: NonNegativeFloat
    jitter: UnitInterval
    color_strength: NonNegativeFloat
    hue: UnitInterval | None
    grey: UnitInterval
    blur: UnitInterval
    cutout: UnitInterval
    noise: UnitInterval
    sobel: UnitInterval
    one_branch: bool
    reverse_order: bool

    # ArchitectureConfig
    encoder: str
    width: PositiveFloat
    depth: NonNegativeInt
    small_stem: bool
    zero_init: bool
    head_layers: NonNegativeInt
    head_width: PositiveInt | None
    head_dim: PositiveInt
    head_bn: bool

    # LossConfig
    loss: LossName
    temperature: PositiveFloat
    normalize: bool
    margin: NonNegativeFloat
    negative_weight: PositiveFloat | None
    hard_share: PositiveFraction
    hard_count: PositiveInt | None
    group_role: GroupRole

    # MethodConfig
    method: MethodName
    teacher_momentum: UnitInterval
    queue_size: PositiveInt
    predictor_width: PositiveInt
    invariance_weight: NonNegativeFloat
    variance_weight: NonNegativeFloat
    covariance_weight: NonNegativeFloat
    redundancy_weight: NonNegativeFloat
    prototypes: IntAtLeastTwo
    teacher_temperature: PositiveFloat

    # OptimizerConfig
    optimizer: OptimizerName
    lr: PositiveFloat
    lr_scaling: LRScaling
    momentum: Momentum
    nesterov: bool
    weight_decay: NonNegativeFloat
    schedule: ScheduleName
    warmup_epochs: NonNegativeFloat | None
    warmup_share: UnitInterval
    lr_floor: UnitInterval
    lr_drops: tuple[PositiveFraction, ...]
    lr_drop_factor: PositiveFraction
    lr_per_epoch: bool

    # Recipe
    time: PositiveFloat | None
    epochs: PositiveFloat | None
    steps: NonNegativeInt | None
    batch_size: IntAtLeastTwo
    chunk_size: IntAtLeastTwo | None
    image_size: SideLength
    view_size: SideLength | None
    growing_views: bool
    local_views: NonNegativeInt
    local_view_size: SideLength | None
    local_crop_min: PositiveFraction
    local_crop_max: PositiveFraction
    orientations: OrientationCount
    center_crop: PositiveFraction
    standardize: Standardization
    init: str | None
    bank: bool
    bank_momentum: UnitInterval
    freeze: FreezeMode
    refit_bn: bool
    precision: Precision | None
    speedups: bool
    sample: IntAtLeastTwo | None
    seed: NonNegativeInt


def parse_layer(values: Mapping[str, object]) -> ConfigLayer:
    """Validate untyped input, such as keywords or a TOML table, and convert it to a layer.

    Args:
        values: Values by field name, where `-` may replace `_`. None means unset. `time` may be a duration such as
            `"10m"`, and `init` a path.

    Returns:
        The fields that are set, converted to their types.

    Raises:
        TwinviewError: If a name is not a field of `Recipe`, a value is invalid, or the length is set twice.
    """
    fields: dict[str, Any] = {name.replace("-", "_"): value for name, value in values.items() if value is not None}
    for name in fields:
        if name not in RECIPE_FIELDS:
            raise TwinviewError(f"Unknown setting {name!r}.{format_suggestions(name, RECIPE_FIELDS)}")
    if "time" in fields:
        fields["time"] = parse_duration(fields["time"])
    if isinstance(fields.get("init"), os.PathLike):
        fields["init"] = os.fspath(fields["init"])
    validated = Recipe(**fields)
    return cast(ConfigLayer, {name: getattr(validated, name) for name in fields})


def merge_layers(*layers: ConfigLayer) -> ConfigLayer:
    """Merge layers into one.

    Args:
        layers: In order of increasing precedence. A field also removes its alternatives from earlier layers: for
            example, `steps` removes a preset's `epochs`.

    Returns:
        A new layer.
    """
    merged: dict[str, object] = {}
    for layer in layers:
        for alternatives in ALTERNATIVE_FIELDS:
            if any(name in layer for name in alternatives):
                merged = {name: value for name, value in merged.items() if name not in alternatives}
        merged.update(layer)
    return cast(ConfigLayer, merged)


def resolve_config(layers: Iterable[ConfigLayer]) -> Recipe:
    """Resolve layers into a complete config.

    Args:
        layers: In order of increasing precedence, as for `merge_layers`.

    Returns:
        The recipe. A field that no layer sets has its default.

    Raises:
        TwinviewError: If a merged value is invalid.
    """
    return Recipe(**merge_layers(*layers))


def has_length(layer: ConfigLayer) -> bool:
    """Check whether a layer sets the length of training.

    Args:
        layer: Any layer.

    Returns:
        True if it has `time`, `epochs` or `steps`.
    """
    return any(name in layer for name in LENGTH_FIELDS)


def parse_duration(duration: str | float) -> float:
    """Convert a duration to seconds.

    Args:
        duration: A number of seconds, or text such as `90`, `90s`, `10m`, `2h` or `1h30m`.

    Returns:
        The duration in seconds.

    Raises:
        TwinviewError: If the text has another form.
    """
    if not isinstance(duration, str):
        return duration
    text = duration.lower()
    if re.fullmatch(r"\s*[\d.]+\s*", text):
        text += "s"
    if not re.fullmatch(f"(?:{DURATION_TERM_PATTERN})+", text):
        raise TwinviewError(f"{format_parameter('time')} must be a duration such as 90s, 10m or 2h; got {duration!r}.")
    return sum(float(amount) * SECONDS_PER_UNIT[unit[0]] for amount, unit in re.findall(DURATION_TERM_PATTERN, text))

"""The fields of `Recipe` that only some pretraining methods read."""

from dataclasses import fields

from twinview.config.layers import ConfigLayer
from twinview.config.schema import LossConfig, MethodConfig
from twinview.config.types import DEFAULT_METHOD
from twinview.errors import format_parameter
from twinview.utils.logging import logger

FIELDS_BY_METHOD = {
    DEFAULT_METHOD: ("bank", "bank_momentum", *(field.name for field in fields(LossConfig))),
    "moco": ("temperature", "teacher_momentum", "queue_size"),
    "nnclr": ("temperature", "predictor_width", "queue_size"),
    "supcon": ("temperature",),
    "byol": ("teacher_momentum", "predictor_width"),
    "simsiam": ("predictor_width",),
    "vicreg": ("invariance_weight", "variance_weight", "covariance_weight"),
    "barlow-twins": ("redundancy_weight",),
    "dino": ("temperature", "teacher_temperature", "teacher_momentum", "prototypes"),
}
METHOD_SPECIFIC_FIELDS = frozenset(
    {*FIELDS_BY_METHOD[DEFAULT_METHOD], *(field.name for field in fields(MethodConfig))} - {"method"}
)
# The methods whose `temperature` weights negatives in a softmax.
CONTRASTIVE_METHODS = (DEFAULT_METHOD, "moco", "nnclr", "supcon")


def get_unused_fields(method: str) -> frozenset[str]:
    """Get the fields that a pretraining method does not read.

    Args:
        method: A value of `Recipe.method`.

    Returns:
        Their names. There are none for a custom method, which may read any field.
    """
    return METHOD_SPECIFIC_FIELDS.difference(FIELDS_BY_METHOD.get(method, METHOD_SPECIFIC_FIELDS))


def find_unused_fields(overrides: ConfigLayer) -> list[str]:
    """List the settings that the selected pretraining method does not read.

    Args:
        overrides: The user's fields, including any `method`.

    Returns:
        Their names, sorted.
    """
    return sorted(get_unused_fields(overrides.get("method", DEFAULT_METHOD)).intersection(overrides))


def warn_of_pretraining_fields(overrides: ConfigLayer) -> None:
    """Warn of each setting of a pretraining method, in a command that has another loss.

    It is not an error, so that one TOML file can serve several commands.

    Args:
        overrides: The user's fields.
    """
    for name in sorted(METHOD_SPECIFIC_FIELDS.union({"method"}).intersection(overrides)):
        logger.warning(f"{format_parameter(name)} has no effect here. It is a setting of `pretrain`.")

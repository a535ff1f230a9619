"""The contents of study.json. The aliases are the saved keys, so they must not change."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from twinview.config.layers import ConfigLayer

METADATA_FILENAME = "study.json"
SWEEP_KIND = "sweep"
# The time budget of a study that is given no length: the longest default of a single `pretrain` run.
DEFAULT_BUDGET_SECONDS = 600


class _SavedModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True)


class StudyRequest(_SavedModel):
    """The arguments that identify a study. It resumes only if they are repeated.

    Attributes:
        kind: The name of the experiment.
        seed_count: Number of runs per arm.
        user_config: The serialized settings and policy.
        image_count: Number of training images.
        arm_names: The selected arms and series. Empty for all.
        grid: The values of a sweep, by setting.
    """

    kind: str
    seed_count: Annotated[int, Field(alias="seeds")]
    user_config: Annotated[dict[str, Any], Field(alias="request")]
    image_count: Annotated[int, Field(alias="images")]
    arm_names: Annotated[list[str], Field(alias="arms")] = []
    grid: dict[str, list[Any]] = {}


class StudyMetadata(_SavedModel):
    """A study's request, and the choices that were made when it started.

    Attributes:
        request: The arguments that identify the study.
        base_config: The settings that every arm starts from. It is empty in a sweep.
        step_count: The length of an arm, at the base batch size, or 0 in a sweep.
    """

    request: Annotated[StudyRequest, Field(alias="asked")]
    base_config: Annotated[ConfigLayer, Field(alias="base")]
    step_count: Annotated[int, Field(alias="steps")]


def get_budget_seconds(overrides: ConfigLayer) -> float | None:
    """Get the time of a whole study.

    Args:
        overrides: The user's fields.

    Returns:
        Seconds, or None if the user has set the length of each arm in steps or epochs.
    """
    if "steps" in overrides or "epochs" in overrides:
        return None
    return overrides.get("time", DEFAULT_BUDGET_SECONDS)

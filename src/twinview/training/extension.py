"""The continuation of a run beyond the length that it was started with."""

from dataclasses import replace
from typing import Any

from twinview.checkpoint.metadata import RunMetadata
from twinview.checkpoint.run_directory import RunDirectory
from twinview.config.recipe import LENGTH_FIELDS
from twinview.errors import TwinviewError, format_parameter
from twinview.training.method import TrainingMethod


def plan_extension(run: RunDirectory, metadata: RunMetadata | None, method: TrainingMethod) -> RunMetadata | None:
    """Give an existing run the length that this call requests. Nothing is written.

    Args:
        run: The run directory.
        metadata: Its metadata, or None if it holds no run.
        method: The training method of this call.

    Returns:
        The metadata with the new length, or None if the run already has it, as when an extension is repeated.

    Raises:
        TwinviewError: If there is no run or no checkpoint, or the call sets no length.
    """
    extend = format_parameter("extend", True)
    if metadata is None:
        raise TwinviewError(f"{extend} needs an existing run, but {format_parameter('out', run.path)} holds none.")
    request = method.serialize_request()
    lengths: dict[str, Any] = {name: request.get(name) for name in LENGTH_FIELDS}
    if not any(lengths.values()):
        names = ", ".join(map(format_parameter, LENGTH_FIELDS))
        raise TwinviewError(f"{extend} needs the run's new total length. Set one of {names}.")
    if lengths == {name: metadata.overrides.get(name) for name in LENGTH_FIELDS}:
        return None
    if run.read_checkpoint() is None:
        raise TwinviewError(
            f"{extend} needs the optimizer state in {run.checkpoint_paths[0]}, which is missing or corrupt. Start a "
            f"new run from these weights with {format_parameter('init', run.path)}."
        )
    overrides = {name: value for name, value in (metadata.overrides | lengths).items() if value is not None}
    return replace(metadata, overrides=overrides, recipe=replace(metadata.recipe, **lengths), training_seconds=None)


def archive_finished_model(run: RunDirectory, step: int) -> None:
    """Rename a run's final model, if it has one, which makes the run unfinished.

    Args:
        run: The run that is being extended.
        step: The step at which the model was saved.
    """
    if run.model_path.exists():
        run.model_path.replace(run.model_path.with_stem(f"{run.model_path.stem}-step{step}"))

"""The names under which attributes and tensors are saved. These tables define the file format.

Each table maps a name in the code to its key on disk. To rename an attribute, change only the left side. A change to
the right side needs a new format version, and a migration. A key that no table lists is an error, because dropping it
would load the file with default values.
"""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import UnionType
from typing import Any, cast, get_args, get_origin, get_type_hints

import numpy as np

from twinview.checkpoint.metadata import ImageManifest, RunMetadata, TrainerState
from twinview.config.recipe import Recipe
from twinview.config.schema import ArchitectureConfig
from twinview.data.intensity_window import IntensityWindow
from twinview.errors import TwinviewError
from twinview.models.config import AnomalyConfig, DecisionThreshold, ModelConfig
from twinview.models.provenance import LabelTable, SignatureTable, TrainingDataHashes
from twinview.models.value_mapping import ValueMapping
from twinview.optim.lr_scheduler import TrainingSchedule
from twinview.utils.typing import Array
from twinview.utils.validation import get_type_adapter

# Keys of a safetensors file's metadata, whose values are JSON.
MODEL_CONFIG_KEY = "blueprint"
TRAINER_STATE_KEY = "position"

RUN_METADATA_KEYS = {
    "method": "kind",
    "overrides": "request",
    "recipe": "recipe",
    "config_reasons": "reasons",
    "model_config": MODEL_CONFIG_KEY,
    "decoded_size": "canvas",
    "image_count": "images",
    "data_fingerprint": "fingerprint",
    "device": "device",
    "process_count": "processes",
    "preparation_seconds": "preparing_seconds",
    "total_steps": "steps",
    "training_seconds": "training_seconds",
    "component_fingerprints": "own_parts",
    "initial_format_version": "began_in_format",
}
IMAGE_MANIFEST_KEYS = {
    "source": "source",
    "paths": "paths",
    "hashes": "hashes",
    "skipped": "skipped",
    "inherited_hashes": "inherited",
    "root": "root",
    "labels": "labels",
    "groups": "groups",
    "run_directory": "run_directory",
    "path_column": "path_column",
    "annotations": "annotations",
    "fps": "fps",
}
MODEL_CONFIG_KEYS = {
    "architecture": "architecture",
    "backbone_arguments": "timm_arguments",
    "bands": "bands",
    "image_size": "image_size",
    "center_crop": "center_crop",
    "interpolation": "interpolation",
    "mean": "mean",
    "std": "std",
    "intensity_windows": "windows",
    "classes": "classes",
    "fit": "fit",
    "uses_squash_crop": "squashes",
    "has_adapter": "adapted",
    "projection_dim": "projection",
    "orientations": "orientations",
    "ood_subspace_dim": "familiar_axes",
    "anomaly": "anomaly",
    "decision_threshold": "decision_threshold",
    "task": "task",
    "value_mapping": "value_mapping",
}
ANOMALY_CONFIG_KEYS = {
    "height": "height",
    "width": "width",
    "tile_rows": "tile_rows",
    "tile_columns": "tile_columns",
    "memory_size": "memory_size",
    "rank_decay": "rank_decay",
    "min_fitted_quantile": "min_fitted_quantile",
}
DECISION_THRESHOLD_KEYS = {
    "positive_class": "positive_class",
    "probability": "probability",
    "target_recall": "target_recall",
}
VALUE_MAPPING_KEYS = {
    "outputs": "outputs",
    "values": "values",
    "interval_radius": "interval_radius",
}
INTENSITY_WINDOW_KEYS = {
    "low": "low",
    "high": "high",
    "no_data": "no_data",
    "min_peak_magnitude": "faintest",
}
TRAINER_STATE_KEYS = {
    "step": "step",
    "elapsed_seconds": "seconds",
    "schedule": "plan",
    "scaler_state": "scaler",
}
SCHEDULE_KEYS = {
    "steps": "steps",
    "warmup_steps": "warmup",
    "steps_per_epoch": "per_epoch",
    "log_interval_steps": "log_every",
    "peak_lr": "peak",
    "revision_step": "revised_at",
    "revision_progress": "revised_share",
}
_KEYS_BY_TYPE: dict[Any, dict[str, str]] = {
    RunMetadata: RUN_METADATA_KEYS,
    ImageManifest: IMAGE_MANIFEST_KEYS,
    ModelConfig: MODEL_CONFIG_KEYS,
    AnomalyConfig: ANOMALY_CONFIG_KEYS,
    DecisionThreshold: DECISION_THRESHOLD_KEYS,
    ValueMapping: VALUE_MAPPING_KEYS,
    IntensityWindow: INTENSITY_WINDOW_KEYS,
    # These fields are also flags and keywords, so they are saved under their public names.
    Recipe: {field.name: field.name for field in fields(Recipe)},
    ArchitectureConfig: {field.name: field.name for field in fields(ArchitectureConfig)},
}

ENCODER_TENSOR_NAMES = {
    "adapter.mean": "adapter.centre",
    "adapter.basis": "adapter.basis",
    "adapter.rotation": "adapter.rotation",
    "adapter.mixing_weights": "adapter.shares",
    "adapter.weight": "adapter.weight",
    "adapter.bias": "adapter.bias",
    "ood_detector.mean": "familiarity.centre",
    "ood_detector.scale": "familiarity.spread",
    "ood_detector.basis": "familiarity.axes",
    "anomaly_detector.mean": "anomaly_detector.mean",
    "anomaly_detector.whitening": "anomaly_detector.whitening",
    "anomaly_detector.distance_mean": "anomaly_detector.distance_mean",
    "anomaly_detector.distance_std": "anomaly_detector.distance_std",
    "anomaly_detector.direction": "anomaly_detector.direction",
    "anomaly_detector.summary_mean": "anomaly_detector.summary_mean",
    "anomaly_detector.summary_scale": "anomaly_detector.summary_scale",
    "anomaly_detector.calibration_scores": "anomaly_detector.calibration_scores",
    "anomaly_detector.is_reference": "anomaly_detector.is_reference",
    "anomaly_detector.memory.center": "anomaly_detector.memory.center",
    "anomaly_detector.memory.projection": "anomaly_detector.memory.projection",
    "anomaly_detector.memory.entries": "anomaly_detector.memory.entries",
    "anomaly_detector.memory.distance_mean": "anomaly_detector.memory.distance_mean",
    "anomaly_detector.memory.distance_std": "anomaly_detector.memory.distance_std",
}
# The tensors of these submodules are saved under the names that their layers give them.
ENCODER_LAYER_PREFIXES = ("backbone.", "head.", "adapter.head.")
# A checkpoint holds the encoder under this prefix, beside a memory bank, a custom loss module and the optimizer state.
CHECKPOINT_ENCODER_PREFIX = "encoder."
METHOD_STATE_PREFIX = "method."  # Any name may follow, since a user can define a method.
TRAINING_STATE_PREFIXES = ("bank.", "function.", METHOD_STATE_PREFIX, "optimizer.")
PROVENANCE_TENSOR_NAMES = {
    "labeled": "seen.labelled",
    "unlabeled": "seen.unlabeled",
    "groups": "seen.groups",
    "head_only": "seen.head_only",
    "labels.hashes": "seen.labels.hashes",
    "labels.class_indices": "seen.labels.class_indices",
    "labels.distinct_labels": "seen.labels.distinct_labels",
    "labels.group_keys": "seen.labels.group_keys",
    "labels.is_inferred": "seen.labels.is_from_cluster",
    "signatures.hashes": "seen.signatures.hashes",
    "signatures.vectors": "seen.signatures.vectors",
    "signatures.neighbor_distances": "seen.signatures.neighbor_distances",
}

_UNKNOWN_NAME_ADVICE = "Upgrade twinview, or restore the file if it was edited."


def to_saved_dict(record: Any) -> dict[str, Any]:
    """Convert a record, and the records within it, to a dict with the on-disk keys.

    Args:
        record: A `RunMetadata` or an `ImageManifest`, or a record that one of them contains.

    Returns:
        A dict that can be serialized as JSON. It shares its lists with `record`.
    """
    keys = _KEYS_BY_TYPE[type(record)]
    return {keys[field.name]: _to_saved_value(getattr(record, field.name)) for field in fields(record)}


def from_saved_dict[T](record_type: type[T], saved: object, path: Path, key_prefix: str = "") -> T:
    """Invert `to_saved_dict`, and validate the result.

    Args:
        record_type: The class of the record.
        saved: Parsed JSON in the current format.
        path: The file that it came from, for error messages.
        key_prefix: Its location within that file, such as "blueprint.", for error messages.

    Returns:
        The record.

    Raises:
        TwinviewError: If a key is unknown, or a value is missing or invalid.
    """
    field_values = _from_saved_value(saved, record_type, path, key_prefix)
    try:
        record: T = get_type_adapter(cast(Any, record_type)).validate_python(field_values)
    except ValueError as error:
        first_error = error.errors()[0]  # type: ignore[attr-defined]
        location = key_prefix + _format_saved_location(record_type, first_error["loc"])
        raise TwinviewError(f"{path} is corrupt at '{location}': {first_error['msg']}") from error
    return record


def to_saved_trainer_state(state: TrainerState[TrainingSchedule]) -> dict[str, Any]:
    """Convert the state of a trainer to a dict with the on-disk keys.

    Args:
        state: The state to save.

    Returns:
        A dict that can be serialized as JSON.
    """
    schedule = {SCHEDULE_KEYS[field.name]: getattr(state.schedule, field.name) for field in fields(state.schedule)}
    field_values = vars(state) | {"schedule": schedule}
    return {TRAINER_STATE_KEYS[name]: value for name, value in field_values.items()}


def from_saved_trainer_state(saved: Mapping[str, Any], path: Path) -> TrainerState[dict[str, Any]]:
    """Invert `to_saved_trainer_state`.

    Args:
        saved: Parsed JSON.
        path: The checkpoint that it came from, for error messages.

    Returns:
        The state, whose `schedule` holds the saved fields by attribute name.

    Raises:
        TwinviewError: If a key is unknown.
    """
    state = TrainerState(**_restore_field_names(saved, TRAINER_STATE_KEYS, path, f"{TRAINER_STATE_KEY}."))
    schedule_prefix = f"{TRAINER_STATE_KEY}.{TRAINER_STATE_KEYS['schedule']}."
    return replace(state, schedule=_restore_field_names(state.schedule, SCHEDULE_KEYS, path, schedule_prefix))


def to_saved_tensor_name(name: str) -> str:
    """Return the on-disk name of a tensor.

    Args:
        name: A key of an encoder's state dict, or of the training state.

    Returns:
        Its name in a model file or a checkpoint.
    """
    prefix = CHECKPOINT_ENCODER_PREFIX if name.startswith(CHECKPOINT_ENCODER_PREFIX) else ""
    encoder_name = name.removeprefix(prefix)
    return prefix + ENCODER_TENSOR_NAMES.get(encoder_name, encoder_name)


def from_saved_tensor_name(saved_name: str, path: Path, is_training_state: bool) -> str:
    """Invert `to_saved_tensor_name`.

    Args:
        saved_name: The name of a tensor in a file.
        path: That file, for the error message.
        is_training_state: Whether the file is a checkpoint, as opposed to a model file.

    Returns:
        The name in memory.

    Raises:
        TwinviewError: If the name is not one of the format's. Loading a state dict checks the names of layers.
    """
    if is_training_state and saved_name.startswith(TRAINING_STATE_PREFIXES):
        return saved_name
    prefix = CHECKPOINT_ENCODER_PREFIX if is_training_state else ""
    if saved_name.startswith(prefix):
        encoder_name = saved_name.removeprefix(prefix)
        if encoder_name.startswith(ENCODER_LAYER_PREFIXES):
            return saved_name
        if name := _invert(ENCODER_TENSOR_NAMES).get(encoder_name):
            return prefix + name
    raise TwinviewError(f"{path} has the unknown tensor {saved_name!r}. {_UNKNOWN_NAME_ADVICE}")


def to_saved_arrays(training_data: TrainingDataHashes) -> dict[str, Array]:
    """Convert a model's provenance to arrays with their on-disk names.

    Args:
        training_data: The provenance.

    Returns:
        The arrays. Hashes are viewed as int64, which every version of safetensors supports.
    """
    arrays = {}
    for attribute_path, saved_name in PROVENANCE_TENSOR_NAMES.items():
        array = attrgetter(attribute_path)(training_data)
        arrays[saved_name] = array.view(np.int64) if array.dtype == np.uint64 else array
    return arrays


def from_saved_arrays(arrays: Mapping[str, Array]) -> TrainingDataHashes:
    """Invert `to_saved_arrays`.

    Args:
        arrays: Arrays by on-disk name. An absent one is taken to be empty.

    Returns:
        The provenance.
    """
    empty = TrainingDataHashes()
    columns_by_table: dict[str, dict[str, Any]] = {"": {}, "labels": {}, "signatures": {}}
    for attribute_path, saved_name in PROVENANCE_TENSOR_NAMES.items():
        if saved_name in arrays:
            table, _, column = attribute_path.rpartition(".")
            columns_by_table[table][column] = arrays[saved_name].view(attrgetter(attribute_path)(empty).dtype)
    return TrainingDataHashes(
        **columns_by_table[""],
        labels=LabelTable(**columns_by_table["labels"]),
        signatures=SignatureTable(**columns_by_table["signatures"]),
    )


def _to_saved_value(value: Any) -> Any:
    if is_dataclass(value):
        return to_saved_dict(value)
    if isinstance(value, dict):
        return {key: _to_saved_value(item) for key, item in value.items()}
    return value


def _from_saved_value(saved: Any, value_type: Any, path: Path, key_prefix: str) -> Any:
    """Replace on-disk keys by field names, at every depth. A value of the wrong type is left for validation."""
    if not isinstance(saved, dict):
        return saved
    if value_type in _KEYS_BY_TYPE:
        keys = _KEYS_BY_TYPE[value_type]
        return {
            name: _from_saved_value(value, _get_field_types(value_type)[name], path, f"{key_prefix}{keys[name]}.")
            for name, value in _restore_field_names(saved, keys, path, key_prefix).items()
        }
    if get_origin(value_type) is dict:
        item_type = get_args(value_type)[1]
        return {key: _from_saved_value(item, item_type, path, f"{key_prefix}{key}.") for key, item in saved.items()}
    return saved


def _restore_field_names(
    saved: Mapping[str, Any], keys: Mapping[str, str], path: Path, key_prefix: str
) -> dict[str, Any]:
    names = _invert(keys)
    for key in saved:
        if key not in names:
            raise TwinviewError(f"{path} has the unknown key '{key_prefix}{key}'. {_UNKNOWN_NAME_ADVICE}")
    return {names[key]: value for key, value in saved.items()}


def _format_saved_location(value_type: Any, location: tuple[str | int, ...]) -> str:
    """Spell the location of a validation error with on-disk keys, which is what the user sees in the file."""
    keys = []
    for name in map(str, location):
        if name in _KEYS_BY_TYPE.get(value_type, ()):
            keys.append(_KEYS_BY_TYPE[value_type][name])
            value_type = _get_field_types(value_type)[name]
        else:
            keys.append(name)
            value_type = get_args(value_type)[1] if get_origin(value_type) is dict else None
    return ".".join(keys)


@cache
def _get_field_types(record_type: type) -> dict[str, Any]:
    """Return the type of each field. That of an optional record is the record's."""
    field_types = get_type_hints(record_type)
    for name, field_type in field_types.items():
        if get_origin(field_type) is UnionType and get_args(field_type)[0] in _KEYS_BY_TYPE:
            field_types[name] = get_args(field_type)[0]
    return field_types


def _invert(keys: Mapping[str, str]) -> dict[str, str]:
    return {key: name for name, key in keys.items()}

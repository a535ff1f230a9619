"""Everything that depends on the format version of a saved file. The rest of the code knows only the current format.

| Format | What it introduced |
|---|---|
| 1 | The run directory |
| 2, 3 | Provenance in model files, labels in images.json, intensity validation, adapters, students, OOD detectors |
| 4 | Label tables and signatures in model files, a class-balanced loss, archived versions of a classifier |
| 5 | Patch-level anomaly detectors, decision thresholds |
| 6 | Tags and values, an anomaly detector's memory bank, pretraining methods other than SimCLR, multi-crop |

The `upgrade_*` functions work on parsed JSON with its on-disk keys, before `key_maps` converts it. A run keeps the
behavior of the format in which it was started, so that resuming it gives the same result as an uninterrupted run.
"""

from pathlib import Path
from typing import Any

from twinview.data.image_dataset import ImageDataset
from twinview.errors import TwinviewError
from twinview.models.provenance import TrainingDataHashes
from twinview.utils.atomic_io import link_or_copy

FORMAT_VERSION = 6
FORMAT_VERSION_KEY = "twinview_format"

# The values that reproduce the behavior of a format which lacks the key. They must not follow later defaults.
_MODEL_CONFIG_DEFAULTS = {
    "fit": "crop",
    "squashes": False,
    "adapted": False,
    "projection": 0,
    "orientations": 1,
    "familiar_axes": 0,
    "anomaly": None,
    "decision_threshold": None,
    "task": "single-label",
    "value_mapping": None,
}
_ANOMALY_CONFIG_DEFAULTS = {"memory_size": 0, "rank_decay": 1.0, "min_fitted_quantile": 0.1}
_RECIPE_DEFAULTS = {
    "fit": "crop",
    "reverse_order": False,
    "growing_views": False,
    "orientations": 1,
    "speedups": True,
    "sample": None,
    "method": "simclr",
    "teacher_momentum": 0.99,
    "queue_size": 4096,
    "predictor_width": 512,
    "invariance_weight": 25.0,
    "variance_weight": 25.0,
    "covariance_weight": 1.0,
    "redundancy_weight": 0.005,
    "prototypes": 1024,
    "teacher_temperature": 0.04,
    "local_views": 0,
    "local_view_size": None,
    "local_crop_min": 0.05,
    "local_crop_max": 0.4,
}


def check_format_version(version: object, path: Path) -> None:
    """Check that this release can read a file's format.

    Args:
        version: The value saved under `FORMAT_VERSION_KEY`: an integer in JSON, or its digits in safetensors.
        path: The file, for the error message.

    Raises:
        TwinviewError: If `version` is not an integer, or is newer than `FORMAT_VERSION`.
    """
    if not str(version).isdecimal():
        raise TwinviewError(f"{path} is corrupt: expected an integer for {FORMAT_VERSION_KEY}, got {version!r}.")
    if int(str(version)) > FORMAT_VERSION:
        raise TwinviewError(
            f"{path} has format version {version}, but this release reads up to {FORMAT_VERSION}. Upgrade twinview."
        )


def upgrade_model_config(saved: Any) -> Any:
    """Add the keys that a model config of an earlier format lacks.

    Args:
        saved: The parsed value of a `blueprint` key.

    Returns:
        The value in the current format. A malformed value is returned unchanged, for validation to report.
    """
    upgraded = _add_missing_keys(saved, _MODEL_CONFIG_DEFAULTS)
    if isinstance(upgraded, dict):
        upgraded["anomaly"] = _add_missing_keys(upgraded["anomaly"], _ANOMALY_CONFIG_DEFAULTS)
    return upgraded


def upgrade_run_metadata(saved: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that a run.json of an earlier format lacks.

    Args:
        saved: The parsed file.

    Returns:
        The content in the current format.
    """
    upgraded = {"began_in_format": 1, "own_parts": {}} | saved
    upgraded["blueprint"] = upgrade_model_config(saved.get("blueprint"))
    upgraded["recipe"] = _add_missing_keys(saved.get("recipe"), _RECIPE_DEFAULTS)
    return upgraded


def upgrade_estimate(saved: dict[str, Any]) -> dict[str, Any] | None:
    """Discard an accuracy estimate from before format 4, which could overstate the accuracy.

    Args:
        saved: The parsed estimate.json.

    Returns:
        The estimate, or None if it does not name its metric, as no estimate did before format 4.
    """
    return saved if "metric" in saved else None


def should_validate_intensity(initial_version: int) -> bool:
    """Check whether a run skips images that lie outside its intensity window. Format 1 trained on all of them.

    Args:
        initial_version: The format in which the run was started.

    Returns:
        False for format 1.
    """
    return initial_version > 1


def supports_label_updates(initial_version: int) -> bool:
    """Check whether a classifier run records the labels that an update merges with new ones.

    Args:
        initial_version: The format in which the run was started.

    Returns:
        False for format 1.
    """
    return initial_version > 1


def uses_balanced_loss(initial_version: int) -> bool:
    """Check whether a classifier that starts from a linear probe is trained with a class-balanced loss.

    Args:
        initial_version: The format in which the run was started.

    Returns:
        False before format 4.
    """
    return initial_version >= 4


def has_label_table(initial_version: int) -> bool:
    """Check whether a classifier's start.safetensors can hold the run's own labels.

    Args:
        initial_version: The format in which the run was started.

    Returns:
        False before format 4, for which the labels must be rebuilt from images.json.
    """
    return initial_version >= 4


def needs_provenance_from_run(training_data: TrainingDataHashes, is_supervised: bool) -> bool:
    """Check whether a file lacks provenance that its run directory can supply.

    Model files of format 1 hold no hashes, like checkpoints of any format. Before format 4, classifiers hold no labels.

    Args:
        training_data: The provenance that the file holds.
        is_supervised: Whether the run trained on labels.

    Returns:
        Whether the provenance must be rebuilt from images.json.
    """
    has_hashes = len(training_data.labeled) > 0 or len(training_data.unlabeled) > 0
    return not has_hashes or (is_supervised and len(training_data.labels) == 0)


def uses_legacy_image_selection(initial_version: int) -> bool:
    """Check whether a run selected its images by the rules of format 1.

    Those rules selected other images from some directory layouts, and never trained on the labels of a `val` split.

    Args:
        initial_version: The format in which the run was started.

    Returns:
        True for format 1.
    """
    return initial_version == 1


def can_restore_legacy_selection(recorded_paths: list[str], dataset: ImageDataset, is_finished: bool) -> bool:
    """Check whether a format-1 run can continue on the images that it recorded.

    Args:
        recorded_paths: The paths in the run's images.json.
        dataset: The images that the current rules select.
        is_finished: Whether the run has a final model.

    Returns:
        Whether every recorded file exists. A finished run must also differ from `dataset` only by the `val` split, so
        that changed data is still reported.
    """
    root = dataset.root
    if root is None or not all((root / path).exists() for path in recorded_paths):
        return False
    if not is_finished:
        return True
    paths_without_val = {path for path, split in zip(dataset.paths, dataset.splits, strict=True) if split != "val"}
    return paths_without_val == set(recorded_paths)


def archive_unversioned_model(previous_model_path: Path, destination: Path) -> bool:
    """Archive the earlier version of a classifier that was updated in format 3, which retained only that one file.

    Args:
        previous_model_path: The model-previous.safetensors of a run that has no archived versions.
        destination: The model file of the first archived version.

    Returns:
        Whether there was such a file.
    """
    if not previous_model_path.exists():
        return False
    link_or_copy(previous_model_path, destination)
    return True


def _add_missing_keys(saved: Any, defaults: dict[str, Any]) -> Any:
    return defaults | saved if isinstance(saved, dict) else saved

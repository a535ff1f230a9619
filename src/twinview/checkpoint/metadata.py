"""The records that describe a run. `key_maps` gives the keys under which their fields are saved."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from twinview.checkpoint import migration
from twinview.config.recipe import Recipe
from twinview.data.preprocessing import INFERENCE_DECODE_SIZE, Preprocessing
from twinview.models.config import ModelConfig
from twinview.utils.typing import HashArray

MetricsRecord = dict[str, float]  # One line of metrics.jsonl: the step, and the metrics measured at that step.


@dataclass(frozen=True, kw_only=True)
class RunMetadata:
    """The content of run.json.

    Attributes:
        method: Name of the training method.
        overrides: What the user specified. A run resumes only if the same is specified again.
        recipe: The resolved training config.
        config_reasons: Sentences that explain the automatically selected values.
        model_config: Config of the model that is trained.
        decoded_size: Height and width at which the training images are cached.
        image_count: Number of training images.
        data_fingerprint: Digest of the images' content, and of their labels or groups.
        device: Device of the latest start.
        process_count: Number of processes in the latest start.
        preparation_seconds: Time that the latest start took before its first step.
        total_steps: Planned number of optimizer steps, or the actual number once the run is finished.
        training_seconds: Training time over all starts, or None while the run is unfinished.
        component_fingerprints: Fingerprint of each custom component, or None if it has no repeatable one.
        initial_format_version: Format in which the run was started. Only `migration` interprets it.
    """

    method: str
    overrides: dict[str, Any]
    recipe: Recipe
    config_reasons: list[str]
    model_config: ModelConfig
    decoded_size: tuple[int, int]
    image_count: int = 0
    data_fingerprint: str = ""
    device: str
    process_count: int
    preparation_seconds: float = 0
    total_steps: int = 0
    training_seconds: float | None = None
    component_fingerprints: dict[str, float | None] = field(default_factory=dict)
    initial_format_version: int = migration.FORMAT_VERSION

    @property
    def is_supervised(self) -> bool:
        """Whether the run trains a classifier on labels."""
        return bool(self.model_config.classes)

    @property
    def is_trained_on_cached_features(self) -> bool:
        """Whether the run trains only an adapter, on the features of a frozen backbone."""
        return self.model_config.has_adapter and not self.is_supervised

    @property
    def trained_view_count(self) -> int:
        """The number of views in all steps of the run."""
        return self.total_steps * self.recipe.batch_size * self.recipe.total_view_count

    @property
    def has_teacher(self) -> bool:
        """Whether the run trains a student to match another model."""
        return bool(self.model_config.projection_dim) and not self.is_supervised

    @property
    def supports_label_updates(self) -> bool:
        """Whether the run records its labels, so that an update can merge new ones with them."""
        return migration.supports_label_updates(self.initial_format_version)

    @property
    def uses_balanced_loss(self) -> bool:
        """Whether a classifier that starts from a linear probe is trained with a class-balanced loss."""
        return migration.uses_balanced_loss(self.initial_format_version)

    @property
    def preprocessing(self) -> Preprocessing:
        """The preprocessing of the training images."""
        windows = self.model_config.intensity_windows
        return Preprocessing(
            *self.decoded_size,
            self.model_config.bands,
            windows=windows,
            validates_intensity=bool(windows) and migration.should_validate_intensity(self.initial_format_version),
            # An adapter is trained on the features that inference computes, so the two share a cache entry.
            min_decode_size=INFERENCE_DECODE_SIZE if self.is_trained_on_cached_features else 0,
        )


@dataclass(frozen=True)
class ImageManifest:
    """The content of images.json: the training images of a run.

    Attributes:
        source: The directory or manifest that the user gave, or a description of in-memory data.
        paths: Path of each image, relative to `root`.
        hashes: Content hash of each image, as 16 hexadecimal digits.
        skipped: The reason for skipping each unreadable file, by path.
        inherited_hashes: Hashes of the training images of the initial weights, if their file does not hold them.
        root: The directory that `paths` are relative to. If None, they are relative to `source`.
        labels: Label of each image. Empty unless the run is supervised.
        groups: Group of each image. Empty unless the run is supervised.
        run_directory: Where the run was written, so that images that were moved with it can be found.
        path_column: The path column that the user specified for `source`.
        annotations: The box annotations that the user specified for `source`.
        fps: The frame rate that the user specified for `source`.
    """

    source: str
    paths: list[str]
    hashes: list[str]
    skipped: dict[str, str]
    inherited_hashes: list[str] = field(default_factory=list)
    root: str | None = None
    labels: list[str | None] = field(default_factory=list)
    groups: list[str | None] = field(default_factory=list)
    run_directory: str | None = None
    path_column: str | None = None
    annotations: str | None = None
    fps: float | None = None

    @property
    def hash_array(self) -> HashArray:
        """`hashes` as an array of shape (N,)."""
        return _parse_hashes(self.hashes)

    @property
    def inherited_hash_array(self) -> HashArray:
        """`inherited_hashes` as an array."""
        return _parse_hashes(self.inherited_hashes)


@dataclass(frozen=True)
class TrainerState[ScheduleT]:
    """What a checkpoint holds besides tensors.

    Attributes:
        step: Number of completed optimizer steps.
        elapsed_seconds: Training time over all starts.
        schedule: The `TrainingSchedule`, which a run with a time budget revises while it trains. In a file that was
            just read, it is a dict of the saved fields.
        scaler_state: State dict of the gradient scaler, which is empty if the scaler is disabled.
    """

    step: int
    elapsed_seconds: float
    schedule: ScheduleT
    scaler_state: dict[str, Any]


def _parse_hashes(hashes: list[str]) -> HashArray:
    return np.array([int(digest, 16) for digest in hashes], np.uint64)

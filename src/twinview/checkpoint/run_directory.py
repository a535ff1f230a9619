"""The directory of a training run: its files, its lock, and recovery after a crash."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from torch import nn

from twinview.checkpoint import key_maps, migration
from twinview.checkpoint.metadata import ImageManifest, MetricsRecord, RunMetadata, TrainerState
from twinview.checkpoint.serialization import Checkpoint, CorruptFileError, read_checkpoint_file, serialize_tensors
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.image_dataset import ImageDataset, hash_group_names
from twinview.data.storage.locations import VirtualPath, join_all_paths, make_absolute
from twinview.errors import TwinviewError, format_parameter
from twinview.models.config import ModelConfig
from twinview.models.encoder import Encoder
from twinview.models.provenance import LabelTable, Provenance, TrainingDataHashes
from twinview.models.state_dict import StateDict
from twinview.optim.lr_scheduler import TrainingSchedule
from twinview.utils.atomic_io import STAGING_PREFIX, read_json, write_atomically, write_bytes, write_json
from twinview.utils.logging import logger
from twinview.utils.text import format_count

LOCK_FILENAME = ".lock"
TRIALS_DIRECTORY_NAME = ".trials"
UPDATE_DIRECTORY_NAME = ".update"  # A run inside a classifier's directory, which replaces it once finished.
# A directory that holds only files with these prefixes counts as empty. The Finder of macOS creates .DS_Store.
IGNORED_FILENAME_PREFIXES = (LOCK_FILENAME, TRIALS_DIRECTORY_NAME, STAGING_PREFIX, ".DS_Store")
# Every line of metrics.jsonl has these keys, and its readers rely on them.
REQUIRED_METRICS = ("step", "epoch", "loss", "views_per_second")


@dataclass(frozen=True)
class RunDirectory:
    """The files of one training run. Every file but metrics.jsonl is replaced atomically.

    Attributes:
        path: The directory, which need not exist yet.
    """

    path: Path

    @property
    def metadata_path(self) -> Path:
        """The file that holds the `RunMetadata`."""
        return self.path / "run.json"

    @property
    def model_path(self) -> Path:
        """The final model. The run is finished if and only if this file exists."""
        return self.path / "model.safetensors"

    @property
    def initial_model_path(self) -> Path:
        """The model before the first step."""
        return self.path / "start.safetensors"

    @property
    def metrics_path(self) -> Path:
        """The training log, with one `MetricsRecord` per line."""
        return self.path / "metrics.jsonl"

    @property
    def manifest_path(self) -> Path:
        """The file that holds the `ImageManifest`."""
        return self.path / "images.json"

    @property
    def scores_path(self) -> Path:
        """A classifier's scores on the test split."""
        return self.path / "scores.json"

    @property
    def estimate_path(self) -> Path:
        """A classifier's cross-validated accuracy estimate."""
        return self.path / "estimate.json"

    @property
    def label_changes_path(self) -> Path:
        """The labels that the latest update of a classifier changed."""
        return self.path / "label-changes.json"

    @property
    def student_report_path(self) -> Path:
        """The comparison of a student with its teacher."""
        return self.path / "student.json"

    @property
    def grid_search_path(self) -> Path:
        """The results of a hyperparameter search."""
        return self.path / "search.json"

    @property
    def trials_directory(self) -> Path:
        """The trials of an unfinished hyperparameter search. It is deleted when the run finishes."""
        return self.path / TRIALS_DIRECTORY_NAME

    @property
    def checkpoint_paths(self) -> tuple[Path, Path]:
        """The latest checkpoint, and the one before it."""
        return self.path / "checkpoint.safetensors", self.path / "checkpoint-previous.safetensors"

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold an exclusive lock on the run directory. The OS releases it if the process exits.

        The directory is created if necessary, and the staging files of killed processes are deleted.

        Raises:
            TwinviewError: If another process holds the lock, or the directory is not writable.
        """
        is_new_directory = not self.path.exists()
        lock = FileLock(self.path / LOCK_FILENAME, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise TwinviewError(
                f"Run directory {self.path} is locked by another process. "
                f"Wait for that process to exit, or set {format_parameter('out')} to another directory."
            ) from error
        except OSError as error:
            raise TwinviewError(f"Cannot write to run directory {self.path}: {error.strerror}.") from error
        try:
            self._delete_staging_files()
            yield
        finally:
            lock.release()
            if is_new_directory and all(path.name == LOCK_FILENAME for path in self.path.iterdir()):
                shutil.rmtree(self.path)  # A command that fails validation must not leave a directory behind.

    def read_metadata(self) -> RunMetadata:
        """Read run.json, in any supported format.

        Raises:
            TwinviewError: If the file is missing, corrupt or too new, or twinview did not write it.
        """
        if not self.metadata_path.is_file():
            raise TwinviewError(f"{self.path} is not a run directory: it has no run.json.")
        saved = read_json(self.metadata_path, object)
        if not isinstance(saved, dict) or migration.FORMAT_VERSION_KEY not in saved:
            raise TwinviewError(f"{self.path} is not a run directory: its run.json was not written by twinview.")
        migration.check_format_version(saved.pop(migration.FORMAT_VERSION_KEY), self.metadata_path)
        return key_maps.from_saved_dict(RunMetadata, migration.upgrade_run_metadata(saved), self.metadata_path)

    def read_existing_metadata(self) -> RunMetadata | None:
        """Read the metadata of the run that would be resumed.

        Returns:
            The metadata, or None if the directory holds no trained weights and a new run may use it.

        Raises:
            TwinviewError: If the path holds files that do not belong to a run.
        """
        if self.metadata_path.exists():
            metadata = self.read_metadata()
            has_weights = any(path.exists() for path in (self.model_path, *self.checkpoint_paths))
            return metadata if has_weights else None
        if self.path.exists() and not self._is_empty_directory():
            raise TwinviewError(
                f"{self.path} already holds other files. Set {format_parameter('out')} to a new or empty directory."
            )
        return None

    def write_metadata(self, metadata: RunMetadata) -> None:
        """Write run.json in the current format.

        Args:
            metadata: The content of the file.
        """
        version = {migration.FORMAT_VERSION_KEY: migration.FORMAT_VERSION}
        write_json(self.metadata_path, version | key_maps.to_saved_dict(metadata))

    def read_manifest(self) -> ImageManifest:
        """Read images.json.

        Raises:
            TwinviewError: If the file is missing or corrupt, or has an unknown key.
        """
        return key_maps.from_saved_dict(ImageManifest, read_json(self.manifest_path, object), self.manifest_path)

    def write_manifest(self, decoded: DecodedDataset, include_labels: bool) -> None:
        """Write images.json.

        Args:
            decoded: The training images.
            include_labels: Whether to record their labels and groups.
        """
        dataset = decoded.images
        final_directory = self.path.resolve()
        if final_directory.name == UPDATE_DIRECTORY_NAME:
            final_directory = final_directory.parent
        manifest = ImageManifest(
            source=str(dataset.source_path or dataset.name),
            paths=dataset.paths,
            hashes=[f"{content_hash:016x}" for content_hash in decoded.hashes.tolist()],
            skipped=decoded.skipped,
            root=None if dataset.is_in_memory else str(dataset.root or Path.cwd()),
            labels=dataset.labels if include_labels else [],
            groups=dataset.groups if include_labels else [],
            run_directory=str(final_directory),
            path_column=dataset.path_column,
            annotations=str(dataset.annotations_path) if dataset.annotations_path else None,
            fps=dataset.fps,
        )
        write_json(self.manifest_path, key_maps.to_saved_dict(manifest), indent=0)

    def read_image_paths(self) -> list[str]:
        """Return the full path that each training image had during training."""
        manifest = self.read_manifest()
        return list(map(make_absolute, join_all_paths(VirtualPath(manifest.root or manifest.source), manifest.paths)))

    def read_legacy_image_paths(self, metadata: RunMetadata, dataset: ImageDataset) -> list[str] | None:
        """Return the images on which a run continues, if an earlier release selected them by other rules.

        Args:
            metadata: The run's metadata.
            dataset: The images that this release selects from the user's data.

        Returns:
            Paths relative to `dataset.root`, or None if the run continues on `dataset`.
        """
        if dataset.is_in_memory or not migration.uses_legacy_image_selection(metadata.initial_format_version):
            return None
        recorded_paths = self.read_manifest().paths
        if migration.can_restore_legacy_selection(recorded_paths, dataset, is_finished=self.model_path.exists()):
            return recorded_paths
        return None

    def read_estimate(self) -> dict[str, Any] | None:
        """Read a classifier's accuracy estimate, or return None if the run has no valid one.

        Raises:
            TwinviewError: If estimate.json is corrupt.
        """
        if not self.estimate_path.exists():
            return None
        return migration.upgrade_estimate(read_json(self.estimate_path, dict))

    def read_above_chance(self) -> bool | None:
        """Return whether this classifier or student was measured to be above chance level, or None if it is unknown."""
        for path in (self.scores_path, self.estimate_path, self.student_report_path):
            with suppress(TwinviewError):  # The file is absent or corrupt.
                is_above_chance: bool | None = read_json(path, dict).get("above_chance")
                return is_above_chance
        return None

    def read_metrics(self) -> list[MetricsRecord]:
        """Read metrics.jsonl, if it exists. Corrupt lines are skipped with a warning."""
        if not self.metrics_path.exists():
            return []
        # A last line without a newline was interrupted by a crash, which is expected and needs no warning.
        *lines, _ = self.metrics_path.read_text(errors="replace").split("\n")
        records = []
        for line in lines:
            with suppress(ValueError, TypeError):
                record = json.loads(line)
                if all(name in record for name in REQUIRED_METRICS):
                    records.append(record)
        if corrupt_count := len(lines) - len(records):
            logger.warning(f"Skipping {format_count(corrupt_count, 'corrupt line')} of {self.metrics_path}.")
        return records

    def append_metrics(self, record: MetricsRecord) -> None:
        """Append one line to metrics.jsonl.

        Args:
            record: The metrics of one step.

        Raises:
            TwinviewError: If the file cannot be written.
        """
        try:
            with self.metrics_path.open("a") as file:
                file.write(json.dumps(record) + "\n")
        except OSError as error:
            raise TwinviewError(
                f"Cannot write {self.metrics_path}: {error.strerror}. Repeat the command to resume."
            ) from error

    def truncate_metrics(self, step: int) -> None:
        """Delete the metrics of the steps that a resumed run will repeat.

        Args:
            step: The last step to retain.
        """
        lines = [json.dumps(record) + "\n" for record in self.read_metrics() if record["step"] <= step]
        write_bytes(self.metrics_path, "".join(lines).encode())

    def save_checkpoint(
        self, tensors: StateDict, model_config: ModelConfig, trainer_state: TrainerState[TrainingSchedule]
    ) -> None:
        """Write a checkpoint, and retain the previous one in case the new one is later found to be corrupt.

        Args:
            tensors: The training state: the encoder's, the objective's and the optimizer's tensors.
            model_config: Config of the encoder.
            trainer_state: The state from which training would resume.
        """
        latest_path, previous_path = self.checkpoint_paths
        with write_atomically(latest_path) as temporary_path:
            temporary_path.write_bytes(serialize_tensors(tensors, model_config, trainer_state))
            if latest_path.exists():
                latest_path.replace(previous_path)

    def read_checkpoint(self) -> Checkpoint | None:
        """Read the newest checkpoint that is not corrupt, or return None if there is none."""
        for path in filter(Path.exists, self.checkpoint_paths):
            try:
                return read_checkpoint_file(path)
            except CorruptFileError:
                logger.warning(f"Checkpoint {path} is corrupt. Falling back to the state before it.")
        return None

    def read_initial_model(self) -> Checkpoint:
        """Read the model as it was before the first step.

        Raises:
            TwinviewError: If its file is missing or corrupt.
        """
        if not self.initial_model_path.exists():
            raise TwinviewError(
                f"{self.initial_model_path} is missing. It holds the run's initial weights: restore it."
            )
        return read_checkpoint_file(self.initial_model_path)

    def load_encoder(self, backbone: nn.Module | None = None) -> Encoder:
        """Load the final model or, with a warning, the latest checkpoint of an unfinished run.

        Args:
            backbone: The module that takes the backbone's weights, if the run has a custom backbone.

        Returns:
            The encoder, on the CPU.

        Raises:
            TwinviewError: If the directory is not a run, or holds no usable weights.
        """
        metadata = self.read_metadata()
        checkpoint = read_checkpoint_file(self.model_path) if self.model_path.exists() else self.read_checkpoint()
        if checkpoint is None:
            raise TwinviewError(f"Run {self.path} has no weights yet. Repeat its command to train it.")
        if checkpoint.trainer_state is not None:
            logger.warning(f"Run {self.path} is unfinished; using step {checkpoint.trainer_state.step:,}.")
        training_data = checkpoint.training_data
        if migration.needs_provenance_from_run(training_data, metadata.is_supervised):
            training_data = self.read_provenance(training_data)
        model = checkpoint.build_encoder(backbone)
        model.provenance = Provenance(str(self.path), self.path.resolve(), training_data)
        return model

    def read_provenance(self, fallback: TrainingDataHashes | None = None) -> TrainingDataHashes:
        """Combine this run's training images with those of its initial weights.

        Args:
            fallback: Replaces the provenance of the initial weights if start.safetensors is missing or corrupt.

        Returns:
            The provenance of the trained model.
        """
        training_data = fallback or TrainingDataHashes()
        if not self.manifest_path.exists():
            return training_data
        if self.initial_model_path.exists():
            with suppress(CorruptFileError):  # The trained model is usable without its initial weights.
                training_data = self.read_initial_model().training_data
        manifest = self.read_manifest()
        metadata = self.read_metadata()
        hashes = manifest.hash_array
        training_data = training_data.add_unlabeled(manifest.inherited_hash_array)
        if not metadata.is_supervised:
            if manifest.labels:  # Supervised contrastive pretraining: the backbone has seen these labels.
                is_labeled = np.array([label is not None for label in manifest.labels])
                group_hashes = hash_group_names(manifest.groups)[is_labeled]
                training_data = training_data.add_labeled(hashes[is_labeled], group_hashes, is_head_only=False)
                hashes = hashes[~is_labeled]
            return replace(training_data.add_unlabeled(hashes), labels=LabelTable())
        is_head_only = metadata.recipe.steps == 0
        training_data = training_data.add_labeled(hashes, hash_group_names(manifest.groups), is_head_only=is_head_only)
        has_label_table = migration.has_label_table(metadata.initial_format_version)
        if has_label_table and np.array_equal(training_data.labels.hashes, hashes):
            return training_data
        return replace(training_data, labels=_create_label_table(manifest, metadata.model_config.classes))

    def _is_empty_directory(self) -> bool:
        if not self.path.is_dir():
            return False
        return all(path.name.startswith(IGNORED_FILENAME_PREFIXES) for path in self.path.iterdir())

    def _delete_staging_files(self) -> None:
        for path in self.path.glob(f"{STAGING_PREFIX}*"):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def _create_label_table(manifest: ImageManifest, classes: list[str]) -> LabelTable:
    """Create the table of a manifest's labels, which is empty if the manifest lists none."""
    if not manifest.labels:
        return LabelTable()
    return LabelTable.from_labels(
        manifest.hash_array,
        manifest.labels,
        classes,
        group_keys=hash_group_names(manifest.groups),
        is_inferred=np.zeros(len(manifest.labels), bool),
    )

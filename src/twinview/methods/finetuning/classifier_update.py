"""Replace a finished classifier with one that is trained on more labels, without ever leaving its run unusable.

The new classifier is trained in a staging directory. It is committed once it is complete, and the previous one is kept
as a numbered version.
"""

from contextlib import ExitStack
from dataclasses import replace

from twinview.checkpoint import versioning
from twinview.checkpoint.metadata import RunMetadata
from twinview.checkpoint.run_directory import RunDirectory
from twinview.config.layers import has_length
from twinview.curation.stored_labels import StoredLabels
from twinview.data.decoded_dataset import DecodedDataset
from twinview.methods.finetuning.data_selection import FinetuningData
from twinview.methods.finetuning.decision_threshold import match_positive_class
from twinview.methods.finetuning.inputs import FinetuningInputs
from twinview.methods.finetuning.label_updates import (
    LabelRemoval,
    MergedLabels,
    find_stored_order,
    list_label_changes,
    log_label_changes,
    merge_labels,
)
from twinview.methods.finetuning.supervised import SupervisedTraining
from twinview.methods.finetuning.task import FinetuningTask
from twinview.models.embedding import decode_dataset
from twinview.training.resume import has_same_source, list_request_changes
from twinview.utils.atomic_io import write_json
from twinview.utils.logging import logger

# A change of these fields updates a classifier. A change of any other is a different run.
UPDATABLE_REQUEST_FIELDS = ("unlabeled", "positive_class", "target_recall")


class ClassifierUpdater:
    """The steps of an update that read or write the run directory. Only the main process may call its methods.

    Attributes:
        staging_run: The directory to train the new classifier in.
    """

    _stored_labels: StoredLabels  # Set by `prepare_update`.

    def __init__(self, run: RunDirectory, task: FinetuningTask) -> None:
        """Store the arguments. Nothing is read yet.

        Args:
            run: The output directory, which may or may not hold a classifier.
            task: The arguments of this call.
        """
        self._run = run
        self._task = task
        self.staging_run = versioning.get_staging_run(run)

    def prepare_update(
        self, inputs: FinetuningInputs, removal: LabelRemoval | None, exit_stack: ExitStack
    ) -> MergedLabels | None:
        """Lock an existing classifier, and merge the labels of this call into its labels.

        Args:
            inputs: The images of this call.
            removal: The stored labels that may be removed.
            exit_stack: Receives the lock, which must be held until the update is committed.

        Returns:
            The merged labels, or None if the directory holds no finished classifier that this call can update.
        """
        run = self._run
        if not (run.model_path.exists() and run.read_existing_metadata()):
            return None
        exit_stack.enter_context(run.acquire_lock())
        versioning.finish_committed_update(run)
        if not self._is_updatable():
            return None
        source = self._task.source
        custom_backbone = None if source.builder.is_rebuildable else source.clone_with_random_weights().backbone
        self._stored_labels = StoredLabels(run.load_encoder(custom_backbone))
        if self._task.label_budget is not None:  # A budget asks for a subset of the new data, and for no other label.
            removal = "unlisted"
        return merge_labels(self._stored_labels, inputs, source, removal)

    def find_unchanged_order(self, data: FinetuningData) -> list[int] | None:
        """Check whether the classifier was trained on the same data, and delete a staged update that is obsolete.

        Args:
            data: The images that were selected after the merge.

        Returns:
            The indices that put `data.train_images` in the classifier's order, or None if an update is needed.
        """
        decoded = decode_dataset(self._task.source, data.train_images)
        order = None
        if self._has_same_updatable_fields(self._run.read_metadata(), data):
            order = find_stored_order(self._stored_labels, decoded, data.inferred_label_paths)
        if order is not None or not self._can_resume_staged_update(decoded, data):
            versioning.discard_staged_update(self._run)
        return order

    def commit_update(self, data: FinetuningData) -> None:
        """Replace the classifier with the one in `staging_run`, and report the changed labels.

        Args:
            data: The images that the new classifier was trained on.
        """
        changes = list_label_changes(self._stored_labels, decode_dataset(self._task.source, data.train_images))
        write_json(self.staging_run.label_changes_path, changes)
        version_directory = versioning.commit_update(self._run)
        log_label_changes(changes)
        logger.info(f"Updated {self._run.path}. The previous classifier is in {version_directory}.")

    def _is_updatable(self) -> bool:
        """Check whether this call repeats the finished run's command, except for its data and recall target."""
        task = self._task
        metadata = self._run.read_metadata()
        # A run with an explicit length is an experiment on fixed data.
        if not task.starts_from_probe or has_length(task.user_config.overrides) or not metadata.supports_label_updates:
            return False
        method = SupervisedTraining(task)
        if list_request_changes(method, metadata, UPDATABLE_REQUEST_FIELDS):
            return False
        return has_same_source(self._run, metadata, method, task.source)

    def _can_resume_staged_update(self, decoded: DecodedDataset, data: FinetuningData) -> bool:
        """Check whether an interrupted update has the same data as this one, and has training steps to preserve."""
        if not self.staging_run.metadata_path.exists():
            return False
        metadata = self.staging_run.read_metadata()
        return (
            metadata.recipe.steps != 0
            and metadata.data_fingerprint == decoded.compute_fingerprint(decoded.images.labels)
            and self._has_same_updatable_fields(metadata, data)
        )

    def _has_same_updatable_fields(self, metadata: RunMetadata, data: FinetuningData) -> bool:
        """Check whether a run has the unlabeled images and the recall target of this call."""
        task = replace(self._task, unlabeled_fingerprint=data.unlabeled_fingerprint)
        request = SupervisedTraining(match_positive_class(task, data.train_images.classes)).serialize_request()
        return all(metadata.overrides.get(name) == request.get(name) for name in UPDATABLE_REQUEST_FIELDS)

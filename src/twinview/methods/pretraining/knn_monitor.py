"""The kNN accuracy of an encoder during pretraining, measured as often as a fraction of the training time allows."""

import copy
import time
from dataclasses import replace

import numpy as np
import torch

from twinview.checkpoint.metadata import MetricsRecord
from twinview.curation.deduplication import find_duplicate_ids
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.image_dataset import ImageDataset, hash_group_names
from twinview.errors import TwinviewError, format_parameter
from twinview.evaluation.leakage import find_labels_leaked_into_features
from twinview.evaluation.splits import sample_stratified, split_dataset
from twinview.metrics.classification import compute_accuracy
from twinview.models.embedding import decode_dataset, embed_batch, select_batch_size
from twinview.models.input_batches import convert_to_model_input
from twinview.probes.knn import compute_knn_votes
from twinview.training.method import TrainingSession
from twinview.training.profiling import TRAINING_FLOPS_PER_FORWARD_FLOP
from twinview.training.training_module import TrainingModule, preserve_buffers
from twinview.utils import hardware
from twinview.utils.sampling import sample_indices
from twinview.utils.typing import Array

# The target is 5% of the run. The rest is a margin for the variation of one measurement's duration.
MAX_TIME_FRACTION = 0.045
# kNN accuracy rises with the number of neighbors to choose from, so the sample does not depend on the run's length.
CPU_SAMPLE_SIZE = 2000
ACCELERATOR_SAMPLE_SIZE = 20_000
TEST_FRACTION = 0.5  # Without a test split. Neighbors and queries cost the same.
RECALIBRATION_IMAGE_COUNT = 128


class KnnMonitor:
    """Adds `knn_top1` to some of a run's metrics records, and always to the last. It changes no weight or buffer.

    Args:
        session: The run.
        dataset: Labeled images. A sample is divided by its test split, or else at random.
        uses_labels: Whether the run trains on labels, in which case its labeled images are not scored.

    Raises:
        TwinviewError: If there are too few labeled images to score.
    """

    def __init__(self, session: TrainingSession, dataset: ImageDataset, uses_labels: bool) -> None:
        self._recipe = session.recipe
        sample_size = CPU_SAMPLE_SIZE if session.model.device.type == "cpu" else ACCELERATOR_SAMPLE_SIZE
        self._decoded = decode_dataset(session.model, sample_stratified(dataset, sample_size))
        images = self._decoded.images
        self._split = split_dataset(images, 0, find_duplicate_ids(images), TEST_FRACTION)
        is_leaked = _find_leaked_labels(session, self._decoded, uses_labels)
        self._test_indices = self._split.test_indices[~is_leaked[self._split.test_indices]]
        if not len(self._test_indices):
            raise TwinviewError(
                f"{format_parameter('eval_data', dataset.name)} has no image to score: each is a duplicate of another, "
                "or training uses its label or its group's. Pass other labeled images."
            )
        self._start_seconds: float | None = None
        self._spent_seconds = 0.0
        self._last_duration_seconds: float | None = None

    def __call__(self, module: TrainingModule, record: MetricsRecord, is_last_step: bool) -> MetricsRecord:
        """Measure the accuracy, if the time budget allows it.

        Args:
            module: The network in training.
            record: The step's other metrics, which give the time and the speed.
            is_last_step: Whether training ends with this record.

        Returns:
            `knn_top1` in percent and the sample size `knn_images`, or an empty record.
        """
        if self._start_seconds is None:
            self._start_seconds = record["seconds"]  # A resumed run does not inherit unused time.
        expected_seconds = self._last_duration_seconds or self._estimate_seconds(record["views_per_second"])
        # The time of the final measurement is reserved.
        required_seconds = self._spent_seconds + 2 * expected_seconds
        if not is_last_step and required_seconds > MAX_TIME_FRACTION * (record["seconds"] - self._start_seconds):
            return {}
        start_time = time.perf_counter()
        accuracy = self._measure_accuracy(module)
        self._last_duration_seconds = time.perf_counter() - start_time
        self._spent_seconds += self._last_duration_seconds
        return {"knn_top1": accuracy, "knn_images": len(self._decoded)}

    def _estimate_seconds(self, views_per_second: float) -> float:
        views_per_image = (self._recipe.image_size / self._recipe.training_size) ** 2 / TRAINING_FLOPS_PER_FORWARD_FLOP
        return len(self._decoded) * views_per_image / views_per_second

    @torch.no_grad()
    def _measure_accuracy(self, module: TrainingModule) -> float:
        encoder = module.encoder
        precision = self._recipe.precision or "fp32"
        train_indices = self._split.train_indices
        with preserve_buffers(module):
            if self._recipe.refit_bn:  # The finished model gets statistics of whole images too.
                pixels = self._decoded[train_indices[sample_indices(len(train_indices), RECALIBRATION_IMAGE_COUNT)]]
                with hardware.autocast(encoder.device, precision):
                    module.recalibrate_batch_norm([convert_to_model_input(pixels, encoder.device)])
            batch_size = select_batch_size(encoder, self._recipe.image_size)
            batches = np.split(np.arange(len(self._decoded)), range(batch_size, len(self._decoded), batch_size))
            embeddings = [embed_batch(encoder, self._decoded[indices], "h", precision) for indices in batches]
        features = torch.from_numpy(np.concatenate(embeddings)).to(encoder.device)
        train_targets = torch.from_numpy(self._split.targets[train_indices]).to(encoder.device)
        queries = features[self._test_indices]
        votes = compute_knn_votes(features[train_indices], train_targets, len(self._split.classes), queries)
        return compute_accuracy(votes, self._split.targets[self._test_indices], self._split.metric)


def _find_leaked_labels(session: TrainingSession, decoded: DecodedDataset, uses_labels: bool) -> Array:
    """Return a mask (N,) of the images whose labels affect the run, or affected its initial weights."""
    model = copy.copy(session.model)
    training_data = model.provenance.training_data if session.is_new else session.run.read_provenance()
    if uses_labels:
        images = session.decoded.images
        is_labeled = np.array([label is not None for label in images.labels])
        group_hashes = hash_group_names(images.groups)[is_labeled]
        training_data = training_data.add_labeled(session.decoded.hashes[is_labeled], group_hashes, is_head_only=False)
    model.provenance = replace(model.provenance, training_data=training_data)
    return find_labels_leaked_into_features(decoded, model)

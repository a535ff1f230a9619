"""Measure each arm's model. Accuracy is measured on part of the training images, never on a test split."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twinview import metrics
from twinview.config.schema import AugmentationConfig
from twinview.curation.deduplication import find_duplicate_ids
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.image_dataset import ImageDataset
from twinview.errors import TwinviewError
from twinview.evaluation.probing import compute_linear_probe_logits
from twinview.evaluation.splits import HOLDOUT_FRACTION, DataSplit, split_dataset
from twinview.experiments.definitions import NO_AUGMENTATION, Arm, ResultRow
from twinview.metrics.classification import compute_accuracy
from twinview.models.embedding import decode_dataset, embed_dataset
from twinview.models.encoder import Encoder
from twinview.ops.standardization import FeatureScaler
from twinview.probes.logistic_regression import fit_logistic_probe
from twinview.transforms.multi_view import generate_views
from twinview.transforms.parameters import sample_view_parameters
from twinview.utils import hardware
from twinview.utils.sampling import sample_indices

# Every arm embeds the evaluation set, so this bounds the time that a study spends outside training.
MAX_EVALUATION_IMAGE_COUNT = 20_000
# Further images go to the test set, where they narrow the noise margin more than they would improve the probe.
MAX_PROBE_TRAINING_IMAGE_COUNT = 8000
# Uniformity takes time quadratic in the sample size.
LABEL_FREE_SAMPLE_SIZE = 2000
# The probe that predicts a transform needs a second pass of the encoder, so it uses a sample too.
TRANSFORM_PROBE_SAMPLE_SIZE = 2000
TRANSFORM_PROBE_TRAINING_FRACTION = 0.75
TRANSFORM_PROBE_BATCH_SIZE = 128
# The view parameter that records the outcome of each augmentation setting.
VIEW_PARAMETER_BY_SETTING = {"grey": "grayscale", "turn": "quarter_turns", "noise": "noise_std", "sobel": "sobel"}


@dataclass(frozen=True)
class EvaluationSet:
    """The images that every arm is measured on.

    Attributes:
        decoded: The decoded images.
        split: Their division into probe-training and test images. None without labels.
    """

    decoded: DecodedDataset
    split: DataSplit | None

    @classmethod
    def from_dataset(cls, dataset: ImageDataset, model: Encoder) -> EvaluationSet:
        """Sample, decode and split a study's images.

        Args:
            dataset: The training images. If they have classes, only the labeled ones are used.
            model: A model with the arms' preprocessing.

        Returns:
            The evaluation set.
        """
        has_labels = len(dataset.classes) > 1
        if has_labels:
            dataset = dataset.select_labeled_images()
        decoded = decode_dataset(model, dataset.select_subset(sample_indices(len(dataset), MAX_EVALUATION_IMAGE_COUNT)))
        if not has_labels:
            return cls(decoded, None)
        test_fraction = max(HOLDOUT_FRACTION, 1 - MAX_PROBE_TRAINING_IMAGE_COUNT / len(decoded))
        return cls(decoded, split_dataset(decoded.images, 0, find_duplicate_ids(decoded.images), test_fraction))

    def decode_for(self, model: Encoder) -> EvaluationSet:
        """Prepare the same images and split for a model with its own preprocessing.

        Args:
            model: The model.

        Returns:
            The evaluation set.

        Raises:
            TwinviewError: If the model cannot read some of the images.
        """
        decoded = decode_dataset(model, self.decoded.images)
        if len(decoded) != len(self.decoded):
            raise TwinviewError(f"{model.name} skips images that the other models read, so it cannot be compared.")
        return replace(self, decoded=decoded)

    def keep_probe_labels(self, dataset: ImageDataset) -> ImageDataset:
        """Remove every label that the probe does not train on, so that a supervised method cannot see a test label.

        Args:
            dataset: The images that this set was sampled from.

        Returns:
            The same images.
        """
        if self.split is None:
            return dataset
        probe_paths = {self.decoded.images.paths[index] for index in self.split.train_indices}
        labels = [
            label if path in probe_paths else None for path, label in zip(dataset.paths, dataset.labels, strict=True)
        ]
        return replace(dataset, labels=labels)

    @torch.no_grad()
    def measure_model(self, model: Encoder, arm: Arm, should_probe_z: bool) -> ResultRow:
        """Compute the metrics of one trained model.

        Args:
            model: The model.
            arm: The arm that produced it.
            should_probe_z: Whether to score a linear probe on z as well as on h.

        Returns:
            The metrics by name. `hits` holds, for each probe, one bit per test image as hexadecimal text.
        """
        # Each model is measured once, so caching its features would only evict others.
        embeddings = embed_dataset(model, self.decoded, precision=hardware.get_fastest_precision(model.device))
        h = torch.from_numpy(embeddings).to(model.device)
        z = model.head(h)
        row: ResultRow = {"effective_rank": metrics.effective_rank(h[:LABEL_FREE_SAMPLE_SIZE]), "hits": {}}
        if not arm.is_supervised:
            row["uniformity"] = metrics.uniformity(z[:LABEL_FREE_SAMPLE_SIZE])
        if self.split:
            targets = self.split.targets[self.split.test_indices]
            features_by_metric = {"top1": h, "top1_z": z} if should_probe_z else {"top1": h}
            for metric, features in features_by_metric.items():
                if arm.is_supervised:
                    logits = z[self.split.test_indices]
                else:
                    logits = compute_linear_probe_logits(features, self.split)
                row[metric] = compute_accuracy(logits, targets, self.split.metric)
                row["hits"][metric] = np.packbits(logits.argmax(1).cpu().numpy() == targets).tobytes().hex()
            if not arm.is_supervised:
                row["tolerance"] = metrics.tolerance(z, self.split.targets)
        if arm.predicted_transform:
            row |= self._measure_transform_prediction(model, arm.predicted_transform, arm)
        return row

    def _measure_transform_prediction(self, model: Encoder, setting: str, arm: Arm) -> ResultRow:
        """Score linear probes that predict, from h and from z, how the transform `setting` changed an image."""
        image_count = min(TRANSFORM_PROBE_SAMPLE_SIZE, len(self.decoded))
        settings: dict[str, Any] = {**NO_AUGMENTATION, setting: arm.overrides.get(setting), "views": 1}
        preprocessing = self.decoded.preprocessing
        parameters = sample_view_parameters(
            AugmentationConfig(**settings), np.ones(image_count), preprocessing.num_channels, np.random.default_rng(0)
        )
        parameter_name = VIEW_PARAMETER_BY_SETTING[setting]
        if parameter_name not in parameters:  # Grayscale conversion does not apply to images without color.
            return {}
        outcomes, targets = parameters[parameter_name][0].to(model.device).unique(return_inverse=True)
        pixels = torch.from_numpy(self.decoded[np.arange(image_count)])
        h = _encode_views(model, generate_views(pixels, parameters, preprocessing.width)[0])

        train_count = int(image_count * TRANSFORM_PROBE_TRAINING_FRACTION)
        row: ResultRow = {"read_on": image_count - train_count}
        for metric, features in (("reads_h", h), ("reads_z", model.head(h))):
            scaler = FeatureScaler.fit(features)
            probe = fit_logistic_probe(features[:train_count], targets[:train_count], len(outcomes), scaler)
            row[metric] = compute_accuracy(probe(features[train_count:]), targets[train_count:].cpu().numpy(), "top1")
        return row


def _encode_views(model: Encoder, views: Tensor) -> Tensor:
    """Map views of shape (N, C, H, W) to float32 representations of shape (N, D)."""
    with hardware.autocast(model.device, hardware.get_fastest_precision(model.device)):
        batches = views.split(TRANSFORM_PROBE_BATCH_SIZE)
        return torch.cat([model.encode(batch.to(model.device)) for batch in batches]).float()

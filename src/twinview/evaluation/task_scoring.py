"""How tags and values are scored and compared. Classes have further probes and scores, in the other modules here.

Shapes: N images, D features and K tags. The predictions of a multi-label model are its logits, of shape (N, K). Those
of a regression model are the value and the two bounds of its interval, of shape (N, 3).
"""

from abc import ABC, abstractmethod
from typing import ClassVar, override

import numpy as np
import torch
from torch import Tensor

from twinview.config.types import TaskName
from twinview.data.decoded_dataset import DecodedDataset
from twinview.feature_cache import extract_features
from twinview.metrics.classification import compute_paired_margin
from twinview.metrics.regression import compute_margin_of_error, compute_regression_scores
from twinview.metrics.tags import compute_positive_weights, compute_precision_pseudovalues, compute_tag_scores
from twinview.metrics.task_scores import TaskScores
from twinview.models.encoder import Encoder
from twinview.models.tasks import Task
from twinview.probes.embedding_layout import EmbeddingLayout
from twinview.probes.tag_probe import fit_tag_probe
from twinview.probes.value_probe import fit_value_probe
from twinview.utils.typing import Array, FloatArray, IntArray


class TaskScorer(ABC):
    """Converts head outputs or features to predictions, and scores them against `Task.encode_labels`.

    Attributes:
        requirement: What the labels must have in order to be scored, as a noun phrase for an error message.
    """

    requirement: ClassVar[str]

    @abstractmethod
    def decode_outputs(self, task: Task, head_outputs: FloatArray) -> Array:
        """Convert a model's head outputs to predictions.

        Args:
            task: The model's task.
            head_outputs: One row for each image.

        Returns:
            The predictions.
        """

    @abstractmethod
    def predict_with_probe(
        self,
        features: Tensor,
        targets: Array,
        cluster_ids: IntArray,
        layout: EmbeddingLayout | None,
        test_features: Tensor,
    ) -> Array:
        """Fit the probe of `finetune` without unlabeled images, and apply it to other images.

        Args:
            features: Training features of shape (M, D).
            targets: Their targets.
            cluster_ids: Ids of shape (M,) that are equal for dependent training images.
            layout: The parts of the features, or None if they are one part.
            test_features: Shape (N, D).

        Returns:
            The predictions for `test_features`.
        """

    @abstractmethod
    def compute_scores(
        self, predictions: Array, targets: Array, cluster_ids: IntArray, names: list[str]
    ) -> TaskScores | None:
        """Compute every score, with its interval and chance level.

        Args:
            predictions: One row for each image.
            targets: The true targets.
            cluster_ids: Ids of shape (N,) that are equal for dependent images.
            names: The tags.

        Returns:
            The scores, or None if the labels do not meet `requirement`.
        """

    @abstractmethod
    def compute_sample_scores(self, predictions: Array, targets: Array) -> Array:
        """Express the primary metric as a mean over images, so that two models can be compared in pairs.

        Args:
            predictions: One row for each image.
            targets: The true targets.

        Returns:
            Shape (N,), in the unit of the metric.
        """

    @abstractmethod
    def compute_margin(self, differences: Array, targets: Array, cluster_ids: IntArray) -> float:
        """Compute the 95% margin of error of the difference between two models.

        Args:
            differences: The difference between their `compute_sample_scores`, of shape (N,).
            targets: The true targets.
            cluster_ids: Ids of shape (N,) that are equal for dependent images.

        Returns:
            The margin, in the unit of the metric.
        """

    @abstractmethod
    def compute_errors(self, predictions: Array, targets: Array) -> Array:
        """Measure how wrong each prediction is.

        Args:
            predictions: One row for each image.
            targets: The true targets.

        Returns:
            Shape (N,), with 0 for a correct prediction. It is the confidence in the worst wrong tag decision, or the
            absolute error of a value.
        """


class TagScorer(TaskScorer):
    """Scores tags by their mean average precision."""

    requirement = "a tag that some of them have and others lack"

    @override
    def decode_outputs(self, task: Task, head_outputs: FloatArray) -> Array:
        return head_outputs

    @override
    def predict_with_probe(
        self,
        features: Tensor,
        targets: Array,
        cluster_ids: IntArray,
        layout: EmbeddingLayout | None,
        test_features: Tensor,
    ) -> Array:
        return (
            fit_tag_probe(features, targets > 0, cluster_ids, features[:0], layout).probe(test_features).cpu().numpy()
        )

    @override
    def compute_scores(
        self, predictions: Array, targets: Array, cluster_ids: IntArray, names: list[str]
    ) -> TaskScores | None:
        return compute_tag_scores(predictions, targets, cluster_ids, names)

    @override
    def compute_sample_scores(self, predictions: Array, targets: Array) -> Array:
        return 100 * compute_precision_pseudovalues(predictions, targets)

    @override
    def compute_margin(self, differences: Array, targets: Array, cluster_ids: IntArray) -> float:
        weights = np.full(len(targets), 1 / len(targets))
        return compute_paired_margin(differences / 100, cluster_ids, weights, compute_positive_weights(targets))

    @override
    def compute_errors(self, predictions: Array, targets: Array) -> Array:
        confidences = torch.from_numpy(predictions).double().abs().sigmoid().numpy()
        return np.asarray(np.where((predictions >= 0) != (targets > 0), confidences, 0).max(1))


class ValueScorer(TaskScorer):
    """Scores values by their mean absolute error."""

    requirement = "a second value, on an image that is neither a duplicate nor in the same group"

    @override
    def decode_outputs(self, task: Task, head_outputs: FloatArray) -> Array:
        decoded = task.decode_outputs(torch.from_numpy(head_outputs).double())
        return torch.stack([decoded["value"], decoded["lower"], decoded["upper"]], dim=1).numpy()

    @override
    def predict_with_probe(
        self,
        features: Tensor,
        targets: Array,
        cluster_ids: IntArray,
        layout: EmbeddingLayout | None,
        test_features: Tensor,
    ) -> Array:
        if np.ptp(targets) == 0:  # A few labels may all have the most common value.
            return np.full((len(test_features), 3), targets[0])
        fit = fit_value_probe(features, targets, cluster_ids, features[:0], layout)
        outputs = fit.probe(test_features)[:, 0].cpu().double()
        radius = fit.mapping.interval_radius
        return torch.stack([fit.mapping.apply(outputs + offset) for offset in (0, -radius, radius)], dim=1).numpy()

    @override
    def compute_scores(
        self, predictions: Array, targets: Array, cluster_ids: IntArray, names: list[str]
    ) -> TaskScores | None:
        return compute_regression_scores(predictions[:, 0], targets, cluster_ids, predictions[:, 1:])

    @override
    def compute_sample_scores(self, predictions: Array, targets: Array) -> Array:
        return self.compute_errors(predictions, targets)

    @override
    def compute_margin(self, differences: Array, targets: Array, cluster_ids: IntArray) -> float:
        return compute_margin_of_error(differences, cluster_ids, np.full(len(targets), 1 / len(targets)))

    @override
    def compute_errors(self, predictions: Array, targets: Array) -> Array:
        return np.asarray(np.abs(predictions[:, 0] - targets))


TASK_SCORERS: dict[TaskName | None, TaskScorer] = {"multi-label": TagScorer(), "regression": ValueScorer()}


def score_predictions(model: Encoder, decoded: DecodedDataset, cluster_ids: IntArray) -> TaskScores | None:
    """Score a multi-label or regression model on labeled images.

    Args:
        model: The model.
        decoded: N images, decoded for `model`, whose labels were parsed for its task.
        cluster_ids: Ids of shape (N,) that are equal for dependent images.

    Returns:
        The scores, or None if the labels do not meet the scorer's `requirement`.
    """
    task = model.task
    scorer = TASK_SCORERS[task.name]
    predictions = scorer.decode_outputs(task, extract_features(model, decoded).compute_head_outputs())
    return scorer.compute_scores(predictions, task.encode_labels(decoded.images.labels), cluster_ids, task.classes)

"""What the outputs of a supervised head mean: one class, a set of tags, or a value.

Shapes: N images and K head outputs. A label is the text that `ImageDataset.labels` holds.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, override

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from twinview.config.types import TaskName
from twinview.data.label_format import NO_TAGS, format_tags, format_value, split_tags
from twinview.metrics.ranking import predict_with_threshold
from twinview.models.config import ModelConfig
from twinview.utils.typing import Array, FloatArray

VALUE_OUTPUT_NAME = "value"  # The only entry of a regression model's `classes`.
PREDICTED_LABEL_FORMAT = ".6g"  # For a predicted value that is shown or suggested as a label.


class Predictions(NamedTuple):
    """The predictions for N images, in each form that a command needs.

    Attributes:
        labels: The predicted label of each image.
        columns: The columns of a result table between `path` and `unfamiliar`, by header.
        probability_columns: The columns after `unfamiliar`.
        fields: The entries of a result that is returned in memory.
    """

    labels: list[str]
    columns: dict[str, Sequence[Any] | Array]
    probability_columns: dict[str, FloatArray]
    fields: dict[str, Any]


class Task(ABC):
    """The conversions between labels, targets, head outputs and predictions. Each image is converted independently.

    Args:
        spec: The config of a model with a supervised head.

    Attributes:
        name: The value of `finetune`'s `task`.
        head_output_name: What an export calls the head's output.
        decoded_names: The keys of the result of `decode_outputs`.
        has_classes: Whether `classes` are categories that an image can belong to.
        classes: The names of the K head outputs.
    """

    name: ClassVar[TaskName]
    head_output_name: ClassVar[str] = "logits"
    decoded_names: ClassVar[tuple[str, ...]]
    has_classes: ClassVar[bool] = True

    def __init__(self, spec: ModelConfig) -> None:
        self._spec = spec
        self.classes = list(spec.classes)

    @abstractmethod
    def decode_outputs(self, outputs: Tensor) -> dict[str, Tensor]:
        """Convert head outputs to predictions, with operations that can be exported.

        Args:
            outputs: Shape (N, K).

        Returns:
            A tensor of N rows for each of `decoded_names`.
        """

    @abstractmethod
    def predict(self, outputs: FloatArray) -> Predictions:
        """Convert head outputs to labels and table columns.

        Args:
            outputs: Shape (N, K).

        Returns:
            The predictions.
        """

    @abstractmethod
    def encode_labels(self, labels: Sequence[str | None]) -> Array:
        """Convert labels to the targets of a loss or a metric.

        Args:
            labels: N labels.

        Returns:
            Class indices (N,) with -1 for an unknown class, a boolean mask (N, K) of the known tags, or float64 values
            (N,). An unlabeled image gets -1, no tag, or NaN.
        """

    @abstractmethod
    def split_label(self, label: str) -> list[str]:
        """List the classes or tags of a label.

        Args:
            label: One label.

        Returns:
            Their names. A value has none.
        """

    @abstractmethod
    def select_decision_logits(self, outputs: Tensor) -> Tensor:
        """Select the logits of each image's least certain decision, whose margin tells how much a label would add.

        Args:
            outputs: Shape (N, K).

        Returns:
            The logits of two or more exclusive alternatives, of shape (N, C).
        """

    def _create_probability_columns(self, probabilities: FloatArray) -> dict[str, FloatArray]:
        return {f"p({name})": column for name, column in zip(self.classes, probabilities.T, strict=True)}


class SingleLabelTask(Task):
    """Each image has exactly one class. The outputs are the logits of a softmax."""

    name = "single-label"
    decoded_names = ("probabilities", "class_index")

    def predict_classes(self, logits: Tensor) -> Tensor:
        """Convert logits to class indices, with the model's decision threshold if it has one.

        Args:
            logits: Shape (N, K).

        Returns:
            Indices of shape (N,).
        """
        threshold = self._spec.decision_threshold
        if threshold is None:
            return logits.argmax(1)
        return predict_with_threshold(logits, self.classes.index(threshold.positive_class), threshold.probability)

    @override
    def decode_outputs(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"probabilities": outputs.softmax(1), "class_index": self.predict_classes(outputs)}

    @override
    def predict(self, outputs: FloatArray) -> Predictions:
        probabilities, class_indices = (
            tensor.numpy() for tensor in self.decode_outputs(torch.tensor(outputs)).values()
        )
        labels = [self.classes[index] for index in class_indices]
        return Predictions(
            labels,
            columns={"label": labels, "confidence": probabilities[np.arange(len(labels)), class_indices]},
            probability_columns=self._create_probability_columns(probabilities),
            fields={"labels": labels, "probabilities": probabilities},
        )

    @override
    def encode_labels(self, labels: Sequence[str | None]) -> Array:
        index_by_class: dict[str | None, int] = {name: index for index, name in enumerate(self.classes)}
        return np.array([index_by_class.get(label, -1) for label in labels], np.int64)

    @override
    def split_label(self, label: str) -> list[str]:
        return [label]

    @override
    def select_decision_logits(self, outputs: Tensor) -> Tensor:
        return outputs


class MultiLabelTask(Task):
    """Each image has any number of tags. Each output is the logit of a sigmoid."""

    name = "multi-label"
    decoded_names = ("probabilities", "has_tag")

    @override
    def decode_outputs(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"probabilities": outputs.sigmoid(), "has_tag": outputs >= 0}

    @override
    def predict(self, outputs: FloatArray) -> Predictions:
        probabilities, has_tag = (tensor.numpy() for tensor in self.decode_outputs(torch.tensor(outputs)).values())
        labels = [format_tags(self.classes[index] for index in np.flatnonzero(row)) for row in has_tag]
        cells = ["" if label == NO_TAGS else label for label in labels]
        return Predictions(
            labels,
            columns={"label": cells},
            probability_columns=self._create_probability_columns(probabilities),
            fields={"labels": cells, "probabilities": probabilities},
        )

    @override
    def encode_labels(self, labels: Sequence[str | None]) -> Array:
        index_by_tag = {name: index for index, name in enumerate(self.classes)}
        has_tag = np.zeros((len(labels), len(self.classes)), bool)
        for row, label in zip(has_tag, labels, strict=True):
            row[[index_by_tag[tag] for tag in split_tags(label or NO_TAGS) if tag in index_by_tag]] = True
        return has_tag

    @override
    def split_label(self, label: str) -> list[str]:
        return split_tags(label)

    @override
    def select_decision_logits(self, outputs: Tensor) -> Tensor:
        return F.pad(outputs.abs().amin(1, keepdim=True), (1, 0))


class RegressionTask(Task):
    """Each image has one value. The only output is converted to it by the model's `value_mapping`."""

    name = "regression"
    head_output_name = "head_output"
    decoded_names = ("value", "lower", "upper")
    has_classes = False

    @override
    def decode_outputs(self, outputs: Tensor) -> dict[str, Tensor]:
        mapping = self._spec.value_mapping
        assert mapping is not None
        centers = outputs[:, 0]
        return {
            "value": mapping.apply(centers),
            "lower": mapping.apply(centers - mapping.interval_radius),
            "upper": mapping.apply(centers + mapping.interval_radius),
        }

    @override
    def predict(self, outputs: FloatArray) -> Predictions:
        decoded = self.decode_outputs(torch.tensor(outputs, dtype=torch.float64))
        values, lower, upper = (tensor.numpy() for tensor in decoded.values())
        return Predictions(
            [format_value(float(format(value, PREDICTED_LABEL_FORMAT))) for value in values],
            columns={"value": values, "lower": lower, "upper": upper},
            probability_columns={},
            fields={"values": values, "lower": lower, "upper": upper},
        )

    @override
    def encode_labels(self, labels: Sequence[str | None]) -> Array:
        return np.array([np.nan if label is None else float(label) for label in labels], np.float64)

    @override
    def split_label(self, label: str) -> list[str]:
        return []

    @override
    def select_decision_logits(self, outputs: Tensor) -> Tensor:
        return outputs.new_zeros(len(outputs), 2)  # Every output has the same interval radius, so all are uncertain.


_TASK_TYPES: dict[TaskName, type[Task]] = {
    task_type.name: task_type for task_type in (SingleLabelTask, MultiLabelTask, RegressionTask)
}


def create_task(spec: ModelConfig) -> Task:
    """Create the task of a model.

    Args:
        spec: The config of a model with a supervised head.

    Returns:
        The task that `spec.task` names.
    """
    return _TASK_TYPES[spec.task](spec)

"""What the exporters share: their result, the metadata that they embed, and the model's output layer."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor, nn

from twinview.checkpoint.key_maps import to_saved_dict
from twinview.config.types import TaskName
from twinview.exporters.request import ExportRequest
from twinview.exporters.usage_code import UsageCode
from twinview.models.encoder import Encoder
from twinview.models.state_dict import StateDict

# The on-disk keys of the model config that describe the input. Programs in other languages read them.
PREPROCESSING_KEYS = (
    "bands",
    "image_size",
    "fit",
    "center_crop",
    "squashes",
    "interpolation",
    "mean",
    "std",
    "windows",
)


@dataclass(frozen=True)
class ExportedModel:
    """A staged export, loaded back from its files.

    Attributes:
        forward: Runs it on images (B, C, H, W) in [0, 1], and returns the outputs that
            `ExportRequest.value_output_names` lists.
        usage_code: The code that is printed for the user.
        output_names: All of its outputs, in order.
        weights_path: A separate weights file that must be stored beside the export.
    """

    forward: Callable[[Tensor], Tensor | list[Tensor]]
    usage_code: UsageCode
    output_names: list[str]
    weights_path: Path | None = None


class ExportMetadata(TypedDict):
    """What a program needs to know in order to use an export.

    Attributes:
        preprocessing: The value of each of `PREPROCESSING_KEYS`. With anomaly outputs, `input_shape` gives the
            height and width of the input, and supersedes `image_size`.
        classes: Class or tag names in the order of the logits. It is empty for an encoder.
        task: What the outputs of a supervised head mean, if the export has one.
        value_mapping: The fields of a regression model's `ValueMapping`.
        decision_threshold: The fields of a classifier's `DecisionThreshold`, if it has one.
        anomaly_threshold: The anomaly score above which `is_anomalous` is true, if the export has anomaly outputs.
        false_positive_rate: The fraction of good images that is expected to exceed `anomaly_threshold`.
    """

    preprocessing: dict[str, Any]
    classes: list[str]
    task: NotRequired[TaskName]
    value_mapping: NotRequired[dict[str, Any]]
    decision_threshold: NotRequired[dict[str, Any]]
    anomaly_threshold: NotRequired[float]
    false_positive_rate: NotRequired[float]


def create_export_metadata(request: ExportRequest) -> ExportMetadata:
    """Describe an export's input and output.

    Args:
        request: The export.

    Returns:
        A description that can be serialized as JSON.
    """
    saved_config = to_saved_dict(request.model.spec)
    preprocessing = {key: saved_config[key] for key in PREPROCESSING_KEYS}
    metadata = ExportMetadata(preprocessing=preprocessing, classes=request.model.classes)
    if request.task is not None:
        metadata["task"] = request.task.name
        if request.model.spec.value_mapping is not None:
            metadata["value_mapping"] = asdict(request.model.spec.value_mapping)
    if request.decision_threshold is not None:
        metadata["decision_threshold"] = asdict(request.decision_threshold)
    if request.anomaly_threshold is not None:
        assert request.options.false_positive_rate is not None
        preprocessing["input_shape"] = list(request.input_shape)
        metadata["anomaly_threshold"] = request.anomaly_threshold
        metadata["false_positive_rate"] = request.options.false_positive_rate
    return metadata


@torch.no_grad()
def merge_output_layers(model: Encoder) -> StateDict:
    """Merge a student's projection and a classifier's head, since timm and torchvision have one output layer.

    Args:
        model: A model with either layer, both or neither.

    Returns:
        The `weight` (K, D) and `bias` (K,) of the equivalent linear layer, or an empty dict if there is none.
    """
    layers = [layer for layer in (model.adapter, model.head) if isinstance(layer, nn.Linear)]
    if not layers:
        return {}
    if len(layers) == 1:
        return dict(layers[0].state_dict())
    projection, head = layers
    return {"weight": head.weight @ projection.weight, "bias": head(projection.bias)}

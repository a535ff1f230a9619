"""Tracing of a model with `torch.export`, for the torch and ONNX formats."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from twinview.errors import TwinviewError
from twinview.exporters.outputs import compute_outputs
from twinview.exporters.request import ExportRequest
from twinview.models.encoder import Encoder

# These hold the paths of source files on the exporting machine, and the memory addresses of graphs.
PRIVATE_NODE_METADATA = ("stack_trace", "from_node")
# `torch.export` treats a dimension of size 1 as a constant, and two of equal size as one symbol. So the example has
# two images, and for a dynamic size it has unequal edges that are long enough for the last feature map to exceed 1.
EXAMPLE_BATCH_SIZE = 2
EXAMPLE_HEIGHT_MARGIN = 64
EXAMPLE_WIDTH_MARGIN = 128
MAX_TRACING_ERROR_LENGTH = 300  # torch's messages continue with pages of debugging advice.


def trace_model(request: ExportRequest) -> torch.export.ExportedProgram:
    """Trace the network, without its preprocessing.

    Args:
        request: The export. Its model is not modified.

    Returns:
        A program that takes images (B, C, H, W) in [0, 1], for any B. H and W are fixed unless
        `request.accepts_any_size`.

    Raises:
        TwinviewError: If the network cannot be traced with dynamic shapes.
    """
    model = _copy_with_contiguous_weights(request.model)
    network: nn.Module
    if request.options.outputs_feature_maps:
        network = model.feature_maps()
    else:
        _resample_position_embeddings(model)
        network = _InferenceNetwork(model, request.output_names, request.anomaly_threshold)

    image_shape = request.input_shape
    dynamic_axes = [0]
    if request.accepts_any_size:
        image_shape = (image_shape[0] + EXAMPLE_HEIGHT_MARGIN, image_shape[1] + EXAMPLE_WIDTH_MARGIN)
        dynamic_axes += [2, 3]
    example = torch.zeros(EXAMPLE_BATCH_SIZE, model.spec.bands, *image_shape)
    dynamic_shape = dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC)
    try:
        program = torch.export.export(network.eval(), (example,), dynamic_shapes=(dynamic_shape,))
    except Exception as error:  # Tracing runs the network's code, which may raise anything.
        raise TwinviewError(
            f"torch.export cannot trace {model.name} with dynamic shapes: {str(error)[:MAX_TRACING_ERROR_LENGTH]}"
        ) from error
    _remove_private_metadata(program)
    return program


class _InferenceNetwork(nn.Module):
    """A model without its memory-format conversion, and without the submodules that its outputs do not need.

    Args:
        model: The model, whose unused submodules are removed in place.
        output_names: The outputs to return. One is returned as a tensor, and several as a tuple.
        anomaly_threshold: The score above which `is_anomalous` is true, or None if there are no anomaly outputs.
    """

    def __init__(self, model: Encoder, output_names: list[str], anomaly_threshold: float | None) -> None:
        super().__init__()
        self.model = model
        self.output_names = output_names
        self.anomaly_threshold = anomaly_threshold
        if not model.classes:
            model.head = nn.Identity()
        if "unfamiliar" not in output_names:
            model.ood_detector = None

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = compute_outputs(self.model, images, self.anomaly_threshold)
        if len(self.output_names) == 1:
            return outputs[self.output_names[0]]
        return tuple(outputs[name] for name in self.output_names)


def _copy_with_contiguous_weights(model: Encoder) -> Encoder:
    """Copy a model, but share every weight that is already contiguous, which matters for models of several GB."""
    weights = {
        id(weight): nn.Parameter(weight.data.contiguous(), weight.requires_grad) for weight in model.parameters()
    }
    return copy.deepcopy(model, memo=weights)


def _resample_position_embeddings(model: Encoder) -> None:
    """Resample a timm transformer's position embeddings to the tile shape of `spec.anomaly`, in place.

    timm otherwise does so in every forward pass, with an antialiased resize that ONNX computes differently.
    """
    backbone: Any = model.backbone
    is_resampled = getattr(backbone, "dynamic_img_size", False) and hasattr(backbone, "set_input_size")
    if model.spec.anomaly is not None and is_resampled:
        backbone.set_input_size(img_size=model.spec.anomaly.tile_shape)


def _remove_private_metadata(program: torch.export.ExportedProgram) -> None:
    for module in program.graph_module.modules():  # Autocast blocks and branches have separate graphs.
        for node in module.graph.nodes:
            for key in PRIVATE_NODE_METADATA:
                node.meta.pop(key, None)

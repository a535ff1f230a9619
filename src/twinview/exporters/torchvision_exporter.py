"""Export as a state dict for one of torchvision's ResNets."""

import torch

from twinview.checkpoint.serialization import copy_tensors_to_cpu
from twinview.errors import TwinviewError, format_parameter
from twinview.exporters.base import ExportedModel, merge_output_layers
from twinview.exporters.request import ExportRequest
from twinview.exporters.usage_code import create_torch_usage_code
from twinview.models.backbones.simclr_resnet import SimCLRResNetBuilder
from twinview.models.backbones.timm_backbone import TimmResNetBuilder
from twinview.models.config import ModelConfig
from twinview.models.encoder import Encoder
from twinview.models.state_dict import StateDict


def export_torchvision(request: ExportRequest) -> ExportedModel:
    """Write the weights under torchvision's names. The usage code builds the network that takes them.

    Args:
        request: The export.

    Returns:
        The staged export.

    Raises:
        TwinviewError: If torchvision has no ResNet with the backbone's layout.
    """
    model = request.model
    output_layer = merge_output_layers(model)
    construction_lines = [*_format_backbone_construction(model), f"model.fc = {_format_output_layer(output_layer)}"]
    weights = model.backbone.state_dict() | {f"fc.{name}": tensor for name, tensor in output_layer.items()}
    torch.save(copy_tensors_to_cpu(weights), request.staged_path)

    def format_loading(path: str) -> list[str]:
        return [
            "import torch, torchvision",
            "from torch import nn",
            *construction_lines,
            f"model.eval().load_state_dict(torch.load({path!r}, weights_only=True))",
        ]

    usage_code = create_torch_usage_code(request, format_loading, needs_standardization=True)
    network = usage_code.namespace["model"]
    return ExportedModel(lambda images: network(model.standardize(images)), usage_code, request.output_names[:1])


def _format_backbone_construction(model: Encoder) -> list[str]:
    """Return the lines that build `model` except for `fc`.

    Verification runs them, so they hold only numbers and fixed names, and never text from a model file.
    """
    import torchvision  # It is slow to import, and no other format needs it.

    builder = model.builder
    if isinstance(builder, SimCLRResNetBuilder) and model.spec.architecture.width == 1:
        return _format_simclr_resnet(builder.name.removeprefix("simclr-"), model.spec)
    if isinstance(builder, TimmResNetBuilder) and builder.architecture in torchvision.models.list_models():
        return _format_resnet(builder.architecture, model.spec)
    raise TwinviewError(
        f"torchvision has no model with the layout of this {builder.name}. "
        f"Use {format_parameter('format', 'torch')} or {format_parameter('format', 'onnx')}."
    )


def _format_resnet(architecture: str, config: ModelConfig) -> list[str]:
    lines = [f"model = torchvision.models.{architecture}()"]
    if config.architecture.small_stem:
        lines.append(f"model.conv1 = nn.Conv2d({config.bands}, 64, 3, 1, 1, bias=False)")
        lines.append("model.maxpool = nn.Identity()")
    elif config.bands != 3:
        lines.append(f"model.conv1 = nn.Conv2d({config.bands}, 64, 7, 2, 3, bias=False)")
    return lines


def _format_simclr_resnet(architecture: str, config: ModelConfig) -> list[str]:
    """Add the SimCLR authors' differences: TensorFlow's pooling, and a projection shortcut in the first stage."""
    lines = _format_resnet(architecture, config)
    if not config.architecture.small_stem:
        # TensorFlow pads an even edge only at its end, which `ceil_mode` reproduces, and an odd edge at both ends.
        stem_output_size = (config.image_size + 1) // 2
        lines.append(f"model.maxpool = nn.MaxPool2d(3, 2, {stem_output_size % 2}, ceil_mode=True)")
    if architecture == "resnet18":  # torchvision's ResNet-50 already has this shortcut.
        lines.append("model.layer1[0].downsample = nn.Sequential(nn.Conv2d(64, 64, 1, bias=False), nn.BatchNorm2d(64))")
    return lines


def _format_output_layer(output_layer: StateDict) -> str:
    if not output_layer:
        return "nn.Identity()"
    output_dim, input_dim = output_layer["weight"].shape
    return f"nn.Linear({input_dim}, {output_dim})"

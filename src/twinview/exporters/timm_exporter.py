"""Export as a directory that `timm.create_model` loads, with its preprocessing and a model card."""

import copy
import json
from dataclasses import dataclass, replace
from typing import Any

import safetensors.torch
import torch
from torch import nn

from twinview.checkpoint.serialization import copy_tensors_to_cpu
from twinview.errors import TwinviewError, format_parameter
from twinview.exporters.base import ExportedModel, create_export_metadata, merge_output_layers
from twinview.exporters.model_card import MODEL_CARD_FILENAME, format_model_card
from twinview.exporters.request import ExportRequest
from twinview.exporters.usage_code import UsageCode, create_torch_usage_code
from twinview.models.backbones.compact import CompactBuilder
from twinview.models.backbones.timm_backbone import TimmBuilder
from twinview.models.config import ModelConfig
from twinview.models.encoder import Encoder
from twinview.models.state_dict import StateDict

CONFIG_FILENAME = "config.json"
WEIGHTS_FILENAME = "model.safetensors"
TIMM_FILENAMES = (CONFIG_FILENAME, WEIGHTS_FILENAME, MODEL_CARD_FILENAME)
HEAD_METADATA_NAMES = ("task", "decision_threshold", "value_mapping")  # These are copied to config.json.

# The only timm architecture that takes a layout of plain convolutions as JSON.
COMPACT_ARCHITECTURE = "mobilenetv5_base"
# The compact backbone has three feature maps, but `features_only` would ask this architecture for five.
COMPACT_OUT_INDICES = (0, 1, 2)
COMPACT_NOTE = f"""
It is not a MobileNet. `{COMPACT_ARCHITECTURE}` is the only timm builder that takes a layout of plain convolutions from
`config.json`. That builder adds a layer after pooling, `conv_head`, which is set to the identity.
"""


@dataclass(frozen=True)
class TimmBackbone:
    """A backbone as timm builds it.

    Attributes:
        architecture: Its name for `timm.create_model`.
        weights: Its state dict under timm's names.
        arguments: The keyword arguments of that function.
        note: A paragraph for the model card.
    """

    architecture: str
    weights: StateDict
    arguments: dict[str, Any]
    note: str = ""


def export_timm(request: ExportRequest) -> ExportedModel:
    """Write config.json, model.safetensors and README.md.

    Args:
        request: The export.

    Returns:
        The staged export.

    Raises:
        TwinviewError: If timm has no model with the backbone's layout, or does not load all of its weights.
    """
    import timm  # It is slow to import.

    model = request.model
    outputs_feature_maps = request.options.outputs_feature_maps
    backbone = convert_backbone(model)
    output_layer = {} if outputs_feature_maps else merge_output_layers(model)
    num_classes = len(output_layer["bias"]) if output_layer else 0
    model_arguments = backbone.arguments
    template_arguments: dict[str, Any] = copy.deepcopy(model_arguments)  # timm modifies nested arguments in place.
    template_arguments["num_classes"] = num_classes
    template: Any = timm.create_model(backbone.architecture, **template_arguments)
    weights = backbone.weights
    if output_layer:
        weights = weights | _create_classifier_weights(template, backbone.weights, output_layer)

    config: dict[str, Any] = {"architecture": backbone.architecture, "num_classes": num_classes}
    if request.classes:
        config["label_names"] = request.classes
    config["model_args"] = {name: value for name, value in model_arguments.items() if name != "num_classes"}
    config["pretrained_cfg"] = _create_data_config(model.spec) | {
        "classifier": template.pretrained_cfg.get("classifier")
    }
    metadata = create_export_metadata(request)
    config["intensity_windows"] = metadata["preprocessing"]["windows"]
    config |= {name: metadata.get(name) for name in HEAD_METADATA_NAMES if name in metadata}

    directory = request.staged_path
    directory.mkdir()
    (directory / CONFIG_FILENAME).write_bytes(json.dumps(config, indent=1).encode())
    (directory / WEIGHTS_FILENAME).write_bytes(safetensors.torch.save(copy_tensors_to_cpu(weights)))

    usage_code = _create_usage_code(request, has_out_indices="out_indices" in model_arguments)
    (directory / MODEL_CARD_FILENAME).write_bytes(
        format_model_card(request, "timm", backbone.note, usage_code).encode()
    )
    network = usage_code.namespace["model"]
    # `features_only` drops the layers after the last feature map, so the weights are compared with a complete model.
    complete_network = timm.create_model(f"local-dir:{directory}", pretrained=True) if outputs_feature_maps else network
    if mismatched_names := complete_network.state_dict().keys() ^ weights.keys():
        raise TwinviewError(
            f"timm's {backbone.architecture} does not have the same tensors as the model, such as "
            f"{min(mismatched_names)!r}, so the export was not written."
        )
    output_names = request.output_names if outputs_feature_maps else request.output_names[:1]
    return ExportedModel(lambda images: network(model.standardize(images)), usage_code, output_names)


def convert_backbone(model: Encoder) -> TimmBackbone:
    """Express a model's backbone as a timm model.

    Args:
        model: The model.

    Returns:
        The backbone's architecture, arguments and weights.

    Raises:
        TwinviewError: If timm has no model with the backbone's layout.
    """
    builder = model.builder
    arguments = model.spec.backbone_arguments | {"in_chans": model.spec.bands}
    if isinstance(builder, CompactBuilder):
        return _convert_compact_backbone(model, arguments)
    advice = f"Set {format_parameter('format')} to torchvision, torch or onnx."
    if not isinstance(builder, TimmBuilder):
        raise TwinviewError(f"timm has no model with the layout of this {builder.name}. {advice}")
    if model.spec.architecture.small_stem:
        raise TwinviewError(
            f"timm's ResNets do not have the stem of a model with {format_parameter('small_stem', True)}. {advice}"
        )
    return TimmBackbone(builder.architecture, model.backbone.state_dict(), arguments)


def _convert_compact_backbone(model: Encoder, arguments: dict[str, Any]) -> TimmBackbone:
    """Set the convolution and the batch norm that timm's builder adds after pooling to the identity."""
    feature_dim = model.spec.backbone_arguments["num_features"]
    identity_norm = nn.BatchNorm2d(feature_dim)
    identity_norm.running_var = torch.ones(feature_dim) - identity_norm.eps
    # uint8 takes a quarter of the space, and loading converts it to float32.
    identity_kernel = torch.eye(feature_dim, dtype=torch.uint8)[..., None, None]
    weights = model.backbone.state_dict() | {"conv_head.weight": identity_kernel}
    weights |= identity_norm.state_dict(prefix="norm_head.")
    return TimmBackbone(
        COMPACT_ARCHITECTURE, weights, arguments | {"out_indices": list(COMPACT_OUT_INDICES)}, COMPACT_NOTE
    )


def _create_classifier_weights(template: nn.Module, backbone_weights: StateDict, output_layer: StateDict) -> StateDict:
    """Return the weights that `template` has beyond its backbone.

    Each of its classifier layers gets `output_layer`. Any other layer, such as a norm, retains its initial values.
    """
    weights: StateDict = {}
    for module_name, module in template.named_modules():
        direct_weights = {name: tensor for name, tensor in module.state_dict().items() if "." not in name}
        if any(f"{module_name}.{name}".lstrip(".") in backbone_weights for name in direct_weights):
            continue
        if isinstance(module, nn.Linear | nn.Conv2d) and module.weight.numel() == output_layer["weight"].numel():
            direct_weights = {name: output_layer[name].view(tensor.shape) for name, tensor in direct_weights.items()}
        weights |= {f"{module_name}.{name}": tensor for name, tensor in direct_weights.items()}
    return weights


def _create_data_config(config: ModelConfig) -> dict[str, Any]:
    """Describe the model's preprocessing with the keys of timm's `pretrained_cfg`."""
    uses_whole_image = config.fit == "whole"
    return {
        "input_size": [config.bands, config.image_size, config.image_size],
        "mean": config.mean,
        "std": config.std,
        "crop_pct": 1.0 if uses_whole_image else config.center_crop,
        "crop_mode": "squash" if uses_whole_image or config.uses_squash_crop else "center",
        "interpolation": config.interpolation,
    }


def _create_usage_code(request: ExportRequest, has_out_indices: bool) -> UsageCode:
    config = request.model.spec
    outputs_feature_maps = request.options.outputs_feature_maps
    keywords = ["pretrained=True"]
    if outputs_feature_maps:
        keywords.append("features_only=True")
        if not has_out_indices:
            keywords.append(f"out_indices={request.model.feature_maps().layer_indices}")
    has_transform = config.bands == 3 and not config.intensity_windows and not outputs_feature_maps

    def format_loading(path: str) -> list[str]:
        model_name = f"local-dir:{path}"
        lines = ["import timm, torch", f"model = timm.create_model({model_name!r}, {', '.join(keywords)}).eval()"]
        if has_transform:
            lines.append("transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))")
        return lines

    request = replace(request, has_transform=has_transform)
    return create_torch_usage_code(request, format_loading, needs_standardization=True)

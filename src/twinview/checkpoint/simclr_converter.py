"""Loading of the released SimCLR ResNet-50 weights, in their two common PyTorch conversions."""

import re
from pathlib import Path

import torch

from twinview.checkpoint.serialization import check_weights_finite, load_state_dict_strictly
from twinview.config.schema import ArchitectureConfig
from twinview.errors import TwinviewError
from twinview.models.config import ModelConfig
from twinview.models.encoder import Encoder
from twinview.models.state_dict import StateDict

BASE_STEM_CHANNELS = 64  # Of a ResNet with a width multiplier of 1.
# The released models were evaluated on a 224 px center crop of images resized to 256 px, with values in [0, 1].
IMAGE_SIZE = 224
CENTER_CROP = 0.875

# The module names of Separius/SimCLRv2-Pytorch, and torchvision's.
V2_STEM_MODULE_NAMES = {"net.0.0": "conv1", "net.0.1.0": "bn1"}
V2_BLOCK_MODULE_NAMES = {
    "net.0": "conv1",
    "net.1.0": "bn1",
    "net.2": "conv2",
    "net.3.0": "bn2",
    "net.4": "conv3",
    "net.5.0": "bn3",
    "projection.shortcut": "downsample.0",
    "projection.bn.0": "downsample.1",
}
V2_BLOCK_PATTERN = re.compile(r"net\.(?P<stage>\d)\.blocks\.(?P<block>\d+)\.(?P<module>.+)")


def load_simclr_checkpoint(path: Path) -> Encoder:
    """Load the backbone of a released SimCLR model.

    Args:
        path: A file written by simclr-converter, or by SimCLRv2-Pytorch for a model without selective kernels.

    Returns:
        An encoder without a projection head, on the CPU.

    Raises:
        TwinviewError: If the file is corrupt, needs unpickling, or is not such a checkpoint.
    """
    weights = _read_backbone_weights(path)
    check_weights_finite(weights, path)
    width = len(weights["conv1.weight"]) / BASE_STEM_CHANNELS
    config = ModelConfig(
        architecture=ArchitectureConfig(encoder="simclr-resnet50", width=width, head_layers=0),
        backbone_arguments={},
        bands=3,
        image_size=IMAGE_SIZE,
        center_crop=CENTER_CROP,
        interpolation="bicubic",
        mean=[0.0] * 3,
        std=[1.0] * 3,
        fit="crop",
    )
    model = Encoder(config)
    load_state_dict_strictly(model.backbone, weights, path)
    return model


def _read_backbone_weights(path: Path) -> StateDict:
    """Read the backbone's weights under torchvision's names."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # The unpickler raises many kinds of exception on arbitrary bytes.
        raise TwinviewError(f"{path} is corrupt, or holds objects other than weights, so it was not loaded.") from error
    if not isinstance(saved, dict):
        weights = {}
    elif "resnet" in saved:
        weights = {_convert_v2_name(name): tensor for name, tensor in saved["resnet"].items()}
    else:
        weights = saved.get("state_dict", {})
    if "conv1.weight" not in weights:
        raise TwinviewError(
            f"{path} is not a SimCLR ResNet-50 checkpoint from simclr-converter or SimCLRv2-Pytorch (without SK)."
        )
    # The classifier is dropped, because one of the converters leaves it random.
    return {name: tensor for name, tensor in weights.items() if not name.startswith("fc.")}


def _convert_v2_name(name: str) -> str:
    module_name, _, tensor_name = name.rpartition(".")
    if match := V2_BLOCK_PATTERN.fullmatch(module_name):
        block_module_name = V2_BLOCK_MODULE_NAMES.get(match["module"], match["module"])
        return f"layer{match['stage']}.{match['block']}.{block_module_name}.{tensor_name}"
    return f"{V2_STEM_MODULE_NAMES.get(module_name, module_name)}.{tensor_name}"

"""The released SimCLR ResNet-50 weights, in the layouts of their two PyTorch conversions."""

import pytest
import torch
import torchvision
from torch import nn

import twinview
from twinview import TwinviewError
from twinview.checkpoint.run_directory import RunDirectory
from twinview.checkpoint.simclr_converter import V2_BLOCK_MODULE_NAMES

V2_TOP_LEVEL_NAMES = {"conv1": "net.0.0", "bn1": "net.0.1.0", "fc": "fc"}
V2_NAMES_BY_BLOCK_MODULE = {name: v2_name for v2_name, name in V2_BLOCK_MODULE_NAMES.items()}


@pytest.fixture(scope="module")
def weights():
    return torchvision.models.resnet50().state_dict()


def convert_to_v2_name(name):
    module_name, _, parameter_name = name.rpartition(".")
    if module_name in V2_TOP_LEVEL_NAMES:
        return f"{V2_TOP_LEVEL_NAMES[module_name]}.{parameter_name}"
    stage_name, block_index, block_module = module_name.split(".", 2)
    return f"net.{stage_name[-1]}.blocks.{block_index}.{V2_NAMES_BY_BLOCK_MODULE[block_module]}.{parameter_name}"


def save_checkpoint(directory, weights, layout):
    path = directory / "resnet50-1x.pth"
    if layout == "v1":
        torch.save({"state_dict": weights}, path)
    else:
        torch.save({"resnet": {convert_to_v2_name(name): tensor for name, tensor in weights.items()}, "head": {}}, path)
    return path


@pytest.mark.parametrize("layout", ["v1", "v2"])
def test_pretrain_starts_from_simclr_checkpoint(tmp_path, labeled_directory, weights, layout):
    settings = {"steps": 1, "image_size": 32, "batch_size": 4, "optimizer": "sgd", "precision": "fp32", "report": False}
    checkpoint_path = save_checkpoint(tmp_path, weights, layout)
    twinview.pretrain(labeled_directory / "test" / "dots", tmp_path / "run", init=checkpoint_path, **settings)
    initial_model = RunDirectory(tmp_path / "run").read_initial_model().build_encoder()
    for name, tensor in initial_model.backbone.state_dict().items():
        assert torch.equal(tensor, weights[name]), name
    assert (initial_model.spec.mean, initial_model.spec.std) == ([0] * 3, [1] * 3)


@pytest.mark.parametrize("layout", ["v1", "v2"])
def test_load_names_missing_tensor(tmp_path, weights, layout):
    incomplete_weights = {name: tensor for name, tensor in weights.items() if name != "layer2.1.bn2.bias"}
    with pytest.raises(TwinviewError, match=r"layer2\.1\.bn2\.bias"):
        twinview.load(save_checkpoint(tmp_path, incomplete_weights, layout))


def test_load_refuses_pickled_objects(tmp_path):
    torch.save({"state_dict": nn.ReLU()}, tmp_path / "model.pth")
    with pytest.raises(TwinviewError, match="not loaded"):
        twinview.load(tmp_path / "model.pth")

"""Feature maps of every kind of backbone, in twinview and in its exports."""

from functools import cache

import pytest
import torch
import torchvision
from helpers.exports import run_onnx_file, run_usage_code
from helpers.synthetic_data import QUICK_SETTINGS
from torch import nn

import twinview

STRIDES_BY_ENCODER = {
    "compact": [2, 4, 8],
    "simclr-resnet50": [2, 4, 8, 16, 32],
    "simclr-resnet18": [2, 4, 8, 16, 32],
    "test_resnet": [2, 4, 8, 16, 32],
    "test_vit": [16],
    "custom": [2, 4],
}
# The default optimizer, Muon, takes seconds per step on a ResNet.
SETTINGS = QUICK_SETTINGS | {"steps": 1, "batch_size": 4, "image_size": 32, "small_stem": False, "optimizer": "adamw"}
HEIGHT = 96
WIDTH = 160


class PyramidBackbone(nn.Module):
    out_channels = 16

    def __init__(self, extractor):
        super().__init__()
        self.extractor = extractor
        self.pyramid = torchvision.ops.FeaturePyramidNetwork(extractor.channels, self.out_channels)

    def forward(self, images):
        return self.pyramid({str(level): feature_map for level, feature_map in enumerate(self.extractor(images))})


def create_custom_backbone():
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Conv2d(4, 6, 3, 2, 1), nn.AdaptiveAvgPool2d(1))


@pytest.fixture(scope="module")
def train_model(labeled_directory, tmp_path_factory):
    """A function that trains a model with the named encoder, once per module."""
    image_paths = sorted(labeled_directory.glob("test/dots/*"))[:4]

    @cache
    def train(name):
        encoder = create_custom_backbone() if name == "custom" else name
        settings = SETTINGS | {"encoder": encoder, "width": 0.25 if name == "compact" else 1}
        return twinview.pretrain(image_paths, tmp_path_factory.mktemp("run"), **settings)

    return train


@pytest.mark.parametrize(("encoder", "strides"), STRIDES_BY_ENCODER.items())
def test_feature_maps_accept_non_square_images(train_model, encoder, strides):
    extractor = train_model(encoder).feature_maps()
    expected_shapes = [
        (1, num_channels, HEIGHT // stride, WIDTH // stride)
        for num_channels, stride in zip(extractor.channels, strides, strict=True)
    ]
    assert extractor.strides == strides
    assert [feature_map.shape for feature_map in extractor(torch.rand(1, 3, HEIGHT, WIDTH))] == expected_shapes


# Tracing ResNet-50 takes 20 s, and ResNet-18 shares its code.
@pytest.mark.parametrize(
    ("encoder", "export_format"),
    [
        ("compact", "timm"),
        ("compact", "torch"),
        ("compact", "onnx"),
        ("simclr-resnet18", "torch"),
        ("test_resnet", "timm"),
        ("test_vit", "timm"),
        ("custom", "torch"),
    ],
)
def test_exported_feature_maps_match_model_on_non_square_images(train_model, tmp_path, encoder, export_format):
    model = train_model(encoder)
    images = torch.rand(1, 3, HEIGHT, WIDTH)
    result = twinview.export(model, tmp_path / f"maps.{export_format}", export_format, maps=True)
    namespace = run_usage_code(result)
    if export_format == "onnx":
        actual = [torch.from_numpy(output) for output in run_onnx_file(result["out"], images.numpy())]
    elif export_format == "timm":
        actual = namespace["model"](model.standardize(images))
    else:
        actual = namespace["model"](images)
    torch.testing.assert_close(list(actual), model.feature_maps()(images), atol=1e-3, rtol=1e-3)


def test_feature_maps_pass_detector_gradients_to_backbone(pretrained_run_directory):
    extractor = twinview.load(pretrained_run_directory).feature_maps()
    detection = torchvision.models.detection
    anchor_sizes = [[4 * stride] for stride in extractor.strides]
    detector = detection.RetinaNet(
        PyramidBackbone(extractor),
        num_classes=2,
        anchor_generator=detection.anchor_utils.AnchorGenerator(anchor_sizes, [[1.0]] * len(anchor_sizes)),
        image_mean=[0] * 3,
        image_std=[1] * 3,
        min_size=64,
        max_size=96,
    )
    target = {"boxes": torch.tensor([[8.0, 8, 40, 40]]), "labels": torch.tensor([1])}
    losses = detector.train()([torch.rand(3, 64, 96)], [target])
    sum(losses.values()).backward()
    assert extractor.backbone.blocks[0][0].conv.weight.grad.abs().sum() > 0

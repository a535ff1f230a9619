"""Lookup of backbone builders."""

import pytest

from twinview import TwinviewError
from twinview.models.backbones.base import CustomBackboneBuilder
from twinview.models.backbones.compact import CompactBuilder
from twinview.models.backbones.registry import CUSTOM_BACKBONE, DEFAULT_BACKBONE, get_backbone_builder
from twinview.models.backbones.simclr_resnet import SimCLRResNetBuilder
from twinview.models.backbones.timm_backbone import TimmBuilder, TimmResNetBuilder


@pytest.mark.parametrize(
    ("name", "expected_type"),
    [
        (DEFAULT_BACKBONE, CompactBuilder),
        (CUSTOM_BACKBONE, CustomBackboneBuilder),
        ("simclr-resnet50", SimCLRResNetBuilder),
        ("resnet18.a1_in1k", TimmResNetBuilder),
        ("resnet18d", TimmBuilder),
    ],
)
def test_get_backbone_builder_dispatches_on_name(name, expected_type):
    assert type(get_backbone_builder(name)) is expected_type


def test_get_backbone_builder_suggests_similar_name():
    with pytest.raises(TwinviewError, match=r"encoder='compcat'.* is not a known architecture\..*compact.*Use"):
        get_backbone_builder("compcat")


def test_get_backbone_builder_redirects_weights_to_init():
    with pytest.raises(TwinviewError, match=r"names weights.*`init`"):
        get_backbone_builder("local-dir:weights")

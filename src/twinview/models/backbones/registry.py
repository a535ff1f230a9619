"""Lookup of a backbone's builder by name."""

from functools import cache

from twinview.models.backbones.base import BackboneBuilder, CustomBackboneBuilder
from twinview.models.backbones.compact import CompactBuilder
from twinview.models.backbones.simclr_resnet import STAGE_DEPTHS, SimCLRResNetBuilder
from twinview.models.backbones.timm_backbone import RESNET_NAME_PATTERN, TimmBuilder, TimmResNetBuilder

DEFAULT_BACKBONE = "compact"
# The name under which a run saves a user-supplied module.
CUSTOM_BACKBONE = "own"

_BUILT_IN_BUILDERS: dict[str, type[BackboneBuilder]] = {
    DEFAULT_BACKBONE: CompactBuilder,
    CUSTOM_BACKBONE: CustomBackboneBuilder,
    **dict.fromkeys(STAGE_DEPTHS, SimCLRResNetBuilder),
}


@cache
def get_backbone_builder(name: str) -> BackboneBuilder:
    """Return the builder of a backbone.

    Args:
        name: A built-in backbone or a timm model. Only the latter imports timm.

    Returns:
        The builder. Calls with the same name share one instance.

    Raises:
        TwinviewError: If no backbone has this name.
    """
    if name in _BUILT_IN_BUILDERS:
        return _BUILT_IN_BUILDERS[name](name)
    if RESNET_NAME_PATTERN.fullmatch(name):
        return TimmResNetBuilder(name)
    return TimmBuilder(name)

"""The values from which a backbone is built."""

from dataclasses import dataclass
from typing import Any

from twinview.config.schema import ArchitectureConfig

BackboneArguments = dict[str, Any]


@dataclass(frozen=True)
class BackboneConfig:
    """The architecture and the input shape of a backbone.

    Attributes:
        architecture: The backbone's name, width and depth, and the layout of the projection head.
        backbone_arguments: JSON-serializable keyword arguments with which the builder recreates the backbone.
        bands: The number of input channels.
        image_size: Edge length of the square input at inference, in pixels.
    """

    architecture: ArchitectureConfig
    backbone_arguments: BackboneArguments
    bands: int
    image_size: int

    @property
    def has_position_embeddings(self) -> bool:
        """Whether some weights belong to positions in the image, so that their shape depends on `image_size`."""
        return "img_size" in self.backbone_arguments

    @property
    def is_transformer(self) -> bool:
        """Whether the backbone is attention-based. timm records no such flag, so position embeddings identify it."""
        return self.has_position_embeddings

    @property
    def accepts_any_size(self) -> bool:
        """Whether the built backbone runs on inputs of sizes other than `image_size`."""
        return "dynamic_img_size" in self.backbone_arguments or not self.has_position_embeddings

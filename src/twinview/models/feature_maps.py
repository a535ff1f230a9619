"""A backbone as a multi-scale feature extractor, for detection and segmentation."""

import torch
from torch import Tensor, nn

from twinview.errors import TwinviewError
from twinview.models.backbones.config import BackboneConfig
from twinview.models.backbones.registry import get_backbone_builder
from twinview.models.eval_mode import use_eval_mode

# Smallest input on which the maps are traced, if the size is free. At 1x1, a deep stage's map would be discarded.
MIN_TRACE_SIZE = 128


class FeatureMapExtractor(nn.Module):
    """Returns the backbone's last feature map at each resolution, finest first.

    Args:
        backbone: The backbone. Its weights are shared, not copied.
        config: The backbone's config.
        mean: Per-channel mean for standardization, of shape (C, 1, 1), on the backbone's device.
        std: Per-channel standard deviation, of the same shape.

    Attributes:
        strides: The downsampling factor of each map, ascending.
        channels: The channel count of each map.
        layer_indices: The index of each map among all that the backbone's builder extracts.

    Raises:
        TwinviewError: If no layer outputs a feature map.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Module, config: BackboneConfig, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.backbone = backbone
        self.builder = get_backbone_builder(config.architecture.encoder)
        self.register_buffer("mean", mean.clone(), persistent=False)
        self.register_buffer("std", std.clone(), persistent=False)

        trace_size = config.image_size
        if self.builder.is_rebuildable and not config.has_position_embeddings:
            trace_size = max(trace_size, MIN_TRACE_SIZE)
        images = torch.zeros(1, config.bands, trace_size, trace_size, device=mean.device)
        with use_eval_mode(backbone):
            feature_maps = self.builder.extract_feature_maps(backbone, images)
        strides = self.builder.compute_strides(backbone, trace_size, feature_maps)
        last_index_by_stride = {
            stride: index for index, stride in enumerate(strides) if feature_maps[index].shape[-1] > 1
        }
        if not last_index_by_stride:
            raise TwinviewError("No layer of the backbone outputs a feature map of shape (B, C, H, W).")
        self.strides = sorted(last_index_by_stride)
        self.layer_indices = [last_index_by_stride[stride] for stride in self.strides]
        self.channels = [feature_maps[index].shape[1] for index in self.layer_indices]

    def forward(self, images: Tensor) -> list[Tensor]:
        """Compute the feature maps.

        Args:
            images: Images of shape (B, C, H, W) in [0, 1].

        Returns:
            For each index i, a map of shape (B, channels[i], H / strides[i], W / strides[i]).
        """
        feature_maps = self.builder.extract_feature_maps(self.backbone, (images - self.mean) / self.std)
        return [feature_maps[index] for index in self.layer_indices]

"""The patch-level anomaly model: the distance of each patch token from the tokens of normal images.

Shapes: B images, T tiles per image, L layers, P patches per tile and D channels. docs/explanation/anomalies.md
describes the method.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from twinview.errors import TwinviewError, format_parameter
from twinview.models.anomaly_memory import PatchMemory
from twinview.models.anomaly_threshold import MIN_SCORE_FOR_LOGARITHM, estimate_threshold
from twinview.models.config import AnomalyConfig

# An image's score is a weighted mean of this many patches. A fraction would dilute a small defect in a large image.
TOP_PATCH_COUNT = 4
# This multiple of the map's mean is subtracted from the score, which discounts a change of the whole image.
MAP_MEAN_WEIGHT = 0.5
MEMORY_WEIGHT = 0.4  # The weight of the memory bank's distance. The Gaussians have the rest.
# Models for tags and values also get the mean token of this fraction of the patches, which reflects a defect's extent.
REGION_PATCH_FRACTION = 0.125
# The length of the buffer of held-out scores. It bounds the model's size.
MAX_CALIBRATION_COUNT = 1024


class AnomalyOutput(NamedTuple):
    """The detector's result for a batch of images.

    Attributes:
        scores: Anomaly scores of shape (B,). Higher is more anomalous.
        maps: The score of each patch, of shape (B, h, w). A map covers the whole image.
        summaries: Patch summaries of shape (B, 1 + 2 * L * D): the score, the mean token of the top patches, and
            then the region token, which is the mean of the top `REGION_PATCH_FRACTION`.
    """

    scores: Tensor
    maps: Tensor
    summaries: Tensor


class PatchAnomalyDetector(nn.Module):
    """Scores patch tokens under one Gaussian per layer, whose mean depends on the position, and with a memory bank.

    Its size does not depend on the number of images or tiles. `twinview.models.anomaly_fitting` fills its buffers.

    Args:
        config: The tiling and the settings.
        token_shape: The shape (L, D, rows, columns) of one tile's tokens.

    Attributes:
        map_shape: The height and width of an anomaly map, in patches.
        summary_dim: Length of the patch summary.
        output_dim: Length of the patch summary and the region token together.
        memory: The memory bank, which takes the concatenated tokens of all layers, or None.
        rank_weights: The weights of an image's top patches, of shape (K,).
        mean: The mean token of each position within a tile, of shape (L, P, D).
        whitening: Symmetric inverse square roots of the covariances, of shape (L, D, D).
        distance_mean: Mean Mahalanobis distance of normal patches, of shape (L,).
        distance_std: Its standard deviation, of shape (L,).
        direction: The whitened direction in which the dataset's anomalous patches lie, of shape (L, D). It is zero
            after a fit on reference images.
        summary_mean: The offset that `standardize_summaries` subtracts, of shape (summary_dim,).
        summary_scale: The factor that it then applies, of shape (summary_dim,).
        calibration_scores: Held-out scores of the dataset's images, padded with -inf.
        is_reference: Whether those images are known to be normal, as a boolean scalar.
    """

    rank_weights: Tensor
    mean: Tensor
    whitening: Tensor
    distance_mean: Tensor
    distance_std: Tensor
    direction: Tensor
    summary_mean: Tensor
    summary_scale: Tensor
    calibration_scores: Tensor
    is_reference: Tensor

    def __init__(self, config: AnomalyConfig, token_shape: tuple[int, ...]) -> None:
        super().__init__()
        layer_count, channel_count, row_count, column_count = token_shape
        self._grid_shape = (config.tile_rows, config.tile_columns, row_count, column_count)
        self._min_fitted_quantile = config.min_fitted_quantile
        self.map_shape = (config.tile_rows * row_count, config.tile_columns * column_count)
        self.summary_dim = 1 + layer_count * channel_count
        self.output_dim = self.summary_dim + layer_count * channel_count
        self.memory = PatchMemory(config.memory_size, layer_count * channel_count) if config.memory_size else None
        rank_weights = config.rank_decay ** torch.arange(min(TOP_PATCH_COUNT, math.prod(self.map_shape)))
        self.register_buffer("rank_weights", rank_weights / rank_weights.sum(), persistent=False)
        self.register_buffer("mean", torch.zeros(layer_count, row_count * column_count, channel_count))
        self.register_buffer("whitening", torch.eye(channel_count).repeat(layer_count, 1, 1))
        self.register_buffer("distance_mean", torch.zeros(layer_count))
        self.register_buffer("distance_std", torch.ones(layer_count))
        self.register_buffer("direction", torch.zeros(layer_count, channel_count))
        self.register_buffer("summary_mean", torch.zeros(self.summary_dim))
        self.register_buffer("summary_scale", torch.ones(self.summary_dim))
        self.register_buffer("calibration_scores", torch.full((MAX_CALIBRATION_COUNT,), -torch.inf))
        self.register_buffer("is_reference", torch.tensor(False))

    @property
    def token_shape(self) -> tuple[int, ...]:
        """The shape (T, P, L, D) of one image's tokens."""
        tile_rows, tile_columns, _, _ = self._grid_shape
        layer_count, patch_count, channel_count = self.mean.shape
        return tile_rows * tile_columns, patch_count, layer_count, channel_count

    @property
    def scoring_tensors(self) -> list[Tensor]:
        """The buffers on which the result of `forward` depends."""
        memory_tensors = [] if self.memory is None else self.memory.buffers()
        return [self.mean, self.whitening, self.distance_mean, self.distance_std, self.direction, *memory_tensors]

    @property
    def held_out_scores(self) -> Tensor:
        """`calibration_scores` without the padding."""
        return self.calibration_scores[self.calibration_scores.isfinite()]

    def forward(self, tokens: Tensor) -> AnomalyOutput:
        """Score a batch of images, in fp32 even under autocast.

        Args:
            tokens: Float32 patch tokens of shape (B, T, P, L, D).

        Returns:
            The scores, the maps and the patch summaries.
        """
        if torch.is_autocast_enabled(tokens.device.type):
            with torch.autocast(tokens.device.type, enabled=False):
                return self.forward(tokens)
        patch_scores = self.score_patches(tokens)
        scores, top_indices = self.pool_patch_scores(patch_scores)
        flat_tokens = tokens.flatten(3).flatten(1, 2)  # (B, T * P, L * D)
        top_tokens = flat_tokens.gather(1, top_indices[:, :, None].expand(-1, -1, flat_tokens.shape[2]))
        region_patch_count = math.ceil(REGION_PATCH_FRACTION * math.prod(self.map_shape))
        region_indices = patch_scores.topk(region_patch_count, dim=1).indices
        region_weights = torch.zeros_like(patch_scores).scatter(1, region_indices, 1 / region_patch_count)
        region_tokens = (region_weights[:, None] @ flat_tokens)[:, 0]
        maps = patch_scores.reshape(-1, *self._grid_shape).transpose(2, 3).reshape(-1, *self.map_shape)
        return AnomalyOutput(scores, maps, torch.cat([scores[:, None], top_tokens.mean(1), region_tokens], dim=1))

    def pool_patch_scores(self, patch_scores: Tensor) -> tuple[Tensor, Tensor]:
        """Reduce the scores of each image's patches to one.

        Args:
            patch_scores: Scores of shape (B, T * P).

        Returns:
            The images' scores of shape (B,), and the indices of their top patches, of shape (B, K).
        """
        top_scores, top_indices = select_top_patches(patch_scores)
        return (top_scores * self.rank_weights).sum(1) - MAP_MEAN_WEIGHT * patch_scores.mean(1), top_indices

    def score_patches(self, tokens: Tensor, uses_memory: bool = True) -> Tensor:
        """Compute the weighted mean of each patch's standardized distances, plus its projection on `direction`.

        Args:
            tokens: Patch tokens of shape (B, T, P, L, D).
            uses_memory: If False, only the Gaussians count, so `memory` need not be fitted.

        Returns:
            Scores of shape (B, T * P).
        """
        layer_count = len(self.mean)
        layer_weight = 1 / layer_count
        terms = []
        if uses_memory and self.memory is not None:
            terms.append(MEMORY_WEIGHT * self.memory(tokens.flatten(3).flatten(1, 2)))
            layer_weight *= 1 - MEMORY_WEIGHT
        for layer_index in range(layer_count):
            whitened = self.whiten_layer(tokens, layer_index)
            distances = torch.linalg.vector_norm(whitened, dim=-1)
            standardized = (distances - self.distance_mean[layer_index]) / self.distance_std[layer_index]
            terms.append(layer_weight * standardized + whitened @ self.direction[layer_index])
        return torch.stack(terms).sum(0)

    def whiten_layer(self, tokens: Tensor, layer_index: int) -> Tensor:
        """Center and whiten the tokens of one layer.

        Args:
            tokens: Patch tokens of shape (B, T, P, L, D).
            layer_index: An index into the L layers.

        Returns:
            Residuals of shape (B, T * P, D).
        """
        residuals = tokens[:, :, :, layer_index] - self.mean[layer_index]
        return F.linear(residuals.flatten(1, 2), self.whitening[layer_index])

    def standardize_summaries(self, summaries: Tensor) -> Tensor:
        """Convert patch summaries to the last columns of h. The score becomes its logarithm.

        Args:
            summaries: The summaries that `forward` returns, of shape (B, output_dim).

        Returns:
            Centered and scaled columns of shape (B, summary_dim).
        """
        log_scores = summaries[:, :1].clamp(min=MIN_SCORE_FOR_LOGARITHM).log()
        columns = torch.cat([log_scores, summaries[:, 1 : self.summary_dim]], dim=1)
        return (columns - self.summary_mean) * self.summary_scale

    def standardize_regions(self, summaries: Tensor) -> Tensor:
        """Scale the region tokens like the mean token of the top patches.

        Args:
            summaries: The summaries that `forward` returns, of shape (B, output_dim).

        Returns:
            Columns of shape (B, L * D).
        """
        return (summaries[:, self.summary_dim :] - self.summary_mean[1:]) * self.summary_scale[1:]

    def get_threshold(self, false_positive_rate: float) -> float:
        """Return the score above which an image is anomalous. It needs no defective example.

        Args:
            false_positive_rate: The fraction of new normal images that may exceed the threshold.

        Returns:
            The threshold.

        Raises:
            TwinviewError: If `false_positive_rate` is not strictly between 0 and 1.
        """
        if not 0 < false_positive_rate < 1:
            raise TwinviewError(
                f"{format_parameter('false_positive_rate')} must be above 0 and below 1; got {false_positive_rate}."
            )
        scores = self.held_out_scores.cpu().double().numpy()
        return estimate_threshold(
            scores, false_positive_rate, is_reference=bool(self.is_reference), min_quantile=self._min_fitted_quantile
        )


def select_top_patches(patch_scores: Tensor) -> tuple[Tensor, Tensor]:
    """Select the patches that determine each image's score.

    Args:
        patch_scores: Scores of shape (B, T * P).

    Returns:
        Their scores and their indices, each of shape (B, K), where K is at most `TOP_PATCH_COUNT`.
    """
    top_scores, top_indices = patch_scores.topk(min(TOP_PATCH_COUNT, patch_scores.shape[1]), dim=1)
    return top_scores, top_indices

"""The choice of an anomaly model's input: the images' aspect ratio, the resolution that time allows, and the tiles."""

import math
from typing import NamedTuple

from twinview.data.statistics import DatasetStatistics
from twinview.models.config import AnomalyConfig
from twinview.models.encoder import Encoder
from twinview.training import profiling

# Resolutions are given as the edge length of a square with the input's area, and the candidates differ by this factor.
RESOLUTION_STEP = 2**0.125
MIN_RESOLUTION = 112
DEFAULT_RESOLUTION = 280
# By default an image is reduced by at most this factor, so that a defect of 20 px covers half of a patch's edge.
MAX_DEFAULT_DOWNSCALE = 2.8
# The tokens of a few images must fit in memory. This is half the edge length of a 16-megapixel image.
MAX_RESOLUTION = 2000
# An input above this resolution is tiled, since the cost of attention grows with the square of the token count.
MAX_TILE_RESOLUTION = 448
MAX_TILE_EDGE = 2 * MAX_TILE_RESOLUTION
DEFAULT_EDGE_MULTIPLE = 32  # The total stride of most backbones that have no patch embedding.
TIMING_IMAGE_SIZE = 224
# Covers the detector's fit, and the attention in tiles that are larger than the timed image.
TIMING_SAFETY_FACTOR = 1.25
# The resolution is lowered only if the budget does not cover this many images, or the images that have this many pixels
# in total. The detector gains little from more.
MIN_IMAGE_COUNT = 256
MIN_PIXEL_COUNT = MIN_IMAGE_COUNT * DEFAULT_RESOLUTION**2
MIN_LARGE_IMAGE_COUNT = 16
DEFAULT_SECONDS = 600  # Limits the number of images if `time` is unset.
OVERHEAD_SECONDS = 10  # Loading the model, training the adapter and saving.


class AnomalyInputPlan(NamedTuple):
    """The input of a new anomaly model, and the cost of one pass.

    Attributes:
        config: The input shape and the tiling.
        max_config: What an unlimited time budget would give.
        image_size: The `image_size` of the model's config.
        image_count: The number of images that the time budget covers, at most the dataset's.
        seconds_per_image: The estimated time to decode and embed one image.
    """

    config: AnomalyConfig
    max_config: AnomalyConfig
    image_size: int
    image_count: int
    seconds_per_image: float


def plan_anomaly_input(
    statistics: DatasetStatistics, model: Encoder, budget_seconds: float | None, resolution: int | None
) -> AnomalyInputPlan:
    """Choose the resolution and the number of images for a time budget. The backbone is timed to find them.

    Args:
        statistics: Statistics of the images.
        model: A model without an anomaly detector, whose backbone will be used.
        budget_seconds: The time for the whole command. If None, the resolution depends only on the images' size.
        resolution: If set, the input has about the area of a square of this edge length, whatever the budget.

    Returns:
        The plan.
    """
    timing_size = TIMING_IMAGE_SIZE if _has_free_input_shape(model) else model.spec.image_size
    seconds_per_pixel = TIMING_SAFETY_FACTOR * profiling.measure_seconds_per_image(model, timing_size) / timing_size**2
    decoding_seconds = profiling.estimate_decoding_seconds(statistics)
    pass_seconds = (budget_seconds or DEFAULT_SECONDS) - OVERHEAD_SECONDS
    dataset_size = len(statistics.images)

    def estimate_seconds_per_image(config: AnomalyConfig) -> float:
        return seconds_per_pixel * config.height * config.width + decoding_seconds

    def count_required_images(config: AnomalyConfig) -> int:
        image_count = max(MIN_LARGE_IMAGE_COUNT, MIN_PIXEL_COUNT // (config.height * config.width))
        return min(dataset_size, MIN_IMAGE_COUNT, image_count)

    default_config = create_anomaly_config(statistics, model, resolution)
    candidates = [default_config] if resolution else _list_configs(statistics, model)
    selected_config = default_config
    if budget_seconds is not None:
        selected_config = candidates[0]
        for config in candidates:
            # Up to the default, resolution matters more than the image count. Above it, all images come first.
            is_above_default = config.height * config.width > default_config.height * default_config.width
            image_count = dataset_size if is_above_default else count_required_images(config)
            if image_count * estimate_seconds_per_image(config) <= pass_seconds:
                selected_config = config
    seconds_per_image = estimate_seconds_per_image(selected_config)
    image_count = max(count_required_images(selected_config), int(pass_seconds / seconds_per_image))
    image_size = select_tile_image_size(selected_config, model)
    return AnomalyInputPlan(
        selected_config, candidates[-1], image_size, min(dataset_size, image_count), seconds_per_image
    )


def create_anomaly_config(
    statistics: DatasetStatistics, model: Encoder, resolution: float | None = None
) -> AnomalyConfig:
    """Find the input shape and tiling that are closest to a resolution and to the median image's aspect ratio.

    Args:
        statistics: Supplies the size of the median image.
        model: Supplies the input shapes that the backbone accepts.
        resolution: The edge length of a square with the input's area. By default it depends on the images' size.

    Returns:
        The config.
    """
    native_resolution = math.sqrt(statistics.height * statistics.width)
    if resolution is None:
        resolution = max(DEFAULT_RESOLUTION, native_resolution / MAX_DEFAULT_DOWNSCALE)
        resolution = min(resolution, _compute_max_resolution(statistics, model))
    height = statistics.height * resolution / native_resolution
    width = statistics.width * resolution / native_resolution
    if not _has_free_input_shape(model):
        tile_size = model.spec.image_size
        tile_rows = max(1, round(height / tile_size))
        tile_columns = max(1, round(width / tile_size))
        return AnomalyConfig(tile_rows * tile_size, tile_columns * tile_size, tile_rows, tile_columns)

    is_tiled = resolution > MAX_TILE_RESOLUTION or max(height, width) > MAX_TILE_EDGE
    multiple = _get_edge_multiple(model)

    def split_edge(length: float) -> tuple[int, int]:
        tile_count = math.ceil(length / MAX_TILE_RESOLUTION) if is_tiled else 1
        return tile_count * multiple * max(1, round(length / tile_count / multiple)), tile_count

    input_height, tile_rows = split_edge(height)
    input_width, tile_columns = split_edge(width)
    return AnomalyConfig(input_height, input_width, tile_rows, tile_columns)


def select_tile_image_size(config: AnomalyConfig, model: Encoder) -> int:
    """Select the `image_size` of a model with an anomaly detector, for which position embeddings are stored.

    Args:
        config: The model's input.
        model: Supplies the input shapes that the backbone accepts.

    Returns:
        The edge length of a square with about the area of one tile.
    """
    if not _has_free_input_shape(model):
        return model.spec.image_size
    multiple = _get_edge_multiple(model)
    return multiple * round(math.sqrt(math.prod(config.tile_shape)) / multiple)


def format_anomaly_input(config: AnomalyConfig) -> str:
    """Describe an input, such as "1400 x 1050 px in 12 tiles".

    Args:
        config: The input.

    Returns:
        The width and height, and the number of tiles if there are several.
    """
    size = f"{config.width} x {config.height} px"
    return size if config.tile_count == 1 else f"{size} in {config.tile_count} tiles"


def _list_configs(statistics: DatasetStatistics, model: Encoder) -> list[AnomalyConfig]:
    """List the candidate inputs in order of increasing area. The default is one of them."""
    max_resolution = _compute_max_resolution(statistics, model)
    step_count = max(0, int(math.log(max_resolution / MIN_RESOLUTION, RESOLUTION_STEP)))
    resolutions = [None, *(max_resolution / RESOLUTION_STEP**step for step in range(step_count + 1))]
    configs = [create_anomaly_config(statistics, model, resolution) for resolution in resolutions]
    return sorted(configs, key=lambda config: config.height * config.width)


def _compute_max_resolution(statistics: DatasetStatistics, model: Encoder) -> float:
    """Return the images' own resolution, within limits. Small images are enlarged to the model's input size."""
    native_resolution = math.sqrt(statistics.height * statistics.width)
    return min(MAX_RESOLUTION, max(native_resolution, min(model.spec.image_size, DEFAULT_RESOLUTION)))


def _has_free_input_shape(model: Encoder) -> bool:
    """Check whether the backbone takes any multiple of its stride. That is unknown for a custom backbone."""
    return model.spec.accepts_any_size and model.builder.is_rebuildable


def _get_edge_multiple(model: Encoder) -> int:
    """Return the backbone's patch size if it is a plain transformer."""
    if not model.spec.is_transformer:
        return DEFAULT_EDGE_MULTIPLE
    patch_size = getattr(getattr(model.backbone, "patch_embed", None), "patch_size", (DEFAULT_EDGE_MULTIPLE,))
    return int(patch_size[0])

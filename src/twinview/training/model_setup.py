"""The steps from a recipe to a run's initial model that all training methods share."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from twinview.checkpoint.run_directory import RunDirectory
from twinview.config.recipe import Recipe
from twinview.config.schema import ArchitectureConfig
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.statistics import DatasetStatistics
from twinview.models.backbones.registry import get_backbone_builder
from twinview.models.config import ModelConfig
from twinview.models.encoder import Encoder
from twinview.training.batch_loader import create_batch_loader

# The fields of `Recipe` that also determine how the trained model processes an image.
INFERENCE_FIELDS = ("center_crop", "fit", "interpolation", "orientations")
# The number of images for data-dependent initialization. Each has many patches, so a small sample is enough.
INIT_SAMPLE_SIZE = 256
# A typical crop covers half of the image's edge, so images are cached at twice the view size, up to a limit that bounds
# the size of the cache.
CACHED_SIZE_PER_VIEW_SIZE = 2.0
MAX_CACHED_SIZE_FOR_CROPS = 256
# The cached short edge is rounded up to one of these sizes, so that runs with similar configs share a cache entry.
CACHED_SIZES = (32, 64, 96, 128, 192, 256, 384, 512)
# The cached long edge is at most this multiple of that size, which bounds the memory of very elongated images.
MAX_CACHED_ASPECT_RATIO = 4


def create_model_config(recipe: Recipe, statistics: DatasetStatistics) -> ModelConfig:
    """Describe a model that is trained from random weights.

    Args:
        recipe: Supplies the architecture and the preprocessing.
        statistics: Supplies the number of channels, the intensity windows, and the mean and standard deviation.

    Returns:
        The config of a model without an adapter or classes.
    """
    num_channels = statistics.num_channels
    intensity_windows = statistics.estimate_windows(num_channels)
    match recipe.standardize:
        case "data":
            mean, std = statistics.compute_mean_and_std(num_channels, intensity_windows)
        case "half":
            mean = [0.5] * num_channels
            std = [0.5] * num_channels
        case "none":
            mean = [0.0] * num_channels
            std = [1.0] * num_channels
    architecture = ArchitectureConfig.from_config(recipe)
    return ModelConfig(
        architecture=architecture,
        backbone_arguments=get_backbone_builder(recipe.encoder).create_arguments(architecture, recipe.image_size),
        bands=num_channels,
        image_size=recipe.image_size,
        mean=mean,
        std=std,
        intensity_windows=intensity_windows,
        **{name: getattr(recipe, name) for name in INFERENCE_FIELDS},
    )


def derive_model_config(
    source_config: ModelConfig, recipe: Recipe, statistics: DatasetStatistics, *, keep_channels: bool
) -> ModelConfig:
    """Describe a model that starts from another one. It keeps the input scaling that the weights were trained with.

    Args:
        source_config: The config of the model to start from.
        recipe: Supplies the projection head, the image size and the resizing.
        statistics: Supplies the number of channels, and intensity windows for bit depths that the source has none for.
        keep_channels: Convert images to the source's number of channels, instead of adapting the model to the images.

    Returns:
        The config of a model without an adapter, classes, detectors or a decision threshold.
    """
    num_channels = source_config.bands if keep_channels else statistics.num_channels
    model_config = source_config.with_num_channels(num_channels).with_image_size(recipe.image_size)
    return replace(
        model_config.without_fitted_layers(),
        architecture=ArchitectureConfig.from_config(recipe),
        intensity_windows=statistics.estimate_windows(num_channels) | model_config.intensity_windows,
        **{name: getattr(recipe, name) for name in INFERENCE_FIELDS},
    )


def compute_cached_image_shape(recipe: Recipe, statistics: DatasetStatistics) -> tuple[int, int]:
    """Compute the resolution at which images must be cached for random crops and for inference.

    Args:
        recipe: Supplies the view size and the image size.
        statistics: Supplies the size of the median image.

    Returns:
        The height and width in pixels. They have the median image's aspect ratio, and never exceed its size.
    """
    crop_fraction = recipe.center_crop if recipe.fit == "crop" else 1
    size_for_crops = min(CACHED_SIZE_PER_VIEW_SIZE * recipe.training_size, MAX_CACHED_SIZE_FOR_CROPS)
    required_size = max(size_for_crops, recipe.image_size / crop_fraction)
    cached_size = next((size for size in CACHED_SIZES if size >= required_size), round(required_size))
    scale = min(1, cached_size / statistics.short_edge)
    max_edge = MAX_CACHED_ASPECT_RATIO * cached_size
    return min(round(statistics.height * scale), max_edge), min(round(statistics.width * scale), max_edge)


def init_weights_from_data(model: Encoder, decoded: DecodedDataset, recipe: Recipe) -> None:
    """Run the backbone's data-dependent initialization on a seeded sample of unaugmented images.

    Args:
        model: A model with random weights. It is changed in place.
        decoded: The training images.
        recipe: Supplies the view size and the seed.
    """
    loader = create_batch_loader(decoded, recipe)
    views = loader.create_evaluation_views(loader.get_sample_indices(INIT_SAMPLE_SIZE), recipe.training_size)
    model.init_weights_from_data(views, recipe.seed)


def matches_initial_weights(run: RunDirectory, modules: Mapping[str, nn.Module]) -> bool:
    """Compare modules with the weights that a run started from.

    Args:
        run: An existing run.
        modules: Modules by the prefix of their tensor names in an `Encoder`, such as `"backbone."`.

    Returns:
        True if the run started with all their tensors. A tensor of another shape counts as equal, because the run
        adapted it to its number of channels or its image size.

    Raises:
        TwinviewError: If the run's initial weights are missing.
    """
    initial_tensors = run.read_initial_model().tensors
    for prefix, module in modules.items():
        for name, tensor in module.state_dict(prefix=prefix).items():
            initial_tensor = initial_tensors.get(name)
            if initial_tensor is None:
                return False
            if initial_tensor.shape == tensor.shape and not torch.equal(initial_tensor, tensor.cpu()):
                return False
    return True

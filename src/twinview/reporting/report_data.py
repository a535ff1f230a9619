"""Measure a trained encoder on a sample of images, for the training report."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from twinview import metrics
from twinview.checkpoint.metadata import MetricsRecord, RunMetadata
from twinview.config.layers import ConfigLayer
from twinview.config.recipe import Recipe
from twinview.curation.deduplication import find_duplicate_ids
from twinview.data.decoded_dataset import DecodedDataset, load_decoded_dataset
from twinview.data.image_dataset import ImageDataset
from twinview.errors import TwinviewError
from twinview.evaluation.comparison import Comparison, compare_candidates, create_candidates
from twinview.evaluation.inferred_labels import remove_inferred_labels
from twinview.evaluation.leakage import find_labels_leaked_into_features
from twinview.evaluation.splits import split_dataset
from twinview.models.embedding import decode_dataset
from twinview.models.encoder import Encoder
from twinview.ops.linalg import normalize_rows
from twinview.ops.nearest_neighbors import find_nearest_neighbors
from twinview.training.batch_loader import BatchLoader, create_batch_loader
from twinview.training.custom_components import AugmentFunction
from twinview.utils import hardware
from twinview.utils.sampling import sample_indices

MAX_POSITIVE_PAIRS = 256  # Each pair takes six forward passes, so only this many images are augmented.
VIEW_BATCH_SIZE = 32  # The minimum number of images per forward pass. It bounds the memory of the views.

# Color invariance is measured with the same two augmentations for every run, whatever it was trained with.
CROP_ONLY_AUGMENTATION: ConfigLayer = {
    "crop_min": 0.3,
    "flip": 0.0,
    "turn": 0.0,
    "tilt": 0.0,
    "jitter": 0.0,
    "grey": 0.0,
    "blur": 0.0,
    "cutout": 0.0,
    "noise": 0.0,
    "sobel": 0.0,
    "one_branch": False,
}
COLOR_JITTER_AUGMENTATION: ConfigLayer = {**CROP_ONLY_AUGMENTATION, "jitter": 1.0, "color_strength": 0.5, "hue": None}
# Color invariance is a ratio of two top-1 rates, which is too noisy to report below these values.
MIN_TOP1_FOR_COLOR_INVARIANCE = 0.1
MIN_IMAGES_FOR_COLOR_INVARIANCE = 50


@dataclass(frozen=True)
class ReportData:
    """Measurements on a sample of N images. All tensors are on the CPU.

    Attributes:
        decoded: The sample, preprocessed as for inference.
        loader: Creates training views of the first M images.
        embeddings: The trained encoder's h, of shape (N, D).
        initial_embeddings: h from the weights that training started with, of shape (N, D).
        positive_pairs: The projections z of two views of M images, of shape (2, M, D). For an adapted encoder, they
            are the normalized h of each image and of its nearest neighbor.
        sample_metrics: `colour_kept` and `tolerance`, where they can be measured.
        evaluation: Probe accuracies of the encoder and its baselines, or None if there are too few labels.
    """

    decoded: DecodedDataset
    loader: BatchLoader
    embeddings: Tensor
    initial_embeddings: Tensor
    positive_pairs: Tensor
    sample_metrics: MetricsRecord
    evaluation: Comparison | None


def compute_report_data(
    model: Encoder, metadata: RunMetadata, dataset: ImageDataset, augment: AugmentFunction | None, sample_size: int
) -> ReportData:
    """Embed a random sample of a dataset, and evaluate the encoder on it if it has labels.

    Args:
        model: The trained encoder.
        metadata: The run that trained it.
        dataset: The images to sample from. Inferred labels are ignored.
        augment: The run's custom augmentation, if it had one.
        sample_size: The maximum number of images, N.

    Returns:
        The measurements.

    Raises:
        TwinviewError: If fewer than 2 images of the sample are readable.
    """
    dataset = remove_inferred_labels(dataset.drop_repeated_paths())
    sample = decode_dataset(model, dataset.select_subset(sample_indices(len(dataset), sample_size)))
    if len(sample) < 2:
        raise TwinviewError(f"A report needs at least 2 readable images, and {dataset.name} has {len(sample)}.")
    candidates = create_candidates(model, sample)
    embeddings = candidates[0].features
    pair_images = sample.images.select_subset(range(min(MAX_POSITIVE_PAIRS, len(sample))))
    pair_decoded = load_decoded_dataset(pair_images, metadata.preprocessing)

    sample_metrics: MetricsRecord = {}
    if model.spec.has_adapter:  # Adaptation pairs each image with a neighbor, not with a second view.
        normalized = normalize_rows(embeddings)
        _, pair_indices = find_nearest_neighbors(normalized[:MAX_POSITIVE_PAIRS], normalized, 2)
        positive_pairs = normalized[pair_indices.T].cpu()
    else:
        recipe = metadata.recipe
        if recipe.refit_bn:  # The batch-norm statistics were last fitted at the full image size.
            recipe = replace(recipe, view_size=None)
        if (color_invariance := _measure_color_invariance(model, pair_decoded, recipe)) is not None:
            sample_metrics["colour_kept"] = color_invariance
        positive_pairs = _project_view_pairs(model, create_batch_loader(pair_decoded, recipe, augment))

    evaluation = None
    with suppress(TwinviewError):  # There are too few labels. The page then explains how to add some.
        if len(sample.images.classes) > 1:
            split = split_dataset(sample.images, 0, find_duplicate_ids(sample.images))
            is_leaked = find_labels_leaked_into_features(sample, model)[split.test_indices]
            if is_leaked.all():
                candidates[0] = candidates[0]._replace(is_leaked=True)
            else:
                split = replace(split, test_indices=split.test_indices[~is_leaked])
            if len(split.test_indices):
                is_labeled = split.targets >= 0
                projections = model.apply_head(embeddings.cpu().numpy()[is_labeled])
                sample_metrics["tolerance"] = metrics.tolerance(projections, split.targets[is_labeled])
                evaluation = compare_candidates(candidates, split, "lbfgs", seed=0, include_few_shot=False)
    return ReportData(
        decoded=sample,
        loader=create_batch_loader(pair_decoded, metadata.recipe, augment),
        embeddings=embeddings.cpu(),
        initial_embeddings=candidates[-1].features.cpu(),
        positive_pairs=positive_pairs,
        sample_metrics=sample_metrics,
        evaluation=evaluation,
    )


def _measure_color_invariance(model: Encoder, decoded: DecodedDataset, recipe: Recipe) -> float | None:
    """Return the top-1 matching rate of views with color jitter, relative to that of crops alone."""
    if len(decoded) < MIN_IMAGES_FOR_COLOR_INVARIANCE:
        return None

    def measure_top1(augmentation: ConfigLayer) -> float:
        loader = BatchLoader(decoded, replace(recipe, **augmentation))
        return metrics.positive_rank(*_project_view_pairs(model, loader))["top1"]

    crop_only_top1 = measure_top1(CROP_ONLY_AUGMENTATION)
    if crop_only_top1 > MIN_TOP1_FOR_COLOR_INVARIANCE:
        return measure_top1(COLOR_JITTER_AUGMENTATION) / crop_only_top1
    return None


def _project_view_pairs(model: Encoder, loader: BatchLoader) -> Tensor:
    """Return the projections z of two augmented views of each of the loader's M images, of shape (2, M, D)."""
    image_count = len(loader.decoded)
    precision = hardware.get_fastest_precision(model.device)
    projections = []
    batches = np.array_split(np.arange(image_count), max(1, image_count // VIEW_BATCH_SIZE))
    for batch_index, indices in enumerate(batches):
        views = loader.create_sample_views(indices, 2, model.device, batch_index).flatten(0, 1)  # (2B, C, H, W)
        with model.use_eval_mode(), hardware.autocast(model.device, precision):
            projections.append(model.head(model(views)).float().unflatten(0, (2, -1)).cpu())
    return torch.cat(projections, dim=1)

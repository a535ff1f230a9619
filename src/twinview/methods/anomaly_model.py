"""Fitting of an encoder's patch-level anomaly model, in bounded memory and with one backbone pass per image."""

import math
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from twinview.checkpoint.serialization import copy_tensors_to_cpu
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.image_dataset import ImageDataset
from twinview.data.statistics import compute_dataset_statistics
from twinview.distributed.process_group import DistributedContext
from twinview.errors import TwinviewError
from twinview.evaluation.splits import compute_cluster_ids
from twinview.feature_cache import extract_features, extract_features_distributed, store_features
from twinview.methods.anomaly_input import create_anomaly_config, format_anomaly_input, select_tile_image_size
from twinview.models.anomaly_detector import MAX_CALIBRATION_COUNT
from twinview.models.anomaly_fitting import calibrate_detector, compute_held_out_scores, compute_summaries, fit_detector
from twinview.models.embedding import decode_dataset, stream_decoded_features
from twinview.models.encoder import Encoder
from twinview.models.state_dict import StateDict
from twinview.ops.linear_mode import OneDNNLinearMode
from twinview.utils import allocator
from twinview.utils.logging import logger
from twinview.utils.sampling import sample_indices
from twinview.utils.text import format_count

# The detector is fitted on at most this many images, and on fewer if their float32 tokens would exceed the byte limit.
MAX_FIT_IMAGE_COUNT = 256
MAX_TOKEN_BYTES = 420 * 1024**2
MIN_FIT_IMAGE_COUNT = 4  # One for each fold. It holds even if it exceeds the byte limit.
MIN_IMAGE_COUNT = 2  # A held-out score needs another image to fit on.
# With 20 images, a threshold for a false-positive rate of 1% gave up to 10% on new images.
MIN_IMAGE_COUNT_FOR_RELIABLE_THRESHOLD = 50


def fit_anomaly_model(model: Encoder, dataset: ImageDataset, is_reference: bool = False, seed: int = 0) -> Encoder:
    """Build an encoder with a new anomaly detector, without a run directory.

    It reads a sample of at most `MAX_CALIBRATION_COUNT` images, whose features it leaves in the cache.

    Args:
        model: Supplies the backbone and, if it has an anomaly detector, the input shape. It is not modified.
        dataset: The images to fit on.
        is_reference: Whether all of them are known to be normal.
        seed: Seed of the samples.

    Returns:
        A model with that backbone and the detector, but without an adapter or classes.

    Raises:
        TwinviewError: If there are too few readable images, they do not suit the model, or the backbone has no feature
            maps.
    """
    statistics = compute_dataset_statistics(dataset)
    config = model.spec.anomaly or create_anomaly_config(statistics, model)
    spec = replace(
        model.spec.without_fitted_layers().with_image_size(select_tile_image_size(config, model)),
        anomaly=config,
        fit="whole",
        orientations=1,
        intensity_windows=statistics.estimate_windows(model.spec.bands) | model.spec.intensity_windows,
    )
    anomaly_model = model.clone_with_config(spec)
    sample = dataset.select_subset(sample_indices(len(dataset), MAX_CALIBRATION_COUNT, seed=seed, sort=True))
    decoded = decode_dataset(anomaly_model, sample)
    logger.info(
        f"Fitting an anomaly model on {format_count(len(decoded), 'image')} with {model.name} at "
        f"{format_anomaly_input(config)}."
    )
    fit_anomaly_detector(anomaly_model, decoded, is_reference=is_reference, seed=seed)
    return anomaly_model


def fit_anomaly_detector(
    model: Encoder,
    decoded: DecodedDataset,
    *,
    is_reference: bool,
    seed: int = 0,
    distributed: DistributedContext | None = None,
) -> None:
    """Fit and calibrate `model.anomaly_detector` in place, and cache the features of all images.

    Args:
        model: A model with an anomaly detector.
        decoded: Images with the model's preprocessing.
        is_reference: Whether all of them are known to be normal.
        seed: Seed of the samples.
        distributed: The process group, if any. Every rank must then call this function, and gets the same detector.

    Raises:
        TwinviewError: If there are fewer than `MIN_IMAGE_COUNT` images.
    """
    if len(decoded) < MIN_IMAGE_COUNT:
        raise TwinviewError(
            f"An anomaly model needs at least {MIN_IMAGE_COUNT} images, and {decoded.images.name} has {len(decoded)}."
        )
    if len(decoded) < MIN_IMAGE_COUNT_FOR_RELIABLE_THRESHOLD:
        logger.warning(
            f"The anomaly threshold is estimated from only {len(decoded)} images, so its false-positive rate can be "
            f"far from the requested one. Use at least {MIN_IMAGE_COUNT_FOR_RELIABLE_THRESHOLD}."
        )
    detector = model.get_anomaly_detector()
    bytes_per_image = torch.float32.itemsize * math.prod(detector.token_shape)
    fit_count = min(MAX_FIT_IMAGE_COUNT, max(MIN_FIT_IMAGE_COUNT, MAX_TOKEN_BYTES // bytes_per_image))
    calibration_indices = sample_indices(len(decoded), MAX_CALIBRATION_COUNT, seed=seed)

    def fit_on_sample() -> tuple[StateDict, Tensor]:
        sample = decoded.select_subset(calibration_indices[:fit_count])
        scores = _fit_and_cache_sample(model, sample, is_reference, seed)
        return copy_tensors_to_cpu(detector.state_dict()), scores.cpu()

    if distributed is None:
        _, cross_fitted_scores = fit_on_sample()
        features = extract_features(model, decoded)
    else:
        detector_state, cross_fitted_scores = distributed.run_on_main_process(fit_on_sample)
        detector.load_state_dict(detector_state)
        features = extract_features_distributed(model, decoded, distributed)
    summaries = features.read_backbone_features(calibration_indices)[:, model.image_feature_dim :]
    held_out_scores = torch.cat([cross_fitted_scores.to(model.device), summaries[fit_count:, 0]])
    calibrate_detector(detector, held_out_scores, summaries, model.embedding_dim - model.patch_summary_dim)


def _fit_and_cache_sample(model: Encoder, sample: DecodedDataset, is_reference: bool, seed: int) -> Tensor:
    """Fit the detector on `sample`, cache its features from the same tokens, and return its held-out scores (N,)."""
    detector = model.get_anomaly_detector()
    image_features, tokens = _extract_tokens(model, sample)
    allocator.release_freed_memory()
    indices = torch.arange(len(sample))
    group_ids = compute_cluster_ids(sample.images, sample.hashes)
    with OneDNNLinearMode() if model.device.type == "cpu" else nullcontext():
        fit_detector(detector, tokens, indices, is_reference=is_reference, seed=seed)
        features = torch.cat([image_features, compute_summaries(detector, tokens, indices)], dim=1)
        store_features(model, sample, features.cpu().numpy())
        return compute_held_out_scores(detector, tokens, group_ids, is_reference=is_reference, seed=seed)


def _extract_tokens(model: Encoder, sample: DecodedDataset) -> tuple[Tensor, Tensor]:
    """Return the image features (N, image_feature_dim) and the patch tokens (N, T, P, L, D), on the model's device."""

    def forward_with_tokens(encoder: Encoder, standardized_images: Tensor) -> Tensor:
        image_features, tokens = encoder.forward_patch_tokens(standardized_images)
        return torch.cat([image_features, tokens.flatten(1)], dim=1)

    token_shape = model.get_anomaly_detector().token_shape
    allocator.release_freed_memory()
    rows = torch.empty(len(sample), model.image_feature_dim + math.prod(token_shape), device=model.device)
    all_indices = np.arange(len(sample))
    for indices, batch in stream_decoded_features(
        model, sample, all_indices, model.default_precision, forward_with_tokens
    ):
        rows[indices[0] : indices[-1] + 1] = torch.from_numpy(batch)
    return rows[:, : model.image_feature_dim], rows[:, model.image_feature_dim :].unflatten(1, token_shape)

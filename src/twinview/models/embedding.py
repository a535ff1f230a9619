"""Inference over image files and decoded images: batching, progress, and recovery from overflow and out-of-memory.

Nothing here caches features. `twinview.feature_cache` does that, on top of these functions.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from twinview.config.types import OutputLayer, Precision
from twinview.data.decoded_dataset import DecodedDataset, build_decoded_dataset, load_decoded_dataset
from twinview.data.factory import DataSource, load_dataset
from twinview.data.image_dataset import ImageDataset
from twinview.data.parallel_decoder import NO_HASHES, ParallelDecoder
from twinview.data.preprocessing import Preprocessing, can_convert_channels
from twinview.data.statistics import compute_dataset_statistics
from twinview.errors import DivergenceError, TwinviewError
from twinview.models.backbones.base import BackboneBuilder
from twinview.models.config import ModelConfig
from twinview.models.input_batches import (
    ImageBatch,
    convert_to_model_input,
    load_decoded_batches,
    load_file_batches,
    should_stream,
)
from twinview.ops.linear_mode import OneDNNLinearMode
from twinview.utils import cpu, hardware
from twinview.utils.device_transfer import DeviceToHostTransfer
from twinview.utils.logging import logger
from twinview.utils.prefetch import prefetch_items
from twinview.utils.progress import track_progress
from twinview.utils.text import format_count
from twinview.utils.typing import Array, FloatArray, HashArray, IntArray
from twinview.utils.validation import validate_argument

type FeatureLayer = Literal["backbone"] | OutputLayer
type FeatureBatch = tuple[IntArray, FloatArray]  # Image indices (B,) and their backbone features (B, D).
# Replaces `forward_features`: maps a model and standardized images (B, C, H, W) to one row per image.
type ForwardFunction[ModelT] = Callable[[ModelT, Tensor], Tensor]

# With fewer images, copying the backbone costs more time than fusing its batch norm layers saves.
MIN_IMAGES_FOR_FUSION = 200
# A pass of this many batches takes long enough to repay cuDNN's autotuner.
MIN_BATCHES_FOR_AUTOTUNE = 1000
# Input pixels in one batch. They are limited on a CPU, so that the activations can stay in its cache.
CPU_BATCH_PIXELS = 1 << 18
CPU_TRANSFORMER_BATCH_PIXELS = 1 << 19
ACCELERATOR_BATCH_PIXELS = 1 << 24
# Keeps the per-batch overhead amortized for large images. A batch that does not fit in memory is split.
MIN_BATCH_SIZE = 4


class EmbeddingModel(Protocol):
    """The members of `Encoder` that this module uses. `Encoder` documents them."""

    spec: ModelConfig
    builder: BackboneBuilder
    backbone_dim: int

    @property
    def name(self) -> str: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def default_precision(self) -> Precision: ...
    def standardize(self, images: Tensor) -> Tensor: ...
    def forward_features(self, standardized_images: Tensor) -> Tensor: ...
    def apply_adapter(self, features: FloatArray) -> FloatArray: ...
    def apply_head(self, embeddings: FloatArray) -> FloatArray: ...
    def get_output_dim(self, layer: OutputLayer) -> int: ...
    def use_eval_mode(self) -> AbstractContextManager[None]: ...
    def fuse_batch_norm(self) -> Self: ...


def resolve_precision(model: EmbeddingModel, precision: Precision | None) -> Precision:
    """Validate a caller's inference precision.

    Args:
        model: The model that supplies the default.
        precision: The requested precision, or None.

    Returns:
        `precision`, or the model's default if it is None.

    Raises:
        TwinviewError: If `precision` is not a valid name.
    """
    validated: Precision = validate_argument("precision", precision or model.default_precision, Precision)
    return validated


def resolve_preprocessing(model: EmbeddingModel, dataset: ImageDataset) -> Preprocessing:
    """Return a model's preprocessing, after checking that it suits a dataset.

    A warning is logged if the images have a bit depth for which the model has no intensity window.

    Args:
        model: The model.
        dataset: The dataset. A sample of it is decoded.

    Returns:
        The preprocessing of `model.spec`.

    Raises:
        TwinviewError: If the images cannot be converted to the model's channel count.
    """
    spec = model.spec
    statistics = compute_dataset_statistics(dataset)
    if not can_convert_channels(statistics.num_channels, spec.bands):
        raise TwinviewError(
            f"The images in {dataset.name} have {format_count(statistics.num_channels, 'channel')}, but {model.name} "
            f"was trained on {spec.bands}. Use images with the same channels, or pretrain on these."
        )
    if bit_depths := statistics.find_bit_depths_without_window(spec.intensity_windows):
        logger.warning(
            f"{model.name} has no intensity window for {' or '.join(bit_depths)} images, so each is scaled by its own "
            "range. To scale them all alike, run `adapt` on them."
        )
    return spec.create_preprocessing({})


def decode_dataset(model: EmbeddingModel, dataset: ImageDataset) -> DecodedDataset:
    """Decode images with a model's preprocessing, through the image cache.

    Args:
        model: The model.
        dataset: The dataset.

    Returns:
        The readable images.

    Raises:
        TwinviewError: If the channel count does not suit the model, or most images are unreadable.
    """
    return load_decoded_dataset(dataset, resolve_preprocessing(model, dataset))


def select_batch_size(model: EmbeddingModel, image_size: int) -> int:
    """Select the inference batch size for a model's device.

    Args:
        model: The model.
        image_size: Edge length of the input in pixels. It is ignored if `model.spec.anomaly` fixes the input shape.

    Returns:
        The number of images in one batch.
    """
    if model.device.type != "cpu":
        pixel_count = ACCELERATOR_BATCH_PIXELS
    elif model.spec.is_transformer:
        pixel_count = CPU_TRANSFORMER_BATCH_PIXELS
    else:
        pixel_count = CPU_BATCH_PIXELS
    if (config := model.spec.anomaly) is not None:
        return max(1, MIN_BATCH_SIZE // config.tile_count, pixel_count // (config.height * config.width))
    return max(MIN_BATCH_SIZE, pixel_count // image_size**2)


def embed_data_source(
    model: EmbeddingModel, data: DataSource, layer: OutputLayer, precision: Precision | None
) -> FloatArray:
    """Find, decode and embed images. This implements `Encoder.embed`.

    Args:
        model: The model.
        data: Anything that `load_dataset` accepts.
        layer: "h" for the embeddings, or "z" for the head's outputs.
        precision: Defaults to the model's.

    Returns:
        One vector for each readable image, of shape (N, D).

    Raises:
        TwinviewError: If an argument is invalid, or if `data` is an explicit list with an unreadable image.
    """
    layer = validate_argument("layer", layer, OutputLayer)
    precision = resolve_precision(model, precision)
    dataset = load_dataset(data)
    preprocessing = resolve_preprocessing(model, dataset)
    if should_stream(dataset, preprocessing, model.device):
        return _embed_files(model, dataset, preprocessing, layer, precision)
    decoded = load_decoded_dataset(dataset, preprocessing, use_cache=dataset.root is not None)
    _check_rows_aligned(dataset, decoded)
    return embed_dataset(model, decoded, layer, precision)


def embed_dataset(
    model: EmbeddingModel, decoded: DecodedDataset, layer: FeatureLayer = "h", precision: Precision | None = None
) -> FloatArray:
    """Embed decoded images without the feature cache, which has no use for the features of short-lived weights.

    Args:
        model: The model.
        decoded: Images with the model's preprocessing.
        layer: "backbone" for the features before any adapter, "h" for the embeddings, or "z" for the head's outputs.
        precision: Defaults to the model's.

    Returns:
        Vectors of shape (N, D).

    Raises:
        DivergenceError: If a feature is not finite.
    """
    batches = stream_decoded_features(model, decoded, np.arange(len(decoded)), precision or model.default_precision)
    return _collect_outputs(model, batches, len(decoded), layer)


def embed_batch(
    model: EmbeddingModel, pixels: Array, layer: FeatureLayer = "h", precision: Precision | None = None
) -> FloatArray:
    """Embed one batch of decoded images, without displaying progress.

    Args:
        model: The model.
        pixels: Decoded images of shape (B, H, W, C).
        layer: "backbone" for the features before any adapter, "h" for the embeddings, or "z" for the head's outputs.
        precision: Defaults to the model's.

    Returns:
        Vectors of shape (B, D).
    """
    features = _forward_batch(model, torch.from_numpy(pixels), precision or model.default_precision)
    return _compute_layer_output(model, features.cpu().numpy(), layer)


def stream_decoded_features[ModelT: EmbeddingModel](
    model: ModelT,
    decoded: DecodedDataset,
    indices: IntArray,
    precision: Precision,
    forward: ForwardFunction[ModelT] | None = None,
) -> Iterator[FeatureBatch]:
    """Compute the backbone features of decoded images, one batch at a time.

    Args:
        model: The model.
        decoded: Images with the model's preprocessing.
        indices: The images to embed, of shape (N,).
        precision: The inference precision.
        forward: Computes other rows than the backbone features.

    Returns:
        An iterator over consecutive chunks of `indices`, each with its features.
    """
    batches = load_decoded_batches(decoded, indices, select_batch_size(model, model.spec.image_size), model.device)
    return stream_backbone_features(model, batches, len(indices), precision, forward)


def stream_file_features(
    model: EmbeddingModel,
    decoder: ParallelDecoder,
    indices: IntArray,
    precision: Precision,
    known_hashes: HashArray = NO_HASHES,
) -> Iterator[FeatureBatch]:
    """Compute the backbone features of image files, which are decoded while the network runs.

    Args:
        model: The model.
        decoder: The images. It records their content hashes and the files that cannot be read.
        indices: The images to embed, of shape (N,).
        precision: The inference precision.
        known_hashes: Content hashes of images to skip.

    Returns:
        An iterator over batches of indices, each with its features. Unreadable and skipped images are left out.
    """
    batch_size = select_batch_size(model, model.spec.image_size)
    batches = load_file_batches(decoder, indices, batch_size, model.device, np.sort(known_hashes))
    return stream_backbone_features(model, batches, len(indices), precision)


def stream_backbone_features[ModelT: EmbeddingModel](
    model: ModelT,
    batches: Iterable[ImageBatch],
    image_count: int,
    precision: Precision,
    forward: ForwardFunction[ModelT] | None = None,
) -> Iterator[FeatureBatch]:
    """Run the backbone over batches of pixels, and display progress.

    Args:
        model: The model.
        batches: Image indices with their pixels.
        image_count: The total number of images, which decides whether fusion and autotuning repay their set-up time.
        precision: The inference precision. Images that overflow in fp16 are recomputed in fp32.
        forward: Computes other rows than the backbone features.

    Yields:
        The indices of each batch, with its features of shape (B, backbone_dim).

    Raises:
        DivergenceError: If a feature is not finite.
    """
    if image_count >= MIN_IMAGES_FOR_FUSION:
        model = model.fuse_batch_norm()
    completed_count = 0
    with track_progress("Embedding") as report_progress:
        for indices, features in forward_batches(
            model, batches, precision, should_autotune(model, image_count), forward
        ):
            yield indices, features
            completed_count += len(indices)
            report_progress(completed_count / image_count)


def should_autotune(model: EmbeddingModel, image_count: int) -> bool:
    """Decide whether to enable cuDNN's autotuner.

    Args:
        model: The model.
        image_count: The number of images in the whole pass.

    Returns:
        Whether the pass takes long enough to repay it.
    """
    return image_count >= MIN_BATCHES_FOR_AUTOTUNE * select_batch_size(model, model.spec.image_size)


def forward_batches[ModelT: EmbeddingModel](
    model: ModelT,
    batches: Iterable[ImageBatch],
    precision: Precision,
    use_autotune: bool = False,
    forward: ForwardFunction[ModelT] | None = None,
) -> Iterator[FeatureBatch]:
    """Run the backbone over batches of pixels, as it is and without displaying progress.

    Args:
        model: The model.
        batches: Image indices with their pixels.
        precision: The inference precision. Images that overflow in fp16 are recomputed in fp32.
        use_autotune: Whether to enable cuDNN's autotuner.
        forward: Computes other rows than the backbone features.

    Yields:
        The indices of each batch, with its features of shape (B, backbone_dim).

    Raises:
        DivergenceError: If a feature is not finite.
    """
    launched_batches = (
        (indices, pixels, DeviceToHostTransfer(_forward_batch(model, pixels, precision, use_autotune, forward)))
        for indices, pixels in batches
    )
    # Each batch is launched before the previous one's result is awaited, so that the device never idles.
    for indices, pixels, transfer in prefetch_items(launched_batches, depth=1):
        features = transfer.wait()
        is_finite = np.isfinite(features).all(axis=1)
        if precision == "fp16" and not is_finite.all():
            overflowed_pixels = torch.from_numpy(pixels.cpu().numpy()[~is_finite])
            features[~is_finite] = _forward_batch(model, overflowed_pixels, "fp32", forward=forward).cpu().numpy()
            is_finite = np.isfinite(features).all(axis=1)
        if not is_finite.all():
            raise DivergenceError(f"The features that {model.name} computes for these images are not finite.")
        yield indices, features


def _embed_files(
    model: EmbeddingModel, dataset: ImageDataset, preprocessing: Preprocessing, layer: OutputLayer, precision: Precision
) -> FloatArray:
    """Embed files while they are decoded. Which of them are readable is known only afterwards."""
    decoder = ParallelDecoder(dataset, preprocessing, cpu.get_core_count())
    batches = stream_file_features(model, decoder, np.arange(len(dataset)), precision)
    outputs = _collect_outputs(model, batches, len(dataset), layer)
    decoded = build_decoded_dataset(decoder, decoder.metadata)
    _check_rows_aligned(dataset, decoded)
    return outputs if len(decoded) == len(dataset) else outputs[decoded.source_indices]


def _check_rows_aligned(dataset: ImageDataset, decoded: DecodedDataset) -> None:
    """Raise if an image of an explicit list was skipped, because the caller matches rows to it by position."""
    if dataset.is_explicit_list and len(decoded) < len(dataset):
        path, reason = next(iter(decoded.skipped.items()))
        raise TwinviewError(
            f"Cannot use {path} ({reason}), so the rows of the result would not line up with the input list. "
            "Remove it, or call twinview.embed, which skips such images and returns the paths."
        )


def _collect_outputs(
    model: EmbeddingModel, batches: Iterable[FeatureBatch], image_count: int, layer: FeatureLayer
) -> FloatArray:
    """Write the outputs of `layer` into one array. The rows of images that no batch contains are uninitialized."""
    output_dim = model.backbone_dim if layer == "backbone" else model.get_output_dim(layer)
    outputs = np.empty((image_count, output_dim), np.float32)
    for indices, features in batches:
        outputs[indices] = _compute_layer_output(model, features, layer)
    return outputs


def _compute_layer_output(model: EmbeddingModel, features: FloatArray, layer: FeatureLayer) -> FloatArray:
    if layer == "backbone":
        return features
    embeddings = model.apply_adapter(features)
    return embeddings if layer == "h" else model.apply_head(embeddings)


def _forward_batch[ModelT: EmbeddingModel](
    model: ModelT,
    pixels: Tensor,
    precision: Precision,
    use_autotune: bool = False,
    forward: ForwardFunction[ModelT] | None = None,
) -> Tensor:
    """Compute backbone features with the fastest kernels for `precision`. Halve the batch if memory runs out."""
    cpu.update_cpu_resources()
    use_onednn = precision == "fp32" and model.device.type == "cpu" and model.builder.is_rebuildable
    try:
        with (
            model.use_eval_mode(),
            hardware.enable_fast_cuda_kernels(model.device, use_autotune),
            hardware.autocast(model.device, precision),
            OneDNNLinearMode() if use_onednn else nullcontext(),
        ):
            # A CPU does not vectorize the per-channel arithmetic of `standardize` over interleaved channels.
            images = convert_to_model_input(pixels, model.device, is_planar=model.device.type == "cpu")
            images = model.standardize(images)
            return (model.forward_features(images) if forward is None else forward(model, images)).float()
    except (MemoryError, RuntimeError) as error:
        if len(pixels) == 1 or not hardware.is_out_of_memory(error):
            raise
    # The retry is outside the handler, whose traceback would keep the failed attempt's activations alive.
    return torch.cat([_forward_batch(model, half, precision, forward=forward) for half in pixels.chunk(2)])

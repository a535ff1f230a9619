"""Prediction on in-memory images with low latency. It writes no file, and several threads may call it at once."""

import io
import threading
from contextlib import nullcontext
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from twinview.data.codecs.registry import convert_in_memory_image, decode_image
from twinview.data.preprocessing import Preprocessing
from twinview.data.storage.files import describe_error
from twinview.errors import TwinviewError, format_parameter
from twinview.models.embedding import EmbeddingModel, forward_batches, select_batch_size
from twinview.models.input_batches import convert_to_model_input
from twinview.models.tasks import Task
from twinview.utils import hardware
from twinview.utils.typing import Array, FloatArray

# Some backbones yield patch features through temporary hooks, which would also record another thread's pass.
_patch_feature_lock = threading.Lock()


class ServingModel(EmbeddingModel, Protocol):
    """The further members of `Encoder` that this module uses. `Encoder` documents them."""

    @property
    def task(self) -> Task: ...
    def detect_ood(self, features: FloatArray) -> Array: ...


def check_is_classifier(model: EmbeddingModel) -> None:
    """Check that a model can predict.

    Args:
        model: The model.

    Raises:
        TwinviewError: If it has no supervised head.
    """
    if not model.spec.classes:
        raise TwinviewError(
            f"{format_parameter('model', model.name)} is an encoder, not a classifier. "
            "Train a classifier from it with `twinview finetune`."
        )


def predict_images(model: ServingModel, images: Any) -> dict[str, Any]:
    """Decode, preprocess and classify images. This implements `Encoder.predict`.

    Args:
        model: A model with a supervised head.
        images: One image or several, each a PIL image, an array or the bytes of an encoded file.

    Returns:
        The `fields` of the predictions, and `unfamiliar`.

    Raises:
        TwinviewError: If the model has no supervised head, or an image cannot be decoded.
    """
    check_is_classifier(model)
    is_batch = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
    image_list = list(images) if is_batch else [images]
    if not image_list:
        raise TwinviewError(f"{format_parameter('images')} is empty. Pass at least one image.")
    preprocessing = model.spec.create_preprocessing({})
    pixels = np.stack([_preprocess_image(image, index, preprocessing) for index, image in enumerate(image_list)])
    with _patch_feature_lock if model.spec.anomaly else nullcontext():
        features = _compute_features(model, torch.from_numpy(pixels))
    predictions = model.task.predict(model.apply_head(model.apply_adapter(features)))
    is_ood = model.detect_ood(features).tolist() if model.spec.ood_subspace_dim else [None] * len(features)
    return {**predictions.fields, "unfamiliar": is_ood}


def _compute_features(model: ServingModel, pixels: Tensor) -> FloatArray:
    """Compute the backbone features (N, backbone_dim) of preprocessed images (N, H, W, C)."""
    precision = model.default_precision
    if len(pixels) == 1:
        # The kernel selection of `forward_batches` intercepts every operation, which only a batch repays.
        with model.use_eval_mode(), hardware.autocast(model.device, precision):
            images = model.standardize(convert_to_model_input(pixels, model.device, is_planar=True))
            features = model.forward_features(images).float().cpu().numpy()
        if np.isfinite(features).all():  # Otherwise, `forward_batches` recovers from the overflow or reports it.
            return features
    batch_size = select_batch_size(model, model.spec.image_size)
    batches = ((np.arange(len(batch)), batch) for batch in pixels.split(batch_size))
    return np.concatenate([batch_features for _, batch_features in forward_batches(model, batches, precision)])


def _preprocess_image(image: Any, index: int, preprocessing: Preprocessing) -> Array:
    if isinstance(image, str):  # In a server, text from a request must not select a file or a URL.
        raise TwinviewError(
            f"{format_parameter('images')} takes PIL images, arrays and encoded bytes; got the text {image!r}. "
            "For files, call twinview.predict."
        )
    try:
        if isinstance(image, bytes | bytearray | memoryview):
            return preprocessing(decode_image(io.BytesIO(image), "", preprocessing.decode_size))
        return preprocessing(convert_in_memory_image(image))
    except Exception as error:  # The decoding libraries raise many types for corrupt files.
        raise TwinviewError(
            f"Cannot use image {index} of {format_parameter('images')}: {describe_error(error)}"
        ) from error

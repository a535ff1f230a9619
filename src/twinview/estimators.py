"""scikit-learn estimators over images. They read and fill the feature cache, so a search embeds each image once."""

import os
from typing import Any, Self

import numpy as np
import torch
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d

from twinview.checkpoint.loading import EncoderLike, resolve_encoder
from twinview.curation.deduplication import find_duplicate_ids
from twinview.data.factory import load_dataset
from twinview.errors import TwinviewError
from twinview.evaluation.leakage import find_labels_leaked_into_features
from twinview.evaluation.splits import compute_cluster_ids
from twinview.feature_cache import CachedFeatures, extract_features
from twinview.methods.finetuning.data_selection import MAX_UNLABELED_IMAGES, MIN_UNLABELED_IMAGE_LIMIT
from twinview.models.encoder import Encoder
from twinview.probes.calibrated_probe import fit_calibrated_probe
from twinview.probes.self_training import is_few_shot
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.hardware import Device
from twinview.utils.logging import logger
from twinview.utils.text import format_count
from twinview.utils.typing import Array, FloatArray

__all__ = ["ImageClassifier", "ImageEmbedder"]

# NumPy turns -1 into text if the other labels are text.
UNLABELED_MARKERS = (-1, "-1")


class _ImageEstimator(BaseEstimator):  # type: ignore[misc]
    """The parameters and the input conversion that the estimators share."""

    def __init__(self, model: EncoderLike, *, image_size: int | None = None, device: Device = None) -> None:
        self.model = model
        self.image_size = image_size
        self.device = device

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array = True
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        tags.input_tags.string = True
        return tags

    def _load_encoder(self) -> Encoder:
        return resolve_encoder(self.model, self.device, self.image_size)

    def _list_images(self, X: Any) -> list[Any]:
        """Convert X to a list with one path or image for each row."""
        if isinstance(X, str | os.PathLike) or not hasattr(X, "__len__"):
            raise TwinviewError(
                f"X must have one image in each row; got {type(X).__name__}. Pass a list of paths or images."
            )
        shape = tuple(getattr(X, "shape", ()))
        if len(shape) == 2 and shape[1] != 1:
            raise TwinviewError(
                f"X has shape {shape}, but must have one image in each row. Select the column of images or, if these "
                "are flattened pixels, reshape them to (n_samples, height, width)."
            )
        if len(X) == 0:
            raise TwinviewError("X has no rows, but at least 1 image is required.")
        # Iterating a DataFrame would give its column names.
        return list(np.asarray(X)[:, 0] if len(shape) == 2 else X)


class ImageEmbedder(TransformerMixin, _ImageEstimator):  # type: ignore[misc]
    """A transformer from images to the embeddings h of a frozen model. It learns nothing from the data.

    X has one image in each row: it is a list, Series or one-column DataFrame of paths, PIL images or arrays, or an
    array of shape (N, H, W) or (N, H, W, C).

    Args:
        model: A run directory, a model file, the name of a pretrained model, or an `Encoder`.
        image_size: The input resolution in pixels. By default it is the model's own.
        device: "cpu", "cuda", "cuda:N" or "mps". By default it is that of an `Encoder`, or the fastest available.

    Attributes:
        encoder_: The loaded model. It is pickled with the estimator.
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        """Load the model.

        Args:
            X: N images. Only its form is checked.
            y: Ignored.

        Returns:
            This estimator.
        """
        self._list_images(X)
        self.encoder_ = self._load_encoder()
        return self

    @manage_cpu_resources
    def transform(self, X: Any) -> FloatArray:
        """Embed images.

        Args:
            X: N images.

        Returns:
            A float32 array of shape (N, D).

        Raises:
            TwinviewError: If an image is unreadable.
        """
        check_is_fitted(self)
        return _extract_aligned_features(self.encoder_, self._list_images(X)).to_numpy()

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Name the output columns as `embed` does.

        Args:
            input_features: Ignored.

        Returns:
            The names e0, e1 and so on, of shape (D,).
        """
        check_is_fitted(self)
        return np.array([f"e{index}" for index in range(self.encoder_.embedding_dim)], object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


class ImageClassifier(ClassifierMixin, _ImageEstimator):  # type: ignore[misc]
    """The class-balanced, calibrated probe that `finetune` fits on a frozen model.

    X is as for `ImageEmbedder`. A row whose label is -1, None or NaN is unlabeled: with few labels, the probe
    self-trains on such rows.

    Args:
        model: A run directory, a model file, the name of a pretrained model, or an `Encoder`.
        image_size: The input resolution in pixels. By default it is the model's own.
        device: "cpu", "cuda", "cuda:N" or "mps". By default it is that of an `Encoder`, or the fastest available.

    Attributes:
        encoder_: The loaded model. It is pickled with the estimator.
        classes_: The K labels, in sorted order.
        coef_: The weights on the embeddings, of shape (K, D).
        intercept_: The biases, of shape (K,).
    """

    @manage_cpu_resources
    def fit(self, X: Any, y: Any) -> Self:
        """Fit the probe to these rows only.

        Args:
            X: N images.
            y: Their labels, of shape (N,).

        Returns:
            This estimator.

        Raises:
            ValueError: If `y` has fewer than 2 classes or is continuous, or an image is unreadable.
        """
        images = self._list_images(X)
        labels, is_labeled = _parse_labels(y)
        check_consistent_length(images, is_labeled)
        classes, targets = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise TwinviewError(
                f"y must have at least 2 classes, but has {format_count(len(classes), 'class')}. "
                "The label -1 marks an unlabeled image."
            )
        encoder = self._load_encoder()
        labeled = _extract_aligned_features(encoder, [images[index] for index in np.flatnonzero(is_labeled)])
        features = labeled.to_tensor()
        unlabeled_features = features[:0]
        if not is_labeled.all() and is_few_shot(len(targets), len(classes)):
            unlabeled_images = [images[index] for index in np.flatnonzero(~is_labeled)]
            unlabeled_features = _embed_unlabeled_sample(encoder, unlabeled_images, labeled)

        cluster_ids = compute_cluster_ids(labeled.images, find_duplicate_ids(labeled.images))
        is_leaked = np.isin(cluster_ids, cluster_ids[find_labels_leaked_into_features(labeled.decoded, encoder)])
        if is_leaked.any():
            logger.warning(
                f"{encoder.name} was trained on the labels of {format_count(int(is_leaked.sum()), 'image')} in X, so "
                "cross-validation on them overestimates the accuracy. Use the model that it was fine-tuned from."
            )
        probe, _ = fit_calibrated_probe(
            features,
            targets,
            cluster_ids,
            list(map(str, classes)),
            unlabeled_features,
            ~is_leaked,
            patch_summary_dim=encoder.patch_summary_dim,
        )
        self.encoder_ = encoder
        self.classes_ = classes
        self.coef_ = probe.weight.cpu().numpy()
        self.intercept_ = probe.bias.cpu().numpy()
        return self

    @manage_cpu_resources
    def predict_proba(self, X: Any) -> Array:
        """Predict the probability of each class, for classes that are equally frequent.

        Args:
            X: N images.

        Returns:
            Probabilities of shape (N, K), in the order of `classes_`.

        Raises:
            TwinviewError: If an image is unreadable.
        """
        check_is_fitted(self)
        embeddings = _extract_aligned_features(self.encoder_, self._list_images(X)).to_numpy()
        # In float64 the rows sum to 1 within the tolerance of scikit-learn's metrics.
        probabilities: Array = softmax(embeddings.astype(np.float64) @ self.coef_.T + self.intercept_, axis=1)
        return probabilities

    def predict(self, X: Any) -> Array:
        """Predict the most probable class.

        Args:
            X: N images.

        Returns:
            Labels of shape (N,).
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        labels: Array = self.classes_[class_indices]
        return labels

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy on the labeled rows.

        Args:
            X: N images.
            y: Their labels, of shape (N,).
            sample_weight: Weights of shape (N,).

        Returns:
            The fraction of the labeled rows that are predicted correctly.

        Raises:
            TwinviewError: If no row is labeled, or an image is unreadable.
        """
        labels, is_labeled = _parse_labels(y)
        check_consistent_length(X, is_labeled, sample_weight)
        if not is_labeled.any():
            raise TwinviewError("y has no labels to score on: all are -1. Put labeled rows in every test fold.")
        predictions = self.predict(X)[is_labeled]
        weights = None if sample_weight is None else np.asarray(sample_weight)[is_labeled]
        return float(accuracy_score(labels, predictions, sample_weight=weights))


def _extract_aligned_features(encoder: Encoder, images: list[Any]) -> CachedFeatures:
    """Get one row of features for each image. An unreadable one is an error, since the rows must match y."""
    dataset = load_dataset(images)
    if len(dataset) != len(images):
        raise TwinviewError("X must have one image in each row, but lists a video or a file of many images.")
    features = extract_features(encoder, dataset)
    if len(features) < len(images):
        path, reason = next(iter(features.decoded.skipped.items()))
        raise TwinviewError(f"Cannot use the image {path} of X: {reason}. Remove its row.")
    return features


def _embed_unlabeled_sample(encoder: Encoder, images: list[Any], labeled: CachedFeatures) -> torch.Tensor:
    """Embed as many unlabeled images as `finetune` uses, and drop those that are copies of a labeled one."""
    max_count = encoder.spec.scale_image_count(MAX_UNLABELED_IMAGES, MIN_UNLABELED_IMAGE_LIMIT)
    pool = extract_features(encoder, load_dataset(images).sample_subset(max_count))
    return pool.to_tensor()[torch.from_numpy(~np.isin(pool.decoded.hashes, labeled.decoded.hashes))]


def _parse_labels(y: Any) -> tuple[Array, Array]:
    """Return the labels of the labeled rows, and the mask of those rows, of shape (N,)."""
    if y is None:
        raise TwinviewError("ImageClassifier requires y to be passed, but the target y is None.")
    # Conversion to an array of text would turn NaN into the class "nan".
    cells = column_or_1d(np.asarray(y, object), warn=True).tolist()
    is_labeled = np.array(list(map(_is_label, cells)), bool)
    labels = np.array([cell for cell, has_label in zip(cells, is_labeled, strict=True) if has_label])
    check_classification_targets(labels)
    return labels, is_labeled


def _is_label(cell: Any) -> bool:
    # NaN differs from itself, and a comparison with pandas.NA gives NA.
    is_present = cell is not None and isinstance(cell == cell, bool | np.bool_) and cell == cell
    return bool(is_present and cell not in UNLABELED_MARKERS)

"""Run a classifier on labeled images, and score its predictions."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.image_dataset import ImageDataset
from twinview.feature_cache import extract_features
from twinview.metrics.classification import compute_sample_weights, select_metric
from twinview.metrics.per_class import ClassificationScores, compute_classification_scores
from twinview.models.embedding import embed_dataset
from twinview.models.encoder import Encoder
from twinview.utils.typing import IntArray


@dataclass(frozen=True)
class LabeledPredictions:
    """A classifier's logits for N images, with their true classes.

    Attributes:
        classes: The classifier's classes, followed by those that only the images have. There are K in all.
        logits: Shape (N, K). A class that the classifier lacks has the logit -inf, so its images count as errors.
        targets: Indices into `classes`, of shape (N,).
        predicted_classes: Indices of shape (N,), under the classifier's decision threshold if it has one.
    """

    classes: list[str]
    logits: Tensor
    targets: IntArray
    predicted_classes: IntArray

    def compute_scores(self, cluster_ids: IntArray) -> ClassificationScores:
        """Compute the overall and per-class scores, with their intervals.

        Args:
            cluster_ids: Ids of shape (N,) that are equal for dependent images.

        Returns:
            The scores, in percent.
        """
        return compute_classification_scores(
            self.logits, self.targets, cluster_ids, self.classes, self.predicted_classes
        )

    def compute_primary_accuracy(self) -> float:
        """Compute top-1 accuracy in percent, or balanced accuracy if the classes are imbalanced."""
        weights = compute_sample_weights(self.targets, select_metric(self.targets))
        return 100 * float(weights @ (self.predicted_classes == self.targets))


def list_unknown_classes(classifier: Encoder, dataset: ImageDataset) -> list[str]:
    """List the classes of a dataset that a classifier cannot predict.

    Args:
        classifier: A model with classes.
        dataset: Labeled images.

    Returns:
        The class names, in the order of `dataset.classes`.
    """
    return [name for name in dataset.classes if name not in classifier.classes]


def predict_labeled_images(
    classifier: Encoder, decoded: DecodedDataset, unknown_classes: list[str] | None = None, *, use_cache: bool = True
) -> LabeledPredictions:
    """Compute a classifier's logits for labeled images.

    Args:
        classifier: A model with classes.
        decoded: Labeled images, decoded for `classifier`.
        unknown_classes: The classes to append to the classifier's. The default is those that only `decoded` has.
        use_cache: Whether to read and write the feature cache. Weights that are about to be deleted should not.

    Returns:
        The logits and the true classes.
    """
    if unknown_classes is None:
        unknown_classes = list_unknown_classes(classifier, decoded.images)
    if use_cache:
        head_outputs = extract_features(classifier, decoded).compute_head_outputs()
    else:
        head_outputs = embed_dataset(classifier, decoded, layer="z")
    logits = F.pad(torch.from_numpy(head_outputs), (0, len(unknown_classes)), value=-torch.inf)
    classes = classifier.classes + unknown_classes
    return LabeledPredictions(
        classes, logits, decoded.images.encode_labels(classes), classifier.predict_classes(head_outputs)
    )

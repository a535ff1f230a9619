"""Collect the inputs of the probe that a model starts from, and fit that of a single-label classifier."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from twinview.curation.deduplication import find_duplicate_ids
from twinview.data.image_dataset import ImageDataset
from twinview.errors import TwinviewError, format_parameter
from twinview.evaluation.inferred_labels import describe_inferred_labels, format_inferred_label_advice
from twinview.evaluation.leakage import find_labels_leaked_into_features
from twinview.evaluation.splits import compute_cluster_ids
from twinview.feature_cache import CachedFeatures, extract_features
from twinview.models.encoder import Encoder
from twinview.probes.accuracy_estimate import AccuracyEstimate
from twinview.probes.calibrated_probe import fit_calibrated_probe
from twinview.probes.linear_probe import LinearProbe
from twinview.probes.recall_threshold import RecallTarget
from twinview.probes.selection_bias import SampleDesign, compute_importance_weights
from twinview.utils.logging import logger
from twinview.utils.text import format_count
from twinview.utils.typing import Array

MAX_LISTED_CLASS_COUNT = 10  # Keeps a warning readable if there are hundreds of classes.


@dataclass(frozen=True)
class ProbeInputs:
    """The features and labels of N training images, and the features of U unlabeled ones.

    Attributes:
        dataset_name: How messages refer to the labeled images.
        features: Shape (N, D).
        targets: The labels, as `Task.encode_labels` returns them.
        unlabeled_features: Shape (U, D). U may be 0.
        design: Which labels are dependent, which can be tested on, and their importance weights.
    """

    dataset_name: str
    features: Tensor
    targets: Array
    unlabeled_features: Tensor
    design: SampleDesign


def collect_probe_inputs(
    classifier: Encoder,
    source: Encoder,
    labeled_images: ImageDataset,
    unlabeled_images: ImageDataset,
    inferred_label_paths: frozenset[str],
) -> ProbeInputs:
    """Extract the features, and find the labels that are independent of them.

    Args:
        classifier: The model at its initial weights. It supplies the features and the task.
        source: The model that the run starts from. Labels that affected its features are not tested on.
        labeled_images: The training images.
        unlabeled_images: Images for self-training and for the estimate. There may be none.
        inferred_label_paths: The paths whose labels were inferred. They are not tested on.

    Returns:
        The inputs.
    """
    labeled_features = extract_features(classifier, labeled_images)
    dataset = labeled_features.images
    features = labeled_features.to_tensor()
    unlabeled_features = features[:0]
    pool = extract_features(classifier, unlabeled_images) if len(unlabeled_images) else None
    if pool is not None:
        unlabeled_features = pool.to_tensor()

    cluster_ids = compute_cluster_ids(dataset, find_duplicate_ids(dataset))
    is_leaked = np.isin(cluster_ids, cluster_ids[find_labels_leaked_into_features(labeled_features.decoded, source)])
    if is_leaked.any():
        logger.warning(
            f"{source.name} was trained on {format_count(int(is_leaked.sum()), 'label')} of these images, or of their "
            "duplicates or groups. The accuracy estimate excludes them."
        )
    is_inferred = np.array([path in inferred_label_paths for path in dataset.paths])
    if is_inferred.any():
        logger.warning(
            f"The accuracy estimate excludes {describe_inferred_labels(int(is_inferred.sum()))}, which cannot measure "
            f"accuracy. {format_inferred_label_advice()}"
        )

    design = SampleDesign(cluster_ids, ~(is_leaked | is_inferred), _estimate_importance_weights(labeled_features, pool))
    return ProbeInputs(
        dataset.name, features, classifier.task.encode_labels(dataset.labels), unlabeled_features, design
    )


def fit_class_probe(
    classifier: Encoder, inputs: ProbeInputs, recall_target: RecallTarget | None
) -> tuple[LinearProbe, AccuracyEstimate | None]:
    """Fit a probe to all labels, and cross-validate it on those that are independent of the features.

    Args:
        classifier: A single-label model.
        inputs: Its features and labels.
        recall_target: The class and the recall for which to select a decision threshold, if any.

    Returns:
        The probe, and the estimate, which is None if too few labels can be tested on.

    Raises:
        TwinviewError: If there is a recall target, and no estimate to select its threshold from.
    """
    probe, estimate = fit_calibrated_probe(
        inputs.features,
        inputs.targets,
        inputs.design.cluster_ids,
        classifier.classes,
        inputs.unlabeled_features,
        inputs.design.is_testable,
        patch_summary_dim=classifier.patch_summary_dim,
        importance_weights=inputs.design.importance_weights,
        recall_target=recall_target,
    )
    if estimate:
        _warn_about_untested_classes(estimate)
    elif recall_target is not None:
        raise TwinviewError(
            f"{format_parameter('target_recall', recall_target.recall)} needs out-of-fold predictions, but the labels "
            f"of {inputs.dataset_name} are too few to hold any out. Label at least 2 independent images of each class."
        )
    return probe, estimate


def load_probe(model: Encoder, probe: LinearProbe) -> None:
    """Copy a probe into a model's linear head.

    Args:
        model: A model with a supervised head.
        probe: A probe on its embeddings, with as many outputs as the head.
    """
    model.head.load_state_dict({"weight": probe.weight, "bias": probe.bias})


def _estimate_importance_weights(labeled_features: CachedFeatures, pool: CachedFeatures | None) -> Array | None:
    """Weight the labels by their anomaly scores, or return None if the model has no anomaly detector."""
    detector = labeled_features.model.anomaly_detector
    if detector is None:
        return None
    # Without unlabeled images, those that the detector was fitted on give the distribution of the scores.
    pool_scores = detector.held_out_scores.cpu().numpy() if pool is None else pool.read_anomaly_scores()
    return compute_importance_weights(labeled_features.read_anomaly_scores(), pool_scores)


def _warn_about_untested_classes(estimate: AccuracyEstimate) -> None:
    class_names = [entry["name"] for entry in estimate["per_class"] if entry["recall"] is None]
    if class_names:
        logger.warning(
            f"Recall is unknown for {format_count(len(class_names), 'class')} with only one label or group to test "
            f"on: {', '.join(class_names[:MAX_LISTED_CLASS_COUNT])}. Label more of their images."
        )

"""The closed-form steps before and after a student's training: its output projection, classifier and calibration."""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from twinview.feature_cache import CachedFeatures, extract_features
from twinview.methods.distillation.heads import HEAD_DISTILLERS, PairedOutputs
from twinview.methods.distillation.recall import calibrate_threshold
from twinview.methods.distillation.teacher_data import Holdout
from twinview.models.embedding import decode_dataset, embed_dataset
from twinview.models.encoder import Encoder
from twinview.ops.standardization import FeatureScaler
from twinview.probes.ridge import fit_ridge
from twinview.utils import hardware
from twinview.utils.sampling import sample_indices

# The sample sizes for fitting the projection and the out-of-distribution detector. Each image costs a forward pass.
PROJECTION_SAMPLE_SIZE = 4000
OOD_SAMPLE_SIZE = 1000
# The features are standardized, so this penalty has the weight of as many images. It stabilizes small datasets.
PROJECTION_RIDGE_PENALTY = 100.0


def init_projection(student: Encoder, teacher_features: CachedFeatures) -> None:
    """Initialize the student's output projection to predict the teacher's centered embeddings, as training does.

    Args:
        student: The untrained student. Its projection is changed in place.
        teacher_features: The teacher's features of the training images.
    """
    weight, bias = _fit_projection(*_sample_regression_data(student, teacher_features))
    # The loss does not depend on the scale, so the rows get unit norm, which suits the optimizer's learning rate.
    scale = weight.norm(dim=1).mean().clamp(min=1e-12)
    student.adapter.load_state_dict({"weight": weight / scale, "bias": bias / scale})


def finalize_student(
    student: Encoder, teacher_features: CachedFeatures, holdout: Holdout | None, positive_class: str | None
) -> None:
    """Turn a trained student into a replacement for its teacher, in place.

    The projection is refitted to the teacher's embeddings, with their mean and scale. If the teacher has a supervised
    head, the student then gets a calibrated copy of it, any decision threshold, and an out-of-distribution detector.

    Args:
        student: The trained student.
        teacher_features: The teacher's features of the training images.
        holdout: The images on which the student's confidence, interval and threshold are calibrated, or None.
        positive_class: The class whose recall the student must keep, or None.
    """
    teacher = teacher_features.model
    backbone_features, teacher_embeddings = _sample_regression_data(student, teacher_features)
    weight, bias = _fit_projection(backbone_features, teacher_embeddings)
    student.adapter.load_state_dict({"weight": weight, "bias": bias + teacher_embeddings.mean(dim=0)})
    training_data = student.provenance.training_data.add_teacher(teacher.provenance.training_data)
    student.provenance = replace(student.provenance, training_data=training_data)
    if not teacher.classes:
        return

    student.spec = student.spec.with_task_of(teacher.spec)
    student.head = copy.deepcopy(teacher.head)
    with torch.no_grad():
        student_outputs = teacher.head(student.adapter(backbone_features))
        training = PairedOutputs(student_outputs, teacher.head(teacher_embeddings), np.arange(len(student_outputs)))
    holdout_outputs = None if holdout is None else compute_holdout_outputs(student, holdout)
    HEAD_DISTILLERS[teacher.task.name].calibrate_head(student, training, holdout_outputs)
    if holdout is not None and positive_class is not None:
        calibrate_threshold(student, holdout.features, positive_class)
    ood_features = extract_features(student, teacher_features.images.sample_subset(OOD_SAMPLE_SIZE))
    student.fit_ood_detector(ood_features.read_backbone_features(np.arange(len(ood_features))))


def compute_holdout_outputs(student: Encoder, holdout: Holdout) -> PairedOutputs:
    """Apply the heads of a student and of its teacher to the holdout.

    Args:
        student: A student with a supervised head.
        holdout: The teacher's features of the images that the student was not trained on.

    Returns:
        The outputs, on the student's device.
    """
    student_outputs, teacher_outputs = (
        torch.from_numpy(features.compute_head_outputs()).to(student.device)
        for features in (extract_features(student, holdout.features.images), holdout.features)
    )
    return PairedOutputs(student_outputs, teacher_outputs, holdout.cluster_ids)


def _sample_regression_data(student: Encoder, teacher_features: CachedFeatures) -> tuple[Tensor, Tensor]:
    """Return the student's backbone features and the teacher's embeddings for a fixed sample of the images."""
    sample = teacher_features.select_subset(sample_indices(len(teacher_features), PROJECTION_SAMPLE_SIZE, sort=True))
    # The student's weights are about to change, so these features bypass the cache.
    decoded = decode_dataset(student, sample.images)
    backbone_features = embed_dataset(student, decoded, "backbone", hardware.get_fastest_precision(student.device))
    return torch.from_numpy(backbone_features).to(student.device), sample.to_tensor()


def _fit_projection(backbone_features: Tensor, teacher_embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias of a ridge regression from the features to the centered embeddings."""
    scaler = FeatureScaler.fit(backbone_features)
    centered_embeddings = teacher_embeddings - teacher_embeddings.mean(dim=0)
    weight = fit_ridge(scaler.transform(backbone_features), centered_embeddings, PROJECTION_RIDGE_PENALTY) / scaler.std
    return weight, -weight @ scaler.mean

"""What distillation does for each task: the loss on the head's outputs, their calibration, and their comparison."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar, NamedTuple, override

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from twinview.config.types import TaskName
from twinview.evaluation.strata import stratify_tags, stratify_values
from twinview.methods.logit_scaling import scale_logits
from twinview.metrics.classification import compute_effective_cluster_count
from twinview.metrics.per_class import ClassificationScores, compute_classification_scores
from twinview.metrics.regression import compute_regression_scores
from twinview.metrics.tags import compute_tag_scores
from twinview.metrics.task_scores import TaskScores
from twinview.models.encoder import Encoder
from twinview.models.value_mapping import INTERVAL_COVERAGE
from twinview.probes.calibration import fit_logit_scale
from twinview.training.objectives.distillation import DistillationObjective, OutputDistillationObjective
from twinview.utils.sampling import sample_indices
from twinview.utils.typing import IntArray

# The softmax temperature for fitting class offsets, as a fraction of the mean top-2 margin. It is low, so that the
# probabilities sum to nearly the counts of the predicted classes.
OFFSET_TEMPERATURE_FRACTION = 0.05
OFFSET_ITERATION_COUNT = 100  # The updates of the offsets. A fixed count bounds the time of the fit.
TAG_SCALE_ITERATION_COUNT = 5  # The best offsets of the tags depend on the scale, so the two are fitted in turn.
MIN_MEAN_PROBABILITY = 1e-6  # Keeps the log-odds of a tag finite if a model never predicts it.


class PairedOutputs(NamedTuple):
    """The head outputs of both models for the same N images.

    Attributes:
        student: Shape (N, K).
        teacher: Shape (N, K).
        cluster_ids: Ids of shape (N,) that are equal for dependent images.
    """

    student: Tensor
    teacher: Tensor
    cluster_ids: IntArray


class HeadDistiller(ABC):
    """Transfers one type of supervised head to a student.

    Attributes:
        objective_type: The training objective, which takes the teacher's embeddings and the weight of its head.
        min_holdout_size: The number of held-out images that `calibrate_head` should get, if the data can spare them.
    """

    objective_type: ClassVar[type[DistillationObjective]] = OutputDistillationObjective
    min_holdout_size: ClassVar[int] = 0

    @abstractmethod
    def predict_strata(self, teacher: Encoder, outputs: Tensor) -> IntArray:
        """Group the images by the teacher's predictions, so that the holdout represents all of them.

        Args:
            teacher: The model to distill.
            outputs: Its head outputs, of shape (N, K), on the CPU.

        Returns:
            Non-negative ids of shape (N,).
        """

    @abstractmethod
    def calibrate_head(self, student: Encoder, training: PairedOutputs, holdout: PairedOutputs | None) -> None:
        """Make a student's probabilities or intervals as valid as its teacher's.

        Args:
            student: A model with a copy of the teacher's head and task. It is changed in place.
            training: The outputs on a sample of the training images.
            holdout: The outputs on the images that the student was not trained on, or None.
        """

    @abstractmethod
    def score_agreement(
        self, student: Encoder, teacher: Encoder, holdout: PairedOutputs
    ) -> ClassificationScores | TaskScores | None:
        """Score a student with its teacher's predictions as the targets.

        Args:
            student: The calibrated student.
            teacher: Its teacher.
            holdout: The outputs on the images that the student was not trained on.

        Returns:
            The scores, or None if the teacher's tags or values do not vary on these images.
        """


class ClassDistiller(HeadDistiller):
    """Keeps the frequency of each predicted class, and the confidence."""

    objective_type = DistillationObjective

    @override
    def predict_strata(self, teacher: Encoder, outputs: Tensor) -> IntArray:
        return teacher.predict_classes(outputs).numpy()

    @override
    def calibrate_head(self, student: Encoder, training: PairedOutputs, holdout: PairedOutputs | None) -> None:
        offsets = fit_class_offsets(training.student, training.teacher)
        _add_offsets(student, offsets)
        if holdout is not None:
            logits = holdout.student + offsets
            scale_logits(student, fit_logit_scale(logits, holdout.teacher.softmax(dim=1), prior_scale=1.0))

    @override
    def score_agreement(self, student: Encoder, teacher: Encoder, holdout: PairedOutputs) -> ClassificationScores:
        return compute_classification_scores(
            holdout.student,
            teacher.predict_classes(holdout.teacher).cpu().numpy(),
            holdout.cluster_ids,
            teacher.classes,
            student.predict_classes(holdout.student).cpu().numpy(),
        )


class TagDistiller(HeadDistiller):
    """Keeps the mean probability of each tag, and the confidence."""

    @override
    def predict_strata(self, teacher: Encoder, outputs: Tensor) -> IntArray:
        return stratify_tags(teacher.task.decode_outputs(outputs)["has_tag"].numpy())

    @override
    def calibrate_head(self, student: Encoder, training: PairedOutputs, holdout: PairedOutputs | None) -> None:
        scale = 1.0
        if holdout is not None:
            # Each tag of each image is a sample of two classes, whose logits are its log-odds and 0.
            teacher_probabilities = F.pad(holdout.teacher.reshape(-1, 1), (0, 1)).softmax(dim=1)
            for _ in range(TAG_SCALE_ITERATION_COUNT):
                logits = holdout.student + fit_tag_offsets(scale * training.student, training.teacher) / scale
                scale = fit_logit_scale(F.pad(logits.reshape(-1, 1), (0, 1)), teacher_probabilities, prior_scale=1.0)
        scale_logits(student, scale)
        _add_offsets(student, fit_tag_offsets(scale * training.student, training.teacher))

    @override
    def score_agreement(self, student: Encoder, teacher: Encoder, holdout: PairedOutputs) -> TaskScores | None:
        has_tag = teacher.task.decode_outputs(holdout.teacher)["has_tag"]
        return compute_tag_scores(
            holdout.student.cpu().numpy(), has_tag.cpu().numpy(), holdout.cluster_ids, teacher.classes
        )


class ValueDistiller(HeadDistiller):
    """Widens the teacher's prediction interval by the student's own error."""

    min_holdout_size = 50  # The standard deviation of that error is then known to about 10%.

    @override
    def predict_strata(self, teacher: Encoder, outputs: Tensor) -> IntArray:
        return stratify_values(outputs[:, 0].numpy())

    @override
    def calibrate_head(self, student: Encoder, training: PairedOutputs, holdout: PairedOutputs | None) -> None:
        mapping = student.spec.value_mapping
        assert mapping is not None
        if holdout is None:
            # The student was fitted to these images, so its error on new ones is assumed to be that of a shuffle.
            holdout = training._replace(student=training.student[sample_indices(len(training.student)).tolist()])
        # The teacher cannot predict its own error from the image, so neither can the student: the two are independent.
        radius = math.hypot(mapping.interval_radius, compute_gap_radius(holdout))
        student.spec = replace(student.spec, value_mapping=replace(mapping, interval_radius=radius))

    @override
    def score_agreement(self, student: Encoder, teacher: Encoder, holdout: PairedOutputs) -> TaskScores | None:
        values = student.task.decode_outputs(holdout.student.cpu().double())["value"]
        teacher_values = teacher.task.decode_outputs(holdout.teacher.cpu().double())["value"]
        return compute_regression_scores(values.numpy(), teacher_values.numpy(), holdout.cluster_ids)


HEAD_DISTILLERS: dict[TaskName, HeadDistiller] = {
    "single-label": ClassDistiller(),
    "multi-label": TagDistiller(),
    "regression": ValueDistiller(),
}


def fit_class_offsets(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Fit logit offsets with which the student predicts each class as often as the teacher does.

    A regression shrinks toward the mean, so without them a student rarely predicts a rare class. They are found by
    Sinkhorn iterations on a sharpened softmax.

    Args:
        student_logits: Logits of shape (N, K).
        teacher_logits: Logits of shape (N, K), for the same images.

    Returns:
        Offsets of shape (K,), with mean zero.
    """
    top2_logits = student_logits.topk(2).values
    mean_margin = (top2_logits[:, 0] - top2_logits[:, 1]).mean().clamp(min=1e-6)
    temperature = OFFSET_TEMPERATURE_FRACTION * mean_margin
    expected_counts = F.one_hot(teacher_logits.argmax(dim=1), teacher_logits.shape[1]).sum(dim=0)
    offsets = torch.zeros_like(student_logits[0])
    for _ in range(OFFSET_ITERATION_COUNT):
        counts = ((student_logits + offsets) / temperature).softmax(dim=1).sum(dim=0)
        offsets += temperature * ((expected_counts + 1) / (counts + 1)).log()
    return offsets - offsets.mean()


def fit_tag_offsets(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Fit logit offsets with which each tag has the same mean probability in the student as in the teacher.

    Args:
        student_logits: Log-odds of shape (N, K).
        teacher_logits: Log-odds of shape (N, K), for the same images.

    Returns:
        Offsets of shape (K,).
    """
    expected_log_odds = teacher_logits.sigmoid().mean(dim=0).logit(MIN_MEAN_PROBABILITY)
    offsets = torch.zeros_like(expected_log_odds)
    for _ in range(OFFSET_ITERATION_COUNT):
        offsets += expected_log_odds - (student_logits + offsets).sigmoid().mean(dim=0).logit(MIN_MEAN_PROBABILITY)
    return offsets


def compute_gap_radius(outputs: PairedOutputs) -> float:
    """Compute the distance between the two models' outputs that `INTERVAL_COVERAGE` of new images stay within.

    Args:
        outputs: The outputs of two regression heads, on images that the student was not trained on.

    Returns:
        The radius of a prediction interval from Student's t distribution, which is wider for fewer clusters.
    """
    from scipy.special import stdtrit

    image_count = len(outputs.cluster_ids)
    cluster_count = compute_effective_cluster_count(outputs.cluster_ids, np.full(image_count, 1 / image_count))
    root_mean_square = float((outputs.student - outputs.teacher).square().mean().sqrt())
    return float(stdtrit(cluster_count, (1 + INTERVAL_COVERAGE) / 2)) * root_mean_square


@torch.no_grad()
def _add_offsets(student: Encoder, offsets: Tensor) -> None:
    student.head.get_parameter("bias").add_(offsets)

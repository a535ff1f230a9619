"""The comparison of a finished student with its teacher, which is saved as student.json."""

from typing import NotRequired, TypedDict

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from twinview.checkpoint.run_directory import RunDirectory
from twinview.feature_cache import CachedFeatures, extract_features
from twinview.methods.distillation.heads import HEAD_DISTILLERS
from twinview.methods.distillation.recall import RecallComparison, compare_recall, predict_class_indices
from twinview.methods.distillation.student import compute_holdout_outputs
from twinview.methods.distillation.teacher_data import Holdout
from twinview.metrics.per_class import ClassificationScores
from twinview.metrics.task_scores import TaskScores
from twinview.models.encoder import Encoder
from twinview.training import profiling
from twinview.utils import hardware

MEAN_SAMPLE_SIZE = 1000  # The number of training images from which the mean of the teacher's embeddings is estimated.


class ModelSummary(TypedDict):
    """The size and speed of the teacher or the student.

    Attributes:
        name: The teacher's name, or the student's backbone.
        parameters: The number of parameters.
        image_size: The input size in pixels.
        images_per_second: The measured inference throughput.
        input_shape: The input height and width of a model with an anomaly detector. It supersedes `image_size`.
    """

    name: str
    parameters: int
    image_size: int
    images_per_second: float
    input_shape: NotRequired[list[int]]


class StudentComparison(TypedDict):
    """The content of student.json. A measure that needs a holdout or a classifier is None without one.

    Attributes:
        teacher: The teacher's size and speed.
        student: The student's size and speed.
        precision: The precision in which both were timed.
        held_back: The number of holdout images.
        cosine: The mean cosine similarity between the two models' centered embeddings.
        agreement: The percentage of images for which both predict the same class, or the same tags.
        agreement_scores: The student's scores, with the teacher's predictions as targets.
        above_chance: False if the agreement, or the teacher's accuracy, is not above the chance level.
        interval_widths: For values, the mean width of the teacher's and of the student's intervals on the holdout.
        drops_anomaly_detector: Present and true if the teacher has an anomaly score and map, which a student lacks.
        recall: The student's recall of the positive class, if there is one.
        is_deployable: Present with either of those. It is false if the student does not keep that recall, or if it has
            no classes to replace the anomaly score.
    """

    teacher: ModelSummary
    student: ModelSummary
    precision: str
    held_back: int
    cosine: float | None
    agreement: float | None
    agreement_scores: ClassificationScores | TaskScores | None
    above_chance: bool | None
    interval_widths: NotRequired[list[float]]
    drops_anomaly_detector: NotRequired[bool]
    recall: NotRequired[RecallComparison]
    is_deployable: NotRequired[bool]


def compare_with_teacher(
    student: Encoder, teacher_features: CachedFeatures, holdout: Holdout | None, positive_class: str | None
) -> StudentComparison:
    """Measure the speed of both models, and their agreement on the holdout.

    Args:
        student: The finalized student.
        teacher_features: The teacher's features of the training images.
        holdout: The images that the student was not trained on, or None.
        positive_class: The class whose recall the student must keep, or None.

    Returns:
        The comparison.
    """
    teacher = teacher_features.model
    cosine = None
    agreement_scores = None
    interval_widths = None
    if holdout is not None:
        student_features = extract_features(student, holdout.features.images)
        mean = teacher_features.to_tensor(np.arange(min(MEAN_SAMPLE_SIZE, len(teacher_features)))).mean(dim=0)
        similarities = F.cosine_similarity(student_features.to_tensor() - mean, holdout.features.to_tensor() - mean)
        cosine = float(similarities.mean())
        if teacher.classes:
            outputs = compute_holdout_outputs(student, holdout)
            agreement_scores = HEAD_DISTILLERS[teacher.task.name].score_agreement(student, teacher, outputs)
            if teacher.spec.value_mapping is not None:
                interval_widths = [
                    _measure_interval_width(teacher, outputs.teacher),
                    _measure_interval_width(student, outputs.student),
                ]

    is_above_chance = agreement_scores["above_chance"] if agreement_scores else None
    teacher_directory = teacher.provenance.run_directory
    if teacher_directory is not None and RunDirectory(teacher_directory).read_above_chance() is False:
        is_above_chance = False
    comparison = StudentComparison(
        teacher=_summarize_model(teacher, teacher.name),
        student=_summarize_model(student, student.spec.architecture.encoder),
        precision=hardware.get_fastest_precision(student.device),
        held_back=len(holdout.features) if holdout else 0,
        cosine=cosine,
        agreement=_get_agreement(agreement_scores),
        agreement_scores=agreement_scores,
        above_chance=is_above_chance,
    )
    if interval_widths is not None:
        comparison["interval_widths"] = interval_widths
    if teacher.anomaly_detector is not None:
        comparison["drops_anomaly_detector"] = True
        comparison["is_deployable"] = bool(teacher.classes)
    if positive_class is not None:
        recall = _compare_holdout_recall(student, holdout, positive_class)
        comparison["recall"] = recall
        comparison["is_deployable"] = recall["status"] == "kept"
    return comparison


def _get_agreement(scores: ClassificationScores | TaskScores | None) -> float | None:
    if scores is None or scores["metric"] == "mean_absolute_error":
        return None
    return scores["exact_match"] if scores["metric"] == "mean_average_precision" else scores["top1"]


def _measure_interval_width(model: Encoder, head_outputs: Tensor) -> float:
    decoded = model.task.decode_outputs(head_outputs.cpu().double())
    return float((decoded["upper"] - decoded["lower"]).mean())


def _compare_holdout_recall(student: Encoder, holdout: Holdout | None, positive_class: str) -> RecallComparison:
    if holdout is None:
        return compare_recall(positive_class, np.zeros(0, bool), np.zeros(0, bool))
    class_index = student.classes.index(positive_class)
    student_predictions = predict_class_indices(extract_features(student, holdout.features.images))
    is_positive = predict_class_indices(holdout.features) == class_index
    return compare_recall(positive_class, is_positive, student_predictions == class_index)


def _summarize_model(model: Encoder, name: str) -> ModelSummary:
    summary = ModelSummary(
        name=name,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        image_size=model.spec.image_size,
        images_per_second=1 / profiling.measure_seconds_per_image(model, model.spec.image_size),
    )
    if model.spec.anomaly is not None:
        summary["input_shape"] = list(model.spec.input_shape)
    return summary

"""Compare a model's features with those of its baselines, by probing them for tags or values."""

from collections.abc import Iterable
from typing import TypedDict

import numpy as np

from twinview.config.types import TaskName
from twinview.data.targets import Targets
from twinview.errors import TwinviewError
from twinview.evaluation.comparison import Candidate, ComparisonSummary
from twinview.evaluation.splits import DataSplit
from twinview.evaluation.task_scoring import TASK_SCORERS
from twinview.evaluation.verdict import FEW_SHOT_DRAW_COUNT, PrimaryScores, create_verdict, select_best_baseline
from twinview.metrics.task_scores import METRIC_FORMATS, TaskMetric, TaskScores, get_primary_score
from twinview.utils.text import format_count
from twinview.utils.typing import Array, IntArray

FEW_SHOT_LABEL_COUNTS = (20, 100)  # The points of the few-shot curve, in randomly drawn labeled images.


class FewShotPoint(TypedDict):
    """One point of the few-shot curve.

    Attributes:
        labels: The number of labeled images.
        score: The primary metric, averaged over the draws of labels.
        spread: Its standard deviation over the draws.
    """

    labels: int
    score: float
    spread: float


class TaskModelScores(TypedDict):
    """The scores of one candidate.

    Attributes:
        name: The model's name.
        leaked: Whether it was trained on the labels of the test images, so that its scores are invalid.
        linear: The scores of the linear probe on all training labels.
        few_labels: The few-shot curve.
    """

    name: str
    leaked: bool
    linear: TaskScores
    few_labels: list[FewShotPoint]


class TaskComparison(ComparisonSummary):
    """The scores of a model and its baselines on tags or values, and the conclusion.

    Attributes:
        task: What the labels are.
        metric: The key of the primary metric.
        models: The scores of the model, followed by those of its baselines.
    """

    task: TaskName
    metric: TaskMetric
    models: list[TaskModelScores]


def compare_task_candidates(
    candidates: Iterable[Candidate], split: DataSplit, targets: Targets, seed: int
) -> TaskComparison:
    """Probe every candidate, and test the first against the best of the others.

    Args:
        candidates: The model under test, followed by at least one baseline. They are consumed one at a time.
        split: The indices of the training and test images.
        targets: The tags or values of all images of `split`.
        seed: The seed of the few-shot draws.

    Returns:
        All scores, and the conclusion. A leaked baseline is compared with only if there is no other.

    Raises:
        TwinviewError: If the labels of the test images do not vary.
    """
    scorer = TASK_SCORERS[targets.task]
    values = targets.values
    test_values = values[split.test_indices]
    cluster_ids = split.cluster_ids[split.test_indices]

    def predict_test_images(candidate: Candidate, indices: IntArray) -> Array:
        features = candidate.features
        return scorer.predict_with_probe(
            features[indices],
            values[indices],
            split.cluster_ids[indices],
            candidate.layout,
            features[split.test_indices],
        )

    def measure_few_shot_point(candidate: Candidate, label_count: int) -> FewShotPoint:
        draw_scores = []
        for draw_index in range(FEW_SHOT_DRAW_COUNT):
            indices = np.random.default_rng([seed, label_count, draw_index]).permutation(split.train_indices)
            predictions = predict_test_images(candidate, indices[:label_count])
            draw_scores.append(scorer.compute_sample_scores(predictions, test_values).mean())
        return FewShotPoint(labels=label_count, score=float(np.mean(draw_scores)), spread=float(np.std(draw_scores)))

    label_counts = [count for count in FEW_SHOT_LABEL_COUNTS if count < len(split.train_indices)]
    models = []
    sample_scores = []
    for candidate in candidates:
        predictions = predict_test_images(candidate, split.train_indices)
        scores = scorer.compute_scores(predictions, test_values, cluster_ids, targets.names)
        if scores is None:
            raise TwinviewError(
                f"A probe cannot be scored on {format_count(len(test_values), 'test image')} of "
                f"{targets.dataset.name}. Label more images, so that there is {scorer.requirement}."
            )
        curve = [measure_few_shot_point(candidate, label_count) for label_count in label_counts]
        models.append(TaskModelScores(name=candidate.name, leaked=candidate.is_leaked, linear=scores, few_labels=curve))
        sample_scores.append(scorer.compute_sample_scores(predictions, test_values))

    model_scores = models[0]["linear"]
    metric = METRIC_FORMATS[model_scores["metric"]]
    primary_scores = [_select_primary_scores(model) for model in models]
    differences = sample_scores[0] - sample_scores[select_best_baseline(primary_scores, metric)]
    margin = scorer.compute_margin(differences, test_values, cluster_ids)
    return TaskComparison(
        **create_verdict(
            primary_scores,
            metric,
            float(differences.mean()),
            margin,
            model_scores["chance"],
            model_scores["above_chance"],
        ),
        task=targets.task,
        metric=model_scores["metric"],
        models=models,
        probe="ridge",
        classes=targets.names,
        train_images=len(split.train_indices),
        test_images=len(split.test_indices),
        tested_on=split.test_description,
    )


def _select_primary_scores(scores: TaskModelScores) -> PrimaryScores:
    linear_score, _ = get_primary_score(scores["linear"])
    points = [(point["score"], point["spread"]) for point in scores["few_labels"]]
    return PrimaryScores(scores["name"], scores["leaked"], linear_score, points)

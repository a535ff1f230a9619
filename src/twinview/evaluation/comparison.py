"""Compare a model's features with those of its baselines, on the same test images."""

from collections.abc import Iterable
from typing import NamedTuple, TypedDict

from torch import Tensor

from twinview.data.decoded_dataset import DecodedDataset
from twinview.evaluation.baselines import create_run_baselines
from twinview.evaluation.probing import (
    FewShotScores,
    compute_few_shot_curve,
    compute_knn_scores,
    compute_linear_probe_logits,
)
from twinview.evaluation.splits import DataSplit
from twinview.evaluation.verdict import PrimaryScores, Verdict, create_verdict, select_best_baseline
from twinview.feature_cache import extract_features
from twinview.metrics.classification import (
    METRIC_DISPLAY_NAMES,
    AccuracyScores,
    Metric,
    compute_accuracy_scores,
    compute_chance_level,
    compute_paired_difference,
    compute_sample_weights,
    get_interval,
)
from twinview.metrics.task_scores import MetricFormat
from twinview.models.encoder import Encoder
from twinview.probes.embedding_layout import EmbeddingLayout

# k-NN compares each query with every training image, so its time would be quadratic if all test images were queries.
MAX_KNN_QUERIES = 10_000


class Candidate(NamedTuple):
    """One model's features for all N images of a split.

    Attributes:
        name: The model's name in the results.
        features: Shape (N, D).
        logits: Test logits from a probe that the caller has trained. If None, a probe is fitted to `features`.
        is_leaked: Whether the model was trained on the labels of the test images.
        layout: The parts of the features, which a probe for tags or values weights separately.
    """

    name: str
    features: Tensor
    logits: Tensor | None = None
    is_leaked: bool = False
    layout: EmbeddingLayout | None = None


class ModelScores(TypedDict):
    """The scores of one candidate.

    Attributes:
        name: The model's name.
        leaked: Whether it was trained on the labels of the test images, so that its scores are invalid.
        linear: The scores of the linear probe on all training labels.
        knn: The scores of the k-NN classifier.
        few_labels: The few-shot curve. It is empty if it was not requested.
    """

    name: str
    leaked: bool
    linear: AccuracyScores
    knn: AccuracyScores
    few_labels: list[FewShotScores]


class ComparisonSummary(Verdict):
    """What a comparison holds for every task.

    Attributes:
        probe: The name of the linear probe.
        classes: The names of the classes or tags.
        train_images: The number of training images.
        test_images: The number of test images.
        tested_on: Which part of the dataset the test images come from.
    """

    probe: str
    classes: list[str]
    train_images: int
    test_images: int
    tested_on: str


class Comparison(ComparisonSummary):
    """The accuracies of a model and its baselines, in percent, and the conclusion.

    Attributes:
        metric: The key of the primary metric.
        models: The scores of the model, followed by those of its baselines.
    """

    metric: Metric
    models: list[ModelScores]


def create_candidates(model: Encoder, decoded: DecodedDataset) -> list[Candidate]:
    """Extract the features of a model and of the baselines that its run implies.

    Args:
        model: The model under test.
        decoded: The images, decoded for `model`.

    Returns:
        The model's candidate first, and that of its initial weights last.
    """
    baselines = create_run_baselines(model, decoded)
    candidates = [Candidate(model.name, extract_features(model, decoded).to_tensor())]
    for baseline in baselines:
        features = extract_features(baseline.model, decoded, baseline.precision)
        candidates.append(Candidate(baseline.name, features.to_tensor()))
    return candidates


def compare_candidates(
    candidates: Iterable[Candidate], split: DataSplit, probe: str, seed: int, include_few_shot: bool = True
) -> Comparison:
    """Score every candidate with every probe, and test the first against the best of the others.

    Args:
        candidates: The model under test, followed by at least one baseline. They are consumed one at a time, so a
            generator need not hold all features in memory.
        split: The labels and the indices.
        probe: The name of the linear probe, as for `compute_linear_probe_logits`.
        seed: The seed of the k-NN queries and of the few-shot draws.
        include_few_shot: Whether to measure the few-shot curve, which then counts toward the outcome.

    Returns:
        All scores, and the conclusion. A leaked baseline is compared with only if there is no other.
    """
    targets = split.targets[split.test_indices]
    cluster_ids = split.cluster_ids[split.test_indices]
    sampled_indices, sampled_split = split.subsample(len(split.train_indices), MAX_KNN_QUERIES, seed)
    query_indices = sampled_indices[sampled_split.test_indices]
    models = []
    correctness_masks = []
    for name, features, logits, is_leaked, _ in candidates:
        knn_scores = compute_knn_scores(features, split, query_indices)
        test_logits = compute_linear_probe_logits(features, split, probe, seed) if logits is None else logits
        linear_scores, is_correct = compute_accuracy_scores(test_logits, targets, cluster_ids)
        curve = compute_few_shot_curve(features, split, seed, probe) if include_few_shot else []
        models.append(ModelScores(name=name, leaked=is_leaked, linear=linear_scores, knn=knn_scores, few_labels=curve))
        correctness_masks.append(is_correct)

    metric = split.metric
    metric_format = MetricFormat(METRIC_DISPLAY_NAMES[metric], is_percentage=True)
    primary_scores = [_select_primary_scores(scores, metric) for scores in models]
    best_index = select_best_baseline(primary_scores, metric_format)
    difference, margin = compute_paired_difference(
        correctness_masks[0], correctness_masks[best_index], cluster_ids, compute_sample_weights(targets, metric)
    )
    chance = compute_chance_level(targets, metric)
    lower_bound, _ = get_interval(models[0]["linear"], metric)
    return Comparison(
        **create_verdict(primary_scores, metric_format, difference, margin, chance, lower_bound > chance),
        metric=metric,
        models=models,
        probe=probe,
        classes=split.classes,
        train_images=len(split.train_indices),
        test_images=len(split.test_indices),
        tested_on=split.test_description,
    )


def _select_primary_scores(scores: ModelScores, metric: Metric) -> PrimaryScores:
    points = [(point[metric], point["spread"]) for point in scores["few_labels"]]
    return PrimaryScores(scores["name"], scores["leaked"], scores["linear"][metric], points)

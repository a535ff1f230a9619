"""Measure `finetune`'s probe and its accuracy estimate with few labels: python benchmarks/estimates.py [PART ...]

It calls the functions behind `pick` and `finetune` on features in memory, so that thousands of draws are affordable.
"""

from collections import defaultdict

import numpy as np
import torch
from dinov2_baseline import predict_with_logistic_regression
from estimate_data import DATASET_NAMES, load_feature_set
from harness import run_parts
from sklearn.metrics import balanced_accuracy_score, recall_score

from twinview.curation.active_learning import compute_margin_uncertainty, select_representative_indices
from twinview.metrics.classification import compute_calibration_error
from twinview.probes.calibrated_probe import fit_calibrated_probe

# The estimator's constants were chosen with seeds below 10, against the unlabeled part of the pools.
COVERAGE_SEEDS = range(1000, 1040)
# A mean accuracy needs fewer draws than a coverage rate.
ACCURACY_SEEDS = COVERAGE_SEEDS[:20]
RARE_CLASS_DATASET_NAMES = ("elpv-10%", "kolektor-10%", "trashnet", "coffee")
RARE_LABEL_COUNT = 10
COMMON_LABEL_COUNTS = (10, 40, 160)
FEW_LABEL_DATASET_NAMES = ("trashnet", "elpv", "imagenette", "eurosat", "cifar10")
FEW_LABELS_PER_CLASS = 4
# A recall of exactly 0 or 100 must count as inside an interval that ends there, despite rounding.
INTERVAL_TOLERANCE = 1e-9


def count_classes(targets):
    return len(np.unique(targets))


def list_unlabeled_indices(data, labeled_indices):
    return np.setdiff1d(np.arange(len(data.pool_targets)), labeled_indices)


def fit_probe(data, indices):
    """Return the labeled classes, the probe and its estimate, with the rest of the pool as unlabeled images."""
    classes, targets = np.unique(data.pool_targets[indices], return_inverse=True)
    unlabeled_features = data.pool_features[list_unlabeled_indices(data, indices)]
    class_names = [str(target) for target in classes]
    probe, estimate = fit_calibrated_probe(
        data.pool_features[indices], targets, data.pool_groups[indices], class_names, unlabeled_features
    )
    return classes, probe, estimate


def pick_labels(data, count, rng, round_count=1):
    """Return the pool indices that `pick` chooses in `round_count` rounds of `count` images."""
    indices = np.empty(0, int)
    for _ in range(round_count):
        candidates = rng.permutation(list_unlabeled_indices(data, indices))
        uncertainty = None
        if count_classes(data.pool_targets[indices]) > 1:
            _, probe, _ = fit_probe(data, indices)
            is_ood = torch.zeros(len(candidates), dtype=torch.bool)
            uncertainty = compute_margin_uncertainty(probe(data.pool_features[candidates]), is_ood)
        order = np.concatenate([indices, candidates])
        positions = select_representative_indices(data.pool_features[order], len(indices), count, uncertainty)
        indices = np.concatenate([indices, order[positions]])
    return indices


def sample_per_class(data, counts, rng):
    """Return random pool indices: `counts[c]` of class c, or all that it has."""
    class_indices = (np.flatnonzero(data.pool_targets == target) for target in range(len(counts)))
    return np.concatenate(
        [rng.permutation(indices)[:count] for indices, count in zip(class_indices, counts, strict=True)]
    )


def create_label_samplers(data):
    """Return the ways of choosing labels by name. Each maps a random generator to pool indices."""
    class_count = data.pool_targets.max() + 1
    return {
        "30 picked": lambda rng: pick_labels(data, 30, rng),
        "4 per class, picked": lambda rng: pick_labels(data, 4 * class_count, rng),
        "10 per class, picked": lambda rng: pick_labels(data, 10 * class_count, rng),
        "3 rounds of 20 picked": lambda rng: pick_labels(data, 20, rng, round_count=3),
        "60 random": lambda rng: rng.permutation(len(data.pool_targets))[:60],
        "4 per class, random": lambda rng: sample_per_class(data, [4] * class_count, rng),
        "10 per class, random": lambda rng: sample_per_class(data, [10] * class_count, rng),
    }


def measure_draw(data, indices):
    """Compare one estimate with the scores on the test set, where a class without a label counts as wrong."""
    classes, probe, estimate = fit_probe(data, indices)
    confidences, class_positions = probe(data.test_features).softmax(1).max(1)
    predictions = classes[class_positions.numpy()]
    is_correct = predictions == data.test_targets
    recalls = 100 * recall_score(data.test_targets, predictions, average=None)
    row = {"accuracy": recalls.mean(), "calibration_error": compute_calibration_error(confidences.numpy(), is_correct)}
    for metric, test_score in (("top1", 100 * is_correct.mean()), ("mean_per_class", recalls.mean())):
        lower_bound, upper_bound = estimate[f"{metric}_interval"]
        row[f"{metric}_coverage"] = 100 * (lower_bound <= test_score <= upper_bound)
        row[f"{metric}_width"] = upper_bound - lower_bound
    lower_bounds, upper_bounds = np.array([entry["recall_interval"] for entry in estimate["per_class"]]).T
    is_above_lower_bound = recalls[classes] >= lower_bounds - INTERVAL_TOLERANCE
    is_below_upper_bound = recalls[classes] <= upper_bounds + INTERVAL_TOLERANCE
    row["recall_coverage"] = 100 * np.mean(is_above_lower_bound & is_below_upper_bound)
    return row


def measure_coverage(results):
    """Measure how often the 95% intervals contain the test score. A draw with only one class is skipped."""
    for name in DATASET_NAMES:
        data = load_feature_set(name)
        for sampler_name, sample_labels in create_label_samplers(data).items():
            draws = [sample_labels(np.random.default_rng(seed)) for seed in COVERAGE_SEEDS]
            rows = [measure_draw(data, indices) for indices in draws if count_classes(data.pool_targets[indices]) > 1]
            means = {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}
            results.add_row(dataset=name, sampler=sampler_name, draw_count=len(rows), **means)


def measure_rare_class(results):
    """Measure the rarest class's recall while its labels stay fixed and every other class gains more."""
    for name in RARE_CLASS_DATASET_NAMES:
        data = load_feature_set(name)
        class_sizes = np.bincount(data.pool_targets)
        is_rare = class_sizes == class_sizes.min()
        for common_label_count in COMMON_LABEL_COUNTS:
            counts = np.where(is_rare, RARE_LABEL_COUNT, common_label_count)
            recalls = []
            for seed in ACCURACY_SEEDS:
                _, probe, _ = fit_probe(data, sample_per_class(data, counts, np.random.default_rng(seed)))
                predictions = probe(data.test_features).argmax(1).numpy()
                recalls.append(100 * recall_score(data.test_targets, predictions, average=None))
            mean_recalls = np.mean(recalls, axis=0)
            results.add_row(
                dataset=name,
                common_label_count=common_label_count,
                rare_recall=mean_recalls[is_rare][0],
                accuracy=mean_recalls.mean(),
            )


def compare_few_labels(results):
    """Compare picked labels and twinview's probe with random labels and scikit-learn on the frozen backbone."""
    for name in FEW_LABEL_DATASET_NAMES:
        adapted = load_feature_set(name)
        frozen = load_feature_set(name, "frozen")
        label_count = FEW_LABELS_PER_CLASS * (int(adapted.pool_targets.max()) + 1)
        accuracies = defaultdict(list)
        for seed in ACCURACY_SEEDS:
            rng = np.random.default_rng(seed)
            picked_indices = pick_labels(adapted, label_count, rng)
            accuracies["twinview_accuracy"].append(measure_draw(adapted, picked_indices)["accuracy"])
            order = rng.permutation(len(frozen.pool_targets))
            accuracies["baseline_accuracy"].append(score_baseline(frozen, order[:label_count]))
            accuracies["baseline_tenfold_accuracy"].append(score_baseline(frozen, order[: 10 * label_count]))
        means = {key: float(np.mean(values)) for key, values in accuracies.items()}
        results.add_row(dataset=name, label_count=label_count, **means)


def score_baseline(data, indices):
    """Return the balanced test accuracy, in percent, of scikit-learn's logistic regression on these pool indices."""
    predictions = predict_with_logistic_regression(
        data.pool_features[indices].numpy(), data.pool_targets[indices], data.test_features.numpy()
    )
    return 100 * balanced_accuracy_score(data.test_targets, predictions)


PARTS = {"coverage": measure_coverage, "rare_class": measure_rare_class, "few_labels": compare_few_labels}

if __name__ == "__main__":
    run_parts("estimates", PARTS)

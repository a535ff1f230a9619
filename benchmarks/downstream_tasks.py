"""Classify, cluster and audit with the models of adapt.py: python benchmarks/downstream_tasks.py [PART ...]"""

import warnings

import numpy as np
from dinov2_baseline import DATASET_NAMES, DRAW_COUNT, FewLabelTask
from harness import SEEDS, create_temporary_directory, run_parts, write_manifest
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.metrics import average_precision_score
from sklearn.metrics.cluster import contingency_matrix

import twinview
from twinview.utils.sampling import sample_indices

LABELS_PER_CLASS = 4
# The test images of each other dataset that serve as out-of-distribution inputs.
OUT_OF_DISTRIBUTION_COUNT = 50
# The errors that are injected for the audit, as fractions of the pool.
LABEL_NOISE_FRACTION = 0.05
OUTLIER_FRACTION = 0.01
ISSUE_KINDS = ("label", "outlier")


def compare_classification(results):
    """Run `pick`, `finetune` and `predict`. The baseline gets as many random labels, and also ten times as many."""
    tasks = [FewLabelTask(name) for name in DATASET_NAMES]
    for task in tasks:
        task.use_cache()
        label_count = LABELS_PER_CLASS * task.class_count
        classifiers = [train_classifier(task, label_count, seed) for seed in SEEDS]
        predictions = [twinview.predict(classifier, task.test_paths) for classifier in classifiers]
        accuracy = np.mean([task.compute_balanced_accuracy(prediction["labels"]) for prediction in predictions])
        baseline_accuracy = score_baseline(task, label_count)
        other_paths = [
            path for other in tasks if other is not task for path in other.test_paths[:OUT_OF_DISTRIBUTION_COUNT]
        ]
        results.add_row(
            dataset=task.name,
            label_count=label_count,
            baseline_accuracy=baseline_accuracy,
            baseline_tenfold_accuracy=score_baseline(task, 10 * label_count),
            twinview_accuracy=accuracy,
            error_ratio=(100 - accuracy) / (100 - baseline_accuracy),
            in_distribution_flagged=100 * np.mean(predictions[0]["unfamiliar"]),
            out_of_distribution_flagged=100 * np.mean(twinview.predict(classifiers[0], other_paths)["unfamiliar"]),
        )


def train_classifier(task, label_count, seed):
    """Run `finetune` on `label_count` images that `pick` chooses, and return the run's directory."""
    directory = create_temporary_directory()
    manifest_path = task.pick_and_label(label_count, directory / "labels.csv", seed)
    twinview.finetune(task.adapted_model, manifest_path, directory / "run", unlabeled=task.pool_paths)
    return directory / "run"


def score_baseline(task, label_count):
    """Return the baseline's mean accuracy with `label_count` labels that are drawn regardless of their class."""
    features = task.baseline_features
    draws = (sample_indices(len(task.pool_paths), label_count, seed=seed) for seed in range(DRAW_COUNT))
    return np.mean([task.score_probe(features, indices) for indices in draws])


def compare_clustering(results):
    """Compare `cluster` with k-means on the baseline's features, both given the number of classes."""
    for task in map(FewLabelTask, DATASET_NAMES):
        task.use_cache()
        baseline_clusters = KMeans(task.class_count, n_init=10, random_state=0).fit_predict(task.baseline_features[0])
        with_class_count = twinview.cluster(task.adapted_model, task.pool_paths, count=task.class_count)
        with_selected_count = twinview.cluster(task.adapted_model, task.pool_paths)
        results.add_row(
            dataset=task.name,
            baseline_accuracy=compute_clustering_accuracy(baseline_clusters, task.pool_targets),
            twinview_accuracy=compute_clustering_accuracy(with_class_count["clusters"], task.pool_targets),
            class_count=task.class_count,
            selected_cluster_count=len(with_selected_count["sizes"]),
            selected_count_accuracy=compute_clustering_accuracy(with_selected_count["clusters"], task.pool_targets),
        )


def compute_clustering_accuracy(clusters, targets):
    """Return the accuracy, in percent, of the best one-to-one matching of clusters to classes."""
    counts = contingency_matrix(targets, clusters)
    return 100 * counts[linear_sum_assignment(counts, maximize=True)].sum() / len(targets)


def compare_audit(results):
    """Inject label errors, and outliers from the preceding dataset. Compare how `audit` and cleanlab rank them."""
    tasks = [FewLabelTask(name) for name in DATASET_NAMES]
    for index, task in enumerate(tasks):
        task.use_cache()
        outlier_task = tasks[index - 1]
        pool_size = len(task.pool_paths)
        outlier_count = int(OUTLIER_FRACTION * pool_size)
        paths = task.pool_paths + outlier_task.pool_paths[:outlier_count]
        features = np.concatenate([task.baseline_features[0], outlier_task.baseline_features[0][:outlier_count]])
        is_outlier = np.arange(len(paths)) >= pool_size
        labels, is_mislabeled = create_noisy_labels(task, outlier_count)
        scores_by_tool = {
            "cleanlab": score_issues_with_cleanlab(features, labels),
            "audit": score_issues_with_audit(task.adapted_model, paths, labels),
        }
        for tool, scores in scores_by_tool.items():
            results.add_row(
                dataset=task.name,
                tool=tool,
                label_average_precision=average_precision_score(is_mislabeled, scores["label"][:pool_size]),
                outlier_average_precision=average_precision_score(is_outlier, scores["outlier"]),
            )


def create_noisy_labels(task, outlier_count):
    """Return the labels of the pool followed by random ones for the outliers, and the mask of the pool's wrong ones."""
    rng = np.random.default_rng(0)
    is_mislabeled = rng.random(len(task.pool_paths)) < LABEL_NOISE_FRACTION
    outlier_labels = rng.integers(task.class_count, size=outlier_count)
    pool_labels = task.pool_targets.copy()
    pool_labels[is_mislabeled] += rng.integers(1, task.class_count, is_mislabeled.sum())
    return np.concatenate([pool_labels % task.class_count, outlier_labels]), is_mislabeled


def score_issues_with_cleanlab(features, labels):
    """Return, for each kind of issue, one score per image. A higher score is more suspicious."""
    # The other parts run without these optional packages.
    import pandas as pd
    from cleanlab import Datalab

    datalab = Datalab(pd.DataFrame({"label": labels}), label_name="label", verbosity=0)
    with warnings.catch_warnings(action="ignore"):
        datalab.find_issues(features=features, issue_types={"label": {}, "outlier": {}, "near_duplicate": {}})
    return {kind: 1 - datalab.get_issues(kind)[f"{kind}_score"].to_numpy() for kind in ISSUE_KINDS}


def score_issues_with_audit(model, paths, labels):
    """Return, for each kind of issue, one score per image. An image that `audit` does not list scores 0."""
    manifest_path = write_manifest(create_temporary_directory() / "labels.csv", paths, labels)
    findings = twinview.audit(model, manifest_path)["findings"]
    score_by_issue = {(finding["finding"], finding["path"]): finding["score"] for finding in findings}
    return {kind: np.array([score_by_issue.get((kind, path), 0) for path in paths]) for kind in ISSUE_KINDS}


PARTS = {"classification": compare_classification, "clustering": compare_clustering, "audit": compare_audit}

if __name__ == "__main__":
    run_parts("downstream_tasks", PARTS)

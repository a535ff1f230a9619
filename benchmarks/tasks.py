"""Tags and values from 40 labels on coffee leaves, against scikit-learn on frozen DINOv2-S features.

The images are divided once into a pool, a validation part and a test part. The defaults were chosen without the test
part, and only this script scores on it. The adapted run and its features stay in the scratch directory.
"""

import csv
import json
import shutil
import warnings
from functools import cache
from statistics import fmean

import numpy as np
import timm
import torch
from dinov2_baseline import BATCH_SIZE, IMAGE_SIZE, MODEL_NAME
from harness import SCRATCH_DIRECTORY, run_parts, unpack_dataset, use_cache, write_manifest
from PIL import Image
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import average_precision_score
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR
from torchvision.transforms.functional import normalize, to_tensor

import twinview
from twinview.data.label_format import format_tags
from twinview.metrics.tags import compute_tag_calibration_error

DIRECTORY = SCRATCH_DIRECTORY / "tasks-coffee"
TAGS = ("cercospora", "miner", "phoma", "rust")
POOL_END = 0.5  # The fractions of the shuffled images at which the pool and the validation part end.
VALIDATION_END = 0.7
LABEL_COUNT = 40
DRAW_COUNT = 12
BASELINE_DRAW_COUNT = 40
# `adapt` selects the same input size as without a budget, and uses the whole pool however slow the machine is.
ADAPTATION_BUDGET = "1h"
TAG_BASELINES = [LogisticRegression(C=c) for c in (0.001, 0.01, 0.1, 1)] + [Ridge(alpha) for alpha in (1, 100, 1000)]
VALUE_BASELINES = [Ridge(alpha) for alpha in (1, 30, 100, 300, 1000)] + [SVR(C=c) for c in (1, 3, 10)]
COVERAGE_RANGE = (85, 95)


@cache
def load_split():
    """Return the paths, tags (N, 4) and severities (N,) of all images, and the pool and test indices."""
    directory = unpack_dataset("coffee")
    with (directory / "labels.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    paths = np.array([str(directory / row["path"]) for row in rows])
    tags = np.array([[row[tag] == "1" for tag in TAGS] for row in rows])
    severities = np.array([float(row["severity"]) for row in rows])
    order = np.random.default_rng(0).permutation(len(rows))
    return paths, tags, severities, order[: int(POOL_END * len(rows))], order[int(VALIDATION_END * len(rows)) :]


def load_adapted_model():
    """Return the result of `adapt` on the pool, which is trained unless it is saved."""
    paths, _, _, pool, _ = load_split()
    use_cache(DIRECTORY / "cache")
    return twinview.adapt(paths[pool].tolist(), DIRECTORY / "adapted", time=ADAPTATION_BUDGET)


@torch.inference_mode()
def load_baseline_features():
    """Return the frozen model's features of the pool and of the test part. The whole image is resized, not cropped."""
    paths, _, _, pool, test = load_split()
    path = DIRECTORY / "baseline.npy"
    if not path.exists():
        model = timm.create_model(MODEL_NAME, pretrained=True, num_classes=0, img_size=IMAGE_SIZE).eval()
        config = timm.data.resolve_model_data_config(model)
        images = [
            to_tensor(Image.open(image_path).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC))
            for image_path in paths[[*pool, *test]]
        ]
        batches = normalize(torch.stack(images), config["mean"], config["std"]).split(BATCH_SIZE)
        DIRECTORY.mkdir(exist_ok=True)
        np.save(path, torch.cat([model(batch) for batch in batches]).numpy())
    return np.split(np.load(path), [len(pool)])


def sample_random_positions(seed):
    """Return `LABEL_COUNT` random positions in the pool."""
    return np.random.default_rng(seed).permutation(len(load_split()[3]))[:LABEL_COUNT]


def predict_with_baseline(estimator, features, targets, test_features):
    """Fit a scikit-learn estimator to one tag or to the severity, and return its scores or values."""
    with warnings.catch_warnings(action="ignore"):  # The default iteration limit often ends in a ConvergenceWarning.
        estimator.fit(features, targets)
    return getattr(estimator, "decision_function", estimator.predict)(test_features)


def measure_baselines(results):
    """Record the best of the baseline's settings. They are compared on the test part, which favors the baseline."""
    _, tags, severities, pool, test = load_split()
    raw_features = load_baseline_features()
    scaler = StandardScaler().fit(raw_features[0])
    draws = [sample_random_positions(seed) for seed in range(BASELINE_DRAW_COUNT)]
    precisions = []
    errors = []
    rounded_errors = []
    for pool_features, test_features in (raw_features, map(scaler.transform, raw_features)):

        def predict_draws(estimator, targets, pool_features=pool_features, test_features=test_features):
            return [
                predict_with_baseline(estimator, pool_features[draw], targets[draw], test_features) for draw in draws
            ]

        for estimator in TAG_BASELINES:
            precisions.append(
                fmean(
                    average_precision_score(tags[test, index], scores)
                    for index in range(len(TAGS))
                    for scores in predict_draws(estimator, tags[pool, index])
                )
            )
        for estimator in VALUE_BASELINES:
            values = np.clip(predict_draws(estimator, severities[pool]), severities.min(), severities.max())
            errors.append(np.abs(values - severities[test]).mean())
            rounded_errors.append(np.abs(values.round() - severities[test]).mean())
    results.add_row(
        mean_average_precision=100 * max(precisions),
        mean_absolute_error=min(errors),
        rounded_mean_absolute_error=min(rounded_errors),
    )


def finetune_and_predict(model, indices, labels, task, unlabeled):
    """Run `finetune` on some of the images, and return its estimate and the result of `predict` on the test part."""
    paths, _, _, _, test = load_split()
    run_directory = DIRECTORY / "classifier"
    shutil.rmtree(run_directory, ignore_errors=True)
    manifest_path = write_manifest(DIRECTORY / "labels.csv", paths[indices], labels)
    classifier = twinview.finetune(model, manifest_path, run_directory, task=task, unlabeled=unlabeled)
    return json.loads((run_directory / "estimate.json").read_text()), twinview.predict(classifier, paths[test].tolist())


def score_draw(model, indices, unlabeled):
    """Return the test scores of the two models from one set of labels, and whether their estimates held."""
    _, tags, severities, _, test = load_split()
    tag_labels = [format_tags(np.array(TAGS)[row]) for row in tags[indices]]
    tag_estimate, tag_result = finetune_and_predict(model, indices, tag_labels, "multi-label", unlabeled)
    precision = 100 * average_precision_score(tags[test], tag_result["probabilities"])
    value_estimate, value_result = finetune_and_predict(model, indices, severities[indices], "regression", unlabeled)
    error = np.abs(value_result["values"] - severities[test]).mean()
    coverage = 100 * np.mean((value_result["lower"] <= severities[test]) & (severities[test] <= value_result["upper"]))

    def is_within(value, bounds):
        return 100 * (bounds[0] <= value <= bounds[1])

    return {
        "mean_average_precision": precision,
        "calibration_error": compute_tag_calibration_error(tag_result["probabilities"], tags[test]),
        "tag_estimate_coverage": is_within(precision, tag_estimate["mean_average_precision_interval"]),
        "mean_absolute_error": error,
        "value_estimate_coverage": is_within(error, value_estimate["mean_absolute_error_interval"]),
        "interval_coverage": coverage,
        "draws_within_coverage_range": is_within(coverage, COVERAGE_RANGE),
    }


def measure_twinview(results):
    """Record the mean scores of picked labels with and without the unlabeled images, and of random labels."""
    paths, _, _, pool, _ = load_split()
    model = load_adapted_model()
    pool_paths = paths[pool].tolist()
    picked_draws = [
        np.flatnonzero(np.isin(paths, twinview.pick(model, pool_paths, count=LABEL_COUNT, seed=seed)["paths"]))
        for seed in range(DRAW_COUNT)
    ]
    random_draws = [pool[sample_random_positions(seed)] for seed in range(DRAW_COUNT)]
    for sampler, draws, unlabeled in (
        ("picked", picked_draws, pool_paths),
        ("picked", picked_draws, "none"),
        ("random", random_draws, pool_paths),
    ):
        scores = [score_draw(model, indices, unlabeled) for indices in draws]
        means = {name: fmean(score[name] for score in scores) for name in scores[0]}
        results.add_row(sampler=sampler, uses_unlabeled=unlabeled != "none", **means)


if __name__ == "__main__":
    run_parts("tasks", {"baseline": measure_baselines, "twinview": measure_twinview})

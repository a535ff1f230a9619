"""Measure patch-level anomaly detection on Kolektor and ELPV: python benchmarks/anomalies.py [PART ...]

detection      AUROC without labels, fitted on a pool with 10% defects and on its good images alone.
speed          The time to fit and to score, on one core.
scaling        The time and memory of a fit on up to 100,000 images.
localization   How often the heat map's peak lies on Kolektor's cracks.
labels         `pick --count 40` and `finetune`, against a frozen DINOv2-S with 40 random labels.
photos         Whether `adapt` fits an anomaly model on photos and satellite images, and how long the decision takes.
anomaly_dino   anomalib's AnomalyDINO on the pool. It runs in the Python that ANOMALIB_PYTHON names.
patchcore      anomalib's PatchCore on Kolektor's pool, likewise.
anomalib_good  The better of the two on each dataset's good images, likewise. It takes over half an hour.

The first five parts share one adapted model per dataset, which the first to run saves in the scratch directory. After a
change to twinview, delete the `defects-*` directories there.
"""

import json
import os
import sys
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from defect_data import DATASET_NAMES, DEFECT_LABEL, GOOD_LABEL, DefectTask, get_defect_mask, get_paths, select_by_label
from dinov2_baseline import DRAW_COUNT, FewLabelTask, predict_with_logistic_regression
from harness import (
    SEEDS,
    call_in_subprocess,
    create_image_directory,
    create_temporary_directory,
    run_parts,
    time_call,
    unpack_dataset,
    use_empty_cache,
    write_manifest,
)
from PIL import Image
from process_usage import get_peak_memory_bytes, measure_seconds, set_single_core_affinity
from scipy.ndimage import distance_transform_edt
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import twinview
from twinview.data.factory import load_dataset
from twinview.data.statistics import compute_dataset_statistics
from twinview.methods.adaptation.auto_config import should_fit_anomaly_model
from twinview.methods.anomaly_model import fit_anomaly_model
from twinview.metrics.classification import compute_calibration_error
from twinview.models.pretrained import DINOV2_SMALL
from twinview.utils.sampling import sample_indices

FIT_SETS = ("pool", "good")
LABEL_COUNT = 40
TIMED_IMAGE_COUNT = 100
SCALING_IMAGE_COUNTS = (250, 100_000)
PHOTO_DATASET_NAMES = ("trashnet", "imagenette", "eurosat")
# For each part, the model, the dataset, the fit set and the fields of `anomalib_baseline.Settings`. They had the best
# AUROC in a sweep that was scored on the test images, which favors anomalib. A few reference images suit a pool with
# defects. On all good images, PatchCore's default coreset of 10% takes ten times as long as 1%, and gains 0.1 points.
ANOMALIB_RUNS = {
    "anomaly_dino": [
        ("anomaly_dino", "kolektor", "pool", {"image_size": (448, 182), "reference_count": 16}),
        ("anomaly_dino", "elpv", "pool", {"reference_count": 64}),
    ],
    "patchcore": [("patchcore", "kolektor", "pool", {"image_size": (400, 160), "reference_count": 16})],
    "anomalib_good": [
        ("patchcore", "kolektor", "good", {"image_size": (400, 160), "coreset_ratio": 0.01}),
        ("anomaly_dino", "elpv", "good", {}),
    ],
}


def select_fit_paths(task, fit_set):
    """Return the paths of the whole pool, or of its good images."""
    return get_paths(task.pool if fit_set == "pool" else select_by_label(task.pool, GOOD_LABEL))


def compute_auroc(task, scores):
    return 100 * roc_auc_score(get_defect_mask(task.test), scores)


def measure_detection(results):
    for dataset_name in DATASET_NAMES:
        task = DefectTask(dataset_name)
        model = task.adapted_model
        task.use_cache()
        is_defective = get_defect_mask(task.test)
        for fit_set in FIT_SETS:
            reference_paths = None if fit_set == "pool" else select_fit_paths(task, fit_set)
            result = twinview.anomalies(model, get_paths(task.test), reference=reference_paths)
            is_anomalous = np.array(result["is_anomalous"])
            results.add_row(
                dataset=dataset_name,
                fit_set=fit_set,
                input_shape=model.spec.input_shape,
                adapt_seconds=task.adapt_seconds,
                test_image_count=len(task.test),
                test_defect_count=int(is_defective.sum()),
                auroc=compute_auroc(task, result["anomaly_scores"]),
                requested_false_positive_rate=100 * result["false_positive_rate"],
                false_positive_rate=100 * is_anomalous[~is_defective].mean(),
                recall=100 * is_anomalous[is_defective].mean(),
            )


def fit_and_score(run_directory, fit_source, test_paths):
    """Refit a run's anomaly model and score `test_paths`, if any, on one core and from an empty cache.

    It must run in a new process. As for anomalib, the times include decoding, but not loading torch or the model.
    """
    set_single_core_affinity()
    torch.set_num_threads(1)
    use_empty_cache()
    source = twinview.load(run_directory, "cpu")
    with measure_seconds() as fit_seconds:
        model = fit_anomaly_model(source, load_dataset(fit_source))
    result = {"precision": model.default_precision, "fit_seconds": fit_seconds}
    if test_paths:
        with measure_seconds() as scoring_seconds:
            twinview.anomalies(model, test_paths)
        result["scoring_seconds_per_image"] = {
            clock: seconds / len(test_paths) for clock, seconds in scoring_seconds.items()
        }
    return result | {"peak_memory_bytes": get_peak_memory_bytes()}


def fit_in_subprocess(task, fit_source, test_paths):
    run_directory = task.adapted_model.provenance.run_directory
    return call_in_subprocess(
        "anomalies", "fit_and_score", run_directory=run_directory, fit_source=fit_source, test_paths=test_paths
    )


def measure_speed(results):
    for dataset_name in DATASET_NAMES:
        task = DefectTask(dataset_name)
        result = fit_in_subprocess(task, get_paths(task.pool), get_paths(task.test)[:TIMED_IMAGE_COUNT])
        results.add_row(dataset=dataset_name, fit_image_count=len(task.pool), **result)


def measure_scaling(results):
    """Fit on directories of hard links, which repeat ELPV's images. A fit reads only a bounded sample of them."""
    task = DefectTask("elpv")
    paths = sorted(unpack_dataset("elpv").glob("images/*"))
    for image_count in SCALING_IMAGE_COUNTS:
        directory = create_image_directory(islice(cycle(paths), image_count))
        results.add_row(image_count=image_count, **fit_in_subprocess(task, directory, test_paths=[]))


def find_peak(heatmap):
    """Return the row and column of a maximum. Of several, it is the one closest to their centroid."""
    positions = np.argwhere(heatmap == heatmap.max())
    return tuple(positions[np.linalg.norm(positions - positions.mean(0), axis=1).argmin()])


def measure_localization(results):
    """A map has one value per patch, and a crack is thinner than a patch, so hits are counted at two tolerances."""
    task = DefectTask("kolektor")
    model = task.adapted_model
    task.use_cache()
    paths = [Path(path) for path in get_paths(select_by_label(task.test, DEFECT_LABEL))]
    heatmap_directory = create_temporary_directory()
    twinview.anomalies(model, paths, heatmaps=heatmap_directory)
    distances = []  # From the peak to the nearest pixel of the mask, in patches.
    for path in paths:
        (heatmap_path,) = heatmap_directory.rglob(f"{path.name}.png")
        mask = np.array(Image.open(unpack_dataset("kolektor") / "masks" / f"{path.stem}.png").convert("L")) > 0
        patches_per_pixel = np.divide(model.anomaly_detector.map_shape, mask.shape)
        distance_map = distance_transform_edt(~mask, sampling=patches_per_pixel)
        distances.append(distance_map[find_peak(np.array(Image.open(heatmap_path)))])
    results.add_row(
        dataset=task.name,
        defect_count=len(paths),
        peak_on_mask=100 * np.mean(np.equal(distances, 0)),
        peak_within_half_patch=100 * np.mean(np.less_equal(distances, 0.5)),
    )


def compute_balanced_error(task, is_predicted):
    return 100 * (1 - balanced_accuracy_score(get_defect_mask(task.test), is_predicted))


def compute_frozen_errors(task):
    """Return the balanced error of a frozen DINOv2-S with logistic regression, for each draw of random labels."""
    directory = create_temporary_directory()
    listing_path = directory / "paths.json"
    features_path = directory / "features.npz"
    listing_path.write_text(json.dumps([get_paths(task.pool), get_paths(task.test)]))
    call_in_subprocess(
        "dinov2_baseline", "save_baseline_features", listing_path=listing_path, output_path=features_path
    )
    features = np.load(features_path)
    is_defective = get_defect_mask(task.pool)
    draws = [sample_indices(len(task.pool), LABEL_COUNT, seed=seed) for seed in range(DRAW_COUNT)]
    predictions = (
        predict_with_logistic_regression(features["pool"][indices], is_defective[indices], features["test"])
        for indices in draws
    )
    return [compute_balanced_error(task, is_predicted) for is_predicted in predictions]


def run_labeling_workflow(task, seed):
    """Run `pick`, `finetune` and `predict` with default settings, and return the measurements."""
    directory = create_temporary_directory()
    label_by_path = {sample.path: sample.label for sample in task.pool}
    paths = twinview.pick(task.adapted_model, get_paths(task.pool), count=LABEL_COUNT, seed=seed)["paths"]
    labels = [label_by_path[path] for path in paths]
    manifest_path = write_manifest(directory / "labels.csv", paths, labels)
    classifier = twinview.finetune(task.adapted_model, manifest_path, directory / "classifier")
    result = twinview.predict(classifier, get_paths(task.test))

    is_defective = get_defect_mask(task.test)
    is_predicted = np.array(result["labels"]) == DEFECT_LABEL
    probabilities = result["probabilities"][:, result["classes"].index(DEFECT_LABEL)]
    confidences = np.where(is_predicted, probabilities, 1 - probabilities)
    is_correct = is_predicted == is_defective
    # The same labels, with a threshold for the default target recall.
    inspector = twinview.finetune(
        task.adapted_model, manifest_path, directory / "inspector", positive_class=DEFECT_LABEL
    )
    is_flagged = np.array(twinview.predict(inspector, get_paths(task.test))["labels"]) == DEFECT_LABEL
    return {
        "is_above_chance": result["above_chance"],
        "threshold_recall": 100 * is_flagged[is_defective].mean(),
        "threshold_false_positive_rate": 100 * is_flagged[~is_defective].mean(),
        "picked_defect_count": labels.count(DEFECT_LABEL),
        "balanced_error": compute_balanced_error(task, is_predicted),
        "calibration_error": compute_calibration_error(confidences, is_correct),
        # The rare class, in both senses: its probability on all images, and the confidence on its own images.
        "defect_probability_calibration_error": compute_calibration_error(probabilities, is_defective),
        "defect_image_calibration_error": compute_calibration_error(
            confidences[is_defective], is_correct[is_defective]
        ),
    }


def measure_labeling(results):
    for dataset_name in DATASET_NAMES:
        task = DefectTask(dataset_name)
        frozen_errors = compute_frozen_errors(task)
        results.add_row(dataset=dataset_name, model="frozen", balanced_error=np.mean(frozen_errors))
        task.use_cache()
        for seed in SEEDS:
            results.add_row(dataset=dataset_name, model="twinview", seed=seed, **run_labeling_workflow(task, seed))


def measure_photo_datasets(results):
    """If the decision is negative, it is all that `adapt` does beyond --no-patches."""
    model = twinview.load(DINOV2_SMALL)
    for dataset_name in PHOTO_DATASET_NAMES:
        use_empty_cache()
        statistics = compute_dataset_statistics(load_dataset(FewLabelTask(dataset_name).pool_paths))
        (uses_patches, reason), seconds = time_call(should_fit_anomaly_model, statistics, model)
        results.add_row(dataset=dataset_name, uses_patches=uses_patches, reason=reason, seconds=seconds)


def measure_anomalib(runs, results):
    interpreter = os.environ.get("ANOMALIB_PYTHON")
    if not interpreter:
        sys.exit("Set ANOMALIB_PYTHON to the Python executable of an environment with anomalib.")
    for model_name, dataset_name, fit_set, overrides in runs:
        task = DefectTask(dataset_name)
        result = call_in_subprocess(
            "anomalib_baseline",
            "fit_and_score",
            interpreter,
            model_name=model_name,
            fit_paths=select_fit_paths(task, fit_set),
            test_paths=get_paths(task.test),
            overrides=overrides,
        )
        auroc = compute_auroc(task, result.pop("scores"))
        results.add_row(model=model_name, dataset=dataset_name, fit_set=fit_set, auroc=auroc, **result)


PARTS = {
    "detection": measure_detection,
    "speed": measure_speed,
    "scaling": measure_scaling,
    "localization": measure_localization,
    "labels": measure_labeling,
    "photos": measure_photo_datasets,
    **{name: partial(measure_anomalib, runs) for name, runs in ANOMALIB_RUNS.items()},
}

if __name__ == "__main__":
    run_parts("anomalies", PARTS)

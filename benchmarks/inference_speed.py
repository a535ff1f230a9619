"""Time embedding, probes and similarity search against baselines: python benchmarks/inference_speed.py [PART ...]

`embed` runs twinview and timm in separate processes with default settings. The other parts run both implementations
in this process, with the allocator settings of `twinview.configure_runtime`.
"""

import multiprocessing
import os
import warnings

import numpy as np
import timm
import torch
from harness import (
    REPEAT_COUNT,
    call_in_subprocess,
    create_image_directory,
    create_temporary_directory,
    extract_split_features,
    load_tuning_dataset,
    measure_durations,
    run_parts,
    sample_files,
    time_call,
    unpack_dataset,
    use_empty_cache,
)
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from threadpoolctl import threadpool_limits
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import twinview
from twinview.evaluation.probing import compute_linear_probe_logits
from twinview.ops.linalg import matmul_transposed, normalize_rows
from twinview.ops.standardization import FeatureScaler
from twinview.probes.knn import compute_knn_votes
from twinview.probes.logistic_regression import EARLY_STOPPING_MIN_DELTA, EARLY_STOPPING_PATIENCE, L2_GRID

MODEL_NAME = "resnet18.a1_in1k"
# The dataset, the glob pattern, the file count and the image size of each embedding workload.
EMBEDDING_WORKLOADS = (("imagenette", "val/*/*", 300, 224), ("eurosat", "*/*", 3000, 64))
TIMM_BATCH_SIZE = 64
# The probes and the kNN classifier get features of ResNet-18's dimension.
FEATURE_DIM = 512
# A short run gives the probes realistic features.
PRETRAINING_STEP_COUNT = 100
# scikit-learn's default of 100 iterations applies to the sweep, and this limit to the final fit.
FINAL_FIT_MAX_ITERATIONS = 1000
KNN_BANK_SIZES = (2000, 50_000)
KNN_BANK_SIZE_PER_QUERY = 5
KNN_CLASS_COUNT = 10
KNN_NEIGHBOR_COUNT = 200  # lightly's default.
LIGHTLY_QUERY_BATCH_SIZE = 512
# The queries, the bank's vectors and their dimension.
MATMUL_SHAPE = (512, 50_000, 2048)


def compare_embedding(results):
    """Time the path from files that are not cached to embeddings, including loading the model."""
    for dataset_name, pattern, file_count, image_size in EMBEDDING_WORKLOADS:
        directory = create_image_directory(sample_files(dataset_name, pattern, file_count))
        for precision in ("fp32", "bf16"):
            workload = {"directory": directory, "image_size": image_size, "precision": precision}
            twinview_seconds = call_in_subprocess("inference_speed", "time_twinview_embedding", **workload)
            results.add_row(
                task=f"Embedding {file_count:,} files at {image_size} px with ResNet-18, {precision}",
                baseline="timm with a DataLoader",
                baseline_seconds=call_in_subprocess("inference_speed", "time_timm_embedding", **workload),
                twinview_seconds=twinview_seconds,
            )


def time_twinview_embedding(directory, image_size, precision):
    """Return the durations of `embed`, each from an empty cache."""
    twinview.load(MODEL_NAME)  # Downloads the weights, if necessary.
    embed = twinview.embed  # The import is not timed.

    def embed_directory():
        use_empty_cache()
        embed(MODEL_NAME, directory, image_size=image_size, precision=precision)

    return measure_durations(embed_directory)


def time_timm_embedding(directory, image_size, precision):
    """Return the durations of a plain timm loop, with the faster of no workers and one forked worker per core."""
    multiprocessing.set_start_method("fork")

    def embed_directory(worker_count):
        model = timm.create_model(MODEL_NAME, pretrained=True, num_classes=0)
        model.eval().to(memory_format=torch.channels_last)
        data_config = timm.data.resolve_model_data_config(model) | {"input_size": (3, image_size, image_size)}
        dataset = ImageFolder(directory, timm.data.create_transform(**data_config))
        loader = DataLoader(dataset, TIMM_BATCH_SIZE, num_workers=worker_count)
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            return torch.cat([model(images) for images, _ in loader])

    # The faster trial counts as the first timing.
    trial_seconds, worker_count = min((time_call(embed_directory, count)[1], count) for count in (0, os.cpu_count()))
    return [trial_seconds, *(time_call(embed_directory, worker_count)[1] for _ in range(REPEAT_COUNT - 1))]


def compare_linear_probe(results):
    """Time the whole protocol: a sweep of the L2 penalty on a validation set, a final fit, and prediction."""
    twinview.configure_runtime()
    encoder = twinview.pretrain(
        unpack_dataset("cifar10"), create_temporary_directory(), steps=PRETRAINING_STEP_COUNT, report=False
    )
    features, split = extract_split_features(encoder, load_tuning_dataset("cifar10"))
    features = features[:, :FEATURE_DIM].contiguous()
    standardized_features = FeatureScaler.fit(features[split.train_indices]).transform(features).numpy()

    twinview_runs = [time_call(compute_linear_probe_logits, features, split) for _ in range(REPEAT_COUNT)]
    # The thread pools of NumPy and SciPy can compete, so scikit-learn gets the faster of one thread and all threads.
    baseline_trials = []
    for thread_limit in (1, None):
        with warnings.catch_warnings(action="ignore"), threadpool_limits(thread_limit, "blas"):
            runs = [time_call(predict_with_sklearn_sweep, standardized_features, split) for _ in range(REPEAT_COUNT)]
        baseline_trials.append(runs)
    baseline_runs = min(baseline_trials, key=lambda runs: sum(seconds for _, seconds in runs))

    test_targets = split.targets[split.test_indices]
    twinview_logits, _ = twinview_runs[-1]
    baseline_predictions, _ = baseline_runs[-1]
    results.add_row(
        task=f"Linear probe with L2 sweep, {len(split.train_indices):,} x {features.shape[1]} features",
        baseline="scikit-learn",
        baseline_seconds=[seconds for _, seconds in baseline_runs],
        twinview_seconds=[seconds for _, seconds in twinview_runs],
        baseline_top1=100 * np.mean(baseline_predictions == test_targets),
        twinview_top1=100 * np.mean(twinview_logits.argmax(1).numpy() == test_targets),
    )


def predict_with_sklearn_sweep(features, split):
    """Return the test predictions of twinview's protocol in scikit-learn, with warm starts and the same early stop."""
    fit_indices = np.setdiff1d(split.train_indices, split.validation_indices)
    validation_features = features[split.validation_indices]
    validation_targets = split.targets[split.validation_indices]
    model = LogisticRegression(warm_start=True)
    accuracy_by_l2 = {}
    validation_losses = []
    for l2 in L2_GRID:
        model.set_params(alpha=l2 * len(fit_indices)).fit(features[fit_indices], split.targets[fit_indices])
        accuracy_by_l2[l2] = model.score(validation_features, validation_targets)
        validation_losses.append(log_loss(validation_targets, model.predict_proba(validation_features)))
        if min(validation_losses[-EARLY_STOPPING_PATIENCE:]) > min(validation_losses) + EARLY_STOPPING_MIN_DELTA:
            break
    best_l2 = max(accuracy_by_l2, key=accuracy_by_l2.get)
    model.set_params(alpha=best_l2 * len(split.train_indices), max_iter=FINAL_FIT_MAX_ITERATIONS)
    model.fit(features[split.train_indices], split.targets[split.train_indices])
    return model.predict(features[split.test_indices])


def compare_knn(results):
    os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # Without this, importing lightly contacts its server.
    from lightly.utils.benchmarking import knn_predict

    def classify_with_lightly(bank, targets, queries):
        batches = queries.split(LIGHTLY_QUERY_BATCH_SIZE)
        return [knn_predict(batch, bank.T, targets, KNN_CLASS_COUNT, KNN_NEIGHBOR_COUNT) for batch in batches]

    def classify_with_twinview(bank, targets, queries):
        return compute_knn_votes(bank, targets, KNN_CLASS_COUNT, queries, k=KNN_NEIGHBOR_COUNT)

    twinview.configure_runtime()
    for bank_size in KNN_BANK_SIZES:
        bank = normalize_rows(torch.randn(bank_size, FEATURE_DIM))
        queries = normalize_rows(torch.randn(bank_size // KNN_BANK_SIZE_PER_QUERY, FEATURE_DIM))
        targets = torch.arange(bank_size) % KNN_CLASS_COUNT
        for warm_up in (classify_with_lightly, classify_with_twinview):
            warm_up(bank, targets, queries[:LIGHTLY_QUERY_BATCH_SIZE])
        results.add_row(
            task=f"kNN, {len(queries):,} queries in {bank_size:,} vectors",
            baseline="lightly",
            baseline_seconds=measure_durations(classify_with_lightly, bank, targets, queries),
            twinview_seconds=measure_durations(classify_with_twinview, bank, targets, queries),
        )


def compare_matmul(results):
    """Time the private oneDNN operator that `matmul_transposed` calls against torch's public matrix product."""
    twinview.configure_runtime()
    query_count, bank_size, dim = MATMUL_SHAPE
    queries = torch.randn(query_count, dim)
    bank = torch.randn(bank_size, dim)
    for warm_up in (F.linear, matmul_transposed):
        warm_up(queries, bank)
    results.add_row(
        task=f"Similarity matrix of {query_count:,} x {bank_size:,} vectors",
        baseline="torch",
        baseline_seconds=measure_durations(F.linear, queries, bank),
        twinview_seconds=measure_durations(matmul_transposed, queries, bank),
    )


PARTS = {"embed": compare_embedding, "probe": compare_linear_probe, "knn": compare_knn, "matmul": compare_matmul}

if __name__ == "__main__":
    run_parts("inference_speed", PARTS)

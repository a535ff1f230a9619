"""Test and time the CUDA code paths: python benchmarks/gpu.py [PART ...]

The parts are independent and listed in order of importance. They are sized for an H100: `cifar10_5m` trains for
5 minutes, and every other part should take less.
"""

import os
import subprocess
import sys
from contextlib import suppress
from functools import partial

import joblib
import numpy as np
import timm
import torch
from harness import (
    PROJECT_DIRECTORY,
    SCRATCH_DIRECTORY,
    call_in_subprocess,
    compute_linear_top1,
    create_temporary_directory,
    run_parts,
    time_call,
    unpack_dataset,
    use_empty_cache,
)
from PIL import Image

import twinview
from twinview.checkpoint.run_directory import RunDirectory
from twinview.data.factory import load_dataset

# The test files with cases that are skipped without a GPU.
CUDA_TEST_PATHS = (
    "tests/integration/test_cuda.py",
    "tests/models/backbones/test_fused_norm.py",
    "tests/models/test_embedding.py",
    "tests/models/test_input_batches.py",
)
TEST_PROCESS_COUNT = 6
# 120 full batches of timm's larger batch size, 256.
EMBEDDING_PHOTO_COUNT = 30_720
TRAINING_PHOTO_COUNT = 2048
# Common (height, width) in ImageNet.
PHOTO_SHAPES = ((375, 500), (375, 500), (333, 500), (500, 375), (400, 400))
# A mosaic of 16 x 16 CIFAR-10 images is 512 px wide, which covers every photo shape.
MOSAIC_GRID_SIZE = 16
MOSAIC_JPEG_QUALITY = 90
# The first logging intervals include compilation and the verification of the compiled step.
WARMUP_INTERVAL_COUNT = 2
TIMED_INTERVAL_COUNT = 5
# The paper's 1,000 epochs take too long for the default.
SIMCLR_EPOCHS = int(os.environ.get("SIMCLR_EPOCHS", 200))


class StopTraining(Exception):
    """Raised by an `on_log` callback to end a run once its throughput is measured."""


def run_cuda_tests(results):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--numprocesses={TEST_PROCESS_COUNT}"]
    test_paths = [PROJECT_DIRECTORY / path for path in CUDA_TEST_PATHS]
    process = subprocess.run([*command, "--dist=worksteal", *test_paths])
    results.add_row(passed=process.returncode == 0)


def measure_default_recipe(results, budget_seconds):
    results.add_row(budget_seconds=budget_seconds, **pretrain_on_cifar10(f"--time={budget_seconds}s"))


def measure_preset(results, preset, epochs):
    results.add_row(preset=preset, epochs=epochs, **pretrain_on_cifar10(f"--preset={preset}", f"--epochs={epochs}"))


def compare_resnet18_training(results):
    directory = unpack_dataset("cifar10") / "test"
    compare_training(
        results, directory, "simclr-cifar10", "resnet18", image_size=32, batch_size=512, batches_per_worker=6
    )


def compare_resnet50_training(results):
    directory = create_photo_directory(TRAINING_PHOTO_COUNT)
    compare_training(
        results, directory, "simclr-imagenet", "resnet50", image_size=224, batch_size=128, batches_per_worker=2
    )


def compare_embedding(results):
    """Time the path from a directory of JPEGs to an array, in fp16, with the model loaded and an empty cache."""
    photo_directory = create_photo_directory(EMBEDDING_PHOTO_COUNT)
    for architecture, arguments in (("resnet50", {}), ("vit_small_patch14_dinov2", {"img_size": 224})):
        model_name = save_random_timm_model(architecture, arguments)
        baseline_path = create_temporary_directory() / "embeddings.npy"
        baseline = call_in_subprocess(
            "gpu_peers",
            "measure_embedding",
            directory=photo_directory,
            model_name=model_name,
            output_path=baseline_path,
        )
        model = twinview.load(model_name, "cuda", fit="crop")
        # The first call loads the CUDA kernels, which the baseline does before its timer starts.
        use_empty_cache()
        _, first_call_seconds = time_call(twinview.embed, model, photo_directory)
        use_empty_cache()
        result, seconds = time_call(twinview.embed, model, photo_directory)
        similarities = torch.cosine_similarity(
            torch.from_numpy(result["embeddings"]), torch.from_numpy(np.load(baseline_path))
        )
        results.add_row(
            model=architecture,
            timm_images_per_second=EMBEDDING_PHOTO_COUNT / baseline["seconds"],
            twinview_images_per_second=EMBEDDING_PHOTO_COUNT / seconds,
            twinview_first_call_images_per_second=EMBEDDING_PHOTO_COUNT / first_call_seconds,
            speedup=baseline["seconds"] / seconds,
            min_cosine_similarity=float(similarities.min()),
            timm_batch_size=baseline["batch_size"],
        )


def time_commands(results):
    """Time each command's Python function on CIFAR-10's 10,000 test images. The cache is empty at the start."""
    use_empty_cache()
    data = unpack_dataset("cifar10") / "test"
    directory = create_temporary_directory()
    encoder = directory / "encoder"
    classifier = directory / "classifier"
    calls = {
        "pretrain": lambda: twinview.pretrain(data, encoder, steps=50),
        "adapt": lambda: twinview.adapt(data, directory / "adapted", init=encoder),
        "evaluate": lambda: twinview.evaluate(encoder, data, baseline="none"),
        "pick": lambda: twinview.pick(encoder, data),
        "finetune": lambda: twinview.finetune(encoder, data, classifier, labels=4, unlabeled=data),
        "predict": lambda: twinview.predict(classifier, data),
        "cluster": lambda: twinview.cluster(encoder, data),
        "audit": lambda: twinview.audit(encoder, data),
        "embed": lambda: twinview.embed(encoder, data),
        "distill": lambda: twinview.distill(classifier, data, directory / "student", encoder="compact", steps=50),
    }
    for name, call in calls.items():
        results.add_row(command=name, seconds=time_call(call)[1])


def pretrain_on_cifar10(*flags):
    """Run `twinview pretrain` in a new process with empty image and compiler caches, and score it on the test split."""
    data_directory = unpack_dataset("cifar10")
    run = RunDirectory(create_temporary_directory())
    cache_variables = ("TWINVIEW_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    environment = os.environ | {name: str(create_temporary_directory()) for name in cache_variables}
    command = [sys.executable, "-m", "twinview", "pretrain", data_directory / "train", "--out", run.path, *flags]
    _, command_seconds = time_call(subprocess.run, command, env=environment, check=True)
    metadata = run.read_metadata()
    return {
        "training_seconds": metadata.training_seconds,
        "command_seconds": command_seconds,
        "steps": metadata.total_steps,
        "views_per_second": compute_steady_throughput(run.read_metrics()),
        "top1": compute_linear_top1(twinview.load(run.path, "cuda"), load_dataset(data_directory)),
    }


def compute_steady_throughput(metrics_records):
    """Return the median views per second of the logging intervals after the warm-up."""
    return float(np.median([record["views_per_second"] for record in metrics_records[WARMUP_INTERVAL_COUNT:]]))


def compare_training(results, directory, preset, architecture, image_size, batch_size, batches_per_worker):
    """Compare the training throughput of a preset with that of a torchvision loop of the same architecture."""
    metrics_records = []

    def stop_when_measured(record):
        metrics_records.append(record)
        if len(metrics_records) == WARMUP_INTERVAL_COUNT + TIMED_INTERVAL_COUNT:
            raise StopTraining

    # Only long runs are compiled, so the run is planned for 5 minutes and stopped early.
    settings = {"preset": preset, "batch_size": batch_size, "time": "5m", "report": False}
    with suppress(StopTraining):
        twinview.pretrain(directory, create_temporary_directory(), on_log=stop_when_measured, **settings)
    views_per_second = compute_steady_throughput(metrics_records)

    workload = {"architecture": architecture, "image_size": image_size, "batch_size": batch_size}
    baseline = call_in_subprocess(
        "gpu_peers", "measure_training", directory=directory, batches_per_worker=batches_per_worker, **workload
    )
    results.add_row(
        **workload,
        torchvision_views_per_second=baseline["views_per_second"],
        torchvision_views_per_second_without_loading=baseline["views_per_second_without_loading"],
        twinview_views_per_second=views_per_second,
        speedup=views_per_second / baseline["views_per_second"],
    )


def save_random_timm_model(architecture, arguments):
    """Save a timm model for 224 px inputs, and return its name. Its weights are random, which does not affect speed."""
    directory = create_temporary_directory()
    network = timm.create_model(architecture, num_classes=0, **arguments)
    network.pretrained_cfg |= {"input_size": (3, 224, 224)}
    timm.models.save_for_hf(network, directory, model_args=arguments, safe_serialization=True)
    return f"local-dir:{directory}"


def create_photo_directory(count):
    """Return a directory of distinct JPEGs with ImageNet's typical dimensions and file size: mosaics of CIFAR-10."""
    class_directory = SCRATCH_DIRECTORY / f"mosaics-{count}" / "all"
    if not class_directory.exists():
        tile_paths = sorted(unpack_dataset("cifar10").glob("test/*/*"))[::10]
        tiles = np.stack([np.asarray(Image.open(path)) for path in tile_paths])
        class_directory.mkdir(parents=True)
        jobs = (joblib.delayed(save_mosaic)(tiles, class_directory, index) for index in range(count))
        joblib.Parallel(n_jobs=-1, backend="threading")(jobs)
    return class_directory.parent


def save_mosaic(tiles, directory, index):
    """Save a random grid of `tiles` (N, H, W, 3), cropped to a photo shape. `index` is its seed and its file name."""
    height, width = PHOTO_SHAPES[index % len(PHOTO_SHAPES)]
    grid = tiles[np.random.default_rng(index).integers(len(tiles), size=(MOSAIC_GRID_SIZE, MOSAIC_GRID_SIZE))]
    mosaic_size = MOSAIC_GRID_SIZE * tiles.shape[1]
    mosaic = grid.swapaxes(1, 2).reshape(mosaic_size, mosaic_size, 3)
    Image.fromarray(mosaic).crop((0, 0, width, height)).save(directory / f"{index:06}.jpg", quality=MOSAIC_JPEG_QUALITY)


PARTS = {
    "checks": run_cuda_tests,
    "cifar10_30s": partial(measure_default_recipe, budget_seconds=30),
    "cifar10_5m": partial(measure_default_recipe, budget_seconds=300),
    "resnet18": compare_resnet18_training,
    "resnet50": compare_resnet50_training,
    "embed": compare_embedding,
    "wang_liu": partial(measure_preset, preset="wang-liu", epochs=200),
    "simclr_cifar10": partial(measure_preset, preset="simclr-cifar10", epochs=SIMCLR_EPOCHS),
    "commands": time_commands,
}

if __name__ == "__main__":
    run_parts("gpu", PARTS)

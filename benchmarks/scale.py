"""`embed` on a million images in shards, and the latency of one prediction: python scale.py [PART ...]

The parts are `shards`, which needs Linux and two idle cores, and `latency`. TWINVIEW_SHARD_COUNT shortens the first.
"""

import io
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tarfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet
import simplejpeg
import torch
import xxhash
from harness import SCRATCH_DIRECTORY, create_temporary_directory, run_parts, sample_files, time_call, use_empty_cache
from PIL import Image

import twinview
from twinview.utils import hardware

SHARD_COUNT = int(os.environ.get("TWINVIEW_SHARD_COUNT", 100))
IMAGES_PER_SHARD = 10_000
IMAGE_SIZE = 32
BLOCK_SIZE = 8  # Each block of a JPEG file gets one random color, which keeps the file below 1 KiB.
SHARD_DIRECTORY = SCRATCH_DIRECTORY / "scale-shards"
# The default architecture, at a quarter of its width.
ENCODER_SETTINGS = {
    "width": 0.25,
    "image_size": IMAGE_SIZE,
    "steps": 10,
    "batch_size": 64,
    "report": False,
    "device": "cpu",
}
POLL_INTERVAL_SECONDS = 1  # Polling competes with the command for the cores.
# Loaded as sitecustomize.py, it adds a byte to a file whenever a process starts to compute a part.
PART_COUNTER_SOURCE = """
from twinview.inference import job

def count_and_compute(*arguments, compute_part=job.compute_part):
    with open({path!r}, "a") as file:
        file.write("x")
    return compute_part(*arguments)

job.compute_part = count_and_compute
"""
LATENCY_MODELS = {"resnet18.a1_in1k": 224, "vit_small_patch14_dinov2.lvd142m": 112}
LATENCY_CALL_COUNT = 100


def get_shard_path(index):
    return SHARD_DIRECTORY / f"{index:03}.tar"


def write_shard(index):
    """Write one WebDataset shard of random images, and return the hashes of their files."""
    block_count = IMAGE_SIZE // BLOCK_SIZE
    colors = np.random.default_rng(index).integers(0, 256, (IMAGES_PER_SHARD, block_count, block_count, 3), np.uint8)
    hashes = []
    temporary_path = get_shard_path(index).with_suffix(".partial")
    with tarfile.open(temporary_path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for number, pixels in enumerate(colors.repeat(BLOCK_SIZE, 1).repeat(BLOCK_SIZE, 2)):
            content = simplejpeg.encode_jpeg(pixels, quality=75, colorsubsampling="420")
            member = tarfile.TarInfo(f"{index:03}{number:04}.jpg")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
            hashes.append(xxhash.xxh3_64_intdigest(content))
    temporary_path.replace(get_shard_path(index))
    return hashes


def write_missing_shards():
    SHARD_DIRECTORY.mkdir(parents=True, exist_ok=True)
    indices = [index for index in range(SHARD_COUNT) if not get_shard_path(index).exists()]
    hashes = [content_hash for index in indices for content_hash in write_shard(index)]
    assert len(set(hashes)) == len(hashes), "two images are equal"


def list_part_names(output_directory):
    return {path.name for path in output_directory.glob("*.parquet")}


def read_memory_gb(pid):
    """Return the peak resident set size of a process, and the private and file-backed parts of the current one."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return [int(fields[name].removesuffix("kB")) * 1024 / 1e9 for name in ("VmHWM", "RssAnon", "RssFile")]


def run_embed(model, shard_count, output_directory, process_count, max_part_count=None):
    """Run the command with one core for each process, optionally until a SIGKILL. Return what was measured."""
    pattern = SHARD_DIRECTORY / f"{{000..{shard_count - 1:03}}}.tar"
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:process_count]))
    command = ["taskset", "-c", cores, sys.executable, "-m", "twinview", "embed", model, pattern, "--device=cpu"]
    command += [f"--out={output_directory}/", f"--devices={process_count}"]
    process_memory_gb = 0
    total_memory_gb = 0
    start_time = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess, OSError, KeyError):  # A process has just exited.
            pids = [process.pid, *(child.pid for child in psutil.Process(process.pid).children(recursive=True))]
            peaks, private_sizes, mapped_sizes = zip(*map(read_memory_gb, pids), strict=True)
            process_memory_gb = max(process_memory_gb, *peaks)
            # All processes map the same libraries, which are in memory once.
            total_memory_gb = max(total_memory_gb, sum(private_sizes) + max(mapped_sizes))
        if max_part_count and len(list_part_names(output_directory)) >= max_part_count:
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            process.wait(POLL_INTERVAL_SECONDS)
    seconds = time.perf_counter() - start_time
    assert process.returncode == (-signal.SIGKILL if max_part_count else 0)
    return {"seconds": seconds, "process_memory_gb": process_memory_gb, "total_memory_gb": total_memory_gb}


def measure_shards(results):
    """Time `embed` by image count and process count, then kill it half way and resume it."""
    write_missing_shards()
    directory = create_temporary_directory()
    model = directory / "encoder"
    with tarfile.open(get_shard_path(0)) as archive:
        archive.extractall(directory / "images", archive.getmembers()[:256], filter="data")
    twinview.pretrain(directory / "images", model, **ENCODER_SETTINGS)
    cache_directory = use_empty_cache()
    output_directory = directory / "parts"

    def add_row(run, shard_count, process_count, figures):
        row_count = sum(pyarrow.parquet.read_metadata(path).num_rows for path in output_directory.glob("*.parquet"))
        assert row_count == shard_count * IMAGES_PER_SHARD
        cache_bytes = sum(path.stat().st_size for path in cache_directory.rglob("*") if path.is_file())
        results.add_row(run=run, images=row_count, processes=process_count, cache_mb=cache_bytes / 1e6, **figures)

    # A part's name has the digest of its content, so equal names mean equal results.
    expected_names = None
    for shard_count, process_count in [(max(2, SHARD_COUNT // 10), 1), (SHARD_COUNT, 1), (SHARD_COUNT, 2)]:
        figures = run_embed(model, shard_count, output_directory, process_count)
        if process_count == 1:
            expected_names = list_part_names(output_directory)
        figures["equals_one_process"] = list_part_names(output_directory) == expected_names
        add_row("uninterrupted", shard_count, process_count, figures)
        shutil.rmtree(output_directory)

    counter_path = directory / "started-parts"
    (directory / "sitecustomize.py").write_text(PART_COUNTER_SOURCE.format(path=str(counter_path)))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(directory), *sys.path])
    killed = run_embed(model, SHARD_COUNT, output_directory, 2, max_part_count=len(expected_names) // 2)
    stored_part_count = len(list_part_names(output_directory))
    figures = run_embed(model, SHARD_COUNT, output_directory, 2)
    part_names = list_part_names(output_directory)
    figures |= {
        "seconds_before_kill": killed["seconds"],
        "parts": len(part_names),
        "parts_before_kill": stored_part_count,
        "parts_computed_twice": counter_path.stat().st_size - len(part_names),
        "equals_one_process": part_names == expected_names,
    }
    add_row("resumed", SHARD_COUNT, 2, figures)


def create_classifier(encoder):
    """Give an encoder a random head and an out-of-distribution detector, which cost as much as trained ones."""
    classifier = encoder.clone_with_config(replace(encoder.spec, classes=[f"class {index}" for index in range(10)]))
    classifier.fit_ood_detector(torch.randn(500, classifier.backbone_dim))
    return classifier


def measure_latency(results):
    """Compare `Encoder.predict` on one image with its network alone, on a tensor that is already preprocessed."""
    (image_path,) = sample_files("imagenette", "**/*.JPEG", 1)
    encoders = {f"{name} at {size} px": twinview.load(name, image_size=size) for name, size in LATENCY_MODELS.items()}
    settings = ENCODER_SETTINGS | {"width": 1, "steps": 1, "batch_size": 8}
    images = sample_files("imagenette", "**/*.JPEG", 8)
    encoders["compact at 32 px"] = twinview.pretrain(images, create_temporary_directory() / "run", **settings)
    for name, encoder in encoders.items():
        classifier = create_classifier(encoder)
        size = classifier.spec.image_size
        pixels = np.asarray(Image.open(image_path).convert("RGB").resize((size, size)))
        content = simplejpeg.encode_jpeg(pixels)
        tensor = classifier.standardize(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)

        def run_network(classifier=classifier, tensor=tensor):
            with torch.inference_mode(), hardware.autocast(classifier.device, classifier.default_precision):
                return classifier.head(classifier.backbone(tensor))

        calls = {
            "network_ms": run_network,
            "array_ms": lambda classifier=classifier, pixels=pixels: classifier.predict(pixels),
            "jpeg_ms": lambda classifier=classifier, content=content: classifier.predict(content),
        }
        # The calls alternate, so that a change in the machine's load affects all alike.
        rounds = [[time_call(call)[1] for call in calls.values()] for _ in range(LATENCY_CALL_COUNT)]
        medians = [1000 * statistics.median(durations) for durations in zip(*rounds, strict=True)]
        results.add_row(model=name, threads=torch.get_num_threads(), **dict(zip(calls, medians, strict=True)))


if __name__ == "__main__":
    run_parts("scale", {"shards": measure_shards, "latency": measure_latency})

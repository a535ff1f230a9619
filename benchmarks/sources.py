"""Time reading from archives and shards: python benchmarks/sources.py [archives] [shards]

Each measurement lists the images with their labels, and decodes all of them into batches of uint8 arrays, which it
discards. The files are in the operating system's page cache, and no result of twinview's is cached.
"""

import io
import os
import tarfile
import zipfile
from collections import defaultdict
from functools import partial
from itertools import batched

import numpy as np
from harness import REPEAT_COUNT, create_temporary_directory, run_parts, sample_files, time_call, unpack_dataset
from PIL import Image
from torch.utils.data import DataLoader

from twinview.data.factory import load_dataset
from twinview.data.parallel_decoder import ParallelDecoder
from twinview.data.preprocessing import Preprocessing
from twinview.utils.cpu import get_core_count

# The name, file pattern, image count and image size of each dataset.
DATASETS = (("cifar10", "train/*/*.jpg", 50_000, 32), ("imagenette", "*/*/*.JPEG", 4000, 224))
SHARD_COUNT = 8
BATCH_SIZE = 256
ZIP_METHODS = {"stored zip": zipfile.ZIP_STORED, "deflated zip": zipfile.ZIP_DEFLATED}


def compare_archives(results):
    """Time twinview on a directory, and on archives of the same files."""
    for name, pattern, count, size in DATASETS:
        paths = sorted(sample_files(name, pattern, count))
        sources = write_sources({path.relative_to(unpack_dataset(name)).as_posix(): path for path in paths})
        durations = measure_alternately({key: partial(read_with_twinview, path, size) for key, path in sources.items()})
        directory_seconds = durations.pop("directory")
        for source_name, seconds in durations.items():
            results.add_row(
                task=f"Reading {len(paths):,} JPEGs of {size} px from a {source_name}",
                baseline="The unpacked directory",
                baseline_seconds=directory_seconds,
                twinview_seconds=seconds,
            )


def compare_shards(results):
    """Time twinview against the fastest of several ways to use the webdataset library."""
    for name, pattern, count, size in DATASETS:
        paths = sample_files(name, pattern, count)
        directory = write_shards(paths)
        functions = {"twinview": partial(read_with_twinview, directory, size)}
        # On one core, a worker process only adds overhead.
        for worker_count in {get_core_count(), 0 if get_core_count() == 1 else get_core_count()}:
            for decoder in ("rgb8", "Pillow"):
                description = f"webdataset, {decoder} decoder, {worker_count} loader workers"
                functions[description] = partial(read_with_webdataset, directory, decoder, worker_count)
        durations = measure_alternately(functions)
        twinview_seconds = durations.pop("twinview")
        baseline = min(durations, key=lambda description: np.median(durations[description]))
        results.add_row(
            task=f"Reading {len(paths):,} JPEGs of {size} px from {SHARD_COUNT} shards",
            baseline=baseline,
            baseline_seconds=durations[baseline],
            twinview_seconds=twinview_seconds,
        )


def measure_alternately(functions):
    """Return the durations of each function. They take turns, so that a slow period of the machine affects all."""
    durations = defaultdict(list)
    for _ in range(REPEAT_COUNT):
        for name, function in functions.items():
            durations[name].append(time_call(function)[1])
    return durations


def read_with_twinview(source, size):
    for path in (source, *source.glob("*.tar")):
        os.utime(path)  # A new version of an archive is indexed again.
    dataset = load_dataset(source)
    decoder = ParallelDecoder(dataset, Preprocessing(size, size, num_channels=3), get_core_count())
    image_count = sum(len(pixels) for _, pixels in decoder.decode_chunks(np.arange(len(dataset))))
    assert image_count == len(dataset)
    assert all(dataset.labels)


def read_with_webdataset(directory, decoder, worker_count):
    import webdataset

    dataset = webdataset.WebDataset(sorted(map(str, directory.glob("*.tar"))), shardshuffle=False)
    dataset = dataset.decode("rgb8").to_tuple("jpg", "cls") if decoder == "rgb8" else dataset.map(decode_with_pillow)
    # Forking is the fastest way to start the workers.
    context = "fork" if worker_count else None
    for _ in DataLoader(dataset.batched(BATCH_SIZE), None, num_workers=worker_count, multiprocessing_context=context):
        pass


def decode_with_pillow(sample):
    image = Image.open(io.BytesIO(sample["jpg"]))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB")), int(sample["cls"])


def write_sources(paths_by_name):
    """Write the files as a directory, a tar file and zip files, and return the path of each."""
    root = create_temporary_directory()
    sources = {"directory": root / "images", "tar": root / "images.tar"}
    with tarfile.open(sources["tar"], "w", format=tarfile.GNU_FORMAT, dereference=True) as archive:
        for name, path in paths_by_name.items():
            archive.add(path, name)
            (sources["directory"] / name).parent.mkdir(parents=True, exist_ok=True)
            (sources["directory"] / name).hardlink_to(path)
    for source_name, method in ZIP_METHODS.items():
        sources[source_name] = root / f"{source_name}.zip"
        with zipfile.ZipFile(sources[source_name], "w", method, strict_timestamps=False) as archive:
            for name, path in paths_by_name.items():
                archive.write(path, name)
    return sources


def write_shards(paths):
    """Write the images with their class indices as the webdataset library does, and return the directory."""
    import webdataset

    directory = create_temporary_directory()
    classes = sorted({path.parent.name for path in paths})
    for shard_index, samples in enumerate(batched(enumerate(paths), len(paths) // SHARD_COUNT, strict=False)):
        with webdataset.TarWriter(str(directory / f"shard-{shard_index:03}.tar")) as writer:
            for index, path in samples:
                writer.write(
                    {"__key__": f"{index:07}", "jpg": path.read_bytes(), "cls": classes.index(path.parent.name)}
                )
    return directory


if __name__ == "__main__":
    run_parts("sources", {"archives": compare_archives, "shards": compare_shards})

"""Shared parts of the benchmarks: datasets, timers, subprocesses, the linear probe and the result files.

Importing this module changes no process setting, so twinview runs here as it does in a user's program.
"""

import atexit
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from twinview.curation.deduplication import find_duplicate_ids
from twinview.data.factory import load_dataset
from twinview.evaluation.probing import compute_linear_probe_logits
from twinview.evaluation.splits import split_dataset
from twinview.feature_cache import extract_features
from twinview.utils import hardware
from twinview.utils.sampling import sample_indices

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
PROJECT_DIRECTORY = BENCHMARK_DIRECTORY.parent
ARCHIVE_DIRECTORY = Path(os.environ.get("TWINVIEW_DATA", PROJECT_DIRECTORY.parent / "shared" / "data"))
SCRATCH_DIRECTORY = Path(tempfile.gettempdir()) / "twinview-benchmarks"
RESULTS_DIRECTORY = Path(os.environ.get("TWINVIEW_RESULTS", BENCHMARK_DIRECTORY / "results"))
# Each reported standard deviation is over this many seeds or timings.
REPEAT_COUNT = 3
SEEDS = range(REPEAT_COUNT)
# The sizes of the two parts of a tuning set. They bound the time that scoring an encoder takes.
TUNING_TRAIN_COUNT = 10_000
TUNING_TEST_COUNT = 5_000
# The result files keep one more digit than the tables show.
SIGNIFICANT_DIGITS = 4
# The program that `call_in_subprocess` runs. It imports nothing but the requested module.
SUBPROCESS_PROGRAM = """
import importlib, json, sys
directory, module_name, function_name, arguments = sys.argv[1:]
sys.path.insert(0, directory)
function = getattr(importlib.import_module(module_name), function_name)
print(json.dumps(function(**json.loads(arguments))))
"""


def unpack_dataset(name):
    """Return the directory of the dataset `name`, extracting its archive on first use."""
    directory = SCRATCH_DIRECTORY / name
    if not directory.exists():
        SCRATCH_DIRECTORY.mkdir(exist_ok=True)
        with tarfile.open(ARCHIVE_DIRECTORY / f"{name}.tar.xz") as archive:
            archive.extractall(SCRATCH_DIRECTORY, filter="data")
    return directory


def sample_files(dataset_name, pattern, count):
    """Return a fixed random sample of at most `count` of a dataset's paths that match the glob `pattern`."""
    paths = sorted(unpack_dataset(dataset_name).glob(pattern))
    return [paths[index] for index in sample_indices(len(paths), count)]


def create_image_directory(paths):
    """Return a temporary directory of hard links to `paths`, in one class subdirectory, as `ImageFolder` requires."""
    class_directory = create_temporary_directory() / "all"
    class_directory.mkdir()
    for index, path in enumerate(paths):
        os.link(path, class_directory / f"{index}{Path(path).suffix}")
    return class_directory.parent


def create_temporary_directory():
    """Return a new directory that is deleted when the process exits."""
    SCRATCH_DIRECTORY.mkdir(exist_ok=True)
    directory = tempfile.mkdtemp(dir=SCRATCH_DIRECTORY, prefix="run-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def write_manifest(manifest_path, image_paths, labels):
    """Write a CSV of image paths and their labels, and return `manifest_path`."""
    lines = [f"{path},{label}\n" for path, label in zip(image_paths, labels, strict=True)]
    manifest_path.write_text("path,label\n" + "".join(lines))
    return manifest_path


def use_cache(directory):
    """Make this process and its children cache decoded images and features in `directory`."""
    os.environ["TWINVIEW_CACHE"] = str(directory)


def use_empty_cache():
    """Switch to a new, empty cache, and return its directory."""
    directory = create_temporary_directory()
    use_cache(directory)
    return directory


def load_tuning_dataset(name):
    """Load a sample of a dataset's training split, with part of it marked as the test split.

    Comparisons that inform a default use this, so that no default is tuned on test images.
    """
    dataset = load_dataset(unpack_dataset(name))
    train_indices = [index for index, split in enumerate(dataset.splits) if split in ("train", None)]
    positions = sample_indices(len(train_indices), TUNING_TRAIN_COUNT + TUNING_TEST_COUNT)
    subset = dataset.select_subset([train_indices[position] for position in positions])
    test_count = min(TUNING_TEST_COUNT, len(train_indices) // 3)
    return replace(subset, splits=["test"] * test_count + ["train"] * (len(subset) - test_count))


def extract_split_features(encoder, dataset, precision=None):
    """Return the features (N, D) of a labeled dataset, and the `DataSplit` that `evaluate` would use."""
    features = extract_features(encoder, dataset, precision)
    split = split_dataset(features.images, seed=0, duplicate_ids=find_duplicate_ids(features.images))
    return features.to_tensor(), split


def compute_linear_top1(encoder, dataset):
    """Return the test accuracy, in percent, of `evaluate`'s default linear probe."""
    features, split = extract_split_features(encoder, dataset, hardware.get_fastest_precision(encoder.device))
    predictions = compute_linear_probe_logits(features, split).argmax(1).cpu().numpy()
    return round(100 * float((predictions == split.targets[split.test_indices]).mean()), 2)


def get_cpu_precision():
    """Return the fastest precision of this CPU, which twinview and its baseline then both use."""
    return hardware.get_fastest_precision(torch.device("cpu"))


def time_call(function, *arguments, **keywords):
    """Call `function`, and return its result and the seconds that it took."""
    start_time = time.perf_counter()
    result = function(*arguments, **keywords)
    return result, time.perf_counter() - start_time


def measure_median_seconds(function, call_count):
    """Return the median duration of `call_count` calls of `function`."""
    return statistics.median(time_call(function)[1] for _ in range(call_count))


def measure_durations(function, *arguments, **keywords):
    """Return the durations, in seconds, of `REPEAT_COUNT` calls of `function`."""
    return [time_call(function, *arguments, **keywords)[1] for _ in range(REPEAT_COUNT)]


def call_in_subprocess(module_name, function_name, interpreter=sys.executable, /, **arguments):
    """Call a function of a benchmark module in a new interpreter, which shares no settings or memory with this one.

    Args:
        module_name: A module in this directory.
        function_name: A function of that module whose result can be written as JSON.
        interpreter: The Python executable, if the module needs another environment.
        **arguments: The function's keyword arguments. They are passed as JSON, so a path arrives as a string.

    Returns:
        The function's result.
    """
    command = [interpreter, "-c", SUBPROCESS_PROGRAM, BENCHMARK_DIRECTORY, module_name, function_name]
    process = subprocess.run([*command, json.dumps(arguments, default=str)], stdout=subprocess.PIPE, check=True)
    return json.loads(process.stdout.splitlines()[-1])


def describe_machine():
    """Return the hardware and the versions that a result file records."""
    cpu_info_path = Path("/proc/cpuinfo")
    cpu_info_lines = cpu_info_path.read_text().splitlines() if cpu_info_path.exists() else []
    cpu_names = (line.partition(": ")[2] for line in cpu_info_lines if line.startswith("model name"))
    bf16_support = "with bf16" if get_cpu_precision() == "bf16" else "without bf16"
    parts = [f"{os.cpu_count()} cores of {next(cpu_names, platform.processor())} {bf16_support}"]
    if torch.cuda.is_available():
        parts.append(torch.cuda.get_device_name())
    parts += [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    return ", ".join(parts)


class ResultFile:
    """The file `results/NAME.json`. It is rewritten after every row, so an interrupted benchmark keeps its rows."""

    def __init__(self, name):
        self.name = name
        self._rows = []

    def add_row(self, **row):
        """Print a row and save it, with its floats rounded to `SIGNIFICANT_DIGITS`."""
        row = json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.{SIGNIFICANT_DIGITS}g}"))
        print(row, flush=True)
        self._rows.append(row)
        # One row a line keeps the diffs of these files readable.
        row_lines = ",\n  ".join(map(json.dumps, self._rows))
        RESULTS_DIRECTORY.mkdir(exist_ok=True)
        path = RESULTS_DIRECTORY / f"{self.name}.json"
        path.write_text(f'{{"machine": {json.dumps(describe_machine())}, "rows": [\n  {row_lines}\n]}}\n')


def run_parts(benchmark_name, parts):
    """Run the parts that the command line names, or all of them.

    Args:
        benchmark_name: The prefix of the result files, which are named `BENCHMARK-PART.json`.
        parts: For each part's name, a function that takes the `ResultFile` to fill.
    """
    part_names = sys.argv[1:] or list(parts)
    if unknown_names := [name for name in part_names if name not in parts]:
        sys.exit(f"Unknown parts: {', '.join(unknown_names)}. The parts of {benchmark_name} are: {', '.join(parts)}.")
    for name in part_names:
        parts[name](ResultFile(f"{benchmark_name}-{name}"))

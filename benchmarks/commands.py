"""Time every command from an empty cache, and then from a filled one: python benchmarks/commands.py [PART ...]

Each run gives two times: that of the whole process, and that of the Python function that it calls.
"""

import re
import shutil
import subprocess
import sys

from harness import (
    BENCHMARK_DIRECTORY,
    SCRATCH_DIRECTORY,
    create_temporary_directory,
    run_parts,
    time_call,
    unpack_dataset,
    use_empty_cache,
)
from PIL import Image

# {encoder} is the output of `pretrain`, and {classifier} that of `finetune`.
COMMAND_TEMPLATES = (
    "pretrain {data} --out {out} --time 5s",
    "preview {data} --out {out}.png",
    "adapt {data} --out {out} --time 15s",
    "evaluate {encoder} {data} --baseline none",
    "evaluate {encoder} {data} --baseline none --sample 10000",
    "report {encoder} --out {out}.html",
    "pick {encoder} {data} --out {out}.csv",
    "finetune {encoder} {data} --labels 10 --out {out}",
    "predict {classifier} {data} --out {out}.csv",
    "cluster {encoder} {data} --out {out}.csv",
    "audit {encoder} {data} --out {out}.csv",
    "embed {encoder} {data} --out {out}.npz",
    "search {encoder} {data} --query {image}",
    "duplicates {encoder} {data}",
    "distill {encoder} {data} --out {out} --time 10s --encoder compact",
    "export {encoder} --out {out}.onnx",
    "study head {data} --out {out} --steps 10 --arms head",
)
PLACEHOLDER_BY_COMMAND = {"pretrain": "encoder", "finetune": "classifier"}
# A row's title is the command with the flags that set its amount of work.
TITLE_PATTERN = re.compile(r"^\w+|--(?:time|sample|steps) \w+")
ROTATED_JPEG_QUALITY = 93


def time_command(arguments):
    """Return the seconds of a command's process, and those of its Python function."""
    command = [sys.executable, BENCHMARK_DIRECTORY / "timed_cli.py", *arguments]
    process, seconds = time_call(subprocess.run, command, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"`twinview {' '.join(arguments)}` failed:\n{process.stderr}")
    return seconds, float(process.stdout.splitlines()[-1])


def time_commands(results, data_directory):
    output_directory = create_temporary_directory()
    placeholders = {"data": data_directory, "image": next(data_directory.glob("*/*"))}
    for index, template in enumerate(COMMAND_TEMPLATES):
        cache_directory = use_empty_cache()
        words = template.split()
        row = {"command": " ".join(TITLE_PATTERN.findall(template))}
        for cache_state in ("cold", "cached"):
            output_path = output_directory / f"{index}-{cache_state}"
            seconds, function_seconds = time_command([word.format(**placeholders, out=output_path) for word in words])
            row[f"{cache_state}_seconds"] = seconds
            row[f"{cache_state}_function_seconds"] = function_seconds
        results.add_row(**row)
        if words[0] in PLACEHOLDER_BY_COMMAND:
            placeholders[PLACEHOLDER_BY_COMMAND[words[0]]] = output_path
        # On the large dataset, the caches and the embeddings would otherwise fill the disk.
        shutil.rmtree(cache_directory)
        for embeddings_path in output_directory.glob("*.npz"):
            embeddings_path.unlink()


def time_small_dataset(results):
    """Time the commands on 1,000 photos of 224 px."""
    time_commands(results, unpack_dataset("imagenette") / "val")


def time_large_dataset(results):
    """Time the commands on 100,000 JPEGs of 32 px: CIFAR-10's training images, and each rotated by 180 degrees."""
    directory = SCRATCH_DIRECTORY / "cifar10-with-rotations"
    if not directory.exists():
        shutil.copytree(unpack_dataset("cifar10") / "train", directory)
        for path in list(directory.glob("*/*")):
            Image.open(path).rotate(180).save(path.with_stem(f"{path.stem}-rotated"), quality=ROTATED_JPEG_QUALITY)
    time_commands(results, directory)


if __name__ == "__main__":
    run_parts("commands", {"small": time_small_dataset, "large": time_large_dataset})

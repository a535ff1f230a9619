"""Public benchmarks that are selected by name, and downloaded and parsed by torchvision."""

import contextlib
import shutil
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from twinview.data.image_dataset import HELD_OUT_SPLITS, ImageDataset
from twinview.data.readers.directory import read_directory
from twinview.errors import TwinviewError
from twinview.utils.atomic_io import create_staging_directory
from twinview.utils.disk_cache import get_cache_directory
from twinview.utils.typing import Array

# The supported benchmarks, each with the files that its loader expects in the download directory.
ARCHIVE_FILENAMES = {
    "cifar10": "cifar-10-python.tar.gz",
    "cifar100": "cifar-100-python.tar.gz",
    "svhn": "train_32x32.mat and test_32x32.mat",
    "stl10": "stl10_binary.tar.gz",
    "imagenette": "imagenette2-320.tgz",
}
IMAGENETTE_DIRECTORY_NAME = "imagenette2-320"


class _Split(NamedTuple):
    name: str
    images: Array  # (N, H, W, C)
    labels: list[str | None]


def read_named_dataset(name: str) -> ImageDataset:
    """Read a benchmark, downloading it to the cache directory on first use.

    Args:
        name: A key of `ARCHIVE_FILENAMES`.

    Returns:
        All splits of the benchmark. Imagenette consists of files, and the others are in memory.

    Raises:
        TwinviewError: If there is no intact local copy, and the download fails or HF_HUB_OFFLINE forbids it.
    """
    from huggingface_hub import is_offline_mode  # Imported here because it is slow, and only benchmarks need it.

    root = get_cache_directory() / "datasets" / name
    try:
        root.mkdir(parents=True, exist_ok=True)
        # One process downloads while the others wait. torchvision prints to stdout, which is reserved for results.
        with FileLock(root.with_suffix(".lock")), contextlib.redirect_stdout(sys.stderr):
            splits = _load_splits_offline(name, root) if is_offline_mode() else _load_splits(name, root, download=True)
    except (OSError, RuntimeError, EOFError, tarfile.TarError) as error:
        cause = "HF_HUB_OFFLINE is set, and there is no intact local copy" if is_offline_mode() else error
        raise TwinviewError(
            f"Cannot download {name} ({cause}). Put {ARCHIVE_FILENAMES[name]} in {root} and run again."
        ) from error
    if name == "imagenette":
        return read_directory(root / IMAGENETTE_DIRECTORY_NAME)
    return _concatenate_splits(name, splits)


def _concatenate_splits(name: str, splits: list[_Split]) -> ImageDataset:
    paths = [f"{split.name}/{index}" for split in splits for index in range(len(split.images))]
    excluded_splits: tuple[str, ...] = HELD_OUT_SPLITS
    if name == "stl10":  # Its protocol pretrains on the unlabeled split alone.
        excluded_splits = (*HELD_OUT_SPLITS, "train")
    return ImageDataset(
        name,
        paths,
        labels=[label for split in splits for label in split.labels],
        splits=[split.name for split in splits for _ in range(len(split.images))],
        groups=[None] * len(paths),
        in_memory_images=[image for split in splits for image in split.images],
        pretraining_excluded_splits=excluded_splits,
    )


def _load_splits(name: str, root: Path, download: bool) -> list[_Split]:
    """Run torchvision's loader. Imagenette's images stay on disk, so no splits are returned for it."""
    from torchvision import datasets  # Imported here because it is slow, and only benchmarks need it.

    match name:
        case "cifar10":
            return list(_load_cifar(datasets.CIFAR10, root, download))
        case "cifar100":
            return list(_load_cifar(datasets.CIFAR100, root, download))
        case "svhn":
            return list(_load_svhn(datasets.SVHN, root, download))
        case "stl10":
            return list(_load_stl10(datasets.STL10, root, download))
        case _:
            datasets.Imagenette(root, size="320px", download=download)
            return []


def _load_splits_offline(name: str, root: Path) -> list[_Split]:
    """Load a benchmark without a request. torchvision extracts an archive in `root` only as part of a download."""
    try:
        return _load_splits(name, root, download=False)
    except RuntimeError:
        archive_path = root / ARCHIVE_FILENAMES[name]
        if not archive_path.is_file():
            raise
    _extract_archive(archive_path, root)
    return _load_splits(name, root, download=False)


def _extract_archive(archive_path: Path, root: Path) -> None:
    """Extract into a staging directory first, so that a truncated archive leaves no partial dataset in `root`."""
    with create_staging_directory(root) as staging_directory:
        with tarfile.open(archive_path) as archive:
            archive.extractall(staging_directory, filter="data")
        for extracted_path in list(staging_directory.iterdir()):
            shutil.rmtree(root / extracted_path.name, ignore_errors=True)
            extracted_path.replace(root / extracted_path.name)


def _load_cifar(dataset_class: Any, root: Path, download: bool) -> Iterator[_Split]:
    for split in ("train", "test"):
        dataset = dataset_class(root, train=split == "train", download=download)
        yield _Split(split, dataset.data, [dataset.classes[target] for target in dataset.targets])


def _load_svhn(dataset_class: Any, root: Path, download: bool) -> Iterator[_Split]:
    for split in ("train", "test"):
        dataset = dataset_class(root, split, download=download)
        yield _Split(split, dataset.data.transpose(0, 2, 3, 1), [str(digit) for digit in dataset.labels])


def _load_stl10(dataset_class: Any, root: Path, download: bool) -> Iterator[_Split]:
    for split in ("unlabeled", "train", "test"):
        dataset = dataset_class(root, split, download=download)
        labels = [dataset.classes[target] if target >= 0 else None for target in dataset.labels]
        yield _Split(split, dataset.data.transpose(0, 2, 3, 1), labels)

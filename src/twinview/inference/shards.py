"""The division of a command's images into shards and parts, and of those among processes.

A shard is one file of a `ShardSet`, or a range of any other dataset. Neither shards nor parts depend on the process
count, so any count computes the same batches and resumes the parts of any other.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from twinview.data.factory import DataSource, find_shards, load_dataset, load_unlabeled_dataset
from twinview.data.image_dataset import ImageDataset
from twinview.data.samples import download_samples, read_samples, split_fragment
from twinview.inference.part_directory import ShardVersion
from twinview.inference.result_table import PartSummary
from twinview.utils.typing import PathLike

# A dataset without shard files is divided into at least `MIN_PART_COUNT` parts, so that processes can share it, unless
# each would have fewer than `MIN_PART_SIZE` images.
MIN_PART_COUNT = 32
MIN_PART_SIZE = 32
# `load_sample` lists at most this many shard files, which bounds its time and memory.
MAX_SAMPLED_SHARD_COUNT = 16
# Processes compare the content of this many images, in addition to all paths.
COMPARED_IMAGE_COUNT = 4


class Assignment(NamedTuple):
    """A process's share of one shard.

    Attributes:
        shard_index: The shard.
        part_slice: Selects among the parts of that shard that are not finished.
        finished_indices: The indices of its finished parts.
    """

    shard_index: int
    part_slice: slice
    finished_indices: frozenset[int]

    def select_parts(self, part_count: int) -> list[int]:
        """Select the parts to compute, once the shard has been listed.

        Args:
            part_count: The number of parts of the shard.

        Returns:
            Their indices.
        """
        return [index for index in range(part_count) if index not in self.finished_indices][self.part_slice]


class ShardedData:
    """The images of a command. If they are in several shard files, a file is opened only when it is needed.

    Args:
        data: Any supported source of images.
        source_options: The keyword arguments of `load_dataset`.

    Raises:
        TwinviewError: If `data` cannot be read.
    """

    def __init__(self, data: DataSource, source_options: Mapping[str, Any]) -> None:
        self._data = data
        self._source_options = source_options
        # Annotations refer to the images of all shards, so they cannot be matched with one.
        shard_set = find_shards(data) if source_options["annotations"] is None else None
        self._shard_set = shard_set if shard_set is not None and len(shard_set) > 1 else None
        if self._shard_set is not None and self._shard_set.is_parquet:
            # Parquet files that only list paths are a manifest. Their versions would not reveal a changed image.
            first_file, _ = split_fragment(self.first_images.paths[0])
            if first_file not in self._shard_set.paths:
                self._shard_set = None
                del self.first_images
        self.name: str = self.dataset.name if self._shard_set is None else self._shard_set.name

    @property
    def shard_options(self) -> dict[str, Any]:
        """The keyword arguments of `load_unlabeled_dataset` that decide which images a shard file yields."""
        return {name: self._source_options[name] for name in ("path_column", "fps")}

    @property
    def has_shard_files(self) -> bool:
        """Whether the shards are files, as opposed to ranges of `dataset`."""
        return self._shard_set is not None

    @cached_property
    def dataset(self) -> ImageDataset:
        """All images. With shard files, listing them opens each file, and takes memory in proportion to the data."""
        return load_dataset(self._data, **self._source_options)

    @property
    def listed_dataset(self) -> ImageDataset | None:
        """`dataset`, if that needs no shard file to be opened."""
        return None if self.has_shard_files else self.dataset

    @cached_property
    def first_images(self) -> ImageDataset:
        """The first shard file that has images, or else `dataset`. It stands for the whole in checks of the format."""
        shards = map(self._load_shard_files, ([index] for index in range(len(self._shard_set or ()))))
        return next(filter(len, shards), None) or self.dataset

    @property
    def excluded_files(self) -> dict[str, str]:
        """The files that the reader skipped, apart from those in shard files."""
        return {} if self.has_shard_files else dict(self.dataset.excluded_files)

    def iterate_input_files(self) -> Iterator[PathLike]:
        """Yield the paths that a command must not overwrite, without opening a shard file."""
        if self._shard_set is None:
            yield from self.dataset.iterate_input_files()
        else:
            yield from (str(self._shard_set.root / path) for path in self._shard_set.paths)

    def load_sample(self) -> ImageDataset:
        """List all images or, if there are many shard files, those of evenly spaced ones."""
        if self._shard_set is None:
            return self.dataset
        return self._load_shard_files(_select_evenly(len(self._shard_set), MAX_SAMPLED_SHARD_COUNT))

    def count_shards(self, max_part_size: int) -> int:
        """Count the shards.

        Args:
            max_part_size: The maximum number of images in a part.

        Returns:
            The number of files or ranges.
        """
        if self._shard_set is not None:
            return len(self._shard_set)
        return math.ceil(len(self.dataset) / self._get_range_size(max_part_size))

    def load_shard(self, shard_index: int, max_part_size: int) -> ImageDataset:
        """List the images of one shard.

        Args:
            shard_index: The shard.
            max_part_size: The maximum number of images in a part.

        Returns:
            Its images, with the paths that they have in `dataset`.
        """
        if self._shard_set is not None:
            return self._load_shard_files([shard_index])
        size = self._get_range_size(max_part_size)
        indices = range(len(self.dataset))[shard_index * size : (shard_index + 1) * size]
        return replace(self.dataset.select_subset(indices), excluded_files={})

    def compute_versions(self, max_part_size: int) -> list[ShardVersion]:
        """Identify the current content of each shard. Files are not read, but in-memory images are.

        Args:
            max_part_size: The maximum number of images in a part.

        Returns:
            The version of each shard.
        """
        if self._shard_set is not None:
            return list(map(ShardVersion, self._shard_set.paths, self._shard_set.get_versions(), strict=True))
        name = "images in memory" if self.dataset.is_in_memory else str(self.dataset.root or ".")
        shards = (self.load_shard(index, max_part_size) for index in range(self.count_shards(max_part_size)))
        return [ShardVersion(name, compute_dataset_signature(shard)) for shard in shards]

    def compute_listing_fingerprint(self) -> str:
        """Hash what processes must agree on. It does not depend on the directory that holds a node's copy."""
        if self._shard_set is not None:
            return compute_fingerprint(self._shard_set.paths)
        sample = self.dataset.select_subset(_select_evenly(len(self.dataset), COMPARED_IMAGE_COUNT))
        return compute_fingerprint(self.dataset.paths, _hash_images(sample))

    def _get_range_size(self, max_part_size: int) -> int:
        # A power of two keeps the ranges, and so the finished parts, valid when a few images are appended.
        balanced_size: int = 2 ** int(math.log2(max(MIN_PART_SIZE, len(self.dataset) / MIN_PART_COUNT)))
        return min(balanced_size, max_part_size)

    def _load_shard_files(self, indices: Sequence[int]) -> ImageDataset:
        assert self._shard_set is not None
        return load_unlabeled_dataset(self._shard_set.select_subset(indices), **self.shard_options)


def assign_shards(
    shard_count: int, finished_parts: Sequence[PartSummary], process_count: int
) -> list[list[Assignment]]:
    """Divide the unfinished shards among processes.

    Args:
        shard_count: The number of shards.
        finished_parts: The parts of an earlier run.
        process_count: The number of processes.

    Returns:
        The work of each rank. A shard goes to one process, except that the shards of the last, incomplete round are
        each divided among several, so that none is idle.
    """
    finished_indices: dict[int, frozenset[int]] = dict.fromkeys(range(shard_count), frozenset())
    for part in finished_parts:
        finished_indices[part.shard_index] |= {part.part_index}
        if len(finished_indices[part.shard_index]) == part.part_count:
            del finished_indices[part.shard_index]
    pending_shards = list(finished_indices.items())
    assignments: list[list[Assignment]] = [[] for _ in range(process_count)]
    for start in range(0, len(pending_shards), process_count):
        round_shards = pending_shards[start : start + process_count]
        for position, (shard_index, indices) in enumerate(round_shards):
            ranks = range(position, process_count, len(round_shards))
            for offset, rank in enumerate(ranks):
                assignments[rank].append(Assignment(shard_index, slice(offset, None, len(ranks)), indices))
    return assignments


def iterate_parts(
    data: ShardedData, assignments: Sequence[Assignment], max_part_size: int
) -> Iterator[tuple[PartSummary, ImageDataset]]:
    """List the shards of one process, one at a time, and divide each into parts of equal size.

    Args:
        data: The images.
        assignments: The process's share of `assign_shards`.
        max_part_size: The maximum number of images in a part.

    Yields:
        The images of each part, with its summary as it is before any image has failed. An empty shard has one part.
    """
    for assignment in assignments:
        shard = data.load_shard(assignment.shard_index, max_part_size)
        part_count = max(1, math.ceil(len(shard) / max_part_size))
        for part_index in assignment.select_parts(part_count):
            indices = range(len(shard) * part_index // part_count, len(shard) * (part_index + 1) // part_count)
            excluded_files = {} if part_index else dict(shard.excluded_files)
            summary = PartSummary(assignment.shard_index, part_index, part_count, len(indices), {}, excluded_files)
            yield summary, shard if part_count == 1 else shard.select_subset(indices)


def compute_dataset_signature(dataset: ImageDataset) -> str:
    """Hash the paths of a dataset, with the sizes and timestamps of its files or with its in-memory images.

    Args:
        dataset: The dataset.

    Returns:
        Text that changes when an image does.
    """
    signatures = _hash_images(dataset) if dataset.is_in_memory else dataset.compute_signatures().tolist()
    return compute_fingerprint(dataset.paths, signatures)


def compute_fingerprint(*values: object) -> str:
    """Hash values in a way that is the same in every process.

    Args:
        *values: Values whose `ascii` representation is complete.

    Returns:
        32 hexadecimal digits.
    """
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())


def _select_evenly(count: int, max_count: int) -> list[int]:
    indices: list[int] = np.linspace(0, count - 1, min(count, max_count)).round().astype(int).tolist()
    return indices


def _hash_images(dataset: ImageDataset) -> list[object]:
    """Return the content hash and size of each image, or the type of error that makes it unreadable."""
    samples = dataset.get_samples(range(len(dataset)))
    download_samples(samples)
    return [
        type(result).__name__ if isinstance(result, Exception) else (result[0], result[1] and result[1].pixels.shape)
        for result in read_samples(samples, None)
    ]

"""Finds the image of a dataset that each annotation record describes. Records give paths from any directory."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

from twinview.data.codecs.registry import get_suffix, has_image_suffix
from twinview.data.image_dataset import ImageDataset
from twinview.data.readers.annotations.records import AnnotatedImage
from twinview.data.readers.directory_layout import SPLIT_KEYWORD_PATTERN, SPLIT_NAMES
from twinview.data.storage.locations import join_location, parse_location
from twinview.errors import TwinviewError, format_parameter

# How well a record fits an image. A greater tuple is a better fit.
Rank = tuple[int, ...]


@dataclass
class ImageMatches:
    """The assignment of annotation records to the images of a dataset.

    Attributes:
        records_by_index: The records of each image that has any, by its index in the dataset.
        missing_records: The records whose image was not found.
    """

    records_by_index: dict[int, list[AnnotatedImage]] = field(default_factory=dict)
    missing_records: list[AnnotatedImage] = field(default_factory=list)


def match_images(dataset: ImageDataset, records: Sequence[AnnotatedImage]) -> ImageMatches:
    """Assign each record to the image whose path ends in the record's path, or that the record's path ends in.

    Args:
        dataset: The images, without repeated paths.
        records: The annotations.

    Returns:
        The assignment. A record is left out if it describes a file that exists outside the dataset.

    Raises:
        TwinviewError: If a record fits two images equally well, or an image fits two different records.
    """
    index = _ImageIndex(dataset)
    adjacent_indices = list(map(index.find_adjacent_image, records))
    # If no record leads into the dataset, that is a copy of the annotated images, such as an archive of them.
    is_original = any(image_index is not None for image_index in adjacent_indices)
    matches = ImageMatches()
    claims = defaultdict[int, list[tuple[Rank, AnnotatedImage]]](list)
    for record, adjacent_index in zip(records, adjacent_indices, strict=True):
        if adjacent_index is not None:
            claims[adjacent_index].append(((1,), record))
        elif is_original and join_location(record.source.parent, _normalize_path(record.paths[0])).is_file():
            continue
        elif best_match := index.find_best_image(record):
            rank, image_index = best_match
            claims[image_index].append(((0, *rank), record))
        else:
            matches.missing_records.append(record)

    for image_index, ranked_records in sorted(claims.items()):
        best_rank = max(rank for rank, _ in ranked_records)
        best_records = [record for rank, record in ranked_records if rank == best_rank]
        if len(paths := sorted({_normalize_path(record.paths[0]) for record in best_records})) > 1:
            raise TwinviewError(
                f"The annotations of both {paths[0]} and {paths[1]} match {dataset.paths[image_index]}. "
                f"Set {format_parameter('data')} to the directory that those paths start from."
            )
        matches.records_by_index[image_index] = best_records
        matches.missing_records += [record for rank, record in ranked_records if rank != best_rank]
    return matches


def find_split_name(path: str) -> str | None:
    """Find the split that a path is named for.

    Args:
        path: A path such as "instances_val2017.json" or "train/boxes.json".

    Returns:
        The canonical name of the last split in it, or None.
    """
    keywords = [match[1] for match in SPLIT_KEYWORD_PATTERN.finditer(path.lower())]
    return SPLIT_NAMES[keywords[-1]] if keywords else None


class _ImageIndex:
    """The images of a dataset, by location and by each trailing part of their paths."""

    def __init__(self, dataset: ImageDataset) -> None:
        self._dataset = dataset
        self._resolve_directory = cache(lambda directory: _normalize_path(str(parse_location(directory).resolve())))
        self._locations = [self._resolve_location(dataset.get_location(index)) for index in range(len(dataset))]
        self._index_by_location = {location: index for index, location in enumerate(self._locations)}
        self._indices_by_path = defaultdict[str, list[int]](list)
        self._indices_by_tail = defaultdict[str, list[int]](list)
        for index, path in enumerate(map(_normalize_path, dataset.paths)):
            for spelling in {path, posixpath.splitext(path)[0]}:
                self._indices_by_path[spelling].append(index)
                for tail in _iterate_tails(spelling):
                    self._indices_by_tail[tail].append(index)

    def find_adjacent_image(self, record: AnnotatedImage) -> int | None:
        """Find the image that the record's path leads to from the annotation file."""
        location = join_location(record.source.parent, record.paths[0].replace("\\", "/"))
        return self._index_by_location.get(self._resolve_location(str(location)))

    def find_best_image(self, record: AnnotatedImage) -> tuple[Rank, int] | None:
        """Find the image that fits the first of the record's paths that any image fits, with the rank of that fit."""
        for position, path in enumerate(map(_normalize_path, record.paths)):
            indices = self._indices_by_tail.get(path) or next(
                filter(None, map(self._indices_by_path.get, _iterate_tails(path))), None
            )
            if not indices:
                continue
            ranked = sorted(
                (((-position, *self._rank_image(record, path, index)), index) for index in indices), reverse=True
            )
            if len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
                raise TwinviewError(
                    f"{record.source}: the image {path!r} could be {self._dataset.paths[ranked[1][1]]} or "
                    f"{self._dataset.paths[ranked[0][1]]}. Set {format_parameter('data')} to the directory that holds "
                    "only the annotated images."
                )
            return ranked[0]
        return None

    def _rank_image(self, record: AnnotatedImage, path: str, index: int) -> Rank:
        """Prefer a longer common path, then a directory named for the annotations' split, then a nearer directory."""
        image_parts = self._locations[index].split("/")
        source_parts = self._resolve_location(str(record.source)).split("/")
        source_split = record.split or find_split_name("/".join(source_parts[-2:]))
        image_split = find_split_name(posixpath.dirname(self._dataset.paths[index]))
        return (
            _count_common_parts(path.split("/")[-2::-1], image_parts[-2::-1]),
            source_split is not None and source_split == image_split,
            _count_common_parts(source_parts, image_parts),
            "JPEGImages" in image_parts,  # Pascal VOC has masks and previews of the same names beside it.
        )

    def _resolve_location(self, location: str) -> str:
        """Follow the links to a file's directory, but not a link to the file, whose own name the records use."""
        directory, _, name = location.replace(os.sep, "/").rpartition("/")
        return f"{self._resolve_directory(directory or '/')}/{_normalize_path(name)}"


def _normalize_path(path: str) -> str:
    """Remove the differences between systems: separators, Unicode composition and the letter case of the suffix."""
    path = posixpath.normpath(unicodedata.normalize("NFC", path.strip().replace("\\", "/")))
    return posixpath.splitext(path)[0] + get_suffix(path) if has_image_suffix(path) else path


def _iterate_tails(path: str) -> Iterator[str]:
    """Yield a/b/c, then b/c, then c."""
    while path:
        yield path
        path = path.partition("/")[2]


def _count_common_parts(first: list[str], second: list[str]) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 - it compares whole components

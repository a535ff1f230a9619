"""Reader for zip and tar files, and for sets of them, such as WebDataset shards."""

import re
from dataclasses import replace

from twinview.data.codecs.video import has_video_suffix
from twinview.data.failures import describe_most_common_failure, warn_about_failures
from twinview.data.image_dataset import ImageDataset
from twinview.data.readers.directory import (
    apply_layout,
    apply_metadata,
    collect_images,
    has_metadata_file,
    report_archive_problems,
)
from twinview.data.readers.file_listing import UnreadableArchiveError, list_files
from twinview.data.readers.options import ReadOptions
from twinview.data.readers.shard_set import ShardSet
from twinview.data.readers.sidecars import apply_sidecars, find_sidecars
from twinview.data.storage.archive_index import ARCHIVE_NAME_PATTERN
from twinview.data.storage.locations import VirtualPath
from twinview.errors import TwinviewError

# The number that ends a shard's name, as in train-000012, train-0001-of-0016 or 00012.
SHARD_NUMBER_PATTERN = re.compile(r"(^|[-_.])\d+([-_]of[-_]\d+)?$")


def read_archive_shards(shards: ShardSet, options: ReadOptions, is_subset: bool) -> ImageDataset:
    """List the images in archives, with the annotations that they would have in a directory.

    Args:
        shards: The archives.
        options: The options that the user set.
        is_subset: Whether the caller reads a larger set part by part. A part without images is then not an error.

    Returns:
        The images, sorted by archive and then by path. The root of a single file that the user named is that archive.

    Raises:
        TwinviewError: If no archive holds an image, and `is_subset` is false.
    """
    is_single_file = shards.source_path == shards.root / shards.paths[0]
    if is_single_file:
        root = VirtualPath(str(shards.source_path))
        listing = list_files(root)
        excluded_files = report_archive_problems(root)
    else:
        root = VirtualPath(str(shards.root))
        listing, excluded_files = _list_archives(shards, is_subset)
    if is_subset and not listing[0] and not any(map(has_video_suffix, listing[1])):
        excluded_files = dict.fromkeys(shards.paths, "the archive has no images") | excluded_files
        return ImageDataset.from_paths(shards.name, [], root=root, excluded_files=excluded_files)

    dataset = collect_images(shards.name, root, listing, excluded_files, options)
    directories = [path.rpartition("/")[0] for path in dataset.paths]
    dataset = apply_layout(dataset, directories if is_single_file else _rename_archives(directories, shards.paths))
    dataset = replace(dataset, source_path=shards.source_path)
    sidecars = find_sidecars(dataset.paths, listing[1], _select_sidecar_suffixes(shards, options, is_subset))
    # A metadata file marks an ordinary directory, whose JSON files may be of any kind.
    if sidecars and not has_metadata_file(listing[1]):
        return apply_sidecars(dataset, sidecars, options.columns)
    return apply_metadata(dataset, listing[1], options)


def _select_sidecar_suffixes(shards: ShardSet, options: ReadOptions, is_subset: bool) -> tuple[str, ...]:
    is_webdataset = not shards.paths[0].partition("?")[0].lower().endswith(".zip")
    if not is_webdataset or options.annotations is not None:
        return ()
    if options.columns.ignores_labels:  # Splits and groups still matter to training, but not to streamed inference.
        return () if is_subset else (".json",)
    return (".json", ".cls")


def _list_archives(shards: ShardSet, is_subset: bool) -> tuple[tuple[list[str], list[str]], dict[str, str]]:
    """Return the images and the other members of all archives, and the reason for each omission."""
    image_paths = []
    other_paths = []
    failures = {}
    excluded_files = {}
    for shard in shards.paths:
        archive = VirtualPath(str(shards.root)) / shard
        try:
            shard_image_paths, shard_other_paths = list_files(archive)
        except UnreadableArchiveError as error:
            failures[shard] = error.reason
            continue
        image_paths += [f"{shard}/{path}" for path in shard_image_paths]
        other_paths += [f"{shard}/{path}" for path in shard_other_paths]
        for path, reason in report_archive_problems(archive).items():
            excluded_files[shard if path == "." else f"{shard}/{path}"] = reason
    if failures and not (image_paths or is_subset):
        raise TwinviewError(f"Cannot read the archives of {shards.name}. {describe_most_common_failure(failures)}")
    warn_about_failures(failures, "unreadable archive")
    return (image_paths, other_paths), excluded_files | failures


def _rename_archives(directories: list[str], shard_paths: list[str]) -> list[str]:
    """Name each image's directory as if its archive were extracted under its name without the number and the suffix.

    The shards of one split then share a directory, and cat.tar next to dog.tar is a class.
    """
    shard_set = set(shard_paths)

    def rename_directory(directory: str) -> str:
        parts = directory.split("/")
        depth = next(depth for depth in range(len(parts)) if "/".join(parts[: depth + 1]) in shard_set)
        parts[depth] = SHARD_NUMBER_PATTERN.sub("", ARCHIVE_NAME_PATTERN.sub("", parts[depth]))
        return "/".join(filter(None, parts))

    new_names = {directory: rename_directory(directory) for directory in set(directories)}
    return [new_names[directory] for directory in directories]

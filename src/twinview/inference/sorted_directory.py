"""The directory of `predict --sort-into`: one subdirectory for each class, with links to its images or copies of them.

A registry in the directory lists each entry that twinview created, with the link's target or the copy's digest. A rerun
deletes only such entries. An image that the user has moved to another class stays there, since that is a label.
"""

import io
import json
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import numpy as np
import xxhash
from PIL import Image

from twinview.data.codecs.array_utils import DecodedImage
from twinview.data.image_dataset import ImageDataset, list_locations
from twinview.data.label_format import NO_TAGS
from twinview.data.readers.file_listing import SORTED_REGISTRY_NAME, list_files
from twinview.data.storage.locations import VirtualPath, parse_location
from twinview.data.storage.urls import is_url
from twinview.errors import TwinviewError, format_parameter
from twinview.models.tasks import Task
from twinview.utils import atomic_io
from twinview.utils.local_paths import parse_local_path
from twinview.utils.logging import logger
from twinview.utils.text import format_count
from twinview.utils.typing import IntArray, PathLike

# What Windows forbids in a name, a leading dot, which would hide it, and the empty position before a device name.
INVALID_NAME_PATTERN = re.compile(
    r'[<>:"/\\|?*\x00-\x1f]|^\.|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))', re.IGNORECASE
)
# With a hash and an extension, a name stays within the 255 bytes of ext4, APFS and NTFS.
MAX_STEM_BYTES = 220
HASH_LENGTH = 12  # In hexadecimal digits.


class SortedDirectory:
    """A destination that is validated on creation, so that a command fails before it does any work.

    Args:
        path: The directory. A leading `~` is expanded.
        task: The task of the classifier.
        dataset: The images to sort.

    Raises:
        TwinviewError: If the model predicts values, or `path` is a file, holds inputs or holds the user's own images.
    """

    def __init__(self, path: PathLike, task: Task, dataset: ImageDataset) -> None:
        self.path = parse_local_path("sort_into", path)
        self._task = task
        self._dataset = dataset
        self._registry_path = self.path / SORTED_REGISTRY_NAME
        argument = format_parameter("sort_into", path)
        if not task.has_classes:
            raise TwinviewError(
                f"{argument} needs classes or tags, but this is a regression model. Omit it, and sort the output by "
                "its `value` column."
            )
        if not os.fspath(path) or (self.path.exists() and not self.path.is_dir()):
            raise TwinviewError(f"{argument} is not a directory. Set it to another path.")
        if _contains_images(self.path, dataset):
            raise TwinviewError(f"{argument} holds images of {format_parameter('data')}. Set it to another directory.")
        # The registry hides the directory from a listing of its parent, which must not hide the user's images.
        if self.path.exists() and not self._registry_path.exists() and list_files(self.path)[0]:
            raise TwinviewError(f"{argument} holds images that twinview did not put there. Set it to a new directory.")

    def fill(self, indices: IntArray, labels: Iterable[str]) -> dict[str, int]:
        """Link or copy each image into the directory of each of its classes, and remove the outdated entries.

        Args:
            indices: The readable images of the dataset, of shape (N,).
            labels: The predicted label of each.

        Returns:
            The number of images that were predicted for each class directory, by its name.

        Raises:
            TwinviewError: If an image cannot be read, or the directory cannot be written.
        """
        images = self._dataset.select_subset(indices)
        classes = list(dict.fromkeys([*self._task.classes, NO_TAGS]))
        directory_by_class = dict(zip(classes, _create_unique_stems(classes, classes), strict=True))
        directory_names = [
            [directory_by_class[name] for name in self._task.split_label(label) or [NO_TAGS]] for label in labels
        ]
        with (
            atomic_io.create_staging_directory(self.path) as staging_directory,
            self._registry_path.open("a", buffering=1) as registry,
        ):
            entries = _EntryWriter(self._registry_path, registry, staging_directory)
            for (filename, source), names in zip(_iterate_sources(images), directory_names, strict=True):
                entries.add_image(source, [f"{name}/{filename}" for name in names])
        entries.remove_outdated_entries()
        counts = Counter(name for names in directory_names for name in names)
        return {name: counts[name] for name in directory_by_class.values() if name in counts}


class _EntryWriter:
    """Creates the entries of one run. An entry is a relative path, and its signature identifies its image."""

    def __init__(self, registry_path: Path, registry: TextIO, staging_directory: Path) -> None:
        self._root = registry_path.parent
        self._registry_path = registry_path
        self._registry = registry
        self._temporary_path = staging_directory / "entry"
        self._can_link = _try_create_link(staging_directory / "link", registry_path)
        registered = _read_registry(registry_path)
        existing = {
            f"{path.parent.name}/{path.name}": _read_signature(path)
            for path in self._root.glob("*/*")
            if path.is_symlink() or path.is_file()
        }
        self._owned = dict(registered & existing.items())
        user_signatures = {signature for entry, signature in existing.items() if entry not in self._owned}
        self._moved_signatures = user_signatures & {signature for _, signature in registered}
        self._current_entries = {
            entry for entry, signature in self._owned.items() if signature in self._moved_signatures
        }

    def add_image(self, source: Path | bytes, entries: Sequence[str]) -> None:
        """Create `entries` as links to the file `source` or with the content `source`, unless the user moved it."""
        if isinstance(source, Path) and not self._can_link:
            source = source.read_bytes()
        signature = str(source) if isinstance(source, Path) else xxhash.xxh3_128_hexdigest(source)
        if signature in self._moved_signatures:
            return
        for entry in entries:
            while entry not in self._owned and os.path.lexists(self._root / entry):  # The user's file has the name.
                stem, suffix = posixpath.splitext(entry)
                entry = f"{stem}_{suffix}"
            if self._owned.get(entry) != signature:
                self._write_entry(entry, source)
            self._current_entries.add(entry)

    def remove_outdated_entries(self) -> None:
        """Delete the entries of earlier runs that this one did not add, and rewrite the registry without them."""
        for entry in self._owned.keys() - self._current_entries:
            (self._root / entry).unlink()
            with suppress(OSError):  # The class directory is not empty.
                (self._root / entry).parent.rmdir()
        records = [(entry, self._owned[entry]) for entry in sorted(self._current_entries)]
        records += [("", signature) for signature in sorted(self._moved_signatures)]
        atomic_io.write_bytes(self._registry_path, "".join(json.dumps(record) + "\n" for record in records).encode())
        if self._moved_signatures:
            logger.warning(
                f"Left {format_count(len(self._moved_signatures), 'image')} in {self._root} where you moved or copied "
                "them, whatever the new prediction is."
            )

    def _write_entry(self, entry: str, source: Path | bytes) -> None:
        if isinstance(source, bytes):
            self._temporary_path.write_bytes(source)
        else:
            self._temporary_path.symlink_to(source)  # A hard link would change the input's metadata.
        # The entry is registered before the rename, so that it is recognized after a crash.
        self._owned[entry] = _read_signature(self._temporary_path)
        self._registry.write(json.dumps([entry, self._owned[entry]]) + "\n")
        (self._root / entry).parent.mkdir(exist_ok=True)
        self._temporary_path.replace(self._root / entry)


def _contains_images(directory: Path, dataset: ImageDataset) -> bool:
    """Check whether an image of `dataset` is below `directory`, also if its location leads there through a link."""
    if dataset.is_in_memory or not directory.exists():
        return False
    real_directory = directory.resolve()
    parents = {Path(location).parent for location in list_locations(dataset) if not is_url(location)}
    return any(parent.resolve().is_relative_to(real_directory) for parent in parents)


def _try_create_link(path: Path, target: Path) -> bool:
    try:
        path.symlink_to(target)
    except OSError:  # Windows requires a privilege, and some file systems have no links.
        return False
    return True


def _read_registry(path: Path) -> set[tuple[str, str]]:
    records = set()
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):  # A crash can truncate a line.
            entry, signature = json.loads(line)
            records.add((entry, signature))
    return records


def _read_signature(path: Path) -> str:
    return str(path.readlink()) if path.is_symlink() else xxhash.xxh3_128_hexdigest(path.read_bytes())


def _iterate_sources(images: ImageDataset) -> Iterator[tuple[str, Path | bytes]]:
    """Yield each image's file name, with its path if it is a local file, and otherwise with the content of a copy."""
    has_file = [images.get_file(index) is not None for index in range(len(images))]
    basenames = [VirtualPath(location).name for location in list_locations(images)]  # A URL's query is no suffix.
    # The name of a box, a frame or a row ends in its fragment, which has no extension.
    names = [
        posixpath.splitext(name) if is_file else (name, "") for name, is_file in zip(basenames, has_file, strict=True)
    ]
    stems = _create_unique_stems([stem for stem, _ in names], images.paths)
    decoded_images = images.read_images([index for index, is_file in enumerate(has_file) if not is_file], None)
    for index, (stem, (_, suffix)) in enumerate(zip(stems, names, strict=True)):
        if (file := images.get_file(index)) is not None:
            location = parse_location(images.get_location(index))
            filename = INVALID_NAME_PATTERN.sub("_", stem + suffix)
            yield filename, location if isinstance(location, Path) else file.read_bytes()
            continue
        image = next(decoded_images)
        if isinstance(image, Exception):
            raise TwinviewError(f"{images.paths[index]} is no longer readable: {image}. Rerun the command.")
        suffix, content = _encode_image(image)
        yield stem + suffix, content


def _create_unique_stems(stems: Sequence[str], keys: Sequence[str]) -> list[str]:
    """Make names valid on every platform. Where those of different `keys` would then collide, add a hash of the key."""
    valid_stems = [
        INVALID_NAME_PATTERN.sub("_", os.fsencode(stem)[:MAX_STEM_BYTES].decode(errors="ignore")) or "_"
        for stem in stems
    ]
    counts = Counter(stem.casefold() for stem, _ in set(zip(valid_stems, keys, strict=True)))
    return [
        stem if counts[stem.casefold()] == 1 else f"{stem}-{xxhash.xxh3_64_hexdigest(os.fsencode(key))[:HASH_LENGTH]}"
        for stem, key in zip(valid_stems, keys, strict=True)
    ]


def _encode_image(image: DecodedImage) -> tuple[str, bytes]:
    """Return the extension and the content of a lossless file."""
    pixels = image.pixels
    buffer = io.BytesIO()
    if pixels.dtype != np.uint8 or pixels.shape[2] not in (1, 3):
        np.save(buffer, pixels)
        return ".npy", buffer.getvalue()
    Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels).save(buffer, "PNG")
    return ".png", buffer.getvalue()

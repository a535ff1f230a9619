"""The dataset type that every reader returns: image locations and annotations, without decoded pixels."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched, chain, filterfalse
from typing import Any

import numpy as np
import xxhash

from twinview.config.types import TaskName
from twinview.data.class_names import sort_classes
from twinview.data.codecs.array_utils import DecodedImage
from twinview.data.label_format import RawLabels, split_tags
from twinview.data.samples import Sample, SequenceItem, download_samples, read_samples, resolve_samples, split_fragment
from twinview.data.storage.files import StoredFile
from twinview.data.storage.locations import Location, join_all_paths, join_paths, make_absolute
from twinview.data.storage.resolver import ArchiveFinder
from twinview.data.storage.urls import is_url
from twinview.errors import TwinviewError, format_parameter
from twinview.utils.logging import logger
from twinview.utils.text import format_count
from twinview.utils.typing import HashArray, IntArray

HELD_OUT_SPLITS = ("val", "test")
# A pass over the whole dataset resolves this many samples at a time, which bounds the memory of their handles.
RESOLVE_BATCH_SIZE = 4096


@dataclass(frozen=True)
class ImageDataset:
    """An immutable list of images with their labels, splits and groups. Images are decoded only on request.

    Attributes:
        name: How messages refer to the dataset.
        paths: Each image's identifier: a path relative to `root`, or a URL. It may lead into an archive, and may end
            in a fragment that selects a row, box or frame. An in-memory image has a name, such as its index.
        labels: Each image's class name, or None if it is unlabeled. See `task` for tags and numbers.
        splits: Each image's split ("train", "val", "test" or "unlabeled"), or None if the source declares none.
        groups: Each image's group, such as a patient, or None.
        root: The directory, archive or URL that `paths` are relative to. None means the working directory.
        in_memory_images: The PIL images, arrays, tensors or encoded files, if the dataset does not consist of files.
        source_path: The directory, file or pattern of shards that the user passed.
        is_explicit_list: Whether the user enumerated the images, and so expects one result for each, in order.
        excluded_files: The reason for each file that the reader skipped, by path.
        label_error: Why the labels cannot be used as classes. Only an operation that needs labels raises it.
        pretraining_excluded_splits: The splits that `select_pretraining_images` removes.
        picked_from: The `source_path` from which `pick` selected these images.
        path_column: The path column that the user named for `source_path`.
        picked_from_path_column: The path column that the user named for `picked_from`.
        has_manifest_labels: Whether the labels come from a manifest, a metadata file or a DataFrame.
        has_predicted_labels: Whether the labels are the output of `predict` instead of ground truth.
        cluster_labeled_paths: The paths whose label was assigned to a whole cluster.
        annotations_path: The box annotations that the user passed with `source_path`.
        fps: The frame rate that the user passed with `source_path`.
        picked_from_annotations: The box annotations that the user passed with `picked_from`.
        picked_from_fps: The frame rate that the user passed with `picked_from`.
        task: What `parse_targets` read the labels as, after which they are spelled as in `label_format`.
        raw_labels: The label cells as they were written, from which `parse_targets` reads tags or numbers.
        unsure_labels: The tentative label of each path that a reviewer marked as unsure. Its entry in `labels` is None.
        excluded_images: The rows that a reviewer marked as excluded, which are not in `paths`.
        class_order: The classes in the order of their keys on the review page.
    """

    name: str
    paths: list[str]
    labels: list[str | None]
    splits: list[str | None]
    groups: list[str | None]
    root: Location | None = None
    in_memory_images: Sequence[Any] | None = None
    source_path: Location | None = None
    is_explicit_list: bool = False
    excluded_files: Mapping[str, str] = field(default_factory=dict)
    label_error: str | None = None
    pretraining_excluded_splits: tuple[str, ...] = HELD_OUT_SPLITS
    picked_from: Location | None = None
    path_column: str | None = None
    picked_from_path_column: str | None = None
    has_manifest_labels: bool = False
    has_predicted_labels: bool = False
    cluster_labeled_paths: frozenset[str] = frozenset()
    annotations_path: Location | None = None
    fps: float | None = None
    picked_from_annotations: Location | None = None
    picked_from_fps: float | None = None
    task: TaskName | None = None
    raw_labels: RawLabels | None = None
    unsure_labels: Mapping[str, str | None] = field(default_factory=dict)
    excluded_images: ImageDataset | None = None
    class_order: tuple[str, ...] = ()

    @classmethod
    def from_paths(cls, name: str, paths: list[str], **fields: Any) -> ImageDataset:
        """Create a dataset without annotations.

        Args:
            name: How messages refer to the dataset.
            paths: Each image's path.
            **fields: Values for the optional attributes, such as `root`.

        Returns:
            A dataset whose labels, splits and groups are all None.
        """
        count = len(paths)
        return cls(name, paths, labels=[None] * count, splits=[None] * count, groups=[None] * count, **fields)

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def is_in_memory(self) -> bool:
        """Whether the images are Python objects, in which case `paths` do not name files."""
        return self.in_memory_images is not None

    @cached_property
    def is_remote(self) -> bool:
        """Whether any image is at a URL."""
        return is_url(str(self.root)) or any(map(is_url, self.paths))

    @property
    def classes(self) -> list[str]:
        """The class names or tags in index order. Empty for regression, and if there is a `label_error`."""
        if self.label_error or self.task == "regression":
            return []
        if self.task == "multi-label":
            return sort_classes(tag for label in set(self.labels) if label for tag in split_tags(label))
        return sort_classes(label for label in self.labels if label is not None)

    @property
    def inferred_label_paths(self) -> set[str]:
        """The paths labeled by cluster or by `predict`, whose labels therefore depend on a model's features."""
        labeled_paths = {path for path, label in zip(self.paths, self.labels, strict=True) if label is not None}
        return labeled_paths if self.has_predicted_labels else labeled_paths & self.cluster_labeled_paths

    def select_subset(self, indices: Iterable[int]) -> ImageDataset:
        """Select images by index, without fetching in-memory images.

        Args:
            indices: The indices of the images, in the order of the result. They may repeat.

        Returns:
            A dataset with one image for each index.
        """
        index_list = [int(index) for index in indices]
        in_memory_images = None
        if self.in_memory_images is not None:
            in_memory_images = LazySubset(self.in_memory_images.__getitem__, index_list)
        return replace(
            self,
            paths=[self.paths[index] for index in index_list],
            labels=[self.labels[index] for index in index_list],
            splits=[self.splits[index] for index in index_list],
            groups=[self.groups[index] for index in index_list],
            in_memory_images=in_memory_images,
        )

    def sample_subset(self, max_count: int) -> ImageDataset:
        """Sample the images whose paths have the lowest hashes.

        Unlike a seeded permutation, this keeps cached features useful: adding images to the dataset changes little
        of the sample, and a larger sample contains every smaller one.

        Args:
            max_count: The maximum sample size.

        Returns:
            The sampled images, in their original order.
        """
        if max_count >= len(self):
            return self
        path_hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, map(os.fsencode, self.paths)), np.uint64, len(self))
        return self.select_subset(np.sort(path_hashes.argsort()[:max_count]))

    def select_paths(self, paths: list[str]) -> ImageDataset:
        """Select files by path.

        Args:
            paths: Paths relative to `root`. One that is not in this dataset gets no label, split or group.

        Returns:
            A dataset with exactly these paths.
        """
        index_by_path = {path: index for index, path in enumerate(self.paths)}
        indices = [index_by_path.get(path) for path in paths]

        def select_values(values: list[str | None]) -> list[str | None]:
            return [None if index is None else values[index] for index in indices]

        return replace(
            self,
            paths=paths,
            labels=select_values(self.labels),
            splits=select_values(self.splits),
            groups=select_values(self.groups),
        )

    def drop_repeated_paths(self) -> ImageDataset:
        """Keep the first occurrence of each path, so that a file listed twice does not get twice the weight."""
        first_index_by_path: dict[str, int] = {}
        for index, path in enumerate(self.paths):
            first_index_by_path.setdefault(path, index)
        if len(first_index_by_path) == len(self):
            return self
        return self.select_subset(first_index_by_path.values())

    def select_pretraining_images(self) -> ImageDataset:
        """Remove the held-out splits and repeated paths.

        Raises:
            TwinviewError: If every image is held out.
        """
        indices = [index for index, split in enumerate(self.splits) if split not in self.pretraining_excluded_splits]
        if not indices:
            raise TwinviewError(
                f"{self.name} has no training images: all of its {format_count(len(self), 'image')} are in a val or "
                "test split."
            )
        excluded_count = len(self) - len(indices)
        if excluded_count == 0:
            return self.drop_repeated_paths()
        split_names = " and ".join(split for split in self.pretraining_excluded_splits if split in self.splits)
        logger.warning(
            f"Excluding {format_count(excluded_count, 'image')} in {split_names}, which are held out for evaluation."
        )
        return self.select_subset(indices).drop_repeated_paths()

    def select_labeled_images(self, *, allow_predictions: bool = False) -> ImageDataset:
        """Select the images that have a label, for an operation that needs classes.

        Args:
            allow_predictions: Whether to accept the output of `predict`. It can be trained on, but supports no
                accuracy estimate.

        Returns:
            The labeled images, without repeated paths.

        Raises:
            TwinviewError: If the labels are ambiguous, are predictions, or have fewer than 2 classes.
        """
        if self.label_error:
            raise TwinviewError(self.label_error)
        if self.has_predicted_labels and not allow_predictions:
            raise TwinviewError(
                f"The labels in {self.name} are the output of `predict`, not ground truth: a score on them measures "
                f"agreement with that model. Set {format_parameter('label_column')} to the column with the true "
                f"labels, or pass {format_parameter('label_column', 'label')} if you have reviewed every row."
            )
        class_count = len(self.classes)
        if class_count < 2 and self.task in (None, "single-label"):
            raise TwinviewError(
                f"Labels of 2 or more classes are required, but {self.name} has {format_count(class_count, 'class')}. "
                "Put the images in one directory per class, or list them in a CSV manifest with path and label columns."
            )
        indices = [index for index, label in enumerate(self.labels) if label is not None]
        unlabeled_splits = set(self.splits) - {self.splits[index] for index in indices}
        for split in HELD_OUT_SPLITS:
            if split in unlabeled_splits:
                logger.warning(
                    f"The {split} images of {self.name} have no labels, so they are not scored. Put them in one "
                    "directory per class, or list them in a CSV manifest with path, label and split columns."
                )
        return self.select_subset(indices).drop_repeated_paths()

    def encode_labels(self, classes: Sequence[str]) -> IntArray:
        """Convert the labels to class indices.

        Args:
            classes: The class names in class-index order.

        Returns:
            Indices of shape (N,), with -1 for an image that is unlabeled or whose label is not in `classes`.
        """
        index_by_class: dict[str | None, int] = {name: index for index, name in enumerate(classes)}
        return np.array([index_by_class.get(label, -1) for label in self.labels])

    def encode_groups(self) -> IntArray | None:
        """Number the groups in order of first appearance.

        Returns:
            Group ids of shape (N,), or None if no image has a group. An image without a group gets a unique id.
        """
        if not any(self.groups):
            return None
        group_ids: dict[str | int, int] = {}
        return np.array(
            [group_ids.setdefault(group or index, len(group_ids)) for index, group in enumerate(self.groups)]
        )

    def get_location(self, index: int) -> str:
        """Get the identifier of an image in a form that can be read, and compared, without this dataset.

        Args:
            index: The image's index.

        Returns:
            A URL, or a normalized absolute path with symbolic links unresolved. It is not always a file to `open`.
        """
        return make_absolute(join_paths(str(self.root or ""), self.paths[index]))

    def get_samples(self, indices: Iterable[int]) -> Sequence[Sample]:
        """Get the handles that `read_samples` takes.

        Args:
            indices: The indices of the images.

        Returns:
            The sample for each index.
        """
        if self.in_memory_images is not None:
            return [SequenceItem(self.in_memory_images, index) for index in indices]
        return resolve_samples(join_all_paths(self.root, [self.paths[index] for index in indices]))

    def get_file(self, index: int) -> StoredFile | None:
        """Get the encoded file of an image.

        Args:
            index: The image's index.

        Returns:
            The file, or None if the image is a fragment of a file or is in memory.
        """
        (sample,) = self.get_samples([index])
        return sample if isinstance(sample, StoredFile) else None

    def compute_signatures(self) -> HashArray:
        """Hash the location and the version of each image's file, without reading the images.

        Returns:
            Signatures of shape (N,), with 0 for an image that is inaccessible or in memory.
        """
        batches = map(self.get_samples, batched(range(len(self)), RESOLVE_BATCH_SIZE, strict=False))
        return np.fromiter((sample.compute_signature() for batch in batches for sample in batch), np.uint64, len(self))

    def iterate_input_files(self) -> Iterator[str]:
        """Yield the local files that the dataset is read from, which a command must not overwrite."""
        sources = [str(location) for location in (self.source_path, self.annotations_path) if location]
        identifiers = () if self.is_in_memory else map(self.get_location, range(len(self)))
        finder = ArchiveFinder()
        previous_path = None
        for location in filterfalse(is_url, chain(sources, identifiers)):
            archive, name = finder.split_location(split_fragment(location)[0])
            path = archive.name if archive else name
            if path != previous_path:
                yield path
            previous_path = path

    def read_images(self, indices: Iterable[int], min_size: int | None = None) -> Iterator[DecodedImage | Exception]:
        """Decode several images, with concurrent downloads and one pass over a file that consecutive images share.

        Args:
            indices: The indices of the images.
            min_size: If set, a large image may be decoded at a reduced size, with both edges at least this long.

        Yields:
            Each image, or the exception that makes it unreadable.

        Raises:
            StorageError: If the network or the cache fails.
        """
        samples = self.get_samples(indices)
        download_samples(samples)
        for result in read_samples(samples, min_size):
            image = result if isinstance(result, Exception) else result[1]
            assert image is not None
            yield image

    def read_image(self, index: int, min_size: int | None = None) -> DecodedImage:
        """Decode one image.

        Args:
            index: The image's index.
            min_size: If set, a large image may be decoded at a reduced size, with both edges at least this long.

        Returns:
            The image, with pixels of shape (H, W, C).

        Raises:
            Exception: If the image is unreadable. Each decoding library has its own exception types.
        """
        (image,) = self.read_images([index], min_size)
        if isinstance(image, Exception):
            raise image
        return image


@dataclass(frozen=True)
class LazySubset(Sequence[Any]):
    """A view of selected items of a map-style dataset, which fetches an item each time it is accessed.

    Attributes:
        get_item: Fetches the item at an index of the underlying dataset.
        indices: The selected indices of the underlying dataset.
    """

    get_item: Callable[[int], Any]
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: Any) -> Any:
        return self.get_item(self.indices[position])


def list_locations(dataset: ImageDataset) -> list[str]:
    """List the identifiers by which the images of different datasets are compared.

    Args:
        dataset: The images.

    Returns:
        The location of each image, or its path if it is in memory.
    """
    return dataset.paths if dataset.is_in_memory else list(map(dataset.get_location, range(len(dataset))))


def hash_group_names(groups: Iterable[str | None]) -> HashArray:
    """Hash group names, so that a saved model can recognize a group, such as a patient, without storing its name.

    Args:
        groups: Each image's group, or None.

    Returns:
        Hashes of shape (N,), with 0 for an image without a group.
    """
    return np.array([xxhash.xxh3_64_intdigest(os.fsencode(group)) if group else 0 for group in groups], np.uint64)

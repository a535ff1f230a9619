"""The complete manifest that a review starts from: every image with its label, split, group and review status."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from twinview.config.types import TaskName
from twinview.curation.review_record import ReviewRecord
from twinview.data.class_names import sort_classes
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.image_dataset import HELD_OUT_SPLITS, ImageDataset, LazySubset, list_locations
from twinview.data.label_format import split_tags
from twinview.data.review_status import EXCLUDED, UNSURE
from twinview.data.targets import parse_targets
from twinview.errors import TwinviewError
from twinview.models.encoder import Encoder
from twinview.utils.logging import logger


class ReviewRow(NamedTuple):
    """One image of a manifest.

    Attributes:
        location: The absolute identifier of the image, or its path if it is in memory.
        label: Its label. It is not trained on if there is a `status`.
        split: Its split, if it has one.
        group: Its group, if it has one.
        status: `EXCLUDED`, `UNSURE` or None.
        is_inferred: Whether the label came from naming a cluster or from `predict`.
    """

    location: str
    label: str | None = None
    split: str | None = None
    group: str | None = None
    status: str | None = None
    is_inferred: bool = False

    @property
    def is_held_out(self) -> bool:
        """Whether the image is in the validation or the test split."""
        return self.split in HELD_OUT_SPLITS


@dataclass(frozen=True)
class ReviewManifest:
    """The rows that a review saves, whether or not it shows them.

    Attributes:
        source: The dataset that the command was given.
        rows: One row for each location.
        task: The type of the labels, or None if they leave a doubt. They are then edited as classes.
        class_order: The classes or tags whose keys are already assigned, with "" for a free key.
    """

    source: ImageDataset
    rows: list[ReviewRow]
    task: TaskName | None
    class_order: Sequence[str]

    @classmethod
    def from_dataset(
        cls, dataset: ImageDataset, model: Encoder, decoded: DecodedDataset | None = None
    ) -> ReviewManifest:
        """List every image of a dataset, including those that an earlier review excluded.

        Args:
            dataset: The images. Their task is inferred unless it is set.
            model: The command's model. If it is trained for the same task, its classes are offered too.
            decoded: The readable images. If given, the unlabeled ones get the statuses that the model's run records.

        Returns:
            The manifest.
        """
        task = None
        try:
            dataset = parse_targets(dataset).dataset
            task = dataset.task
        except TwinviewError as error:  # The command does not need the labels, so it must not fail because of them.
            logger.warning(f"The saved manifest may lack or misread labels. {error}")
        rows = list_review_rows(dataset)
        if decoded is not None:  # A saved row without its status would include the image again.
            marked_rows = {row.location: row for row in create_marked_rows(model, decoded, dataset)}
            rows = [marked_rows.get(row.location, row) if row.label is None and not row.status else row for row in rows]
        return cls(dataset, rows, task, resolve_class_order(dataset, model))

    @property
    def classes(self) -> list[str]:
        """`class_order`, followed by the other classes or tags of the rows. A regression task has none."""
        if self.task == "regression":
            return []
        names = {row.label for row in self.rows if row.label is not None}
        if self.task == "multi-label":
            names = {tag for label in names for tag in split_tags(label)}
        return extend_class_order(self.class_order, sort_classes(names))

    def find_rows(self, images: ImageDataset) -> list[int]:
        """Find the rows of some images.

        Args:
            images: Images that the manifest lists.

        Returns:
            The index into `rows` of each image.
        """
        return [self._row_indices[location] for location in list_locations(images)]

    @cached_property
    def _row_indices(self) -> dict[str, int]:
        return {row.location: index for index, row in enumerate(self.rows)}


def select_locations(dataset: ImageDataset, locations: Sequence[str]) -> ImageDataset:
    """Create a dataset from which the images of some rows can be read.

    Args:
        dataset: The dataset that the command was given.
        locations: Its images, or files elsewhere that have a stored label.

    Returns:
        One image for each location, without annotations.
    """
    images = ImageDataset.from_paths(dataset.name, list(locations))
    if dataset.in_memory_images is None:
        return images
    image_sources = dataset.in_memory_images
    index_by_path = {path: index for index, path in enumerate(dataset.paths)}

    def get_image(index: int) -> object:
        location = locations[index]
        return image_sources[index_by_path[location]] if location in index_by_path else location

    return replace(images, in_memory_images=LazySubset(get_image, range(len(locations))))


def create_rows(images: ImageDataset) -> list[ReviewRow]:
    """Convert images to rows.

    Args:
        images: Any dataset.

    Returns:
        One row for each image, in order.
    """
    rows = []
    for index, (location, path) in enumerate(zip(list_locations(images), images.paths, strict=True)):
        label = images.unsure_labels.get(path, images.labels[index])
        status = UNSURE if path in images.unsure_labels else None
        # An unsure label stays inferred, since removing its mark restores it.
        is_inferred = label is not None and (images.has_predicted_labels or path in images.cluster_labeled_paths)
        rows.append(ReviewRow(location, label, images.splits[index], images.groups[index], status, is_inferred))
    return rows


def create_marked_rows(model: Encoder, decoded: DecodedDataset, source: ImageDataset) -> list[ReviewRow]:
    """Convert the images that the earlier reviews of a model's run marked to rows.

    Args:
        model: Any model.
        decoded: The candidate images.
        source: The dataset that they were selected from, with its `task` set if that is known.

    Returns:
        One row for each marked image, with its status. It has its earlier label too if `source` has the model's task.
    """
    marks = ReviewRecord.read(model.provenance.run_directory).match_images(decoded, source)
    return [
        row._replace(label=mark.label if source.task == model.spec.task else None, status=mark.status)
        for row, mark in zip(create_rows(decoded.images.select_subset(marks)), marks.values(), strict=True)
    ]


def list_review_rows(dataset: ImageDataset) -> list[ReviewRow]:
    """List the complete manifest of a dataset.

    Args:
        dataset: The images, with the statuses of an earlier review if it was read from a manifest.

    Returns:
        One row for each distinct location, followed by those of the excluded images.
    """
    rows = create_rows(dataset)
    if dataset.excluded_images is not None and not dataset.is_in_memory:
        rows += [row._replace(status=EXCLUDED) for row in create_rows(dataset.excluded_images)]
    return list({row.location: row for row in rows}.values())


def resolve_class_order(dataset: ImageDataset, model: Encoder) -> list[str]:
    """Find the keys that earlier reviews gave the classes.

    Args:
        dataset: Images whose `task` is set. The keys of their manifest take precedence.
        model: Any model. Its keys and classes apply only if it is trained for that task.

    Returns:
        The classes or tags in the order of their keys, with "" for a free key.
    """
    if dataset.class_order or not (model.classes and model.task.has_classes and model.task.name == dataset.task):
        return list(dataset.class_order)
    return extend_class_order(ReviewRecord.read(model.provenance.run_directory).class_order, model.classes)


def extend_class_order(class_order: Sequence[str], names: Iterable[str]) -> list[str]:
    """Assign the next keys to the names that have none.

    Args:
        class_order: The names that have a key, with "" for a free key.
        names: Further names, which may repeat or be in `class_order`.

    Returns:
        The distinct names in the order of their keys.
    """
    extended_order = []
    assigned_names = set()
    for name in (*class_order, *names):
        if name not in assigned_names or not name:
            extended_order.append(name)
            assigned_names.add(name)
    return extended_order

"""What a classifier's run directory keeps of its reviews besides labels: the marked images and the class keys.

The next round is usually picked from the directory of images and not from the manifest, so it would lose both.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path

from twinview.curation.image_signatures import decode_signature_thumbnails
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.image_dataset import ImageDataset, list_locations
from twinview.data.review_status import EXCLUDED, UNSURE, select_unsure_images
from twinview.models.config import ModelConfig
from twinview.utils.atomic_io import read_json, write_json

RECORD_FILENAME = "review.json"
# Among identical images, a mark prefers the one at its location, then one with its file name, and then any.
LOCATION_KEY_FUNCTIONS: tuple[Callable[[str], str], ...] = (str, lambda location: Path(location).name, lambda _: "")


@dataclass(frozen=True)
class MarkedImage:
    """An image that a review excluded or marked as unsure.

    Attributes:
        location: Its absolute identifier at that time.
        content_hash: Identifies it after it has been moved.
        status: `EXCLUDED` or `UNSURE`.
        label: The label that it had, which was not trained on.
    """

    location: str
    content_hash: int
    status: str
    label: str | None


@dataclass(frozen=True)
class ReviewRecord:
    """The content of a run's review.json.

    Attributes:
        class_order: The classes or tags in the order of their keys on the page, with "" for a free key.
        marked_images: The images that have a review status.
    """

    class_order: tuple[str, ...] = ()
    marked_images: list[MarkedImage] = field(default_factory=list)

    @classmethod
    def read(cls, run_directory: Path | None) -> ReviewRecord:
        """Read the record of a run.

        Args:
            run_directory: The run, or None for a model without one.

        Returns:
            The record, which is empty if the run has none.

        Raises:
            TwinviewError: If the file is damaged.
        """
        if run_directory is None or not (path := run_directory / RECORD_FILENAME).exists():
            return cls()
        return read_json(path, cls)

    def match_images(self, decoded: DecodedDataset, source: ImageDataset) -> dict[int, MarkedImage]:
        """Find the marked images by content. Each mark matches one image, since an excluded copy has an original.

        Args:
            decoded: The candidate images.
            source: The dataset that they were selected from. A mark of one of its other images matches no candidate.

        Returns:
            The mark of each matching image, by its index in `decoded`, in ascending order.
        """
        if not self.marked_images:
            return {}
        locations = list_locations(decoded.images)
        other_locations = _collect_locations(source).difference(locations)
        unmatched_marks = [mark for mark in self.marked_images if mark.location not in other_locations]
        marks: dict[int, MarkedImage] = {}
        for get_key in LOCATION_KEY_FUNCTIONS:
            marks_by_key = defaultdict(list)
            for mark in unmatched_marks:
                marks_by_key[mark.content_hash, get_key(mark.location)].append(mark)
            for index, (content_hash, location) in enumerate(zip(decoded.hashes.tolist(), locations, strict=True)):
                if index not in marks and (candidates := marks_by_key.get((content_hash, get_key(location)))):
                    marks[index] = candidates.pop()
            unmatched_marks = list(chain.from_iterable(marks_by_key.values()))
        return dict(sorted(marks.items()))

    def merge_dataset(self, dataset: ImageDataset, spec: ModelConfig) -> ReviewRecord:
        """Add the statuses and keys of a dataset, which take precedence. An image that it lists loses its earlier mark.

        Args:
            dataset: The data of a `finetune` call.
            spec: A model's config, with which the marked images are decoded.

        Returns:
            The merged record.
        """
        class_order = dataset.class_order or self.class_order
        if dataset.is_in_memory:
            return ReviewRecord(class_order, self.marked_images)
        new_marks = [
            *_list_marked_images(select_unsure_images(dataset), UNSURE, spec),
            *_list_marked_images(dataset.excluded_images, EXCLUDED, spec),
        ]
        new_hashes = {mark.content_hash for mark in new_marks}  # These replace the marks of images that have moved.
        locations = _collect_locations(dataset) if self.marked_images else set()
        earlier_marks = [
            mark
            for mark in self.marked_images
            if mark.location not in locations and mark.content_hash not in new_hashes
        ]
        return ReviewRecord(class_order, earlier_marks + new_marks)

    def write_update(self, run_directory: Path, dataset: ImageDataset, spec: ModelConfig) -> None:
        """Write the result of `merge_dataset`, unless it equals this record.

        Args:
            run_directory: The finished run.
            dataset: The data that it was trained on.
            spec: Its model's config.
        """
        if (record := self.merge_dataset(dataset, spec)) != self:
            write_json(run_directory / RECORD_FILENAME, asdict(record))


def _collect_locations(dataset: ImageDataset) -> set[str]:
    """Collect the locations of a dataset's images, including the excluded ones."""
    return {location for images in (dataset, dataset.excluded_images) if images for location in list_locations(images)}


def _list_marked_images(images: ImageDataset | None, status: str, spec: ModelConfig) -> list[MarkedImage]:
    """Hash the readable images. An unreadable one cannot be trained on in any case."""
    if not images:
        return []
    decoded = decode_signature_thumbnails(images, spec)
    readable = decoded.images
    return [
        MarkedImage(readable.get_location(index), content_hash, status, images.unsure_labels.get(path, label))
        for index, (content_hash, path, label) in enumerate(
            zip(decoded.hashes.tolist(), readable.paths, readable.labels, strict=True)
        )
    ]

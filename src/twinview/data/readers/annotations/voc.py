"""Parser of Pascal VOC directories. Coordinates are inclusive, and the top left pixel is (1, 1)."""

import posixpath
from collections.abc import Sequence
from xml.etree import ElementTree

from twinview.data.codecs.registry import get_suffix
from twinview.data.readers.annotations.records import AnnotatedImage, Annotations, read_entries, resolve_declared_splits
from twinview.data.storage.locations import Location, join_location

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
SPLIT_LIST_DIRECTORY = "ImageSets/Main"


def parse_voc(directory: Location, xml_paths: Sequence[str]) -> Annotations:
    """Read the boxes of VOC files, and the splits in ImageSets/Main.

    Args:
        directory: The dataset's directory, its Annotations directory, or any other with XML files.
        xml_paths: The XML files, relative to `directory`.

    Returns:
        One image for each well-formed file. The others are in `skipped`.
    """
    result = Annotations()
    splits_by_directory: dict[str, dict[str, str]] = {}
    for xml_path in xml_paths:
        location = join_location(directory, xml_path)
        content = location.read_bytes()
        try:
            # The parser loads no external entity, and expat limits the expansion of internal ones.
            root = ElementTree.fromstring(content)
        except (ElementTree.ParseError, LookupError, ValueError) as error:  # The last two are for its encoding.
            result.skipped[xml_path] = f"malformed XML: {error}"
            continue
        if root.tag != "annotation":
            result.skipped[xml_path] = f"not a Pascal VOC file: its root element is <{root.tag}>"
            continue
        image = _parse_image(root, location)
        if (parent := str(location.parent)) not in splits_by_directory:
            splits_by_directory[parent] = _read_splits(location.parent.parent / SPLIT_LIST_DIRECTORY)
        image.split = splits_by_directory[parent].get(location.stem)
        result.images.append(image)
    return result


def _parse_image(root: ElementTree.Element, location: Location) -> AnnotatedImage:
    # The file's own name identifies the image, as in the VOC devkit: <filename> is stale once the pair is renamed.
    filename = posixpath.basename(root.findtext("filename", "").strip().replace("\\", "/"))
    paths = dict.fromkeys([location.stem + get_suffix(filename), location.stem, filename or location.stem])
    image = AnnotatedImage(list(paths), location, declared_size=_parse_size(root))
    # Only direct children are read: a person's <part> elements have names and boxes too.
    for number, element in enumerate(root.findall("object"), start=1):
        name = f"object {number}"
        try:
            x_min, y_min, x_max, y_max = (float(element.findtext(f"bndbox/{tag}", "")) for tag in CORNER_TAGS)
        except ValueError:
            image.skipped_boxes[name] = f"<bndbox> must have a number in each of {', '.join(CORNER_TAGS)}"
        else:
            image.add_box(name, element.findtext("name", ""), (x_min - 1, y_min - 1, x_max, y_max))
    return image


def _parse_size(root: ElementTree.Element) -> tuple[int, int] | None:
    """Return the declared size, unless it is absent or 0, which labeling tools write when they cannot tell."""
    try:
        width, height = (round(float(root.findtext(f"size/{tag}", ""))) for tag in ("width", "height"))
    except ValueError, OverflowError:
        return None
    return (width, height) if width and height else None


def _read_splits(list_directory: Location) -> dict[str, str]:
    """Map each image id in the split lists to its split."""

    def read_ids(name: str) -> list[str]:
        location = list_directory / f"{name}.txt"
        return read_entries(location) if location.is_file() else []

    ids_by_split = {split: read_ids(split) for split in ("train", "val", "test")}
    val_ids = set(ids_by_split["val"])
    ids_by_split["train"] += [image_id for image_id in read_ids("trainval") if image_id not in val_ids]
    return resolve_declared_splits(ids_by_split, str(list_directory))

"""Parser of COCO detection files. A `bbox` is [x, y, width, height] in pixels, counted from 0."""

import json
from typing import Any, NotRequired, TypedDict

from twinview.data.readers.annotations.records import AnnotatedImage, Annotations
from twinview.data.storage.locations import Location
from twinview.errors import TwinviewError
from twinview.utils.validation import get_type_adapter


class _CocoImage(TypedDict):
    id: int | str
    file_name: str
    width: NotRequired[float | None]
    height: NotRequired[float | None]


class _CocoCategory(TypedDict):
    id: int | str
    name: str | int


class _CocoFile(TypedDict):
    images: list[_CocoImage]
    categories: list[_CocoCategory]
    annotations: list[dict[str, Any]]  # They are checked one by one, so that a bad one costs only its own box.


def parse_coco(location: Location, split: str | None = None) -> Annotations:
    """Read the boxes of a COCO file. Crowd regions are skipped, since each covers many objects.

    Args:
        location: The JSON file.
        split: The split of its images, if that is known.

    Returns:
        Its images, in its order.

    Raises:
        TwinviewError: If the file is not JSON, lacks a required key, or repeats the id of an image or a category.
    """
    content = _read_coco_file(location)
    # Ids are compared as text, since converters write the same id as a number in one table and as text in another.
    images = {str(entry["id"]): _create_image(entry, location, split) for entry in content["images"]}
    class_names = {str(entry["id"]): str(entry["name"]) for entry in content["categories"]}
    for key, id_count, entries in (
        ("images", len(images), content["images"]),
        ("categories", len(class_names), content["categories"]),
    ):
        if id_count < len(entries):
            raise TwinviewError(f"{location}: two entries of {key!r} have the same id, so its boxes are ambiguous.")

    result = Annotations(list(images.values()))
    for index, entry in enumerate(content["annotations"]):
        name = f"annotations[{index}]"
        if (image := images.get(str(entry.get("image_id")))) is None:
            result.skipped[f"{location.name} ({name})"] = f"no image has the id {entry.get('image_id')!r}"
        else:
            _add_object(image, name, entry, class_names)
    return result


def _read_coco_file(location: Location) -> _CocoFile:
    from pydantic import ValidationError

    try:
        content: _CocoFile = get_type_adapter(_CocoFile).validate_python(json.loads(location.read_bytes()))
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"])) or "the top level"
        raise TwinviewError(
            f"{location} is not a COCO detection file, which has the lists images, annotations and categories. "
            f"{key}: {problem['msg']}."
        ) from None
    except (json.JSONDecodeError, UnicodeError) as error:
        raise TwinviewError(f"{location} is not valid JSON: {error}") from error
    return content


def _create_image(entry: _CocoImage, location: Location, split: str | None) -> AnnotatedImage:
    width = entry.get("width")
    height = entry.get("height")
    declared_size = (round(width), round(height)) if width and height else None
    return AnnotatedImage([entry["file_name"]], location, declared_size=declared_size, split=split)


def _add_object(image: AnnotatedImage, name: str, entry: dict[str, Any], class_names: dict[str, str]) -> None:
    label = class_names.get(str(entry.get("category_id")))
    if entry.get("iscrowd") in (1, "1"):
        image.skipped_boxes[name] = "a crowd region, not one object"
    elif label is None:
        image.skipped_boxes[name] = f"no category has the id {entry.get('category_id')!r}"
    else:
        try:
            x, y, width, height = map(float, entry["bbox"])
        except KeyError, TypeError, ValueError:
            image.skipped_boxes[name] = f"bbox must be [x, y, width, height]; got {entry.get('bbox')!r}"
        else:
            image.add_box(name, label, (x, y, x + width, y + height))

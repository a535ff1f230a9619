"""COCO, YOLO and Pascal VOC boxes as samples."""

import json
import shutil

import numpy as np
import pytest
from helpers.box_annotations import (
    HEIGHT,
    OBJECTS,
    WIDTH,
    WRITERS,
    create_coco,
    format_voc,
    write_coco,
    write_text,
    write_voc,
    write_yolo,
)
from helpers.synthetic_data import create_smooth_image, write_image
from PIL import ExifTags, Image, ImageOps

from twinview.data.boxes import split_box_path
from twinview.data.factory import load_dataset
from twinview.errors import TwinviewError

ALL_OBJECTS = [entry for objects in OBJECTS.values() for entry in objects]
CAT = ("cat", 2, 4, 20, 30)


def list_objects(dataset):
    return [(label, *split_box_path(path)[1]) for path, label in zip(dataset.paths, dataset.labels, strict=True)]


def list_images(dataset):
    return [split_box_path(path)[0] for path in dataset.paths]


def write_sample_images(root, *paths):
    for seed, path in enumerate(paths):
        write_image(root / path, create_smooth_image(seed, HEIGHT, WIDTH))


def load_coco(root, content, name="boxes.json"):
    return load_dataset(root, annotations=write_text(root / name, json.dumps(content)))


@pytest.mark.parametrize("format_name", WRITERS)
def test_annotations_give_same_samples_in_every_format(format_name, tmp_path):
    dataset = load_dataset(tmp_path, annotations=WRITERS[format_name](tmp_path))
    assert list_objects(dataset) == ALL_OBJECTS
    assert dataset.splits == ["train"] * 4 + ["val"] * 2
    assert dataset.encode_groups().tolist() == [0, 0, 0, 1, 2, 2]
    assert dataset.excluded_files == {}


@pytest.mark.parametrize("format_name", WRITERS)
def test_annotations_are_read_from_archive(format_name, tmp_path, caplog):
    annotations = WRITERS[format_name](tmp_path / "data").relative_to(tmp_path / "data")
    archive = shutil.make_archive(tmp_path / "archive", "zip", tmp_path / "data")
    for location in (f"{archive}/{annotations}", tmp_path / "data" / annotations):
        assert list_objects(load_dataset(archive, annotations=location)) == ALL_OBJECTS
    load_dataset(archive)
    assert "Ignoring the box annotations" in caplog.text


@pytest.mark.parametrize("format_name", WRITERS)
def test_unused_annotations_get_notice_with_working_argument(format_name, tmp_path, caplog):
    annotations = WRITERS[format_name](tmp_path)
    assert len(load_dataset(tmp_path)) == len(OBJECTS)
    assert f"annotations={str(annotations)!r}" in caplog.text
    caplog.clear()
    load_dataset(tmp_path, annotations=annotations)
    assert caplog.text == ""


def test_other_metadata_files_get_no_notice(tmp_path, caplog):
    write_sample_images(tmp_path, "a.png")
    for name, text in {"a.json": '{"images": 3}', "a.xml": "<camera/>", "a.yaml": "train: true"}.items():
        write_text(tmp_path / name, text)
    load_dataset(tmp_path)
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"iscrowd": 1}, "crowd"),
        ({"bbox": [5, 5, 0, 10]}, "empty"),
        ({"bbox": [20, 20, -10, -10]}, "empty"),
        ({"bbox": [60, 5, 30, 10]}, "outside"),
        ({"bbox": [1, 2, 3]}, "bbox must be"),
        ({"bbox": None}, "bbox must be"),
        ({"bbox": [1, 2, float("nan"), 4]}, "finite"),
        ({"category_id": 99}, "no category"),
        ({"image_id": 99}, "no image"),
    ],
)
def test_coco_skips_and_lists_unusable_box(change, reason, tmp_path, caplog):
    write_sample_images(tmp_path, "a.png")
    content = create_coco({"a.png": [CAT, ("dog", 1, 1, 9, 9)]})
    content["annotations"][1] |= change
    dataset = load_coco(tmp_path, content)
    assert list_objects(dataset) == [CAT]
    ((name, actual_reason),) = dataset.excluded_files.items()
    assert "annotations[1]" in name
    assert reason in actual_reason
    assert reason in caplog.text


def test_box_is_rounded_and_clipped(tmp_path):
    write_sample_images(tmp_path, "a.png")
    dataset = load_coco(tmp_path, create_coco({"a.png": [("cat", -3, 1.6, 66, 20.4)]}))
    assert list_objects(dataset) == [("cat", 0, 2, WIDTH, 20)]


def test_box_with_two_labels_is_listed(tmp_path):
    write_sample_images(tmp_path, "a.png")
    dataset = load_coco(tmp_path, create_coco({"a.png": [CAT, ("dog", *CAT[1:]), ("dog", 1, 1, 9, 9)]}))
    assert len(dataset) == 1
    assert list(dataset.excluded_files.values()) == ["the same box is labeled cat and dog"] * 2


def test_missing_resized_and_corrupt_images_are_listed(tmp_path):
    write_sample_images(tmp_path, "x/good.png")
    write_image(tmp_path / "x" / "small.png", create_smooth_image())
    write_text(tmp_path / "x" / "corrupt.png", "text")
    names = ["x/good.png", "x/small.png", "x/corrupt.png", "y/good.png"]
    dataset = load_coco(tmp_path, create_coco({name: [CAT] for name in names}))
    assert list_images(dataset) == ["x/good.png"]
    assert "is 32 x 24, but its annotations are for 64 x 48" in dataset.excluded_files["x/small.png"]
    assert "not an image" in dataset.excluded_files["x/corrupt.png"]
    assert "is not in" in dataset.excluded_files["y/good.png"]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", [3, 6])
def test_coordinates_refer_to_displayed_image(suffix, orientation, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = write_image(tmp_path / f"a{suffix}", create_smooth_image(0, HEIGHT, WIDTH), exif=exif)
    displayed = ImageOps.exif_transpose(Image.open(path))
    dataset = load_coco(tmp_path, create_coco({path.name: [CAT]}, displayed.size))
    np.testing.assert_array_equal(dataset.read_image(0).pixels, displayed.crop(CAT[1:]))
    if orientation == 6:
        with pytest.raises(TwinviewError, match=r"no usable box.*EXIF orientation"):
            load_coco(tmp_path, create_coco({path.name: [CAT]}))


@pytest.mark.parametrize("filename", ["a.jpg", "./x/a.jpg", "C:\\old\\x\\a.JPG", "/old/x/a.jpg"])
def test_coco_file_name_may_start_from_any_directory(filename, tmp_path):
    write_sample_images(tmp_path, "x/a.jpg", "x/b.jpg")
    assert list_images(load_coco(tmp_path, create_coco({filename: [CAT]}))) == ["x/a.jpg"]


def test_coco_directory_gives_each_file_its_split(tmp_path):
    write_sample_images(tmp_path, "train2017/1.jpg", "val2017/1.jpg")
    for name, entry in {"train": CAT, "val": ("dog", 1, 1, 9, 9)}.items():
        content = json.dumps(create_coco({"1.jpg": [entry]}))
        for task in ("instances", "person_keypoints"):
            write_text(tmp_path / "annotations" / f"{task}_{name}2017.json", content)
    dataset = load_dataset(tmp_path, annotations=tmp_path / "annotations")
    assert list_images(dataset) == ["train2017/1.jpg", "val2017/1.jpg"]
    assert (dataset.labels, dataset.splits) == (["cat", "dog"], ["train", "val"])
    assert len(set(dataset.groups)) == 2


def test_coco_refuses_ambiguous_file_name(tmp_path):
    write_sample_images(tmp_path, "x/a.jpg", "y/a.jpg")
    with pytest.raises(TwinviewError, match=r"could be x/a\.jpg or y/a\.jpg"):
        load_coco(tmp_path, create_coco({"a.jpg": [CAT]}))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", "{", "not valid JSON"),
        ("a.json", "[]", "not a COCO detection file"),
        ("a.json", '{"images": [{"id": 1}], "annotations": [], "categories": []}', "images.0.file_name"),
        ("a.json", json.dumps(create_coco({"other.png": [CAT]})), "other.png: the annotated image is not in"),
        ("a.yaml", "names: [", "not valid YAML"),
        ("a.yaml", "train: .", "names"),
        ("a.yaml", "names: [cat]\ntrain: missing", "leads to no images"),
        ("a.xml", "<annotation>", "malformed XML"),
        ("a.txt", "", "is not a COCO file"),
    ],
)
def test_malformed_annotations_are_refused_with_cause(name, text, message, tmp_path):
    write_sample_images(tmp_path, "a.png")
    with pytest.raises(TwinviewError, match=message):
        load_dataset(tmp_path, annotations=write_text(tmp_path / name, text))


def test_yolo_reads_polygons_and_lists_malformed_lines(tmp_path):
    annotations = write_yolo(tmp_path)
    lines = ["1 .25 .5 .75 .25 .5 1", "", "0.0 .5 .5 .5 .5 0.93", "2 .5 .5 .5 .5", "cat .5 .5 .5 .5", "0 32 24 10 10"]
    write_text(tmp_path / "labels/train/a.txt", "\ufeff" + "\r\n".join(lines))
    (tmp_path / "labels/train/b.txt").unlink()
    dataset = load_dataset(tmp_path / "images" / "train", annotations=annotations)
    assert list_objects(dataset) == [("dog", 16, 12, 48, 48), ("cat", 16, 12, 48, 36)]
    assert list(dataset.excluded_files) == [f"a.jpg (line {number})" for number in (4, 5, 6)]


def test_yolo_ignores_keypoints(tmp_path):
    write_sample_images(tmp_path, "images/a.png")
    write_text(tmp_path / "labels/a.txt", "0 .5 .5 .5 .5 .1 .1 .9 .9")
    annotations = write_text(tmp_path / "data.yaml", "train: images\nkpt_shape: [2, 2]\nnc: 1")
    assert list_objects(load_dataset(tmp_path, annotations=annotations)) == [("0", 16, 12, 48, 36)]


@pytest.mark.parametrize(
    "entries",
    [
        "path: /content/elsewhere\ntrain: images/train\nval: [images/val]",
        "train: ../images/train\nvalid: ../images/val\ntest: ../images/test",
        "path: images\ntrain: train\nval: ../val.txt",
        "train: images/train\nval: images",
    ],
)
def test_yolo_resolves_split_entries(entries, tmp_path):
    write_text(write_yolo(tmp_path), f"{entries}\nnames:\n  0: no\n  1: 007\n")
    write_text(tmp_path / "val.txt", "./images/val/c.jpg\n")
    dataset = load_dataset(tmp_path, annotations=tmp_path)
    assert dataset.splits == ["train"] * 4 + ["val"] * 2
    assert set(dataset.labels) == {"no", "007"}


def test_voc_ignores_parts_and_stale_filename(tmp_path):
    write_sample_images(tmp_path, "new.png", "old.jpg")
    part = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>"
    write_text(tmp_path / "new.xml", format_voc("old.jpg", [CAT]).replace("<object>", f"<object>{part}"))
    dataset = load_dataset(tmp_path, annotations=tmp_path)
    assert (list_images(dataset), list_objects(dataset)) == (["new.png"], [CAT])


def test_voc_lists_malformed_file_and_reads_the_others(tmp_path):
    write_text(write_voc(tmp_path) / "Annotations" / "a.xml", "<annotation><object>")
    dataset = load_dataset(tmp_path / "JPEGImages", annotations=tmp_path / "Annotations")
    assert dataset.splits == ["train", "val", "val"]
    assert "malformed XML" in dataset.excluded_files["a.xml"]


def test_box_group_does_not_depend_on_data_directory(tmp_path):
    annotations = write_coco(tmp_path)
    subset = load_dataset(tmp_path / "images" / "val", annotations=annotations)
    assert subset.groups == load_dataset(tmp_path, annotations=annotations).groups[-2:]

"""One small set of annotated images, written in each annotation format."""

import json

from helpers.synthetic_data import create_smooth_image, write_image

WIDTH = 64
HEIGHT = 48
CLASSES = ("cat", "dog")
# The objects of each image, as (class, x_min, y_min, x_max, y_max) with exclusive maxima.
OBJECTS = {
    "train/a": [("cat", 0, 0, 20, 30), ("dog", 11, 7, 64, 48), ("cat", 30, 3, 47, 20)],
    "train/b": [("dog", 5, 5, 25, 26)],
    "val/c": [("cat", 9, 13, 40, 44), ("dog", 1, 1, 12, 14)],
}


def write_images(directory, get_name=lambda key: key):
    for seed, key in enumerate(OBJECTS):
        write_image(directory / f"{get_name(key)}.jpg", create_smooth_image(seed, HEIGHT, WIDTH))


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def create_coco(objects_by_filename, size=(WIDTH, HEIGHT)):
    content = {"images": [], "annotations": [], "categories": [{"id": 7, "name": "cat"}, {"id": 3, "name": "dog"}]}
    for image_id, (filename, objects) in enumerate(objects_by_filename.items(), start=10):
        content["images"].append({"id": image_id, "file_name": filename, "width": size[0], "height": size[1]})
        content["annotations"] += [
            {"image_id": image_id, "category_id": 7 if name == "cat" else 3, "bbox": [x, y, right - x, bottom - y]}
            for name, x, y, right, bottom in objects
        ]
    return content


def format_voc(filename, objects):
    elements = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{right}</xmax>"
        f"<ymax>{bottom}</ymax></bndbox></object>"
        for name, x, y, right, bottom in objects
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f"<annotation><filename>{filename}</filename>{size}{elements}</annotation>"


def write_coco(root):
    """Write the dataset in `root`, and return the value of `annotations`. So do the functions below."""
    write_images(root / "images")
    content = create_coco({f"{key}.jpg": objects for key, objects in OBJECTS.items()})
    return write_text(root / "annotations" / "boxes.json", json.dumps(content))


def write_yolo(root):
    write_images(root / "images")
    for key, objects in OBJECTS.items():
        lines = [
            f"{CLASSES.index(name)} {(x + right) / 2 / WIDTH:.6f} {(y + bottom) / 2 / HEIGHT:.6f} "
            f"{(right - x) / WIDTH:.6f} {(bottom - y) / HEIGHT:.6f}\n"
            for name, x, y, right, bottom in objects
        ]
        write_text(root / "labels" / f"{key}.txt", "".join(lines))
    return write_text(root / "data.yaml", "train: images/train\nval: images/val\ntest:\nnames: [cat, dog]\n")


def write_voc(root):
    write_images(root / "JPEGImages", lambda key: key[-1])
    for key, objects in OBJECTS.items():
        write_text(root / "Annotations" / f"{key[-1]}.xml", format_voc(f"{key[-1]}.jpg", objects))
    for name, ids in {"train": "a\nb\n", "val": "c\n", "trainval": "a\nb\nc\n"}.items():
        write_text(root / "ImageSets" / "Main" / f"{name}.txt", ids)
    return root


WRITERS = {"coco": write_coco, "yolo": write_yolo, "voc": write_voc}

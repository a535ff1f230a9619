"""Draw the synthetic parts of docs/how-to/inspect.md: brushed plates with two holes, a tenth of them with a defect.

Usage: python docs/draw_parts.py DIRECTORY
"""

import csv
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

WIDTH = 336
HEIGHT = 224
HOLE_RADIUS = 22
DEFECT_FRACTION = 0.1
UNLABELED_COUNT = 200
REFERENCE_COUNT = 60
TEST_COUNTS = {"good": 60, "defect": 20}


def draw_part(generator: np.random.Generator, is_defective: bool) -> Image.Image:
    """Draw one plate, with random texture, lighting and position, and optionally a scratch or a pit."""
    streaks = Image.fromarray(generator.normal(0, 7, (HEIGHT, WIDTH // 24)).astype(np.float32)).resize((WIDTH, HEIGHT))
    lighting = generator.uniform(140, 170) + generator.uniform(-15, 15) * np.linspace(-1, 1, WIDTH)
    plate = Image.fromarray((lighting + np.asarray(streaks)).clip(0, 255).astype(np.uint8))
    drawing = ImageDraw.Draw(plate)
    offset_x, offset_y = generator.uniform(-4, 4, 2)
    for hole_x in (48, WIDTH - 48):
        drawing.circle((hole_x + offset_x, HEIGHT / 2 + offset_y), HOLE_RADIUS, fill=25, outline=210, width=3)
    if is_defective:
        start = generator.uniform((95, 30), (WIDTH - 95, HEIGHT - 30))
        level = int(generator.uniform(70, 110))
        if generator.random() < 0.5:
            points = start + (generator.normal(0, 3, 2) + generator.normal(0, 2, (6, 2))).cumsum(axis=0)
            drawing.line(points.ravel().tolist(), fill=level, width=2)
        else:
            drawing.circle(start.tolist(), generator.uniform(3, 5), fill=level, outline=195)
    pixels = np.asarray(plate.filter(ImageFilter.GaussianBlur(0.6))) + generator.normal(0, 2, (HEIGHT, WIDTH))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_parts(directory: Path, defect_flags: list[bool], generator: np.random.Generator) -> list[Path]:
    """Write one numbered image for each of `defect_flags`, and return the paths."""
    directory.mkdir(parents=True)
    paths = [directory / f"{index:03}.png" for index in range(len(defect_flags))]
    for path, is_defective in zip(paths, defect_flags, strict=True):
        draw_part(generator, is_defective).save(path)
    return paths


def main(directory: Path) -> None:
    """Write parts/ with its true labels in answers.csv, good/, and test/ with one directory per class."""
    generator = np.random.default_rng(0)
    defect_flags = (generator.permutation(UNLABELED_COUNT) < DEFECT_FRACTION * UNLABELED_COUNT).tolist()
    paths = write_parts(directory / "parts", defect_flags, generator)
    with (directory / "answers.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label"])
        for path, is_defective in zip(paths, defect_flags, strict=True):
            writer.writerow([path.relative_to(directory).as_posix(), "defect" if is_defective else "good"])
    write_parts(directory / "good", [False] * REFERENCE_COUNT, generator)
    for label, count in TEST_COUNTS.items():
        write_parts(directory / "test" / label, [label == "defect"] * count, generator)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

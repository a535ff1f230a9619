"""Measure the precision and recall of `duplicates`: python benchmarks/duplicates.py

A tenth of each dataset gets a resized, recompressed duplicate. The synthetic datasets consist of distinct images that
look alike. The environment variable SEED selects other images and duplicates.
"""

import io
import itertools
import os
import string
from functools import partial

import numpy as np
from harness import ResultFile, create_temporary_directory, unpack_dataset
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import gaussian_filter

import twinview

SEED = int(os.environ.get("SEED", 0))
MAX_IMAGE_COUNT = 2000
SYNTHETIC_JPEG_QUALITY = 92
# Every tenth image is duplicated, with a random scale, resampling filter and JPEG quality.
DUPLICATE_INTERVAL = 10
SCALE_RANGE = (0.5, 1.0)
FILTERS = (Image.Resampling.BICUBIC, Image.Resampling.BILINEAR, Image.Resampling.LANCZOS, Image.Resampling.NEAREST)
JPEG_QUALITY_RANGE = (30, 90)
DUPLICATE_SUFFIX = "-duplicate"
PRODUCT_COLORS = ("crimson", "firebrick", "seagreen", "royalblue", "navy", "black", "grey")


def encode_jpeg(image, quality=SYNTHETIC_JPEG_QUALITY):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def read_dataset_files(dataset_name, pattern, rng):
    """Yield the contents of a random sample of a dataset's files."""
    for path in rng.permutation(sorted(unpack_dataset(dataset_name).glob(pattern)))[:MAX_IMAGE_COUNT]:
        yield path.read_bytes()


def generate_mixed_quality_tiles(rng):
    """Yield EuroSAT tiles, each recompressed at a JPEG quality from 80 to 99."""
    for contents in read_dataset_files("eurosat", "*/*", rng):
        yield encode_jpeg(Image.open(io.BytesIO(contents)), quality=int(rng.integers(80, 100)))


def generate_text_pages(rng, pair_count=150, line_count=26):
    """Yield pages of random words. The two pages of a pair differ in one line."""
    font = ImageFont.load_default(13)
    letters = list(string.ascii_lowercase)

    def generate_line():
        return " ".join("".join(rng.choice(letters, rng.integers(2, 7))) for _ in range(10))

    for _ in range(pair_count):
        lines = [generate_line() for _ in range(line_count)]
        for _ in range(2):
            lines[rng.integers(line_count)] = generate_line()
            page = Image.new("RGB", (420, 594), "white")
            ImageDraw.Draw(page).multiline_text((45, 60), "\n".join(lines), "black", font, spacing=6)
            yield encode_jpeg(page)


def generate_fixed_camera_frames(rng, frame_count=300, width=480, height=360):
    """Yield frames of one scene, each with sensor noise and an object of 12 to 30 px at a random position."""
    scene = Image.open(min(unpack_dataset("imagenette").glob("val/*/*"))).convert("RGB").resize((width, height))
    for _ in range(frame_count):
        frame = scene.copy()
        top_left = rng.uniform(0, (width - 30, height - 30))
        bottom_right = top_left + rng.uniform(12, 30, size=2)
        ImageDraw.Draw(frame).ellipse([*top_left, *bottom_right], fill=tuple(rng.integers(0, 256, size=3)))
        noisy_pixels = frame + rng.normal(0, 2, size=(height, width, 1))
        yield encode_jpeg(Image.fromarray(noisy_pixels.clip(0, 255).astype(np.uint8)))


def generate_color_variants(rng, product_count=50, size=160):
    """Yield product photos: each of several random polygons in six colors."""
    for _ in range(product_count):
        vertices = rng.uniform(10, size - 10, size=14).tolist()
        for color in rng.permutation(PRODUCT_COLORS)[:6]:
            image = Image.new("RGB", (size, size), "white")
            ImageDraw.Draw(image).polygon(vertices, fill=str(color))
            yield encode_jpeg(image)


def generate_steel_surfaces(rng, image_count=400, size=200):
    """Yield low-contrast brushed textures that share one illumination gradient."""
    illumination = 120 + 30 * np.sin(np.linspace(0.3, 2.8, size))
    for _ in range(image_count):
        texture = gaussian_filter(rng.normal(size=(size, size)), sigma=(3, 0.7))
        pixels = illumination + rng.uniform(2, 6) * texture / texture.std()
        yield encode_jpeg(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))


# Each takes a random generator, and yields the contents of image files.
IMAGE_SOURCES = {
    "imagenette": partial(read_dataset_files, "imagenette", "val/*/*"),
    "eurosat": partial(read_dataset_files, "eurosat", "*/*"),
    "eurosat-mixed-quality": generate_mixed_quality_tiles,
    "trashnet": partial(read_dataset_files, "trashnet", "*/*"),
    "elpv": partial(read_dataset_files, "elpv", "images/*"),
    "synthetic-pages": generate_text_pages,
    "synthetic-fixed-camera": generate_fixed_camera_frames,
    "synthetic-color-variants": generate_color_variants,
    "synthetic-steel": generate_steel_surfaces,
}


def write_images_with_duplicates(directory, file_contents, rng):
    """Write the images and their duplicates, and return the pairs of file names that are duplicates."""
    pairs = set()
    for index, contents in enumerate(file_contents):
        path = directory / f"{index}.jpg"
        path.write_bytes(contents)
        if index % DUPLICATE_INTERVAL == 0:
            image = Image.open(path)
            scale = rng.uniform(*SCALE_RANGE)
            resampling_filter = FILTERS[rng.integers(len(FILTERS))]
            duplicate = image.resize([round(scale * length) for length in image.size], resampling_filter)
            duplicate_path = path.with_stem(path.stem + DUPLICATE_SUFFIX)
            duplicate.save(duplicate_path, quality=int(rng.integers(*JPEG_QUALITY_RANGE, endpoint=True)))
            pairs.add(frozenset((path.name, duplicate_path.name)))
    return pairs


def has_identical_originals(directory, pair):
    """Return whether a pair derives from identical files. Some datasets have such duplicates of their own."""
    return len({(directory / name.replace(DUPLICATE_SUFFIX, "")).read_bytes() for name in pair}) == 1


def main():
    results = ResultFile("duplicates")
    # The command requires a model, but it finds these duplicates by comparing pixels.
    model = twinview.pretrain(unpack_dataset("eurosat"), create_temporary_directory(), steps=1, report=False)
    for name, generate_files in IMAGE_SOURCES.items():
        rng = np.random.default_rng(SEED)
        directory = create_temporary_directory()
        expected_pairs = write_images_with_duplicates(directory, generate_files(rng), rng)
        groups = twinview.duplicates(model, directory)["groups"]
        reported_pairs = {frozenset(pair) for group in groups for pair in itertools.combinations(group, 2)}
        true_positive_count = len(reported_pairs & expected_pairs)
        false_positive_count = sum(
            not has_identical_originals(directory, pair) for pair in reported_pairs - expected_pairs
        )
        results.add_row(
            dataset=name,
            duplicate_count=len(expected_pairs),
            precision=true_positive_count / (true_positive_count + false_positive_count),
            recall=true_positive_count / len(expected_pairs),
        )


if __name__ == "__main__":
    main()

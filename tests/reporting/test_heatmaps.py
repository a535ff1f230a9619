from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from twinview.data.image_dataset import ImageDataset
from twinview.reporting.heatmaps import MAX_FILENAME_BYTES, assign_heatmap_names, overlay_heatmap, render_heatmap


def assign_names(paths):
    return assign_heatmap_names(ImageDataset.from_paths("data", paths, root=Path("/data")))


@pytest.mark.parametrize(
    ("path", "expected_name"),
    [
        ("train/a.jpg", "train/a.jpg.png"),
        ("/data/train/a.jpg", "train/a.jpg.png"),
        ("/other/a.jpg", "_root/other/a.jpg.png"),
        ("../../a.jpg", "_parent/_parent/a.jpg.png"),
        ("/data/../a.jpg", "_parent/a.jpg.png"),
    ],
)
def test_assign_heatmap_names_stays_inside_the_directory(path, expected_name):
    assert assign_names([path]) == [expected_name]


def test_assign_heatmap_names_separates_only_different_paths():
    names = assign_names(["../a.jpg", "_parent/a.jpg", "../a.jpg"])
    assert names[1] == "_parent/a.jpg.png"
    assert names[0] == names[2] != names[1]


def test_assign_heatmap_names_shortens_long_filenames():
    names = assign_names([f"{'é' * 125}{suffix}.jpg" for suffix in "ab"])
    assert len(set(names)) == 2
    assert all(len(name.encode()) <= MAX_FILENAME_BYTES for name in names)


def test_render_heatmap_uses_fixed_scale_without_saturating():
    heatmap = render_heatmap(np.float32([[-1, 0, 2, 18, 38]]), scale=2, size=(5, 1))
    assert np.asarray(heatmap).tolist() == [[0, 0, 128, 230, 242]]


def test_overlay_heatmap_colors_only_high_levels():
    overlay = overlay_heatmap(Image.new("RGB", (2, 1), "gray"), Image.fromarray(np.uint8([[100, 220]])))
    normal_pixel, anomalous_pixel = np.asarray(overlay)[0].tolist()
    assert normal_pixel == [128, 128, 128]
    assert anomalous_pixel[0] > 2 * anomalous_pixel[1]

"""Small textured parts with pasted defects, and a model with an anomaly detector that needs no download."""

import numpy as np
import pytest
from helpers.local_timm_models import write_local_timm_model
from PIL import Image
from scipy.ndimage import gaussian_filter

import twinview
from twinview.methods.adaptation import auto_config

PART_SHAPE = (64, 96)
DEFECT_SIZE = 12
DEFECT_COLORS = {"stain": (230, 30, 30), "hole": (10, 10, 90)}


def create_part(seed, defect=None, shape=PART_SHAPE, defect_size=DEFECT_SIZE):
    """Return uint8 pixels (H, W, 3), and the center (y, x) of the defect, a key of `DEFECT_COLORS`, or None."""
    rng = np.random.default_rng(seed)
    texture = 128 + 60 * gaussian_filter(rng.standard_normal(shape, np.float32), 1, mode="wrap")
    pixels = texture.clip(0, 255).astype(np.uint8)[:, :, None].repeat(3, axis=2)
    if defect is None:
        return pixels, None
    top, left = (int(rng.integers(length - defect_size)) for length in shape)
    pixels[top : top + defect_size, left : left + defect_size] = DEFECT_COLORS[defect]
    return pixels, (top + defect_size // 2, left + defect_size // 2)


def write_parts(directory, good_count=54, defect_count=6, seed=0, defect="stain", is_labeled=False):
    """Write good_NNN.png and defect_NNN.png, in good/ and defect/ if `is_labeled`. Return defect centers by path."""
    centers = {}
    for index in range(good_count + defect_count):
        label = "good" if index < good_count else "defect"
        pixels, center = create_part((seed, index), defect if label == "defect" else None)
        path = (directory / label if is_labeled else directory) / f"{label}_{index:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
        if center is not None:
            centers[path] = center
    return centers


def adapt_with_detector(data_directory, working_directory, architecture="test_vit", **options):
    """Adapt a small random backbone at 64 x 96 px for two steps, into `working_directory / "run"`."""
    init = write_local_timm_model(working_directory / "backbone", architecture)
    options = {"init": init, "image_size": 78, "patches": True, "device": "cpu"} | options
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(auto_config.ADAPTER_DEFAULTS, "steps", 2)
        return twinview.adapt(data_directory, working_directory / "run", **options)

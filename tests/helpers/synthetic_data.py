"""Small synthetic images and models."""

import numpy as np
import torch
from PIL import Image
from torch import nn

# Settings under which `pretrain` takes a fraction of a second.
QUICK_SETTINGS = {
    "steps": 4,
    "batch_size": 16,
    "views": 2,
    "image_size": 16,
    "width": 0.25,
    "precision": "fp32",
    "report": False,
}
CLASS_NAMES = ("across", "down", "dots")


def create_smooth_image(seed=0, height=24, width=32):
    """Create a smooth color image of shape (H, W, 3) that uses the whole 8-bit range."""
    coarse_image = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), dtype=np.uint8)
    coarse_image[0, 0] = 0
    coarse_image[-1, -1] = 255
    return np.asarray(Image.fromarray(coarse_image).resize((width, height), Image.Resampling.BICUBIC))


def create_pattern_image(class_name, rng, size=24):
    """Create stripes or dots in random colors, so that only the pattern identifies the class."""
    y, x = np.mgrid[:size, :size] * rng.uniform(0.7, 1.1) + rng.uniform(0, 6)
    pattern = {"across": np.sin(y), "down": np.sin(x), "dots": np.sin(x) * np.sin(y)}[class_name]
    image = rng.uniform(80, 170, 3) + pattern[..., None] * rng.uniform(30, 70, 3) + rng.normal(0, 8, (size, size, 3))
    return image.clip(0, 255).astype(np.uint8)


def write_image(path, pixels, **save_options):
    """Save an array as an image file, creating its directory, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **save_options)
    return path


def write_class_directories(root, per_class, seed=0):
    """Write `per_class` pattern images into one subdirectory of `root` for each class, and return `root`."""
    rng = np.random.default_rng(seed)
    for class_name in CLASS_NAMES:
        for index in range(per_class):
            write_image(root / class_name / f"{index:02}.png", create_pattern_image(class_name, rng))
    return root


def write_smooth_images(root, count, first_seed=0):
    """Write `count` unlabeled images, each named after its seed, and return `root`."""
    for seed in range(first_seed, first_seed + count):
        write_image(root / f"{seed:03}.png", create_smooth_image(seed))
    return root


def create_custom_encoder():
    """Create the user-defined network of the saved-format fixtures. Its architecture must not change."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())

"""Synthetic images and features whose labels are tags or values."""

import numpy as np
import torch
from helpers.synthetic_data import write_image

TAG_NAMES = ("across", "down")
LATENT_DIM = 4


def write_striped_images(directory, count, seed=0):
    """Write images with any of two stripe patterns and a random brightness. Return their paths, tags and brightness."""
    rng = np.random.default_rng(seed)
    rows = []
    for index in range(count):
        has_tags = [index % 2 == 1, index % 4 >= 2]
        brightness = round(rng.uniform(70, 180), 1)
        stripes = np.sin(np.mgrid[:24, :24] * rng.uniform(0.7, 1.1) + rng.uniform(0, 6))[has_tags].sum(0)
        pixels = brightness + 30 * stripes[..., None] + rng.normal(0, 8, (24, 24, 3))
        path = write_image(directory / f"{index:02}.png", pixels.clip(0, 255).astype(np.uint8))
        tags = ";".join(name for name, has_tag in zip(TAG_NAMES, has_tags, strict=True) if has_tag)
        rows.append({"path": str(path), "tags": tags or "(none)", "brightness": brightness})
    return rows


def write_task_manifest(manifest_path, rows, key):
    """Write the paths of `rows` with their `key` as the label, and their split if they have one."""
    lines = [f"{row['path']},{row[key]},{row.get('split', '')}\n" for row in rows]
    manifest_path.write_text("path,label,split\n" + "".join(lines))
    return manifest_path


def create_latent_features(count, seed, feature_dim=48):
    """Return noisy features (N, D) of standard normal factors (N, LATENT_DIM), and those factors."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(count, LATENT_DIM))
    features = factors @ rng.normal(size=(LATENT_DIM, feature_dim)) + 2 * rng.normal(size=(count, feature_dim))
    return torch.tensor(features, dtype=torch.float32), factors

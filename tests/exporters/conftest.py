import numpy as np
import pytest
from helpers.exports import create_noise_image
from helpers.synthetic_data import create_smooth_image, write_image
from PIL import Image

import twinview

EXIF_ORIENTATION_TAG = 274


def write_transparent_rectangle(path, intensity):
    """Write an opaque rectangle on a transparent background of the same color."""
    pixels = np.full((24, 32, 4), intensity, np.uint8)
    pixels[..., 3] = 0
    pixels[4:12, 6:26, 3] = 255
    write_image(path, pixels)


@pytest.fixture(scope="session")
def classifier_directory(pretrained_run_directory, labeled_directory, tmp_path_factory):
    """A fine-tuned classifier. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("classifier")
    twinview.finetune(pretrained_run_directory, labeled_directory, directory, steps=3)
    return directory


@pytest.fixture(params=["encoder", "classifier"])
def model_and_layer(request, pretrained_run_directory, classifier_directory):
    """An encoder or a classifier, with the layer of `embed` that its export returns."""
    if request.param == "encoder":
        return twinview.load(pretrained_run_directory), "h"
    return twinview.load(classifier_directory), "z"


@pytest.fixture(scope="session")
def ordinary_image_paths(tmp_path_factory):
    """8-bit files with transparency, palettes, other color spaces and an EXIF orientation."""
    directory = tmp_path_factory.mktemp("ordinary")
    write_transparent_rectangle(directory / "black.png", 0)
    write_transparent_rectangle(directory / "white.png", 255)
    write_image(directory / "translucent.png", np.dstack([create_smooth_image(0), create_smooth_image(1)[..., 0]]))
    write_image(directory / "unused_alpha.png", np.dstack([create_smooth_image(2), np.zeros((24, 32), np.uint8)]))
    write_image(directory / "gray_alpha.png", create_smooth_image(3)[..., :2].copy())
    write_image(directory / "gray.jpg", create_smooth_image(4)[..., 0].copy())
    write_image(directory / "large.jpg", create_noise_image(8, 12).repeat(9, 0).repeat(9, 1), quality=95)
    Image.fromarray(create_smooth_image(5)).quantize(4).save(directory / "palette.gif", transparency=0)
    Image.fromarray(create_smooth_image(6)).convert("CMYK").save(directory / "cmyk.jpg")
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = 6
    write_image(directory / "rotated.jpg", create_smooth_image(7), exif=exif)
    return sorted(directory.iterdir())

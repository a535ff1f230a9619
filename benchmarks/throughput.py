"""Time training, augmentation and decoding against baselines: python benchmarks/throughput.py [PART ...]"""

import os

import numpy as np
import torch
from harness import (
    REPEAT_COUNT,
    SCRATCH_DIRECTORY,
    call_in_subprocess,
    create_image_directory,
    create_temporary_directory,
    measure_durations,
    run_parts,
    sample_files,
    unpack_dataset,
    use_empty_cache,
)
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import twinview
from twinview.config.schema import AugmentationConfig
from twinview.data.decoded_dataset import load_decoded_dataset
from twinview.data.factory import load_dataset
from twinview.data.preprocessing import Preprocessing
from twinview.data.statistics import compute_dataset_statistics
from twinview.transforms.multi_view import generate_views
from twinview.transforms.parameters import sample_view_parameters

# The settings that make `pretrain` do the same work as lightly_baseline.py.
MATCHED_SETTINGS = {
    "encoder": "resnet18",
    "small_stem": False,
    "image_size": 32,
    "batch_size": 256,
    "optimizer": "adamw",
    "color_strength": 0.5,
    "grey": 0.2,
    "device": "cpu",
    "report": False,
}
EPOCH_STEP_COUNT = 16
# The probability of blur for each view size. SimCLR does not blur CIFAR-10.
BLUR_PROBABILITY_BY_SIZE = {32: 0.0, 96: 0.5, 224: 0.5}
# Every 24th of Imagenette's training photos gives a batch of 125.
AUGMENTATION_IMAGE_STRIDE = 24
CIFAR_IMAGE_SIZE = 32
PHOTO_COUNT = 96
PHOTO_WIDTH = 4000
PHOTO_HEIGHT = 3000
# With noise of this amplitude, an enlarged photo takes about 3 MB, as a camera's JPEG does.
PHOTO_NOISE_AMPLITUDE = 8
PHOTO_JPEG_QUALITY = 90


def compare_epoch(results):
    """Time one epoch of ResNet-18, from the image files to saved weights."""
    image_count = EPOCH_STEP_COUNT * MATCHED_SETTINGS["batch_size"]
    directory = create_image_directory(sample_files("cifar10", "train/*/*", image_count))

    def train_with_twinview(precision, step_count):
        use_empty_cache()
        output_directory = create_temporary_directory()
        twinview.pretrain(directory, output_directory, **MATCHED_SETTINGS, steps=step_count, precision=precision)

    for precision in ("fp32", "bf16"):
        baseline = call_in_subprocess(
            "lightly_baseline",
            "time_training",
            directory=directory,
            precision=precision,
            run_count=REPEAT_COUNT,
            step_count=EPOCH_STEP_COUNT,
            weights_path=create_temporary_directory() / "weights.pt",
        )
        train_with_twinview(precision, step_count=1)  # Imports the libraries, as the baseline's trials do.
        results.add_row(
            task=f"One training epoch of ResNet-18, {precision}",
            baseline="lightly",
            baseline_seconds=baseline["seconds"],
            twinview_seconds=measure_durations(train_with_twinview, precision, EPOCH_STEP_COUNT),
        )


def compare_augmentation(results):
    for size, blur_probability in BLUR_PROBABILITY_BY_SIZE.items():
        row = call_in_subprocess("throughput", "time_augmentation", size=size, blur_probability=blur_probability)
        results.add_row(**row)


def time_augmentation(size, blur_probability):
    """Return the row for one view size. It changes process settings for both libraries, so run it in a subprocess."""
    from lightly_baseline import SimCLRTransform  # The other parts do not import lightly into twinview's process.

    twinview.configure_runtime()
    torch.set_num_threads(1)
    paths = sorted(unpack_dataset("imagenette").glob("train/*/*"))[::AUGMENTATION_IMAGE_STRIDE]
    images = [Image.open(path).convert("RGB").resize((size, size)) for path in paths]
    transform = SimCLRTransform(size, gaussian_blur=blur_probability)
    pixels = torch.from_numpy(np.stack(images))
    policy = AugmentationConfig(blur=blur_probability)
    rng = np.random.default_rng(0)

    def augment_with_twinview():
        parameters = sample_view_parameters(policy, aspect_ratios=np.ones(len(pixels)), num_channels=3, rng=rng)
        return generate_views(pixels, parameters, size)

    def augment_with_lightly():
        return [transform(image) for image in images]

    for warm_up in (augment_with_lightly, augment_with_twinview):
        warm_up()
    return {
        "task": f"Augmentation, {policy.views * len(images)} views of {size} px, one core",
        "baseline": "lightly",
        "baseline_seconds": measure_durations(augment_with_lightly),
        "twinview_seconds": measure_durations(augment_with_twinview),
    }


def compare_decoding(results):
    """Time the decoding of a directory into fixed-size uint8 images. twinview also hashes and caches them."""
    for description, directory, size, batch_size in (
        ("50,000 small files", unpack_dataset("cifar10") / "train", CIFAR_IMAGE_SIZE, 256),
        (f"{PHOTO_COUNT} photos of 12 MP", create_photo_directory(), 256, 8),
    ):
        results.add_row(
            task=f"Decoding {description}",
            baseline="torchvision ImageFolder",
            baseline_seconds=measure_durations(decode_with_torchvision, directory, size, batch_size),
            twinview_seconds=measure_durations(decode_with_twinview, directory, size),
        )


def decode_with_torchvision(directory, size, batch_size):
    transform = transforms.PILToTensor()
    if size != CIFAR_IMAGE_SIZE:
        transform = transforms.Compose([transforms.Resize((size, size)), transform])
    dataset = ImageFolder(directory, transform)
    # Forking is the fastest way to start the workers.
    for _ in DataLoader(dataset, batch_size, num_workers=os.cpu_count(), multiprocessing_context="fork"):
        pass


def decode_with_twinview(directory, size):
    use_empty_cache()
    dataset = load_dataset(directory)
    compute_dataset_statistics(dataset)
    load_decoded_dataset(dataset, Preprocessing(height=size, width=size, num_channels=3))


def create_photo_directory():
    """Return a directory of 12-megapixel JPEGs: enlarged Imagenette photos with simulated sensor noise."""
    class_directory = SCRATCH_DIRECTORY / "photos" / "all"
    if not class_directory.exists():
        paths = sorted(unpack_dataset("imagenette").glob("val/*/*"))[:PHOTO_COUNT]
        noise = np.random.default_rng(0).integers(
            -PHOTO_NOISE_AMPLITUDE, PHOTO_NOISE_AMPLITUDE + 1, (PHOTO_HEIGHT, PHOTO_WIDTH, 1), dtype=np.int16
        )
        class_directory.mkdir(parents=True)
        for index, path in enumerate(paths):
            photo = Image.open(path).convert("RGB").resize((PHOTO_WIDTH, PHOTO_HEIGHT), Image.Resampling.BILINEAR)
            pixels = (np.asarray(photo) + noise).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(class_directory / f"{index}.jpg", quality=PHOTO_JPEG_QUALITY)
    return class_directory.parent


PARTS = {"epoch": compare_epoch, "augmentation": compare_augmentation, "decoding": compare_decoding}

if __name__ == "__main__":
    run_parts("throughput", PARTS)

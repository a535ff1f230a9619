"""The baselines of gpu.py: conventional torchvision and timm loops. Each runs in its own process, without twinview."""

import itertools
import multiprocessing
import os
import time

import numpy as np
import timm
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms

WORKER_COUNT = len(os.sched_getaffinity(0))
# Up to this size, SimCLR's CIFAR-10 variant applies: a 3x3 stem, half the color jitter, and no blur.
MAX_SMALL_IMAGE_SIZE = 32
BLUR_KERNEL_SIZE = 23  # A tenth of 224 px, as in SimCLR.
PROJECTION_DIM = 128
TEMPERATURE = 0.1
# The steps on a constant batch: first for cuDNN's autotuner, then to time the model without the loader.
WARMUP_STEP_COUNT = 3
CONSTANT_BATCH_STEP_COUNT = 10
# More than any measurement consumes, so that no epoch boundary restarts the workers.
SAMPLER_BATCH_COUNT = 1000
# The embedding baseline gets the faster of these.
EMBEDDING_BATCH_SIZES = (64, 256)


class TwoViewDataset(Dataset):
    """SimCLR's pairs of views. Small images are held in memory, as in torchvision's CIFAR-10 dataset."""

    def __init__(self, directory, image_size):
        is_small = image_size <= MAX_SMALL_IMAGE_SIZE
        strength = 0.5 if is_small else 1.0
        jitter = transforms.ColorJitter(0.8 * strength, 0.8 * strength, 0.8 * strength, 0.2 * strength)
        augmentations = [
            transforms.RandomResizedCrop(image_size),
            transforms.RandomHorizontalFlip(),
            transforms.RandomApply([jitter], p=0.8),
            transforms.RandomGrayscale(p=0.2),
        ]
        if not is_small:
            augmentations.append(transforms.RandomApply([transforms.GaussianBlur(BLUR_KERNEL_SIZE)], p=0.5))
        self.transform = transforms.Compose([*augmentations, transforms.ToTensor()])
        self.files = torchvision.datasets.ImageFolder(directory)
        self.arrays = np.stack([image for image, _ in self.files]) if is_small else None

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = self.files[index][0] if self.arrays is None else Image.fromarray(self.arrays[index])
        return self.transform(image), self.transform(image)


def configure_process():
    """Enable cuDNN's autotuner, and start loader workers by forking, which is the fastest method."""
    multiprocessing.set_start_method("fork")
    torch.backends.cudnn.benchmark = True


def build_simclr_model(architecture, image_size):
    """Return a torchvision ResNet with SimCLR's projection head, on the GPU in channels-last format."""
    model = torchvision.models.get_model(architecture)
    if image_size <= MAX_SMALL_IMAGE_SIZE:
        model.conv1 = nn.Conv2d(3, 64, kernel_size=3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    dim = model.fc.in_features
    model.fc = nn.Sequential(nn.Linear(dim, dim), nn.BatchNorm1d(dim), nn.ReLU(), nn.Linear(dim, PROJECTION_DIM))
    return model.to("cuda", memory_format=torch.channels_last)


def measure_training(directory, architecture, image_size, batch_size, batches_per_worker):
    """Return the views per second of SimCLR with a worker per core, pinned memory, bf16 and channels-last."""
    configure_process()
    model = build_simclr_model(architecture, image_size)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
    positive_indices = torch.arange(2 * batch_size, device="cuda").roll(batch_size)

    def run_step(views):
        batch = torch.cat([view.cuda(non_blocking=True) for view in views]).to(memory_format=torch.channels_last)
        with torch.autocast("cuda", torch.bfloat16):
            z = F.normalize(model(batch).float())
        optimizer.zero_grad()
        logits = (z @ z.T / TEMPERATURE).fill_diagonal_(-torch.inf)
        F.cross_entropy(logits, positive_indices).backward()
        optimizer.step()

    def measure_throughput(batches, step_count):
        torch.cuda.synchronize()
        start_time = time.perf_counter()
        for views in itertools.islice(batches, step_count):
            run_step(views)
        torch.cuda.synchronize()
        return step_count * 2 * batch_size / (time.perf_counter() - start_time)

    constant_batches = itertools.repeat(torch.rand(2, batch_size, 3, image_size, image_size, device="cuda"))
    measure_throughput(constant_batches, WARMUP_STEP_COUNT)
    throughput_without_loading = measure_throughput(constant_batches, CONSTANT_BATCH_STEP_COUNT)

    dataset = TwoViewDataset(directory, image_size)
    sampler = RandomSampler(dataset, replacement=True, num_samples=SAMPLER_BATCH_COUNT * batch_size)
    batches = iter(DataLoader(dataset, batch_size, sampler=sampler, num_workers=WORKER_COUNT, pin_memory=True))
    # The workers deliver their batches in rounds, so both the warm-up and the measurement span whole rounds.
    measure_throughput(batches, WORKER_COUNT)
    return {
        "views_per_second": measure_throughput(batches, batches_per_worker * WORKER_COUNT),
        "views_per_second_without_loading": throughput_without_loading,
    }


@torch.inference_mode()
def measure_embedding(directory, model_name, output_path):
    """Embed a directory with timm's loader, which collates uint8 and normalizes on the GPU, under fp16 autocast.

    Returns:
        The `seconds` and the `batch_size` of the fastest trial. The embeddings are saved to `output_path`.
    """
    configure_process()
    model = timm.create_model(model_name, pretrained=True).eval().to("cuda", memory_format=torch.channels_last)
    data_config = timm.data.resolve_model_data_config(model)

    def embed_images(images):
        with torch.autocast("cuda", torch.float16):
            return model(images.contiguous(memory_format=torch.channels_last))

    trials = []
    for batch_size in EMBEDDING_BATCH_SIZES:
        embed_images(torch.rand(batch_size, *data_config["input_size"], device="cuda"))  # Autotuning is not timed.
        torch.cuda.synchronize()
        start_time = time.perf_counter()
        loader = timm.data.create_loader(
            timm.data.create_dataset("", directory),
            batch_size=batch_size,
            num_workers=WORKER_COUNT,
            pin_memory=True,
            persistent_workers=False,
            **data_config,
        )
        embeddings = torch.cat([embed_images(images) for images, _ in loader]).float().cpu().numpy()
        trials.append({"seconds": time.perf_counter() - start_time, "batch_size": batch_size})
    np.save(output_path, embeddings)
    return min(trials, key=lambda trial: trial["seconds"])

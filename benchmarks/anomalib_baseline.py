"""The baselines of anomalies.py: anomalib's PatchCore and AnomalyDINO. It runs in anomalib's environment.

Timings use one thread and fp32. They include image decoding, and exclude imports and model loading.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from anomalib.data.utils import read_image
from anomalib.models import AnomalyDINO, Patchcore
from anomalib.models.image.anomaly_dino.torch_model import AnomalyDINOModel
from anomalib.models.image.patchcore.torch_model import PatchcoreModel
from process_usage import get_peak_memory_bytes, measure_seconds
from threadpoolctl import threadpool_limits
from torch import Tensor

type Model = PatchcoreModel | AnomalyDINOModel
type Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Settings of one run. The model's defaults are those of anomalib 2.9.

    Attributes:
        backbone: Name of a timm model.
        image_size: Input height and width in pixels.
        neighbor_count: Number of nearest neighbors in the memory bank.
        coreset_ratio: Fraction of the patches that the memory bank keeps. 1 skips coreset selection.
        reference_count: Number of randomly sampled images to fit on. None uses all of them.
        batch_size: Number of images per forward pass.
        seed: Seed of the reference sampling and the coreset selection.
    """

    backbone: str
    image_size: tuple[int, int]
    neighbor_count: int
    coreset_ratio: float
    reference_count: int | None = None
    batch_size: int = 1
    seed: int = 0


DEFAULT_SETTINGS = {
    "patchcore": Settings(
        backbone="wide_resnet50_2.racm_in1k", image_size=(256, 256), neighbor_count=9, coreset_ratio=0.1
    ),
    "anomaly_dino": Settings(
        backbone="vit_small_patch14_dinov2.lvd142m", image_size=(252, 252), neighbor_count=1, coreset_ratio=1.0
    ),
}


def resolve_settings(model_name: str, overrides: dict[str, Any]) -> Settings:
    """Return the default settings of `model_name` with `overrides` applied.

    Raises:
        ValueError: If `model_name` is unknown.
    """
    if model_name not in DEFAULT_SETTINGS:
        raise ValueError(f"Expected model to be one of {list(DEFAULT_SETTINGS)}, got {model_name!r}.")
    return Settings(**asdict(DEFAULT_SETTINGS[model_name]) | overrides)


def select_references(paths: list[str], settings: Settings) -> list[str]:
    """Return the paths to fit on, according to `reference_count` and `seed`."""
    if settings.reference_count is None or settings.reference_count >= len(paths):
        return paths
    return random.Random(settings.seed).sample(paths, settings.reference_count)


def create_model(model_name: str, settings: Settings) -> tuple[Model, Transform]:
    """Create anomalib's pretrained torch model and its preprocessing transform."""
    if model_name == "patchcore":
        model = PatchcoreModel(
            layers=["layer2", "layer3"], backbone=settings.backbone, num_neighbors=settings.neighbor_count
        )
        return model, Patchcore.configure_pre_processor(settings.image_size).transform
    model = AnomalyDINOModel(
        num_neighbours=settings.neighbor_count,
        encoder_name=settings.backbone,
        coreset_subsampling=settings.coreset_ratio < 1,
        sampling_ratio=settings.coreset_ratio,
    )
    return model, AnomalyDINO.configure_pre_processor(settings.image_size).transform


def load_batches(paths: list[str], transform: Transform, batch_size: int) -> Iterator[Tensor]:
    """Yield the preprocessed images of `paths` in batches of shape (B, 3, H, W)."""
    for start in range(0, len(paths), batch_size):
        batch_paths = paths[start : start + batch_size]
        yield torch.stack([transform(read_image(path, as_tensor=True)) for path in batch_paths])


@torch.no_grad()
def fit_model(model: Model, batches: Iterator[Tensor], coreset_ratio: float) -> None:
    """Fill the memory bank of `model` with the patch embeddings of `batches`."""
    model.train()
    for images in batches:
        model(images)
    if isinstance(model, AnomalyDINOModel):
        model.fit()
    elif coreset_ratio < 1:
        model.subsample_embedding(coreset_ratio)
    else:
        model.memory_bank = torch.vstack(model.embedding_store)
        model.embedding_store.clear()


@torch.no_grad()
def score_images(model: Model, batches: Iterator[Tensor]) -> list[float]:
    """Return one anomaly score per image. The forward pass also computes the anomaly map."""
    model.eval()
    return [score for images in batches for score in model(images).pred_score.flatten().tolist()]


def fit_and_score(
    model_name: str, fit_paths: list[str], test_paths: list[str], overrides: dict[str, Any]
) -> dict[str, Any]:
    """Fit a model, and score the test images.

    Args:
        model_name: A key of `DEFAULT_SETTINGS`.
        fit_paths: The images to fit on, or to sample `reference_count` from.
        test_paths: The images to score.
        overrides: Fields of `Settings`.

    Returns:
        The resolved settings, the timings, the peak memory, and the scores in the order of `test_paths`.
    """
    settings = resolve_settings(model_name, overrides)
    reference_paths = select_references(fit_paths, settings)
    torch.set_num_threads(1)
    with threadpool_limits(1), redirect_stdout(sys.stderr):
        model, transform = create_model(model_name, settings)
        torch.manual_seed(settings.seed)
        np.random.seed(settings.seed)  # anomalib's random projection uses NumPy's global generator.
        with measure_seconds() as fit_seconds:
            fit_model(model, load_batches(reference_paths, transform, settings.batch_size), settings.coreset_ratio)
        with measure_seconds() as scoring_seconds:
            scores = score_images(model, load_batches(test_paths, transform, settings.batch_size))
    return {
        "settings": asdict(settings),
        "versions": {name: version(name) for name in ("anomalib", "timm", "torch")},
        "fit_image_count": len(reference_paths),
        "memory_bank_size": len(model.memory_bank),
        "fit_seconds": fit_seconds,
        "scoring_seconds_per_image": {clock: seconds / len(test_paths) for clock, seconds in scoring_seconds.items()},
        "peak_memory_bytes": get_peak_memory_bytes(),
        "scores": scores,
    }

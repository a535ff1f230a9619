"""The `demo` command."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from twinview.commands.pretrain import pretrain
from twinview.commands.preview import preview
from twinview.commands.result import create_result
from twinview.commands.types import Duration
from twinview.curation.deduplication import find_duplicate_ids
from twinview.data.factory import load_dataset
from twinview.evaluation.comparison import Candidate, Comparison, compare_candidates, create_candidates
from twinview.evaluation.splits import split_dataset
from twinview.models.embedding import decode_dataset
from twinview.reporting.training_report import REPORT_FILENAME
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.hardware import Device
from twinview.utils.typing import PathLike

# Ten tight clusters suit a high temperature, and 8 px images have no detail that a larger input size would show.
DEMO_SETTINGS: dict[str, Any] = {
    "policy": "digits",
    "temperature": 0.6,
    "head_layers": 2,
    "image_size": 16,
    "view_size": 16,
}
# The pixels of scikit-learn's digits range from 0 to this value.
MAX_DIGIT_INTENSITY = 16


class DemoResult(Comparison):
    """The result of `demo`.

    Attributes:
        data: The name of the dataset.
        pictures: The paths of the grid of augmented views and of the training report.
    """

    data: str
    pictures: list[str]


@manage_cpu_resources
def demo(out: PathLike = "twinview-demo", time: Duration = "20s", device: Device = None) -> DemoResult:
    """Pretrain on a small built-in dataset and evaluate the encoder, offline.

    It pretrains on handwritten digits without their labels, then measures the accuracy with a few labels.

    Args:
        out: The run directory.
        time: The pretraining time.
        device: "cpu", "cuda", "cuda:N" or "mps". Default: the fastest available.

    Returns:
        A dict whose `models` holds the scores of the encoder, its untrained copy and the raw pixels.

    Raises:
        TwinviewError: If `out` holds other files, or a run with other settings.
    """
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (digits.images * (255 / MAX_DIGIT_INTENSITY)).round().astype(np.uint8)
    dataset = load_dataset(list(zip(pixels, digits.target, strict=True)))
    split = split_dataset(dataset, seed=0, duplicate_ids=find_duplicate_ids(dataset))
    training_set = dataset.select_subset(split.train_indices)
    model = pretrain(training_set, out, **DEMO_SETTINGS, report_images=True, time=time, device=device)

    run_directory = Path(out).expanduser()
    views_path = run_directory / "views.png"
    if not views_path.exists():
        preview(training_set, views_path, **DEMO_SETTINGS, time=time, device=device)

    model.provenance = replace(model.provenance, name="twinview")
    candidates = create_candidates(model, decode_dataset(model, dataset))
    candidates.append(Candidate("raw pixels", torch.from_numpy(digits.data).float()))
    comparison = compare_candidates(candidates, split, "lbfgs", seed=0)
    return create_result(
        "demo",
        DemoResult(**comparison, data="digits", pictures=[str(views_path), str(run_directory / REPORT_FILENAME)]),
    )

"""The models that an encoder is compared with."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Self

import numpy as np

from twinview.checkpoint.loading import load_initial_model, resolve_encoder
from twinview.checkpoint.run_directory import RunDirectory
from twinview.config.types import Precision
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.preprocessing import can_convert_channels
from twinview.errors import TwinviewError
from twinview.models import pretrained
from twinview.models.encoder import Encoder
from twinview.models.input_batches import convert_to_model_input
from twinview.utils import hardware
from twinview.utils.logging import logger

UNTRAINED_NAME = "untrained"
# Images for the data-dependent initialization of the untrained baseline, which makes it a stronger one.
MAX_INIT_IMAGES = 256
# Above this input size the number of those images shrinks, so that their memory stays constant.
MAX_SIZE_FOR_ALL_INIT_IMAGES = 96
# Half the usual input size, which keeps the default comparison with DINOv2-S affordable on a CPU.
PRETRAINED_IMAGE_SIZE = 112


class BaselineKind(Enum):
    """Where the weights of a baseline come from.

    Attributes:
        UNTRAINED: The model's architecture, with random weights.
        INITIAL_WEIGHTS: The trained weights that the model's run started from.
        PRETRAINED: The default pretrained model.
        USER_SUPPLIED: A model that the caller named.
    """

    UNTRAINED = auto()
    INITIAL_WEIGHTS = auto()
    PRETRAINED = auto()
    USER_SUPPLIED = auto()


@dataclass(frozen=True)
class Baseline:
    """A model to compare with.

    Attributes:
        name: The name in results.
        kind: Where its weights come from.
        model: The model.
        precision: The inference precision, unless the user chooses one.
    """

    name: str
    kind: BaselineKind
    model: Encoder
    precision: Precision

    @classmethod
    def from_model(cls, model: Encoder) -> Self:
        """Wrap a model that the caller named.

        Args:
            model: The model.

        Returns:
            A `USER_SUPPLIED` baseline with the model's name and default precision.
        """
        return cls(model.name, BaselineKind.USER_SUPPLIED, model, model.default_precision)


def create_run_baselines(model: Encoder, decoded: DecodedDataset) -> list[Baseline]:
    """Create the baselines that show what a model's training achieved.

    Args:
        model: The model under evaluation.
        decoded: Images with the model's preprocessing, for the data-dependent initialization of an untrained network.

    Returns:
        The untrained network, followed by the run's initial weights if those were trained. An adapted model gets only
        the latter, because nobody would use its backbone untrained.
    """
    run_directory = model.provenance.run_directory
    if run_directory is None or not run_directory.exists():
        return [_create_untrained_baseline(model, decoded)]
    initial_baseline = _load_initial_baseline(model, run_directory)
    if model.spec.has_adapter or initial_baseline.kind is BaselineKind.UNTRAINED:
        return [initial_baseline]
    return [_create_untrained_baseline(model, decoded), initial_baseline]


def load_pretrained_baseline(model: Encoder) -> Baseline | None:
    """Load the frozen pretrained model that anyone could use instead of training.

    Args:
        model: The model under evaluation, whose device the baseline gets.

    Returns:
        The baseline, or None if it is `model` itself or cannot be loaded. A failed download logs a warning.
    """
    name = pretrained.DINOV2_SMALL
    if model.name == name or not pretrained.are_weights_available(name):
        return None
    try:
        pretrained_model = resolve_encoder(name, model.device, PRETRAINED_IMAGE_SIZE)
    except TwinviewError as error:
        logger.warning(f"Continuing without a pretrained baseline. {error}")
        return None
    return _create_baseline(name, BaselineKind.PRETRAINED, pretrained_model)


def match_input_format(baseline_model: Encoder, model: Encoder) -> Encoder:
    """Give a baseline the input channels and intensity windows that it lacks, so that the comparison is fair.

    Args:
        baseline_model: The baseline's model.
        model: The model under evaluation.

    Returns:
        An adapted copy, or `baseline_model` itself if it already accepts the images of `model`.
    """
    baseline_config = baseline_model.spec
    has_all_windows = model.spec.intensity_windows.keys() <= baseline_config.intensity_windows.keys()
    if has_all_windows and can_convert_channels(model.spec.bands, baseline_config.bands):
        return baseline_model
    baseline_config = baseline_config.with_num_channels(model.spec.bands)
    windows = model.spec.intensity_windows | baseline_config.intensity_windows
    return baseline_model.clone_with_config(replace(baseline_config, intensity_windows=windows))


def _load_initial_baseline(model: Encoder, run_directory: Path) -> Baseline:
    """Load the weights that the run of `model` started from, at the model's input size."""
    image_size = model.spec.image_size if model.spec.anomaly is None else None  # An anomaly model has one input shape.
    initial_model = resolve_encoder(load_initial_model(model), model.device, image_size, model.spec.fit)
    metadata = RunDirectory(run_directory).read_metadata()
    if model.spec.has_adapter and metadata.is_trained_on_cached_features:
        initial_model = initial_model.clone_with_bypassed_adapter()  # The frozen backbone, from the same cache entry.
    if origin := metadata.recipe.init or metadata.overrides.get("model"):
        return _create_baseline(f"starting weights ({origin})", BaselineKind.INITIAL_WEIGHTS, initial_model)
    return _create_baseline(UNTRAINED_NAME, BaselineKind.UNTRAINED, initial_model)


def _create_untrained_baseline(model: Encoder, decoded: DecodedDataset) -> Baseline:
    untrained_model = model.clone_with_random_weights(replace(model.spec, has_adapter=False, anomaly=None))
    image_size = max(MAX_SIZE_FOR_ALL_INIT_IMAGES, model.spec.image_size)
    image_count = MAX_INIT_IMAGES * MAX_SIZE_FOR_ALL_INIT_IMAGES**2 // image_size**2
    indices = np.arange(0, len(decoded), max(1, len(decoded) // MAX_INIT_IMAGES))[:image_count]
    untrained_model.init_weights_from_data(convert_to_model_input(decoded[indices], model.device), seed=0)
    return _create_baseline(UNTRAINED_NAME, BaselineKind.UNTRAINED, untrained_model)


def _create_baseline(name: str, kind: BaselineKind, model: Encoder) -> Baseline:
    """Wrap a model that this module created, under the name that messages and the cache listing then show."""
    model.provenance = replace(model.provenance, name=name)
    # Other commands reuse the cached features of trained initial weights, so those keep their default precision. The
    # other kinds serve only this comparison. On CUDA the default is as fast as any.
    if kind is BaselineKind.INITIAL_WEIGHTS or model.device.type == "cuda":
        return Baseline(name, kind, model, model.default_precision)
    return Baseline(name, kind, model, hardware.get_fastest_precision(model.device))

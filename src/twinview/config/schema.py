"""The groups of config fields. Each component receives only its group, and `Recipe` combines all of them.

Command-line flags, TOML keys and Python keywords are all derived from these fields.
"""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from twinview.config.types import (
    DEFAULT_METHOD,
    GroupRole,
    IntAtLeastTwo,
    Interpolation,
    LossName,
    LRScaling,
    MethodName,
    Momentum,
    NonNegativeFloat,
    NonNegativeInt,
    OptimizerName,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    ResizeMode,
    ScheduleName,
    UnitInterval,
)
from twinview.utils.validation import validate_argument


def create_field(default: Any, help_text: str) -> Any:
    """Declare a config field.

    Args:
        default: The value if no layer sets the field.
        help_text: The description that `--help` shows.

    Returns:
        A dataclass field with `help_text` in `metadata["help"]`.
    """
    return field(default=default, metadata={"help": help_text})


@dataclass(frozen=True, kw_only=True)
class ConfigGroup:
    """Base class of the config groups. Creating an instance validates and converts every field."""

    def __post_init__(self) -> None:
        for config_field in fields(self):
            value = validate_argument(config_field.name, getattr(self, config_field.name), config_field.type)
            object.__setattr__(self, config_field.name, value)

    @classmethod
    def from_config(cls, config: ConfigGroup) -> Self:
        """Extract this group from a larger config.

        Args:
            config: A config that has all fields of this group, such as a `Recipe`.

        Returns:
            An instance without the other fields of `config`.
        """
        return cls(**{config_field.name: getattr(config, config_field.name) for config_field in fields(cls)})


@dataclass(frozen=True, kw_only=True)
class AugmentationConfig(ConfigGroup):
    """The augmentations that generate training views. The defaults are SimCLR's for ImageNet."""

    views: PositiveInt = create_field(2, "Number of augmented views of each image in a step.")
    crop_min: PositiveFraction = create_field(0.08, "Minimum area of a random crop, as a fraction of the image's area.")
    fit: ResizeMode = create_field("crop", "Resize the whole image to a square, or take a center crop.")
    interpolation: Interpolation = create_field("bilinear", "Interpolation filter for resizing.")
    flip: UnitInterval = create_field(0.5, "Probability of a horizontal flip.")
    turn: UnitInterval = create_field(0.0, "Probability of a rotation by a random multiple of 90 degrees.")
    tilt: NonNegativeFloat = create_field(0.0, "Maximum angle of a random rotation, in degrees.")
    jitter: UnitInterval = create_field(0.8, "Probability of color jitter.")
    color_strength: NonNegativeFloat = create_field(1.0, "Strength of color jitter (s in the SimCLR paper).")
    hue: UnitInterval | None = create_field(
        None, "Maximum hue shift, as a fraction of the color wheel; 0.2 times the color strength if unset."
    )
    grey: UnitInterval = create_field(0.2, "Probability of conversion to grayscale.")
    blur: UnitInterval = create_field(0.5, "Probability of Gaussian blur.")
    cutout: UnitInterval = create_field(0.0, "Probability of masking a quarter of the view with a gray square.")
    noise: UnitInterval = create_field(0.0, "Probability of additive Gaussian noise.")
    sobel: UnitInterval = create_field(0.0, "Probability of a Sobel edge filter.")
    one_branch: bool = create_field(
        False, "Share one crop among all views, and leave the first view unaugmented (SimCLR's ablation)."
    )
    reverse_order: bool = create_field(
        False, "Apply the augmentations after the first crop in reverse order (SimCLR's ablation)."
    )


@dataclass(frozen=True, kw_only=True)
class ArchitectureConfig(ConfigGroup):
    """The backbone and the projection head. The defaults are SimCLR's for ImageNet."""

    encoder: str = create_field(
        "simclr-resnet50", "Backbone: compact, simclr-resnet18, simclr-resnet50 or a timm model name."
    )
    width: PositiveFloat = create_field(1.0, "Channel multiplier of the compact and simclr backbones.")
    depth: NonNegativeInt = create_field(1, "Number of residual layers of the compact backbone, over its two stages.")
    small_stem: bool = create_field(False, "Give a ResNet a 3x3 stride-1 stem without pooling, for small images.")
    zero_init: bool = create_field(True, "Initialize the last batch norm scale of each ResNet block to zero.")
    head_layers: NonNegativeInt = create_field(
        2, "Number of layers of the projection head: 0 for none, 1 for linear, 2 or more for an MLP."
    )
    head_width: PositiveInt | None = create_field(
        None, "Hidden dimension of the projection head; the embedding dimension if unset."
    )
    head_dim: PositiveInt = create_field(128, "Output dimension of the projection head.")
    head_bn: bool = create_field(True, "Use batch norm instead of biases in the projection head.")


@dataclass(frozen=True, kw_only=True)
class LossConfig(ConfigGroup):
    """The contrastive loss and its hyperparameters."""

    loss: LossName = create_field("nt-xent", "Contrastive loss function.")
    temperature: PositiveFloat = create_field(0.1, "Temperature τ, which divides the similarities.")
    normalize: bool = create_field(True, "L2-normalize the projections before computing similarities.")
    margin: NonNegativeFloat = create_field(0.4, "Margin of the triplet loss and of semi-hard negative mining.")
    negative_weight: PositiveFloat | None = create_field(
        None, "Weight λ of each negative in the simple losses; 1 / the number of negatives if unset."
    )
    hard_share: PositiveFraction = create_field(0.0819, "Fraction α of the negatives that the hard losses keep.")
    hard_count: PositiveInt | None = create_field(
        None, "Number K of negatives that the hard losses keep, instead of a fraction."
    )
    group_role: GroupRole = create_field(
        "ignore", "Exclude images of the same group from each other's negatives, or also treat them as positives."
    )


@dataclass(frozen=True, kw_only=True)
class MethodConfig(ConfigGroup):
    """The self-supervised method, and the hyperparameters of those other than SimCLR."""

    method: MethodName = create_field(DEFAULT_METHOD, "Pretraining method. A custom one can be passed only in Python.")
    teacher_momentum: UnitInterval = create_field(
        0.99, "Momentum of the momentum encoder (moco), or its initial value, which rises to 1 (byol, dino)."
    )
    queue_size: PositiveInt = create_field(4096, "Number of queued keys (moco), or size of the support set (nnclr).")
    predictor_width: PositiveInt = create_field(512, "Hidden dimension of the predictor (nnclr, byol, simsiam).")
    invariance_weight: NonNegativeFloat = create_field(25.0, "Weight λ of the invariance term (vicreg).")
    variance_weight: NonNegativeFloat = create_field(25.0, "Weight μ of the variance term (vicreg).")
    covariance_weight: NonNegativeFloat = create_field(1.0, "Weight ν of the covariance term (vicreg).")
    redundancy_weight: NonNegativeFloat = create_field(0.005, "Weight λ of the off-diagonal term (barlow-twins).")
    prototypes: IntAtLeastTwo = create_field(1024, "Number of prototypes (dino).")
    teacher_temperature: PositiveFloat = create_field(0.04, "Temperature of the teacher (dino).")


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(ConfigGroup):
    """The optimizer and the learning rate schedule."""

    optimizer: OptimizerName = create_field("lars", "Optimization algorithm.")
    lr: PositiveFloat = create_field(0.3, "Peak learning rate, before scaling by the batch size.")
    lr_scaling: LRScaling = create_field(
        "none", "Multiply the learning rate by 1, by batch size / 256, or by the square root of the batch size."
    )
    momentum: Momentum = create_field(0.9, "Momentum coefficient (β1 for AdamW).")
    nesterov: bool = create_field(False, "Use Nesterov momentum with SGD.")
    weight_decay: NonNegativeFloat = create_field(1e-6, "Weight decay coefficient.")
    schedule: ScheduleName = create_field("cosine", "Learning rate schedule after warm-up.")
    warmup_epochs: NonNegativeFloat | None = create_field(None, "Warm-up length in epochs, instead of a fraction.")
    warmup_share: UnitInterval = create_field(0.0, "Warm-up length as a fraction of the run.")
    lr_floor: UnitInterval = create_field(
        0.0, "Final learning rate of the cosine and trapezoid schedules, as a fraction of the peak."
    )
    lr_drops: tuple[PositiveFraction, ...] = create_field(
        (0.8, 0.95), "Fractions of the run at which the step schedule lowers the learning rate."
    )
    lr_drop_factor: PositiveFraction = create_field(
        0.1, "Factor by which the step schedule multiplies the learning rate at each drop."
    )
    lr_per_epoch: bool = create_field(False, "Update the learning rate once per epoch instead of at every step.")

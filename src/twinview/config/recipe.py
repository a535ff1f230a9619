"""`Recipe`: the complete, resolved config of a training run."""

from dataclasses import dataclass, fields

from twinview.config.schema import (
    ArchitectureConfig,
    AugmentationConfig,
    LossConfig,
    MethodConfig,
    OptimizerConfig,
    create_field,
)
from twinview.config.types import (
    FreezeMode,
    IntAtLeastTwo,
    NonNegativeInt,
    OrientationCount,
    PositiveFloat,
    PositiveFraction,
    Precision,
    SideLength,
    Standardization,
    UnitInterval,
)
from twinview.errors import TwinviewError, format_parameter

LENGTH_FIELDS = ("time", "epochs", "steps")
# With `growing_views`, the scale of the views in each quarter of the run. Early steps learn coarse features, which
# small views show equally well at a lower cost.
VIEW_SCALE_BY_QUARTER = (0.5, 0.75, 1, 1)
# A scaled view size is rounded to this multiple and kept above this minimum, so that the backbone can downsample it.
VIEW_SIZE_MULTIPLE = 8
MIN_SCALED_VIEW_SIZE = 16
MIN_LOCAL_VIEW_SIZE = 4  # The lower limit of `SideLength`.


@dataclass(frozen=True, kw_only=True)
class Recipe(AugmentationConfig, ArchitectureConfig, LossConfig, MethodConfig, OptimizerConfig):
    """The config of a training run. Each field is also a keyword of `pretrain`, a flag and a TOML key.

    Raises:
        TwinviewError: If a field is invalid, or if more than one of `time`, `epochs` and `steps` is set.
    """

    time: PositiveFloat | None = create_field(None, "Training time, such as 90s, 10m or 2h.")
    epochs: PositiveFloat | None = create_field(None, "Number of passes over the dataset.")
    steps: NonNegativeInt | None = create_field(None, "Number of optimizer steps.")
    batch_size: IntAtLeastTwo = create_field(256, "Number of images in a step, summed over all devices.")
    chunk_size: IntAtLeastTwo | None = create_field(
        None, "Maximum number of views in one forward pass; chosen from the free memory if unset."
    )
    image_size: SideLength = create_field(224, "Input size of the trained model, in pixels.")
    view_size: SideLength | None = create_field(None, "Size of the training views, in pixels; the image size if unset.")
    growing_views: bool = create_field(
        False, "Progressive resizing: start at half the view size, and reach it halfway through the run."
    )
    local_views: NonNegativeInt = create_field(0, "Multi-crop: number of additional small views of each image.")
    local_view_size: SideLength | None = create_field(
        None, "Size of the local views, in pixels; half the view size if unset."
    )
    local_crop_min: PositiveFraction = create_field(0.05, "Minimum area of a local view, as a fraction of the image's.")
    local_crop_max: PositiveFraction = create_field(0.4, "Maximum area of a local view, as a fraction of the image's.")
    orientations: OrientationCount = create_field(1, "Number of 90-degree rotations to average the embedding over.")
    center_crop: PositiveFraction = create_field(
        0.875, "Fraction of the short edge that the center crop keeps. Setting it selects the crop resize mode."
    )
    standardize: Standardization = create_field(
        "none", "Input scaling: to [0, 1], to [-1, 1], or by the dataset's mean and standard deviation."
    )
    init: str | None = create_field(
        None, "Pretrained weights to start from: a timm model name, a run directory or a SimCLR checkpoint."
    )
    bank: bool = create_field(False, "Take negatives from a memory bank instead of the batch.")
    bank_momentum: UnitInterval = create_field(0.5, "Momentum of the memory bank's moving average.")
    freeze: FreezeMode = create_field("none", "Freeze the backbone's batch norm statistics, or the whole backbone.")
    refit_bn: bool = create_field(False, "Re-estimate batch norm statistics on unaugmented images after training.")
    precision: Precision | None = create_field(None, "Floating-point precision; the device's fastest if unset.")
    speedups: bool = create_field(True, "On a GPU, try fused kernels, torch.compile, DDP and CUDA graphs.")
    sample: IntAtLeastTwo | None = create_field(None, "Train on a seeded random sample of this many images.")
    seed: NonNegativeInt = create_field(0, "Random seed of the initial weights, the batch order and the augmentations.")

    def __post_init__(self) -> None:
        super().__post_init__()
        lengths = {name: getattr(self, name) for name in LENGTH_FIELDS if getattr(self, name) is not None}
        if len(lengths) > 1:
            conflicting = " and ".join(format_parameter(name, value) for name, value in lengths.items())
            raise TwinviewError(f"The training length can be set only once; got {conflicting}.")

    @property
    def training_size(self) -> int:
        """The full size of the training views, in pixels."""
        return self.view_size or self.image_size

    @property
    def local_size(self) -> int:
        """The size of the local views, in pixels."""
        return self.local_view_size or max(MIN_LOCAL_VIEW_SIZE, self.training_size // 2)

    @property
    def total_view_count(self) -> int:
        """The number of global and local views of each image."""
        return self.views + self.local_views

    @property
    def equivalent_view_count(self) -> float:
        """The number of full-size views with as many pixels as all views of an image, to estimate time and memory."""
        return self.views + self.local_views * (self.local_size / self.training_size) ** 2

    def get_view_size(self, progress: float) -> int:
        """Get the size of the training views at a point of the run.

        Args:
            progress: The completed fraction of the run, from 0 to 1.

        Returns:
            The size in pixels. It is below `training_size` only in the first half of a run with `growing_views`.
        """
        quarter_count = len(VIEW_SCALE_BY_QUARTER)
        scale = VIEW_SCALE_BY_QUARTER[min(int(progress * quarter_count), quarter_count - 1)]
        if scale == 1 or not self.growing_views:
            return self.training_size
        scaled_size = VIEW_SIZE_MULTIPLE * round(scale * self.training_size / VIEW_SIZE_MULTIPLE)
        return min(self.training_size, max(MIN_SCALED_VIEW_SIZE, scaled_size))


RECIPE_FIELDS = {recipe_field.name: recipe_field for recipe_field in fields(Recipe)}

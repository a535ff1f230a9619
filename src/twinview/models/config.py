"""Everything that defines an encoder apart from its weights. It is saved with them."""

from dataclasses import dataclass, field, replace
from typing import Self

from twinview.config.types import ResizeMode, TaskName
from twinview.data.intensity_window import IntensityWindow
from twinview.data.preprocessing import INFERENCE_DECODE_SIZE, Preprocessing
from twinview.models.backbones.config import BackboneConfig
from twinview.models.backbones.registry import get_backbone_builder
from twinview.models.value_mapping import ValueMapping

# The area in pixels of an anomaly model's default input. Above it, limits on image counts shrink in proportion.
MAX_UNSCALED_INPUT_AREA = 280**2


@dataclass(frozen=True)
class AnomalyConfig:
    """The settings of a patch-level anomaly detector. Its input is a grid of equal tiles, which do not overlap.

    Attributes:
        height: The height to which every image is resized, in pixels. It is a multiple of `tile_rows`.
        width: The width, a multiple of `tile_columns`.
        tile_rows: The number of tiles along the height.
        tile_columns: The number of tiles along the width.
        memory_size: The number of normal patches that the detector stores, or 0 for no memory bank.
        rank_decay: In an image's score, the weight of each top patch relative to the next higher one.
        min_fitted_quantile: The threshold is estimated from the held-out scores above this quantile.
    """

    height: int
    width: int
    tile_rows: int = 1
    tile_columns: int = 1
    memory_size: int = 4096
    rank_decay: float = 0.5
    min_fitted_quantile: float = 0.3

    @property
    def tile_count(self) -> int:
        """The number of backbone inputs for one image."""
        return self.tile_rows * self.tile_columns

    @property
    def tile_shape(self) -> tuple[int, int]:
        """The height and width of the backbone's input, in pixels."""
        return self.height // self.tile_rows, self.width // self.tile_columns


@dataclass(frozen=True)
class DecisionThreshold:
    """A classifier's rule for one class, which replaces the argmax.

    Attributes:
        positive_class: The name of the class.
        probability: The class is predicted if, and only if, its probability is at least this.
        target_recall: The recall for which `probability` was chosen.
    """

    positive_class: str
    probability: float
    target_recall: float


@dataclass(frozen=True)
class ModelConfig(BackboneConfig):
    """A backbone's config, extended by the preprocessing before it and the layers after it.

    Attributes:
        center_crop: Fraction of the resized image's short edge that is kept if `fit` is "crop".
        interpolation: The resampling filter, "bilinear" or "bicubic".
        mean: Per-channel mean for standardization.
        std: Per-channel standard deviation for standardization.
        intensity_windows: The intensity range that is mapped to [0, 1], by bit depth.
        classes: The names of the classes or tags, or "value". If there are any, the head is one linear layer with an
            output for each.
        fit: "crop" for a center crop, or "whole" to resize the entire image to a square.
        uses_squash_crop: Whether the image is resized to a square before the crop, as in timm's `crop_mode="squash"`.
        has_adapter: Whether an `Adapter` maps the backbone features to h.
        projection_dim: If positive, a linear layer maps the backbone features to an h of this length. It gives a
            student the embedding length of its teacher.
        orientations: The number of 90-degree rotations of the image over which the backbone features are averaged.
        ood_subspace_dim: Subspace dimension of the out-of-distribution detector, or 0 if there is no detector.
        anomaly: The input size and tiling if the model has a patch-level anomaly detector. `image_size` is then the
            edge length of a square with about the area of one tile.
        decision_threshold: A classifier's threshold for one class, or None to predict the most probable class.
        task: What the outputs of a head with `classes` mean.
        value_mapping: A regression model's conversion from its head's output to a value and an interval.
    """

    center_crop: float
    interpolation: str
    mean: list[float]
    std: list[float]
    intensity_windows: dict[str, IntensityWindow] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    fit: ResizeMode = "crop"
    uses_squash_crop: bool = False
    has_adapter: bool = False
    projection_dim: int = 0
    orientations: int = 1
    ood_subspace_dim: int = 0
    anomaly: AnomalyConfig | None = None
    decision_threshold: DecisionThreshold | None = None
    task: TaskName = "single-label"
    value_mapping: ValueMapping | None = None

    @property
    def input_shape(self) -> tuple[int, int]:
        """The height and width of a preprocessed image, in pixels."""
        if self.anomaly is None:
            return self.image_size, self.image_size
        return self.anomaly.height, self.anomaly.width

    @property
    def transforms_backbone_features(self) -> bool:
        """Whether an adapter, a projection or a patch summary makes h differ from the backbone features."""
        return self.has_adapter or self.projection_dim > 0 or self.anomaly is not None

    def scale_image_count(self, image_count: int, min_count: int) -> int:
        """Reduce a limit on the number of images to embed, so that large inputs do not multiply its cost.

        Args:
            image_count: The limit for inputs of up to `MAX_UNSCALED_INPUT_AREA`.
            min_count: The count below which it is not reduced.

        Returns:
            At most `image_count`, and exactly that without an anomaly detector.
        """
        if self.anomaly is None:
            return image_count
        scaled_count = image_count * MAX_UNSCALED_INPUT_AREA // (self.anomaly.height * self.anomaly.width)
        return min(image_count, max(min_count, scaled_count))

    def create_preprocessing(self, fallback_windows: dict[str, IntensityWindow]) -> Preprocessing:
        """Create the model's inference preprocessing.

        Args:
            fallback_windows: Intensity windows for the bit depths that `intensity_windows` lacks.

        Returns:
            The conversion from a decoded file to an array of `input_shape`.
        """
        center_crop = self.center_crop if self.fit == "crop" else None
        windows = dict(sorted((fallback_windows | self.intensity_windows).items()))
        height, width = self.input_shape
        return Preprocessing(
            height=height,
            width=width,
            num_channels=self.bands,
            center_crop=center_crop,
            interpolation=self.interpolation,
            windows=windows,
            validates_intensity=bool(windows),
            uses_squash_crop=self.uses_squash_crop and bool(center_crop),
            min_decode_size=INFERENCE_DECODE_SIZE,
        )

    def with_image_size(self, image_size: int | None) -> Self:
        """Return the config for another input size.

        Args:
            image_size: Edge length in pixels. None keeps the current size.

        Returns:
            The config. If the size changes, it has no out-of-distribution or anomaly detector, since each is fitted to
            one size.
        """
        if image_size is None or image_size == self.image_size:
            return self
        arguments = dict(self.backbone_arguments)
        if self.has_position_embeddings:
            builder = get_backbone_builder(self.architecture.encoder)
            arguments |= builder.create_arguments(self.architecture, image_size)
        return replace(self, image_size=image_size, ood_subspace_dim=0, anomaly=None, backbone_arguments=arguments)

    def without_fitted_layers(self) -> Self:
        """Return the config of the backbone and its preprocessing, without anything that was fitted on its features."""
        return replace(
            self,
            classes=[],
            has_adapter=False,
            projection_dim=0,
            ood_subspace_dim=0,
            anomaly=None,
            decision_threshold=None,
            task="single-label",
            value_mapping=None,
        )

    def with_task_of(self, other: ModelConfig) -> Self:
        """Return the config for a model whose head outputs mean the same as another model's.

        Args:
            other: The config of that model, such as a teacher.

        Returns:
            The config, with the task, classes, decision threshold and value mapping of `other`.
        """
        return replace(
            self,
            task=other.task,
            classes=other.classes,
            decision_threshold=other.decision_threshold,
            value_mapping=other.value_mapping,
        )

    def with_num_channels(self, num_channels: int) -> Self:
        """Return the config for another number of input channels.

        Args:
            num_channels: The number of channels.

        Returns:
            The config. If the number changes, every channel gets the average of `mean` and of `std`, and the
            intensity windows are dropped.
        """
        if num_channels == self.bands:
            return self
        mean = [sum(self.mean) / len(self.mean)] * num_channels
        std = [sum(self.std) / len(self.std)] * num_channels
        return replace(self, bands=num_channels, mean=mean, std=std, intensity_windows={})

"""The types of parameters that several commands take. This module imports no torch, so the CLI can use it."""

from collections.abc import Sequence
from typing import Literal

from twinview.utils.typing import PathLike

AnnotationsPath = PathLike | None
CheckpointInterval = float | None  # In seconds.
ClassListPath = PathLike | None
ConfigPath = PathLike | None
Duration = str | float  # Seconds, or text with a unit, such as "10m".
ExportFormat = Literal["timm", "transformers", "torchvision", "torch", "onnx"]
ExportInput = Literal["pixels", "tensor"]
FrameRate = float | None  # In frames per second.
ImageSize = int | None
LabelColumn = str | Sequence[str] | None
OptionalOutputPath = PathLike | None  # If None, the result holds the data instead.
Overwrite = bool
PathColumn = str | None
StudyKind = Literal["temperature", "augment", "head", "loss", "scale", "sweep"]

"""The description of one export, which every exporter receives."""

from dataclasses import dataclass
from pathlib import Path

from twinview.data.image_dataset import ImageDataset
from twinview.data.preprocessing import Preprocessing
from twinview.exporters.file_sample import FileSample
from twinview.models.config import DecisionThreshold
from twinview.models.encoder import Encoder
from twinview.models.tasks import Task

ANOMALY_VALUE_NAMES = ("anomaly_score", "anomaly_map")


@dataclass(frozen=True)
class ExportOptions:
    """The variant of a model to export.

    Attributes:
        outputs_feature_maps: Whether it returns the backbone's feature maps, in place of embeddings or logits.
        includes_preprocessing: Whether it takes decoded pixels (N, H, W, C), in place of a tensor (N, C, H, W).
        is_quantized: Whether it computes in int8.
        false_positive_rate: The rate that sets the anomaly threshold, or None if it has no anomaly outputs.
    """

    outputs_feature_maps: bool = False
    includes_preprocessing: bool = False
    is_quantized: bool = False
    false_positive_rate: float | None = None


@dataclass(frozen=True)
class ExportRequest:
    """What to export, where to write it, and what to verify it on.

    Attributes:
        model: The model, on the CPU and in eval mode.
        options: The variant to export.
        staged_path: The file or directory to write, inside a staging directory.
        final_path: Where the export is moved once it is verified. The usage code refers to this path.
        images: Readable images for int8 calibration. It may be empty.
        file_sample: The files on which the usage code is verified, or None if there are no images.
        preprocessing: What `predict` applies to those files.
        has_transform: Whether the export's library supplies a valid preprocessing for it.
    """

    model: Encoder
    options: ExportOptions
    staged_path: Path
    final_path: Path
    images: ImageDataset
    file_sample: FileSample | None
    preprocessing: Preprocessing
    has_transform: bool = False

    @property
    def classes(self) -> list[str]:
        """The classes of the export's logits. It is empty if the export returns embeddings or feature maps."""
        return [] if self.options.outputs_feature_maps else self.model.classes

    @property
    def task(self) -> Task | None:
        """What the export's first output means, or None if it returns embeddings or feature maps."""
        return self.model.task if self.classes else None

    @property
    def decision_threshold(self) -> DecisionThreshold | None:
        """The threshold that converts the export's logits to a class, or None if the largest logit decides."""
        return self.model.spec.decision_threshold if self.classes else None

    @property
    def anomaly_threshold(self) -> float | None:
        """The score above which an image is anomalous, or None if the export has no anomaly outputs."""
        detector = self.model.anomaly_detector
        if detector is None or self.options.false_positive_rate is None:
            return None
        return detector.get_threshold(self.options.false_positive_rate)

    @property
    def output_names(self) -> list[str]:
        """The outputs of a traced export, in order. Programs index them, so a new output goes after the others."""
        if self.options.outputs_feature_maps:
            return [f"stride{stride}" for stride in self.model.feature_maps().strides]
        names = ["embeddings"]
        if self.task is not None:
            includes_preprocessing = self.options.includes_preprocessing
            decoded_names = set(self.task.decoded_names)
            is_included = {
                "probabilities": includes_preprocessing and "probabilities" in decoded_names,
                "unfamiliar": includes_preprocessing and self.model.ood_detector is not None,
                "class_index": self.decision_threshold is not None,
            }
            names = [self.task.head_output_name, *(name for name, is_output in is_included.items() if is_output)]
            names += [name for name in self.task.decoded_names if name not in is_included]
        if self.anomaly_threshold is not None:
            names += [*ANOMALY_VALUE_NAMES, "is_anomalous"]
        return names

    @property
    def value_output_names(self) -> list[str]:
        """The outputs that are compared numerically with the model's. The others are derived from them."""
        if self.options.outputs_feature_maps:
            return self.output_names
        first_name, *other_names = self.output_names
        return [first_name, *(name for name in other_names if name in ANOMALY_VALUE_NAMES)]

    @property
    def input_shape(self) -> tuple[int, int]:
        """The height and width of the network's input, unless it accepts any size."""
        spec = self.model.spec
        return (spec.image_size, spec.image_size) if self.options.outputs_feature_maps else spec.input_shape

    @property
    def accepts_any_size(self) -> bool:
        """Whether the export takes tensors of any height and width."""
        return self.options.outputs_feature_maps and self.model.spec.accepts_any_size

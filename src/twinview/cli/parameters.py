"""The arguments that several commands take, with their help text."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from twinview.config.presets import PolicyName, PresetName

# A boolean that is off by default, and so needs no `--no-` form.
Flag = Annotated[bool, Parameter(negative=())]

DataArgument = Annotated[
    str,
    Parameter(
        help="A directory, an archive, a pattern of shards, a table, a video, a URL of these, or a benchmark's name."
    ),
]
ModelArgument = Annotated[str, Parameter(help="A run directory, or the timm name of a pretrained model.")]

CheckpointIntervalOption = Annotated[float | None, Parameter(help="Seconds between checkpoints.")]
ClassListOption = Annotated[str | None, Parameter(help="A text file that lists the classes to keep, one per line.")]
ConfigOption = Annotated[str | None, Parameter(help="A TOML file of settings. Flags take precedence over it.")]
DeviceOption = Annotated[str | None, Parameter(help="cpu, cuda, cuda:N or mps. Default: the fastest available.")]
DeviceCountOption = Annotated[
    int, Parameter(help="Number of processes on this machine, one per GPU or sharing the CPU's cores.")
]
ImageSizeOption = Annotated[int | None, Parameter(help="Input size of MODEL in pixels. Default: its saved size.")]
JsonFlag = Annotated[Flag, Parameter(help="Print the result as JSON.")]
OverwriteFlag = Annotated[
    Flag, Parameter(help="Replace an output file that twinview did not write, or that has been edited since.")
]
PolicyOption = Annotated[PolicyName | None, Parameter(help="An augmentation policy for a type of image.")]
PresetOption = Annotated[PresetName | None, Parameter(help="A published recipe. Default: auto.")]
RunDirectoryOption = Annotated[str, Parameter(help="The run directory: new, empty, or that of the run to resume.")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """The options that say how DATA is read.

    Attributes:
        path_column: The manifest column that holds the image paths, if its header is not recognized.
        label_column: The manifest column that holds the labels. Repeat it for one-hot columns.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: Number of frames to read from each second of a video.
    """

    path_column: str | None = None
    label_column: list[str] | None = None
    annotations: str | None = None
    fps: float | None = None


DEFAULT_SOURCE_OPTIONS = SourceOptions()

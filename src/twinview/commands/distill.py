"""The `distill` command."""

from typing import Any

from torch import nn

from twinview.checkpoint.loading import EncoderLike, load_on_all_ranks, resolve_device
from twinview.commands.types import AnnotationsPath, CheckpointInterval, ConfigPath, FrameRate, LabelColumn, PathColumn
from twinview.config.method_fields import warn_of_pretraining_fields
from twinview.config.presets import PolicyName
from twinview.config.user_config import read_user_config
from twinview.data.factory import DataSource, load_dataset
from twinview.distributed.process_group import init_distributed
from twinview.methods.distillation.method import train_student
from twinview.methods.distillation.time_budget import TimeBudget
from twinview.models.backbones.registry import CUSTOM_BACKBONE
from twinview.models.encoder import Encoder
from twinview.training.custom_components import CustomComponents
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.hardware import Device
from twinview.utils.typing import PathLike


@manage_cpu_resources
def distill(
    model: EncoderLike,
    data: DataSource,
    out: PathLike,
    *,
    policy: PolicyName | None = None,
    config: ConfigPath = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    annotations: AnnotationsPath = None,
    fps: FrameRate = None,
    device: Device = None,
    checkpoint_every: CheckpointInterval = None,
    encoder: str | nn.Module | None = None,
    **settings: Any,
) -> Encoder:
    """Distill a model into a small, fast student, using unlabeled images. Repeating the call resumes the run.

    Args:
        model: The teacher: an `Encoder`, a run directory or a timm model name.
        data: The images: a directory, a CSV manifest, a benchmark name, or images or a dataset in memory.
        out: The run directory: new, empty, or that of the run to resume.
        policy: Augmentations that suit a kind of image.
        config: A TOML file with fields of `Recipe`, and optionally `policy`.
        path_column: The manifest's column of image paths. It is detected if unset.
        label_column: The manifest's column of labels. It is detected if unset.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: The number of frames to read from each second of a video.
        device: The training device, such as `"cpu"` or `"cuda:0"`. By default, that of `model` if it is an `Encoder`,
            and otherwise the best available one.
        checkpoint_every: Seconds between checkpoints. By default, the interval grows with the run.
        encoder: The student's backbone: a name, whose pretrained weights are used if it has any, or a module from
            images (B, C, H, W) to features (B, D).
        settings: Fields of `Recipe`, such as `time="10m"`. The time includes the teacher's pass over the images.

    Returns:
        The student. It predicts the teacher's classes, tags or value, with any decision threshold or interval
        recalibrated. It has no anomaly detector. student.json states its gap to the teacher, and whether it keeps the
        teacher's recall of the positive or rare class.

    Raises:
        TwinviewError: If an argument is invalid, `out` holds a different run, or training diverges.
    """
    components = CustomComponents(encoder=encoder if isinstance(encoder, nn.Module) else None)
    settings["encoder"] = encoder if components.encoder is None else CUSTOM_BACKBONE
    user_config = read_user_config(settings, config, policy=policy)
    warn_of_pretraining_fields(user_config.overrides)
    budget = TimeBudget.from_overrides(user_config.overrides)
    resolved_device = resolve_device(model, device)
    with init_distributed(resolved_device) as distributed:
        dataset = load_dataset(
            data, path_column=path_column, label_column=label_column, annotations=annotations, fps=fps
        ).select_pretraining_images()
        return train_student(
            load_on_all_ranks(model, resolved_device, distributed),
            dataset,
            out,
            user_config,
            components=components,
            budget=budget,
            distributed=distributed,
            checkpoint_interval_seconds=checkpoint_every,
        )

"""The `pretrain` command."""

from contextlib import ExitStack
from typing import Any

from torch import nn

from twinview.checkpoint.run_directory import RunDirectory
from twinview.commands.types import (
    AnnotationsPath,
    CheckpointInterval,
    ClassListPath,
    ConfigPath,
    FrameRate,
    LabelColumn,
    PathColumn,
)
from twinview.config.method_fields import find_unused_fields
from twinview.config.presets import PolicyName, PresetName
from twinview.config.types import CUSTOM_METHOD, LossName, MethodName
from twinview.config.user_config import read_user_config
from twinview.data.factory import DataSource, load_dataset
from twinview.errors import TwinviewError, format_parameter
from twinview.evaluation.inferred_labels import select_ground_truth_images
from twinview.methods.pretraining.factory import create_pretraining_method
from twinview.models.backbones.registry import CUSTOM_BACKBONE
from twinview.models.encoder import Encoder
from twinview.reporting.training_report import write_default_report
from twinview.training.custom_components import AugmentFunction, CustomComponents
from twinview.training.metrics_logger import MetricsCallback, open_tensorboard_logger
from twinview.training.objectives.custom import LossFunction
from twinview.training.objectives.self_supervised import SelfSupervisedObjective
from twinview.training.session import run_training
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.hardware import Device
from twinview.utils.local_paths import parse_local_path
from twinview.utils.logging import logger
from twinview.utils.typing import PathLike


@manage_cpu_resources
def pretrain(
    data: DataSource,
    out: PathLike,
    *,
    preset: PresetName | None = None,
    policy: PolicyName | None = None,
    config: ConfigPath = None,
    classes: ClassListPath = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    annotations: AnnotationsPath = None,
    fps: FrameRate = None,
    device: Device = None,
    checkpoint_every: CheckpointInterval = None,
    eval_data: DataSource = None,
    extend: bool = False,
    tensorboard: bool = False,
    report: bool = True,
    report_images: bool = False,
    method: MethodName | type[SelfSupervisedObjective] | None = None,
    encoder: str | nn.Module | None = None,
    loss: LossName | LossFunction | None = None,
    augment: AugmentFunction | None = None,
    on_log: MetricsCallback | None = None,
    **settings: Any,
) -> Encoder:
    """Train an encoder on unlabeled images. Repeating the call resumes the run.

    Keywords take precedence over the TOML file, then come the view policy and the preset.

    Args:
        data: The images: a directory, a CSV manifest, a benchmark name, or images or a dataset in memory.
        out: The run directory: new, empty, or that of the run to resume.
        preset: A paper's config. By default, the config is chosen from the data, the device and the length.
        policy: Augmentations that suit a kind of image.
        config: A TOML file with fields of `Recipe`, and optionally `preset` and `policy`.
        classes: A text file with one class name per line. Only the images of these classes are used.
        path_column: The manifest's column of image paths. It is detected if unset.
        label_column: The manifest's column of labels. It is detected if unset.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: The number of frames to read from each second of a video.
        device: The training device, such as `"cpu"` or `"cuda:0"`. By default, the best available one.
        checkpoint_every: Seconds between checkpoints. By default, the interval grows with the run.
        eval_data: Labeled images on which `knn_top1` is logged during training, in at most 5% of its time.
        extend: Continue the run in `out` to the larger total `steps`, `epochs` or `time` of this call.
        tensorboard: Also log the metrics to TensorBoard.
        report: Write report.html to the run directory.
        report_images: Include training images in that report. Anyone with the run directory can then see them.
        method: A built-in method's name, by default "simclr", or a subclass of `SelfSupervisedObjective`.
        encoder: A backbone's name, or a module from images (B, C, H, W) to features (B, D), which is trained in place.
        loss: A built-in loss's name, or a function from one tensor (N, D) per view to a scalar.
        augment: A function from images (B, C, H, W) in [0, 1] to one view of each, or to a list of all views.
        on_log: A function that receives each record of metrics.jsonl as a dict.
        settings: Fields of `Recipe`, such as `time="10m"` or `temperature=0.2`.

    Returns:
        The trained encoder.

    Raises:
        TwinviewError: If an argument is invalid, `out` holds a different run, or training diverges.
    """
    for name, function in (("augment", augment), ("on_log", on_log)):
        if function is not None and not callable(function):
            raise TwinviewError(f"{format_parameter(name)} must be a function; got a {type(function).__name__}.")
    components = CustomComponents(
        encoder=encoder if isinstance(encoder, nn.Module) else None,
        augment=augment,
        loss=loss if callable(loss) else None,
        method=method if isinstance(method, type) and issubclass(method, SelfSupervisedObjective) else None,
    )
    settings["method"] = method if components.method is None else CUSTOM_METHOD
    settings["encoder"] = encoder if components.encoder is None else CUSTOM_BACKBONE
    settings["loss"] = loss if components.loss is None else None
    user_config = read_user_config(settings, config, preset, policy)
    training_method = create_pretraining_method(user_config, components)
    for name in find_unused_fields(user_config.overrides):
        logger.warning(f"{format_parameter(name)} has no effect with this {format_parameter('method')}.")

    all_images = load_dataset(
        data, classes, path_column=path_column, label_column=label_column, annotations=annotations, fps=fps
    )
    dataset = all_images.select_pretraining_images()
    if eval_data is not None:
        evaluation_images = load_dataset(eval_data, path_column=path_column, label_column=label_column, fps=fps)
        training_method.evaluation_data = select_ground_truth_images(evaluation_images)
    with ExitStack() as stack:
        log_callbacks = []
        if tensorboard:
            log_callbacks.append(
                stack.enter_context(open_tensorboard_logger(RunDirectory(parse_local_path("out", out))))
            )
        if on_log is not None:
            log_callbacks.append(on_log)
        result = run_training(
            training_method,
            dataset,
            out,
            device,
            all_images=all_images,
            log_callbacks=log_callbacks,
            extend=extend,
            checkpoint_interval_seconds=checkpoint_every,
        )
    if report and result.is_main_process:
        write_default_report(result.model, dataset, augment, report_images)
    return result.model

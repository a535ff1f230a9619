"""The commands that train. Each docstring is the command's `--help` text."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Literal

import twinview
from twinview.cli.config_flags import DEFAULT_RECIPE_FLAGS, RecipeFlags
from twinview.cli.formatters.training import (
    format_distillation_summary,
    format_finetuning_summary,
    format_pretraining_summary,
    format_study_result,
)
from twinview.cli.output import is_main_process, print_result
from twinview.cli.parameters import (
    DEFAULT_SOURCE_OPTIONS,
    CheckpointIntervalOption,
    ClassListOption,
    ConfigOption,
    DataArgument,
    DeviceCountOption,
    DeviceOption,
    Flag,
    JsonFlag,
    ModelArgument,
    OverwriteFlag,
    PolicyOption,
    PresetOption,
    RunDirectoryOption,
    SourceOptions,
)
from twinview.cli.workers import launch_workers_if_requested
from twinview.commands.types import StudyKind
from twinview.config.presets import ProtocolName
from twinview.config.types import TaskName

if TYPE_CHECKING:
    from twinview.commands.run_summary import RunSummary
    from twinview.models.encoder import Encoder


def adapt(
    data: DataArgument,
    /,
    *,
    out: RunDirectoryOption,
    time: str | None = None,
    init: str | None = None,
    image_size: int | None = None,
    patches: bool | None = None,
    seed: int | None = None,
    classes: ClassListOption = None,
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    device: DeviceOption = None,
    devices: DeviceCountOption = 1,
    json: JsonFlag = False,
) -> None:
    """Adapt a pretrained model to unlabeled images. Repeat the command to resume.

    The frozen backbone embeds each image once. A SimCLR projection head is then trained on those features, with
    nearest neighbors as positives.

    Args:
        time: The total time budget, such as 90s or 10m. Default: 1 to 10 minutes.
        init: The model to adapt: a timm name or a run directory. Default: DINOv2.
        image_size: The input size in pixels. Default: the largest that the time budget allows. With an anomaly model,
            the input keeps the images' aspect ratio, at about the area of a square of this size.
        patches: Also fit a patch-level anomaly model, for small defects. Default: if the images look alike.
        seed: Seed of the head's weights and of the batches.
    """
    launch_workers_if_requested(devices, device)
    model = twinview.adapt(
        data,
        out,
        time=time,
        init=init,
        image_size=image_size,
        patches=patches,
        seed=seed,
        classes=classes,
        device=device,
        **asdict(source_options),
    )
    _print_run_summary(model, format_pretraining_summary, json)


def pretrain(
    data: DataArgument,
    /,
    *,
    out: RunDirectoryOption,
    preset: PresetOption = None,
    policy: PolicyOption = None,
    config: ConfigOption = None,
    classes: ClassListOption = None,
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    device: DeviceOption = None,
    devices: DeviceCountOption = 1,
    checkpoint_every: CheckpointIntervalOption = None,
    eval_data: str | None = None,
    extend: Flag = False,
    tensorboard: Flag = False,
    report: bool = True,
    report_images: Flag = False,
    json: JsonFlag = False,
    settings: RecipeFlags = DEFAULT_RECIPE_FLAGS,
) -> None:
    """Train an encoder on unlabeled images. Repeat the command to resume.

    Flags take precedence over the TOML file, which takes precedence over the policy and then the preset.

    Args:
        eval_data: Labeled images on which kNN accuracy is logged during training, in at most 5% of its time.
        extend: Continue a finished run to the larger total --steps, --epochs or --time that is given.
        tensorboard: Also log the metrics to TensorBoard.
        report: Write report.html in the run directory.
        report_images: Include training images in that report, where anyone who has the run directory can see them.
    """
    launch_workers_if_requested(devices, device)
    model = twinview.pretrain(
        data,
        out,
        preset=preset,
        policy=policy,
        config=config,
        classes=classes,
        device=device,
        checkpoint_every=checkpoint_every,
        eval_data=eval_data,
        extend=extend,
        tensorboard=tensorboard,
        report=report,
        report_images=report_images,
        **asdict(source_options),
        **asdict(settings),
    )
    _print_run_summary(model, format_pretraining_summary, json)


def finetune(
    model: ModelArgument,
    data: DataArgument,
    /,
    *,
    out: str,
    task: TaskName | None = None,
    unlabeled: str | None = None,
    labels: str | None = None,
    remove_labels: Literal["missing", "unlisted"] | None = None,
    positive_class: str | None = None,
    target_recall: float | None = None,
    scratch: Flag = False,
    preset: ProtocolName | None = None,
    policy: PolicyOption = None,
    config: ConfigOption = None,
    classes: ClassListOption = None,
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    device: DeviceOption = None,
    devices: DeviceCountOption = 1,
    checkpoint_every: CheckpointIntervalOption = None,
    json: JsonFlag = False,
    settings: RecipeFlags = DEFAULT_RECIPE_FLAGS,
) -> None:
    """Learn classes, tags or a value from a few labels. Repeat the command to resume, or to merge new labels.

    The run directory receives an estimate of the accuracy in estimate.json, and any scores on held-out images in
    scores.json.

    Args:
        out: The run directory: new, empty, or that of the run to resume or update.
        task: Whether a label is one class, any number of tags, or a number. Default: that of the run in --out, or else
            what the labels clearly are.
        unlabeled: Additional images for self-training, or none. Default for a manifest from pick: the images that it
            was picked from.
        labels: Use a subset of the labels: a percentage such as 1%, or a count per class. For tags and values, a
            count is the total.
        remove_labels: In an update, remove the earlier labels whose image is missing, or all that DATA does not list.
        positive_class: The class that must not be missed. A decision threshold for it is stored with the classifier.
        target_recall: The fraction of that class's images that the threshold should find. Default: 0.95.
        scratch: Train MODEL's architecture from random weights, as a supervised baseline.
        preset: A published fine-tuning protocol. Default: auto.
    """
    launch_workers_if_requested(devices, device)
    classifier = twinview.finetune(
        model,
        data,
        out,
        task=task,
        unlabeled=unlabeled,
        labels=labels,
        remove_labels=remove_labels,
        positive_class=positive_class,
        target_recall=target_recall,
        scratch=scratch,
        preset=preset,
        policy=policy,
        config=config,
        classes=classes,
        device=device,
        checkpoint_every=checkpoint_every,
        **asdict(source_options),
        **asdict(settings),
    )
    _print_run_summary(classifier, format_finetuning_summary, json)


def distill(
    model: ModelArgument,
    data: DataArgument,
    /,
    *,
    out: RunDirectoryOption,
    policy: PolicyOption = None,
    config: ConfigOption = None,
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    device: DeviceOption = None,
    devices: DeviceCountOption = 1,
    checkpoint_every: CheckpointIntervalOption = None,
    json: JsonFlag = False,
    settings: RecipeFlags = DEFAULT_RECIPE_FLAGS,
) -> None:
    """Distill MODEL into a small, fast student on unlabeled images. Repeat the command to resume.

    The student of an encoder is an encoder, and the student of a classifier is a classifier. --encoder selects its
    architecture. --time includes the teacher's pass over the images.
    """
    launch_workers_if_requested(devices, device)
    student = twinview.distill(
        model,
        data,
        out,
        policy=policy,
        config=config,
        device=device,
        checkpoint_every=checkpoint_every,
        **asdict(source_options),
        **asdict(settings),
    )
    _print_run_summary(student, format_distillation_summary, json)


def study(
    kind: StudyKind,
    data: DataArgument,
    /,
    *,
    out: str,
    seeds: int = 1,
    arms: str | None = None,
    grid: list[str] | None = None,
    preset: PresetOption = None,
    policy: PolicyOption = None,
    config: ConfigOption = None,
    source_options: SourceOptions = DEFAULT_SOURCE_OPTIONS,
    device: DeviceOption = None,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
    settings: RecipeFlags = DEFAULT_RECIPE_FLAGS,
) -> None:
    """Run one of the papers' experiments, or a sweep, on your images. Repeat the command to resume.

    --time is the budget of the whole study. --steps or --epochs sets the length of each arm instead.

    Args:
        kind: The experiment.
        out: The directory for the runs, the table, the figures and the report.
        seeds: Number of runs per arm.
        arms: The arms or series to run, such as "ordinary,hard 0.3". Default: all.
        grid: For a sweep, a setting and its values, such as "lr=0.01,0.03". Repeat it for every combination.
    """
    result = twinview.study(
        kind,
        data,
        out,
        seeds=seeds,
        arms=arms,
        grid=grid,
        preset=preset,
        policy=policy,
        config=config,
        device=device,
        overwrite=overwrite,
        **asdict(source_options),
        **asdict(settings),
    )
    print_result(result, format_study_result, json)


def _print_run_summary(model: Encoder, format_lines: Callable[[RunSummary], Iterable[str]], as_json: bool) -> None:
    if is_main_process():  # The other ranks may be on nodes that do not have the run directory.
        from twinview.commands.run_summary import read_run_summary

        print_result(read_run_summary(model), format_lines, as_json)

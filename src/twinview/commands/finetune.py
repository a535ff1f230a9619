"""The `finetune` command."""

from typing import Any, Literal

from twinview.checkpoint.loading import EncoderLike, load_on_all_ranks, resolve_device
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
from twinview.config.method_fields import warn_of_pretraining_fields
from twinview.config.presets import AUTO_PRESET, FINETUNING_PRESETS, PolicyName, ProtocolName
from twinview.config.types import PositiveFraction, TaskName
from twinview.config.user_config import read_user_config
from twinview.curation.review_record import ReviewRecord
from twinview.data.factory import DataSource
from twinview.distributed.process_group import init_distributed
from twinview.errors import TwinviewError, format_parameter
from twinview.methods.finetuning.decision_threshold import resolve_recall_target
from twinview.methods.finetuning.inputs import is_unlabeled_source, load_finetuning_inputs
from twinview.methods.finetuning.label_updates import LabelRemoval
from twinview.methods.finetuning.pipeline import run_finetuning
from twinview.methods.finetuning.task import FinetuningTask
from twinview.methods.finetuning.task_selection import reject_single_label_options, resolve_task_request
from twinview.models.encoder import Encoder
from twinview.utils.cpu import manage_cpu_resources
from twinview.utils.hardware import Device
from twinview.utils.local_paths import parse_local_path
from twinview.utils.typing import PathLike
from twinview.utils.validation import validate_argument


@manage_cpu_resources
def finetune(
    model: EncoderLike,
    data: DataSource,
    out: PathLike,
    *,
    task: TaskName | None = None,
    unlabeled: DataSource = None,
    labels: str | int | None = None,
    remove_labels: Literal["missing", "unlisted"] | None = None,
    positive_class: str | None = None,
    target_recall: float | None = None,
    scratch: bool = False,
    preset: ProtocolName | None = None,
    policy: PolicyName | None = None,
    config: ConfigPath = None,
    classes: ClassListPath = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    annotations: AnnotationsPath = None,
    fps: FrameRate = None,
    device: Device = None,
    checkpoint_every: CheckpointInterval = None,
    **settings: Any,
) -> Encoder:
    """Train a classifier, a multi-label classifier or a regression model from few labels.

    Repeating the call resumes an interrupted run, or merges new and corrected labels into a finished classifier. The
    run directory receives an accuracy estimate in estimate.json, and the scores on any test images in scores.json.

    Args:
        model: The model to start from: a run directory, a model file, a timm name or an `Encoder`.
        data: The labeled images. Those in a test split, or else in a validation split, are only scored.
        out: The run directory: new, empty, or that of the run to resume or update.
        task: Whether a label is one class ("single-label"), any number of tags ("multi-label") or a number
            ("regression"). The default is that of the run in `out`, or else what the labels clearly are.
        unlabeled: Unlabeled images to learn from, or "none". If `data` is a manifest from `pick`, the default is the
            images that it was picked from.
        labels: Train on a class-balanced subset of the labels: a percentage such as "1%", or a count for each class.
            Tags and values are sampled uniformly, and a count is their total.
        remove_labels: In an update, remove the earlier labels whose image is "missing", or all that are "unlisted" in
            `data`. By default, none is removed.
        positive_class: The class to store a decision threshold for, which every command then applies. A resumed or
            updated run keeps its class and recall unless new ones are given.
        target_recall: The fraction of that class's images that must be predicted as it. The default is 0.95.
        scratch: Train the architecture of `model` from random weights, as a supervised baseline.
        preset: A paper's protocol. The default, "auto", starts from a calibrated linear probe.
        policy: A set of augmentations that suits a type of image.
        config: A TOML file of `Recipe` fields. Keyword arguments override it.
        classes: A text file that lists the classes to keep.
        path_column: The manifest column that holds the image paths.
        label_column: The manifest column or columns that hold the labels.
        annotations: A COCO file, a YOLO data.yaml or a Pascal VOC directory. Each box is then one sample.
        fps: The number of frames to read from each second of a video.
        device: The device to train on. The default is the fastest available one.
        checkpoint_every: The number of seconds between checkpoints.
        **settings: Fields of `Recipe`.

    Returns:
        The classifier.

    Raises:
        TwinviewError: If an argument or the data is invalid, if `out` holds a different run, or if an update cannot
            find the image of an earlier label.
    """
    user_config = read_user_config(settings, config, preset, policy, presets=FINETUNING_PRESETS)
    warn_of_pretraining_fields(user_config.overrides)
    removal = validate_argument("remove_labels", remove_labels, LabelRemoval | None)
    recall = validate_argument("target_recall", target_recall, PositiveFraction | None)
    task_name = validate_argument("task", task, TaskName | None)
    class_name = None if positive_class is None else str(positive_class)
    if scratch or user_config.preset != AUTO_PRESET:
        conflict = format_parameter("scratch", True) if scratch else format_parameter("preset", user_config.preset)
        if is_unlabeled_source(unlabeled):
            raise TwinviewError(f"{conflict} trains on labeled images only. Remove {format_parameter('unlabeled')}.")
        if class_name is not None or recall is not None:
            raise TwinviewError(
                f"{conflict} has no out-of-fold predictions to select a decision threshold on. "
                f"Remove it, or {format_parameter('positive_class')} and {format_parameter('target_recall')}."
            )
    single_label_options = {
        "positive_class": class_name,
        "target_recall": recall,
        "classes": classes,
        "scratch": scratch or None,
        "preset": None if user_config.preset == AUTO_PRESET else user_config.preset,
    }
    resolved_device = resolve_device(model, device)
    run = RunDirectory(parse_local_path("out", out))
    with init_distributed(resolved_device) as distributed:
        task_request = distributed.run_on_main_process(lambda: resolve_task_request(task_name, run))
        reject_single_label_options(task_request.name, single_label_options)
        review_record = distributed.run_on_main_process(lambda: ReviewRecord.read(run.path))
        inputs = load_finetuning_inputs(
            data,
            unlabeled,
            task_request,
            review_record,
            class_list_path=classes,
            path_column=path_column,
            label_column=label_column,
            annotations=annotations,
            fps=fps,
        )
        assert inputs.dataset.task is not None
        reject_single_label_options(inputs.dataset.task, single_label_options)
        source = load_on_all_ranks(model, resolved_device, distributed, user_config.overrides.get("image_size"))
        label_budget = None if labels is None else str(labels)
        recall_target = distributed.run_on_main_process(lambda: resolve_recall_target(class_name, recall, run))
        finetuning_task = FinetuningTask(
            user_config,
            source,
            inputs.dataset.task,
            from_scratch=bool(scratch),
            label_budget=label_budget,
            recall_target=recall_target,
        )
        classifier = run_finetuning(
            finetuning_task, inputs, run, distributed, removal=removal, checkpoint_interval_seconds=checkpoint_every
        )
        distributed.run_on_main_process(lambda: review_record.write_update(run.path, inputs.dataset, classifier.spec))
        return classifier

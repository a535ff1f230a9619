"""One `finetune` call: merge the labels, split the data, train, and score."""

from contextlib import ExitStack
from dataclasses import replace

from twinview.checkpoint.run_directory import RunDirectory
from twinview.config.layers import ConfigLayer
from twinview.distributed.process_group import DistributedContext
from twinview.methods.finetuning.classifier_update import ClassifierUpdater
from twinview.methods.finetuning.data_selection import FinetuningData, select_finetuning_data
from twinview.methods.finetuning.decision_threshold import match_positive_class
from twinview.methods.finetuning.grid_search import finalize_grid_search, run_grid_search
from twinview.methods.finetuning.inputs import FinetuningInputs
from twinview.methods.finetuning.label_updates import LabelRemoval
from twinview.methods.finetuning.scoring import write_test_scores
from twinview.methods.finetuning.task import FinetuningTask
from twinview.methods.finetuning.task_methods import FINETUNING_METHODS
from twinview.models.encoder import Encoder
from twinview.training.session import run_training

# SimCLR fine-tunes for 60 epochs on 1% of the labels, and for the preset's 30 on 10%. The threshold lies between them.
MAX_SMALL_LABEL_FRACTION = 0.05
SMALL_LABEL_FRACTION_EPOCHS = 60


def run_finetuning(
    task: FinetuningTask,
    inputs: FinetuningInputs,
    run: RunDirectory,
    distributed: DistributedContext,
    *,
    removal: LabelRemoval | None = None,
    checkpoint_interval_seconds: float | None = None,
) -> Encoder:
    """Train a classifier, resume its training, or update a finished one whose data has changed.

    Every process of a distributed run calls this. Only the main process needs access to `run`.

    Args:
        task: The source model and the user's config.
        inputs: The labeled and the unlabeled images.
        run: The output directory.
        distributed: The processes that train together.
        removal: The labels of an existing classifier that an update may remove.
        checkpoint_interval_seconds: The time between checkpoints, or None for the default.

    Returns:
        The finished classifier.
    """
    updater = ClassifierUpdater(run, task)
    with ExitStack() as exit_stack:
        merged_labels = distributed.run_on_main_process(lambda: updater.prepare_update(inputs, removal, exit_stack))
        data = select_finetuning_data(task, merged_labels.apply_to_inputs(inputs) if merged_labels else inputs)
        if merged_labels:
            order = distributed.run_on_main_process(lambda: updater.find_unchanged_order(data))
            if order is None:
                classifier = _train_and_score(
                    task, data, updater.staging_run, str(run.path), distributed, checkpoint_interval_seconds
                )
                distributed.run_on_main_process(lambda: updater.commit_update(data))
                classifier.provenance = replace(classifier.provenance, run_directory=run.path.resolve())
                return classifier
            # The run's fingerprint depends on the order of its images, so it is recognized only in that order.
            data = replace(data, train_images=data.train_images.select_subset(order))
    # The training session acquires the lock itself, so this must follow its release.
    return _train_and_score(task, data, run, str(run.path), distributed, checkpoint_interval_seconds)


def _train_and_score(
    task: FinetuningTask,
    data: FinetuningData,
    run: RunDirectory,
    classifier_name: str,
    distributed: DistributedContext,
    checkpoint_interval_seconds: float | None,
) -> Encoder:
    """Train as far as `run` is unfinished, and write the scores on the test images."""
    task = replace(task, classes=data.output_names, unlabeled_fingerprint=data.unlabeled_fingerprint)
    task = match_positive_class(task, task.classes)
    preset = task.user_config.preset
    if preset == "simclr-semi" and data.label_split.train_fraction <= MAX_SMALL_LABEL_FRACTION:
        task = replace(task, default_layer=ConfigLayer(epochs=SMALL_LABEL_FRACTION_EPOCHS))
    elif preset == "simclr-transfer":
        task = replace(task, default_layer=run_grid_search(task, data.train_images, run, distributed))

    classifier = run_training(
        FINETUNING_METHODS[task.name](task, data.unlabeled_images, data.inferred_label_paths),
        data.train_images,
        run.path,
        task.source.device,
        all_images=data.all_labeled_images,
        checkpoint_interval_seconds=checkpoint_interval_seconds,
    ).model
    classifier.provenance = replace(classifier.provenance, name=classifier_name)
    distributed.run_on_main_process(lambda: finalize_grid_search(run))
    distributed.run_on_main_process(lambda: write_test_scores(classifier, run, data, task.starts_from_probe))
    return classifier

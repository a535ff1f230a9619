"""SimCLR's transfer protocol: select the learning rate and the weight decay by a grid search on validation labels."""

import shutil
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TypedDict

import numpy as np

from twinview.checkpoint.run_directory import RunDirectory
from twinview.checkpoint.serialization import compute_tensor_digest
from twinview.config.layers import ConfigLayer
from twinview.config.presets import TRANSFER_LEARNING_RATES, TRANSFER_WEIGHT_DECAYS
from twinview.curation.deduplication import find_duplicate_ids
from twinview.data.decoded_dataset import DecodedDataset
from twinview.data.image_dataset import ImageDataset
from twinview.distributed.process_group import DistributedContext
from twinview.errors import DivergenceError, TwinviewError, format_parameter
from twinview.evaluation.predictions import predict_labeled_images
from twinview.evaluation.splits import HOLDOUT_FRACTION, compute_cluster_ids, select_holdout_indices
from twinview.methods.finetuning.supervised import SupervisedTraining, train_classifier
from twinview.methods.finetuning.task import FinetuningTask
from twinview.models.embedding import decode_dataset
from twinview.utils.atomic_io import read_json, write_json
from twinview.utils.logging import logger, suppress_info_logs
from twinview.utils.text import format_count
from twinview.utils.typing import IntArray


class TrialResult(TypedDict):
    """One entry of search.json.

    Attributes:
        lr: The learning rate.
        weight_decay: The weight decay.
        accuracy: The validation accuracy in percent, or None if training diverged.
    """

    lr: float
    weight_decay: float
    accuracy: float | None


def run_grid_search(
    task: FinetuningTask, dataset: ImageDataset, run: RunDirectory, distributed: DistributedContext
) -> ConfigLayer:
    """Train one classifier for each grid point on part of the labels, and select the most accurate.

    An interrupted search resumes. A value that the user set is not searched.

    Args:
        task: The source model, the classes and the user's config.
        dataset: The labeled training images.
        run: The directory of the final run, which holds the trials until that is finished.
        distributed: The processes that train together.

    Returns:
        The best learning rate and weight decay. It is empty if the user set both, or if the final run has begun and so
        has its values saved.

    Raises:
        TwinviewError: If no label can be held out for validation, or if every trial diverges.
    """
    grid = _create_grid(task.user_config.explicit_layer)
    if len(grid) == 1 or distributed.run_on_main_process(run.read_existing_metadata):
        return ConfigLayer()
    decoded = decode_dataset(task.source, dataset)
    train_images, validation_images = _split_validation_set(decoded.images, task.seed)
    logger.info(
        f"Searching {len(grid)} combinations of learning rate and weight decay. Each is a full training run that is "
        f"scored on {format_count(len(validation_images), 'validation label')}."
    )
    search_directory = run.trials_directory / _compute_search_digest(task, decoded)
    results = []
    for trial_number, point in enumerate(grid, 1):
        trial_task = replace(task, default_layer=point)
        trial_directory = search_directory / str(trial_number)
        accuracy = _run_trial(trial_task, train_images, validation_images, trial_directory, distributed)
        results.append(TrialResult(lr=point["lr"], weight_decay=point["weight_decay"], accuracy=accuracy))
        accuracy_text = "diverged" if accuracy is None else f"{accuracy:.1f}%"
        logger.info(
            f"Trial {trial_number} of {len(grid)}: learning rate {point['lr']:.2g}, weight decay "
            f"{point['weight_decay']:.2g}: {accuracy_text}"
        )

    converged_results = [result for result in results if result["accuracy"] is not None]
    if not converged_results:
        raise TwinviewError(
            f"All {len(grid)} trials diverged. Set a lower {format_parameter('lr')}, or "
            f"{format_parameter('precision', 'fp32')}."
        )
    distributed.run_on_main_process(lambda: write_json(_get_pending_results_path(run), results))
    best_result = max(converged_results, key=lambda result: result["accuracy"] or 0)
    return ConfigLayer(lr=best_result["lr"], weight_decay=best_result["weight_decay"])


def finalize_grid_search(run: RunDirectory) -> None:
    """Move the results of a search to search.json, and delete its trials. Without a search, this does nothing.

    Args:
        run: A finished run.
    """
    results_path = _get_pending_results_path(run)
    if results_path.exists():
        results_path.replace(run.grid_search_path)
    shutil.rmtree(run.trials_directory, ignore_errors=True)


def _get_pending_results_path(run: RunDirectory) -> Path:
    """Return where the results wait for the final run, whose directory must contain no other file when it starts."""
    return run.trials_directory / run.grid_search_path.name


def _create_grid(explicit_layer: ConfigLayer) -> list[ConfigLayer]:
    """List the distinct grid points. As in the paper, each weight decay is divided by the learning rate."""
    learning_rates = [explicit_layer["lr"]] if "lr" in explicit_layer else TRANSFER_LEARNING_RATES
    grid = []
    for learning_rate, weight_decay in product(learning_rates, TRANSFER_WEIGHT_DECAYS):
        point = ConfigLayer(
            lr=learning_rate, weight_decay=explicit_layer.get("weight_decay", weight_decay / learning_rate)
        )
        if point not in grid:
            grid.append(point)
    return grid


def _compute_search_digest(task: FinetuningTask, decoded: DecodedDataset) -> str:
    """Hash the request, the data and the source weights, so that only the same search reuses saved trials."""
    data_fingerprint = decoded.compute_fingerprint([*decoded.images.labels, *decoded.images.splits])
    description = (SupervisedTraining(task).serialize_request(), data_fingerprint)
    return compute_tensor_digest(description, task.source.backbone.state_dict().values())


def _split_validation_set(dataset: ImageDataset, seed: int) -> tuple[ImageDataset, ImageDataset]:
    """Return the training and validation images: the "val" split if `dataset` has one, or else a random holdout."""
    indices = np.arange(len(dataset))
    validation_indices: IntArray = np.flatnonzero([name == "val" for name in dataset.splits])
    if not 0 < len(validation_indices) < len(dataset):
        targets = dataset.encode_labels(dataset.classes)
        cluster_ids = compute_cluster_ids(dataset, find_duplicate_ids(dataset))
        rng = np.random.default_rng(seed)
        validation_indices = select_holdout_indices(indices, targets, cluster_ids, HOLDOUT_FRACTION, rng)
    if not len(validation_indices):
        raise TwinviewError(
            f"None of the {len(dataset):,} training labels can be held out for the grid search. Add labels, or set "
            f"both {format_parameter('lr')} and {format_parameter('weight_decay')}."
        )
    return dataset.select_subset(np.setdiff1d(indices, validation_indices)), dataset.select_subset(validation_indices)


def _run_trial(
    task: FinetuningTask,
    train_images: ImageDataset,
    validation_images: ImageDataset,
    trial_directory: Path,
    distributed: DistributedContext,
) -> float | None:
    """Return a trial's validation accuracy, or None if it diverged. The result is saved, and the weights deleted."""
    result_path = trial_directory.with_suffix(".json")
    if not distributed.run_on_main_process(result_path.exists):
        accuracy = None
        with suppress_info_logs(), suppress(DivergenceError):
            classifier = train_classifier(task, train_images, trial_directory)
            decoded = decode_dataset(classifier, validation_images)
            accuracy = predict_labeled_images(classifier, decoded, use_cache=False).compute_primary_accuracy()
        distributed.run_on_main_process(lambda: write_json(result_path, {"accuracy": accuracy}))
        distributed.run_on_main_process(lambda: shutil.rmtree(trial_directory, ignore_errors=True))
    return distributed.run_on_main_process(lambda: read_json(result_path, dict[str, float | None]))["accuracy"]

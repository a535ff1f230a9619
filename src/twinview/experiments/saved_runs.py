"""The row of results of one run of a study. It is saved with the run, so that an interrupted study resumes."""

from pathlib import Path
from statistics import median

from twinview.checkpoint.metadata import RunMetadata
from twinview.checkpoint.run_directory import RunDirectory
from twinview.data.decoded_dataset import load_decoded_dataset
from twinview.data.image_dataset import ImageDataset
from twinview.errors import TwinviewError
from twinview.experiments.definitions import Arm, ResultRow
from twinview.experiments.measurement import EvaluationSet
from twinview.models.encoder import Encoder
from twinview.utils.atomic_io import read_json, write_json

MEASUREMENTS_FILENAME = "measures.json"


def get_run_path(output_directory: Path, arm_index: int, seed: int) -> Path:
    """Locate a run of a study.

    Args:
        output_directory: The study's directory.
        arm_index: The position of the run's arm.
        seed: The zero-based number of the repetition.

    Returns:
        The run directory.
    """
    return output_directory / "runs" / f"{arm_index:02}-seed{seed}"


def compute_data_fingerprint(dataset: ImageDataset, metadata: RunMetadata) -> str:
    """Identify a study's images, labels and groups.

    Args:
        dataset: All training images, including those that are not measured.
        metadata: The plan of one of its runs, which gives the preprocessing.

    Returns:
        A digest.
    """
    decoded = load_decoded_dataset(dataset, metadata.preprocessing)
    return decoded.compute_fingerprint([*decoded.images.labels, *decoded.images.groups])


def read_saved_row(run_path: Path, data_fingerprint: str) -> ResultRow | None:
    """Read a run's results.

    Args:
        run_path: The run directory.
        data_fingerprint: Identifies the study's current images and labels.

    Returns:
        The row, or None if the run has not been measured on these images and labels.
    """
    if not (run_path / MEASUREMENTS_FILENAME).exists():
        return None
    row: ResultRow = read_json(run_path / MEASUREMENTS_FILENAME, dict)
    return row if row.pop("fingerprint", None) == data_fingerprint else None


def save_row(run_path: Path, row: ResultRow, data_fingerprint: str) -> None:
    """Write a run's results.

    Args:
        run_path: The run directory.
        row: The results.
        data_fingerprint: Identifies the images and labels that they were measured on.
    """
    write_json(run_path / MEASUREMENTS_FILENAME, row | {"fingerprint": data_fingerprint})


def measure_run(
    run_path: Path, model: Encoder, arm: Arm, seed: int, evaluation_set: EvaluationSet, should_probe_z: bool = False
) -> ResultRow:
    """Combine a finished run's logged metrics with measurements of its model.

    Args:
        run_path: The run directory.
        model: Its model.
        arm: The arm that it belongs to.
        seed: The zero-based number of the repetition.
        evaluation_set: The images to measure on, with the model's preprocessing.
        should_probe_z: Whether to score a linear probe on z as well as on h.

    Returns:
        The row.

    Raises:
        TwinviewError: If the run's metrics are corrupt.
    """
    run = RunDirectory(run_path)
    history = run.read_metrics()
    if not history or ("alignment" not in history[-1] and not arm.is_supervised):
        raise TwinviewError(f"{run.metrics_path} is corrupt. Delete {run_path} to train this arm again.")
    row = {"series": arm.series, "value": arm.value, "seed": seed, "steps": history[-1]["step"]}
    row |= evaluation_set.measure_model(model, arm, should_probe_z)
    if not arm.is_supervised:
        row["alignment"] = history[-1]["alignment"]
        row["positive_top1"] = 100 * history[-1]["top1"]
    row["views_per_second"] = median(record["views_per_second"] for record in history)
    row["scored_on"] = len(evaluation_set.split.test_indices) if evaluation_set.split else 0
    return row
